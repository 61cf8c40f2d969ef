//! Writes that wait for their commit, and whether the store can be written at all.
//!
//! SQLite is never left to wait for another process's write lock, since no read could be served
//! meanwhile. The writes stay here instead, and are tried again. If the lock lasts, they go to the
//! spool, and once it has ended the spool is moved into the database between other writes.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::time::Instant;

use super::database::{self, Database};
use super::error::Error;
use super::job::Job;
use super::spool::Spool;
use super::tables::Tables;

/// The most jobs in one transaction, which bounds how long other processes wait for the write lock.
pub const MAX_BATCH: usize = 256;
/// How long a note waits for a commit to share.
pub const NOTE_DELAY: Duration = Duration::from_millis(10);
/// How often a store without writes is tested.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A test for room writes about as much as the largest file that a gate stores.
const PROBE_SIZE: u32 = 1 << 20;
const MIN_LOCK_RETRY: Duration = Duration::from_millis(1);
const MAX_LOCK_RETRY: Duration = Duration::from_millis(50);
/// How long writes wait for the lock before they go to the spool. A request waits 250 ms for its
/// send to be saved, so this must be less.
const MAX_LOCK_WAIT: Duration = Duration::from_millis(100);
/// A lock that is held for less is another gate's slow commit, and is not reported.
const LOCK_GRACE: Duration = Duration::from_secs(1);
/// How many rows leave the spool in one transaction, and the pause after it for other writers.
const DRAIN_BATCH: usize = 128;
const DRAIN_PAUSE: Duration = Duration::from_millis(20);

/// How writes fare at present, which the store's handles can ask.
#[derive(Clone, Default)]
pub struct WriteStatus {
    /// Why writes fail.
    pub error: Option<Error>,
    /// The lock that keeps writes in the spool.
    pub lasting_lock: Option<Error>,
}

pub struct WriteQueue {
    jobs: VecDeque<Box<dyn Job>>,
    due: Instant,
    /// The time since which every attempt has found the write lock taken.
    locked_since: Option<Instant>,
    spool: Arc<Spool>,
    /// The earliest time at which more rows may leave the spool.
    next_drain: Instant,
    status: Arc<Mutex<WriteStatus>>,
}

impl WriteQueue {
    /// The first test is due at once, so that a spool which others have left is soon moved in.
    pub fn new(spool: Arc<Spool>, status: Arc<Mutex<WriteStatus>>, now: Instant) -> Self {
        Self { jobs: VecDeque::new(), due: now, locked_since: None, spool, next_drain: now, status }
    }

    pub fn push(&mut self, job: Box<dyn Job>, now: Instant) {
        let may_wait = job.is_note() && self.jobs.len() + 1 < MAX_BATCH;
        self.jobs.push_back(job);
        self.due = self.due.min(if may_wait { now + NOTE_DELAY } else { now });
    }

    /// When to call [`Self::flush`].
    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn is_pending(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Tries to commit one batch or, with no jobs, tests the store. True if jobs were committed.
    pub fn flush(&mut self, database: &mut Database, now: Instant) -> bool {
        let count = self.jobs.len().min(MAX_BATCH);
        let is_failing = self.status.lock().error.is_some();
        let mut has_spool = false;
        let result = database.try_write(|db| {
            has_spool = self.spool.exists();
            let tables = Tables::new(db, has_spool.then_some(&self.spool));
            match count {
                0 if is_failing => probe_room(db),
                _ => self.jobs.range_mut(..count).try_for_each(|job| job.run(&tables)),
            }
        });
        if let Err(error @ Error::Locked(_)) = result {
            return self.on_locked(database, error, now);
        }
        if self.locked_since.take().is_some() && self.status.lock().lasting_lock.take().is_some() {
            tracing::info!("the store is no longer locked");
        }
        self.due = now + PROBE_INTERVAL;
        self.finish(count, &result, now);
        if has_spool && result.is_ok() {
            if self.next_drain <= now {
                self.drain_spool(database);
            }
            self.due = self.due.min(self.next_drain);
        }
        count > 0 && result.is_ok()
    }

    /// Writes one batch to the spool, if the lock has lasted. True if jobs were written.
    fn on_locked(&mut self, database: &mut Database, error: Error, now: Instant) -> bool {
        let held = now - *self.locked_since.get_or_insert(now);
        self.due = now + (held / 2).clamp(MIN_LOCK_RETRY, MAX_LOCK_RETRY);
        if held >= LOCK_GRACE && self.status.lock().lasting_lock.replace(error).is_none() {
            tracing::warn!(
                "another process, such as a suspended gate, holds the write lock of {}; \
                 writes are kept in files beside it until the lock ends",
                database.path().display()
            );
        }
        let count = self.jobs.len().min(MAX_BATCH);
        if held < MAX_LOCK_WAIT || count == 0 {
            return false;
        }
        let spooled = self.spool.change(|writer| {
            database.read(|db| {
                let tables = Tables::spooling(db, &self.spool, writer);
                self.jobs.range_mut(..count).try_for_each(|job| job.run(&tables))
            })
        });
        let result = spooled.map_err(Error::from).flatten();
        self.finish(count, &result, now);
        result.is_ok()
    }

    /// Answers the first `count` jobs.
    fn finish(&mut self, count: usize, result: &Result<(), Error>, now: Instant) {
        let before = mem::replace(&mut self.status.lock().error, result.clone().err());
        match (before, result) {
            (None, Err(error)) => tracing::error!("{error}"),
            (Some(_), Ok(())) => tracing::info!("the store can be written again"),
            _ => {}
        }
        self.jobs.drain(..count).for_each(|job| job.finish(result.clone()));
        if self.is_pending() {
            self.due = now;
        }
    }

    /// Moves some of the spool's rows into the database. After a failure they stay where they are,
    /// and are read from there.
    fn drain_spool(&mut self, database: &mut Database) {
        let drained = self.spool.change(|writer| {
            let names = Vec::from_iter(self.spool.names().take(DRAIN_BATCH));
            database.try_write(|db| {
                let tables = Tables::new(db, Some(&self.spool));
                names.iter().try_for_each(|&name| tables.copy_from_spool(name))
            })?;
            database::sync(database.path());
            writer.remove(&names).map_err(|error| Error::from_io(database.path(), &error))
        });
        let pause = match drained.map_err(Error::from).flatten() {
            Ok(()) | Err(Error::Locked(_)) => DRAIN_PAUSE,
            Err(error) => {
                tracing::debug!("the spool stays for now: {error}");
                PROBE_INTERVAL
            }
        };
        self.next_drain = Instant::now() + pause;
    }
}

/// Writes a large file to the disk and takes it back. An empty commit shows only that the lock is
/// free, and would succeed on a full disk.
fn probe_room(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch("SAVEPOINT probe")?;
    db.execute("INSERT INTO bodies (body) VALUES (zeroblob(?1))", [PROBE_SIZE])?;
    db.cache_flush()?;
    db.execute_batch("ROLLBACK TO probe")
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;
    use crate::store::job;

    #[test]
    fn writes_wait_for_a_lock_only_briefly_and_it_is_reported_after_a_second() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = Database::open(dir.path()).unwrap();
        let other = Connection::open(database.path()).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();

        let (status, start) = (Arc::<Mutex<WriteStatus>>::default(), Instant::now());
        let mut queue = WriteQueue::new(Spool::new(dir.path()).into(), status.clone(), start);
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let (call, mut result) = job::call(|tables: &Tables| Ok(tables.is_spooling()), permit);
        queue.push(call, start);
        for millis in [0, 99, 100, 999, 1000] {
            let now = start + Duration::from_millis(millis);
            assert_eq!(queue.flush(&mut database, now), millis == 100);
            assert!(queue.due() > now);
            assert_eq!(matches!(result.try_recv(), Ok(Ok(true))), millis == 100);
            assert_eq!(status.lock().lasting_lock.is_some(), millis == 1000);
            assert!(status.lock().error.is_none());
        }

        drop(other);
        queue.flush(&mut database, start + LOCK_GRACE * 2);
        assert!(status.lock().lasting_lock.is_none());
    }
}
