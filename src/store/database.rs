//! The database file: opening it, its version, and setting a damaged one aside.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags};

use super::clears;
use super::error::Error;
use super::sql::{damage, transact};
use crate::state;

pub const FILE_NAME: &str = "store.db";
/// How the name of a store that was set aside begins. A time and `.db` follow.
pub const SET_ASIDE_PREFIX: &str = "store.damaged-";
pub const VERSION: i32 = MIGRATIONS.len() as i32;

/// Each migration takes the schema from the version that is its index to the next.
const MIGRATIONS: [&str; 2] = [include_str!("schema.sql"), include_str!("schema2.sql")];
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"crgt");
/// How long to wait for another process's commit.
pub const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// A commit is written but not synced, which is enough for `kill -9`; the worker syncs on a timer.
/// A checkpoint does sync, so they are made rare: one for every 32 MiB of log.
const PRAGMAS: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 8192;
    PRAGMA journal_size_limit = 67108864;
    PRAGMA cache_size = -8192;";

/// A gate's connection, which survives damage to the file and its removal.
pub struct Database {
    dir: PathBuf,
    path: PathBuf,
    connection: Connection,
    /// The inode of the file that is open, which may no longer be the one at `path`.
    inode: Option<u64>,
}

impl Database {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        state::prepare(dir)?;
        let _lock = state::lock(dir)?;
        let path = dir.join(FILE_NAME);
        let connection = match open_or_create(&path) {
            Err(Error::Damaged { cause, .. }) => {
                set_aside(&path, &cause)?;
                open_or_create(&path)?
            }
            other => other?,
        };
        Ok(Self { dir: dir.into(), inode: inode(&path), path, connection })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read<T>(
        &mut self,
        work: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        self.run("BEGIN", BUSY_TIMEOUT, work)
    }

    /// Fails at once with [`Error::Locked`] while another process writes.
    pub fn try_write<T>(
        &mut self,
        work: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        self.run("BEGIN IMMEDIATE", Duration::ZERO, work)
    }

    /// Runs `work` in a transaction, and once more on a new store if this one proves damaged.
    fn run<T>(
        &mut self,
        begin: &str,
        busy_timeout: Duration,
        mut work: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        if self.has_moved() {
            tracing::warn!("the store {} was moved or replaced; reopening", self.path.display());
            self.reopen()?;
        }
        let mut attempt = |this: &Self| {
            (this.connection.busy_timeout(busy_timeout))
                .and_then(|()| transact(&this.connection, begin, &mut work))
                .map_err(|error| Error::from_sqlite(&this.path, &error))
        };
        match attempt(self) {
            Err(Error::Damaged { cause, .. }) => {
                self.set_aside_if_current(&cause)?;
                self.reopen()?;
                attempt(self)
            }
            other => other,
        }
    }

    fn set_aside_if_current(&self, cause: &str) -> Result<(), Error> {
        let _lock = state::lock(&self.dir)?;
        // Another gate may have met the damage first, and the file at the path is then sound.
        if self.has_moved() { Ok(()) } else { set_aside(&self.path, cause) }
    }

    fn reopen(&mut self) -> Result<(), Error> {
        let new = Self::open(&self.dir)?;
        // Entries in memory cite files that the new store lacks, so gates must forget them.
        transact(&new.connection, "BEGIN IMMEDIATE", |db| clears::announce(db, None))
            .map_err(|error| Error::from_sqlite(&self.path, &error))?;
        *self = new;
        Ok(())
    }

    fn has_moved(&self) -> bool {
        inode(&self.path) != self.inode
    }
}

/// Connects to an existing file and returns its version, which is 0 for an empty one.
pub fn connect(path: &Path, flags: OpenFlags) -> Result<(Connection, i32), Error> {
    let attempt = || {
        let connection =
            Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A damaged or newer store must stay as it was found.
        connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.set_prepared_statement_cache_capacity(32);
        let version = transact(&connection, "BEGIN", version)?;
        Ok((connection, version))
    };
    match attempt().map_err(|error| Error::from_sqlite(path, &error))? {
        (_, version) if version > VERSION => {
            Err(Error::Newer { path: path.into(), version, supported: VERSION })
        }
        connected => Ok(connected),
    }
}

/// Syncs what has been committed. SQLite keeps its POSIX locks on the other two files, so closing
/// a descriptor of the write-ahead log releases none of them.
pub fn sync(path: &Path) {
    match File::open(beside(path, "-wal")).and_then(|log| log.sync_data()) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("{}", Error::from_io(path, &error));
        }
        _ => {}
    }
}

/// The name of one of the files that SQLite keeps beside a database.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The caller holds the state directory's lock.
fn open_or_create(path: &Path) -> Result<Connection, Error> {
    // SQLite would make the file readable by all, so it is made here. SQLite's other files take its mode.
    match state::create(path, state::PRIVATE) {
        Ok(_) => {
            // Any such files belong to a store that was removed, and another gate may still have them open.
            for suffix in ["-wal", "-shm"] {
                if_present(fs::remove_file(beside(path, suffix)))
                    .map_err(|e| Error::from_io(path, &e))?;
            }
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(Error::from_io(path, &error)),
    }
    let (connection, version) = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    migrate(&connection, version).map_err(|error| Error::from_sqlite(path, &error))?;
    Ok(connection)
}

fn version(db: &Connection) -> rusqlite::Result<i32> {
    let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let tables: i32 = db.query_row(
        "SELECT count(*) FROM sqlite_schema
         WHERE name IN ('files', 'bodies', 'entries', 'paces', 'clears', 'hosts', 'counters')",
        [],
        |row| row.get(0),
    )?;
    match (pragma("application_id")?, pragma("user_version")?) {
        (0, 0) if pragma("schema_version")? == 0 => Ok(0),
        (APPLICATION_ID, 1) if tables < 5 => Err(damage("a table is missing")),
        (APPLICATION_ID, VERSION) if tables < 7 => Err(damage("a table is missing")),
        (APPLICATION_ID, version @ 1..) => Ok(version),
        _ => Err(damage("it is another program's database")),
    }
}

fn migrate(db: &Connection, from: i32) -> rusqlite::Result<()> {
    db.execute_batch(PRAGMAS)?;
    for (version, script) in (1..).zip(MIGRATIONS).filter(|&(version, _)| version > from) {
        transact(db, "BEGIN IMMEDIATE", |db| {
            db.execute_batch(script)?;
            db.pragma_update(None, "application_id", APPLICATION_ID)?;
            db.pragma_update(None, "user_version", version)
        })?;
    }
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map(drop)
}

/// The caller holds the state directory's lock.
fn set_aside(path: &Path, cause: &str) -> Result<(), Error> {
    let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ");
    let aside = path.with_file_name(format!("{SET_ASIDE_PREFIX}{time}.db"));
    // The database goes last, since a log without one is taken for a leftover.
    for suffix in ["-wal", "-shm", ""] {
        if_present(fs::rename(beside(path, suffix), beside(&aside, suffix)))
            .map_err(|error| Error::from_io(path, &error))?;
    }
    tracing::warn!(
        "the store {} is damaged ({cause}); it is kept as {}, and a new one is started",
        path.display(),
        aside.display()
    );
    Ok(())
}

fn if_present(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.ino())
}
