//! `cache clear`: removing entries, and the record of clears by which running gates learn of that.

use std::path::Path;

use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags, Result};
use serde::{Deserialize, Serialize};

use super::database;
use super::error::Error;
use super::sql::{damage, transact};
use crate::target::Origin;

/// The most clears that one poll reports. The next poll gets the rest.
const MAX_PER_POLL: i64 = 4096;

/// A point in the sequence of clears. Marks are times, so they keep rising in a store that
/// replaces another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClearMark(i64);

/// Removes the entries of these origins, or of all, and returns how many origins had one. Files stay,
/// since the audit log cites them. The store is never created.
pub fn clear(state_dir: &Path, origins: Option<&[Origin]>) -> Result<usize, Error> {
    let path = state_dir.join(database::FILE_NAME);
    if let Ok(false) = path.try_exists() {
        return Err(Error::Absent(path));
    }
    let (db, 1..) =
        database::connect(&path, OpenFlags::SQLITE_OPEN_READ_WRITE, database::BUSY_TIMEOUT)?
    else {
        return Err(Error::Absent(path));
    };
    transact(&db, "BEGIN IMMEDIATE", |db| match origins {
        Some(origins) => origins.iter().map(|origin| remove_one(db, origin)).sum(),
        None => remove_all(db),
    })
    .map_err(|error| Error::from_sqlite(&path, &error))
}

/// Tells running gates to forget what they hold of one origin, or of all.
pub fn announce(db: &Connection, origin: Option<&str>) -> Result<()> {
    let mark = Timestamp::now().as_microsecond().max(latest(db)?.0.saturating_add(1));
    db.execute("INSERT INTO clears (id, origin) VALUES (?1, ?2)", (mark, origin)).map(drop)
}

pub fn latest(db: &Connection) -> Result<ClearMark> {
    db.prepare_cached("SELECT coalesce(max(id), 0) FROM clears")?
        .query_row([], |row| row.get(0).map(ClearMark))
}

/// Whether the origin was cleared after `mark`.
pub fn covers(db: &Connection, origin: &str, mark: ClearMark) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM clears WHERE id > ?1 AND (origin IS NULL OR origin = ?2)")?
        .exists((mark.0, origin))
}

pub fn since(db: &Connection, mut mark: ClearMark) -> Result<(ClearMark, Vec<Option<Origin>>)> {
    let mut select =
        db.prepare_cached("SELECT id, origin FROM clears WHERE id > ?1 ORDER BY id LIMIT ?2")?;
    let origins = select
        .query_map((mark.0, MAX_PER_POLL), |row| {
            mark = ClearMark(row.get(0)?);
            let origin = row.get::<_, Option<String>>(1)?.map(|origin| origin.parse());
            origin.transpose().map_err(|_| damage("an origin is malformed"))
        })?
        .collect::<Result<_>>()?;
    Ok((mark, origins))
}

fn remove_one(db: &Connection, origin: &Origin) -> Result<usize> {
    let origin = origin.to_string();
    announce(db, Some(&origin))?;
    Ok(db.execute("DELETE FROM entries WHERE origin = ?1", [origin])?.min(1))
}

fn remove_all(db: &Connection) -> Result<usize> {
    announce(db, None)?;
    let origins: u32 =
        db.query_row("SELECT count(DISTINCT origin) FROM entries", [], |row| row.get(0))?;
    db.execute("DELETE FROM entries", [])?;
    Ok(origins as usize)
}
