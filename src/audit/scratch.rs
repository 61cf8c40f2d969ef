//! A temporary database, which sorts and groups on disk what would not fit in memory.

use std::{env, io};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row};

/// The size of the page cache, and of a sort's buffer.
const CACHE_KIB: i64 = 16 << 10;

/// The database's files have no names, so they are gone however the process ends.
pub struct ScratchDb(Connection);

#[derive(Debug, thiserror::Error)]
pub enum ScratchError {
    #[error(
        "cannot write temporary files in {directory}: {0}; set TMPDIR to a writable directory with room",
        directory = env::temp_dir().display()
    )]
    Directory(io::Error),
    #[error("cannot sum the log up: {0}")]
    Query(rusqlite::Error),
    #[error("cannot keep a request in a temporary file: {0}")]
    Encoding(serde_json::Error),
}

impl ScratchDb {
    pub fn create(schema: &str) -> Result<Self, ScratchError> {
        // An empty name asks for a temporary database.
        let db = Connection::open("")?;
        // By itself, SQLite would pass over an unusable TMPDIR in silence, and fill another disk.
        db.pragma_update(None, "temp_store_directory", env::temp_dir().to_string_lossy())
            .map_err(io::Error::other)?;
        db.pragma_update(None, "cache_size", -CACHE_KIB)?;
        db.execute_batch(&format!("PRAGMA journal_mode = OFF; BEGIN; {schema}"))?;
        Ok(Self(db))
    }

    pub fn execute(&self, sql: &str, values: impl Params) -> Result<(), ScratchError> {
        self.0.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    /// The first row of a query, as a tuple.
    pub fn first<T>(&self, sql: &str, values: impl Params) -> Result<Option<T>, ScratchError>
    where
        T: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error>,
    {
        Ok(self.0.prepare_cached(sql)?.query_row(values, |row| row.try_into()).optional()?)
    }

    /// Gives `visit` each row of a query, as `read` makes it.
    pub fn for_each<T>(
        &self,
        sql: &str,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
        mut visit: impl FnMut(T) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut query = self.0.prepare(sql).map_err(ScratchError::from)?;
        let mut rows = query.query_map([], read).map_err(ScratchError::from)?;
        rows.try_for_each(|row| visit(row.map_err(ScratchError::from)?))
    }
}

impl From<io::Error> for ScratchError {
    fn from(cause: io::Error) -> Self {
        Self::Directory(cause)
    }
}

impl From<serde_json::Error> for ScratchError {
    fn from(cause: serde_json::Error) -> Self {
        Self::Encoding(cause)
    }
}

impl From<rusqlite::Error> for ScratchError {
    fn from(cause: rusqlite::Error) -> Self {
        match cause.sqlite_error_code() {
            Some(ErrorCode::DiskFull | ErrorCode::CannotOpen | ErrorCode::SystemIoFailure) => {
                Self::Directory(io::Error::other(cause))
            }
            _ => Self::Query(cause),
        }
    }
}
