//! Each host's budget and refusal counters. Unlike paces, they are read only when a request needs
//! them.

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::sql::Json;

/// No change to schema 1, so 0.1.0 still opens the store, and ignores the table.
pub const CREATE_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS counters (
        id       INTEGER PRIMARY KEY,
        name     TEXT NOT NULL UNIQUE,
        until    INTEGER NOT NULL,
        counters TEXT NOT NULL  -- JSON
    ) STRICT";

pub fn get<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<Option<T>> {
    db.prepare_cached("SELECT counters FROM counters WHERE name = ?1")?
        .query_row([name], |row| row.get(0).map(|Json(counters)| counters))
        .optional()
}

pub fn put(db: &Connection, name: &str, counters: &impl Serialize, until: Timestamp) -> Result<()> {
    db.prepare_cached(
        "INSERT INTO counters (name, until, counters) VALUES (?1, ?2, ?3)
         ON CONFLICT (name) DO UPDATE SET until = ?2, counters = ?3",
    )?
    .execute((name, until.as_microsecond(), Json(counters)))?;
    Ok(())
}
