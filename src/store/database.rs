//! The database file: opening it, its version, and setting a damaged one aside.
//!
//! Any other process may be suspended with one of SQLite's locks, and each kind has its answer here:
//!
//! | It was | Others cannot | So they |
//! |---|---|---|
//! | writing | write | get [`Error::Locked`] at once, and use the spool |
//! | reading, or in a checkpoint | empty the log | get the same error once the log is too long |
//! | the first to open, or the last to close | even read | also read the main file without locks |
//! | making the store | see it, since it is made under another name | make it themselves |

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;
use std::{io, thread};

use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags};

use super::clears;
use super::error::Error;
use super::sql::{damage, transact};
use crate::state::{self, if_present};

pub const FILE_NAME: &str = "store.db";
/// How the name of a store that was set aside begins. A time and `.db` follow.
pub const SET_ASIDE_PREFIX: &str = "store.damaged-";
pub const VERSION: i32 = MIGRATIONS.len() as i32;

/// Each migration takes the schema from the version that is its index to the next.
const MIGRATIONS: [&str; 2] = [include_str!("schema.sql"), include_str!("schema2.sql")];
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"crgt");
/// How long a command waits for another process's commit.
pub const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a gate waits for a lock that keeps even readers out.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// How often in a row the file may prove absent, damaged or replaced while it is being opened.
const MAX_OPENINGS: usize = 8;
/// A write-ahead log grows past this only while some process keeps it from being emptied.
pub const MAX_LOG_SIZE: u64 = 128 << 20;
/// The size of the log is looked at once in so many writes.
const WRITES_PER_LOG_CHECK: u32 = 64;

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
    link: Link,
    /// The inode of the file that is open, which may no longer be the one at `path`.
    inode: Option<u64>,
    /// The file has been replaced, and gates have yet to be told to forget their entries, which
    /// cite files that the new store lacks.
    owes_clear: bool,
    writes_until_log_check: u32,
}

enum Link {
    Open(Connection),
    /// Another process keeps readers out. SQLite can take ten seconds to say so, and therefore a
    /// thread of its own makes the next attempt to connect.
    Blocked(Receiver<Result<Connection, Error>>),
}

impl Database {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        state::prepare(dir)?;
        let path = dir.join(FILE_NAME);
        let mut last_error = Error::Absent(path.clone());
        for _ in 0..MAX_OPENINGS {
            let found = inode(&path);
            let opened = match found {
                Some(_) => open_existing(&path),
                None => Err(Error::Absent(path.clone())),
            };
            let link = match opened {
                _ if inode(&path) != found => continue,
                Ok(connection) => Link::Open(connection),
                Err(Error::Locked(_)) => Link::blocked(&path)?,
                Err(error @ (Error::Absent(_) | Error::Damaged { .. })) => {
                    replace(dir, found, &error)?;
                    last_error = error;
                    continue;
                }
                Err(error) => return Err(error),
            };
            return Ok(Self {
                dir: dir.into(),
                path,
                link,
                inode: found,
                owes_clear: false,
                writes_until_log_check: 0,
            });
        }
        Err(last_error)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read<T>(
        &mut self,
        mut work: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        match self.run("BEGIN", READ_TIMEOUT, &mut work) {
            Err(locked @ Error::Locked(_)) => {
                if let Link::Open(_) = self.link {
                    self.link = Link::blocked(&self.path)?;
                }
                // The holder may wake and change the file, so what looks like damage is no proof of it.
                let (db, _) = connect_without_locks(&self.path).map_err(|_| locked.clone())?;
                work(&db).map_err(|_| locked)
            }
            result => result,
        }
    }

    /// Fails at once with [`Error::Locked`] while another process writes, or keeps the log too long.
    pub fn try_write<T>(
        &mut self,
        work: impl FnMut(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        if self.writes_until_log_check == 0 {
            if !self.try_shorten_log() {
                return Err(Error::Locked(self.path.clone()));
            }
            self.writes_until_log_check = WRITES_PER_LOG_CHECK;
        }
        self.writes_until_log_check -= 1;
        self.run("BEGIN IMMEDIATE", Duration::ZERO, work)
    }

    /// The last connection to close keeps readers out while it empties the log. That work is done
    /// first, so that the main file is complete for anyone who must read it without locks.
    pub fn close(self) {
        if let (Link::Open(db), false) = (&self.link, self.has_moved()) {
            let _ = checkpoint(db, "PASSIVE");
        }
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
        self.unblock()?;
        let mut attempt = |this: &mut Self| {
            if this.owes_clear {
                let announce = |db: &Connection| clears::announce(db, None);
                this.owes_clear =
                    this.transact("BEGIN IMMEDIATE", Duration::ZERO, announce).is_err();
            }
            this.transact(begin, busy_timeout, &mut work)
        };
        match attempt(self) {
            Err(error @ Error::Damaged { .. }) => {
                replace(&self.dir, self.inode, &error)?;
                self.reopen()?;
                attempt(self)
            }
            other => other,
        }
    }

    fn transact<T>(
        &self,
        begin: &str,
        busy_timeout: Duration,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let Link::Open(db) = &self.link else { return Err(Error::Locked(self.path.clone())) };
        (db.busy_timeout(busy_timeout).and_then(|()| transact(db, begin, work)))
            .map_err(|error| Error::from_sqlite(&self.path, &error))
    }

    /// Takes up the connection that a blocked link's thread has made, or starts the next attempt.
    fn unblock(&mut self) -> Result<(), Error> {
        let Link::Blocked(attempt) = &self.link else { return Ok(()) };
        match attempt.try_recv() {
            Ok(Ok(connection)) => self.link = Link::Open(connection),
            Ok(Err(Error::Locked(_))) => self.link = Link::blocked(&self.path)?,
            Err(TryRecvError::Empty) => {}
            Ok(Err(_)) | Err(TryRecvError::Disconnected) => self.reopen()?,
        }
        Ok(())
    }

    /// False if the log is too long, and another process keeps it from being emptied.
    fn try_shorten_log(&self) -> bool {
        let Link::Open(db) = &self.link else { return true };
        let is_too_long =
            beside(&self.path, "-wal").metadata().is_ok_and(|it| it.len() > MAX_LOG_SIZE);
        // Any other failure is left for the write to meet and report.
        !is_too_long || self.has_moved() || checkpoint(db, "TRUNCATE").unwrap_or(true)
    }

    fn reopen(&mut self) -> Result<(), Error> {
        *self = Self { owes_clear: true, ..Self::open(&self.dir)? };
        Ok(())
    }

    fn has_moved(&self) -> bool {
        inode(&self.path) != self.inode
    }
}

impl Link {
    fn blocked(path: &Path) -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let owned = path.to_owned();
        let attempt = move || drop(sender.send(open_existing(&owned)));
        let spawned = thread::Builder::new().name("store-open".into()).spawn(attempt);
        spawned.map(|_| Self::Blocked(receiver)).map_err(|error| Error::from_io(path, &error))
    }
}

/// Connects to an existing file and returns its version, which is 0 for an empty one.
pub fn connect(
    path: &Path,
    flags: OpenFlags,
    busy_timeout: Duration,
) -> Result<(Connection, i32), Error> {
    let attempt = || {
        let connection =
            Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.busy_timeout(busy_timeout)?;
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

/// Like [`connect`], but reads only the main file, and neither takes nor heeds a lock.
pub fn connect_without_locks(path: &Path) -> Result<(Connection, i32), Error> {
    let name = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    connect(format!("file:{name}?immutable=1").as_ref(), flags, Duration::ZERO)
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

/// An empty file counts as absent.
fn open_existing(path: &Path) -> Result<Connection, Error> {
    let (db, version @ 1..) = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE, READ_TIMEOUT)?
    else {
        return Err(Error::Absent(path.into()));
    };
    migrate(&db, version).map_err(|error| Error::from_sqlite(path, &error))?;
    Ok(db)
}

/// Puts a new store in place of the file with the inode `found`, which is unusable because of `fault`.
fn replace(dir: &Path, found: Option<u64>, fault: &Error) -> Result<(), Error> {
    let path = dir.join(FILE_NAME);
    state::exclusively(dir, |locked| {
        // Another gate may have met the fault first, and the file at the path is then sound.
        if inode(&path) != found {
            return Ok(());
        }
        let new = state::temporary_name(&path);
        let place = locked.join(FILE_NAME);
        let move_in = || {
            if let Error::Damaged { cause, .. } = fault {
                set_aside(&path, &place, cause)?;
            }
            // Any such files belong to a store that was removed, and another gate may still have them open.
            for suffix in ["-wal", "-shm"] {
                if_present(fs::remove_file(beside(&place, suffix)))?;
            }
            fs::rename(&new, &place)
        };
        let made =
            create(&new, &path).and_then(|()| move_in().map_err(|it| Error::from_io(&path, &it)));
        for suffix in ["-wal", "-shm", "-journal", ""] {
            let _ = fs::remove_file(beside(&new, suffix));
        }
        made
    })?
}

/// Makes a complete store at `new`. Errors name `path`, which it is to become.
fn create(new: &Path, path: &Path) -> Result<(), Error> {
    // SQLite would make the file readable by all, so it is made here. SQLite's other files take its mode.
    state::create(new, state::PRIVATE).map_err(|error| Error::from_io(path, &error))?;
    let fill = || {
        let db = Connection::open_with_flags(new, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        migrate(&db, 0)?;
        checkpoint(&db, "TRUNCATE")
    };
    fill().map(drop).map_err(|error| Error::from_sqlite(path, &error))
}

/// Copies the log into the main file without waiting. False if another process was in the way.
fn checkpoint(db: &Connection, mode: &str) -> rusqlite::Result<bool> {
    db.busy_timeout(Duration::ZERO)?;
    db.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get(0))
        .map(|is_busy: bool| !is_busy)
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
    for (to, script) in (1..).zip(MIGRATIONS).filter(|&(to, _)| to > from) {
        transact(db, "BEGIN IMMEDIATE", |db| {
            // Another gate may have started at the same time.
            if version(db)? >= to {
                return Ok(());
            }
            db.execute_batch(script)?;
            db.pragma_update(None, "application_id", APPLICATION_ID)?;
            db.pragma_update(None, "user_version", to)
        })?;
    }
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map(drop)
}

/// `place` is `path` as reached under the state directory's lock.
fn set_aside(path: &Path, place: &Path, cause: &str) -> io::Result<()> {
    let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ");
    let aside = path.with_file_name(format!("{SET_ASIDE_PREFIX}{time}.db"));
    // The database goes last, since a log without one is taken for a leftover.
    for suffix in ["-wal", "-shm", ""] {
        if_present(fs::rename(beside(place, suffix), beside(&aside, suffix)))?;
    }
    tracing::warn!(
        "the store {} is damaged ({cause}); it is kept as {}, and a new one is started",
        path.display(),
        aside.display()
    );
    Ok(())
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.ino())
}
