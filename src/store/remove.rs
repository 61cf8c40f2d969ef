//! Removing entries from a command, beside any running gates.

use std::path::Path;

use rusqlite::{Connection, OpenFlags, Result};

use super::clears::announce;
use super::database;
use super::error::Error;
use super::sql::transact;
use crate::target::Origin;

/// Removes the entries of these origins, or of all, and returns how many origins had one. Files stay,
/// since the audit log cites them. The store is never created.
pub fn clear(state_dir: &Path, origins: Option<&[Origin]>) -> Result<usize, Error> {
    let path = state_dir.join(database::FILE_NAME);
    if let Ok(false) = path.try_exists() {
        return Err(Error::Absent(path));
    }
    let (db, 1..) = database::connect(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)? else {
        return Err(Error::Absent(path));
    };
    transact(&db, "BEGIN IMMEDIATE", |db| match origins {
        Some(origins) => origins.iter().map(|origin| remove_one(db, origin)).sum(),
        None => remove_all(db),
    })
    .map_err(|error| Error::from_sqlite(&path, &error))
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
