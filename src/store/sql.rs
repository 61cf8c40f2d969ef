//! What all queries share: transactions, JSON columns and reporting damage.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use rusqlite::{Connection, ffi};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A column that holds JSON.
pub struct Json<T>(pub T);

pub fn transact<T>(
    db: &Connection,
    begin: &str,
    work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    db.prepare_cached(begin)?.execute([])?;
    let result = work(db).and_then(|value| db.prepare_cached("COMMIT")?.execute([]).map(|_| value));
    if !db.is_autocommit() {
        // The error that led here is the one worth reporting.
        let _ = db.execute_batch("ROLLBACK");
    }
    result
}

/// Damage that SQLite cannot see by itself.
pub fn damage(cause: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(cause.into()))
}

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?
            .into_sql(assign)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_slice(value.as_bytes()?).map(Self).map_err(FromSqlError::other)
    }
}
