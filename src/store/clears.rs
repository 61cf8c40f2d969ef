//! The record of clears, by which running gates learn of them.

use jiff::Timestamp;
use rusqlite::{Connection, Result};

use super::sql::damage;
use crate::target::Origin;

/// The most clears that one poll reports. The next poll gets the rest.
const MAX_PER_POLL: i64 = 4096;

/// A point in the sequence of clears. Marks are times, so they keep rising in a store that
/// replaces another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClearMark(i64);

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
