//! Writes that wait for their commit, and whether the store can be written at all.
//!
//! SQLite is never left to wait for another process's write lock, since no read could be served
//! meanwhile. The writes stay here instead, and are tried again.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::time::Instant;

use super::database::{BUSY_TIMEOUT, Database};
use super::error::Error;
use super::job::Job;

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
/// A lock that is held for less is another gate's ordinary commit, and no error.
const LOCK_GRACE: Duration = Duration::from_secs(1);

/// Why writes fail at present, shared with the store's handles.
pub type WriteError = Arc<Mutex<Option<Error>>>;

pub struct WriteQueue {
    jobs: VecDeque<Box<dyn Job>>,
    due: Instant,
    /// The time since which every attempt has found the write lock taken.
    locked_since: Option<Instant>,
    error: WriteError,
}

impl WriteQueue {
    pub fn new(error: WriteError, now: Instant) -> Self {
        Self { jobs: VecDeque::new(), due: now + PROBE_INTERVAL, locked_since: None, error }
    }

    pub fn push(&mut self, job: Box<dyn Job>, now: Instant) {
        let may_wait = job.is_note() && self.jobs.len() + 1 < MAX_BATCH;
        self.jobs.push_back(job);
        if self.locked_since.is_none() {
            self.due = self.due.min(if may_wait { now + NOTE_DELAY } else { now });
        }
    }

    /// When to call [`Self::flush`].
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Whether jobs are left that are worth delaying a stop for.
    pub fn is_pending(&self, now: Instant) -> bool {
        !self.jobs.is_empty() && self.locked_since.is_none_or(|since| now < since + BUSY_TIMEOUT)
    }

    /// Tries to commit one batch or, with no jobs, tests the store. True if jobs were committed.
    pub fn flush(&mut self, database: &mut Database, now: Instant) -> bool {
        let count = self.jobs.len().min(MAX_BATCH);
        let is_failing = self.error.lock().is_some();
        let result = database.try_write(|db| match count {
            0 if is_failing => probe_room(db),
            _ => self.jobs.range_mut(..count).try_for_each(|job| job.run(db)),
        });
        if let Err(error @ Error::Locked(_)) = &result {
            self.on_locked(error, now);
            return false;
        }
        self.locked_since = None;
        self.report(result.clone().err());
        self.jobs.drain(..count).for_each(|job| job.finish(result.clone()));
        self.due = if self.jobs.is_empty() { now + PROBE_INTERVAL } else { now };
        count > 0 && result.is_ok()
    }

    /// Callers fail once the lock has lasted [`BUSY_TIMEOUT`]. Notes wait for as long as it lasts.
    fn on_locked(&mut self, error: &Error, now: Instant) {
        let held = now - *self.locked_since.get_or_insert(now);
        self.due = now + (held / 2).clamp(MIN_LOCK_RETRY, MAX_LOCK_RETRY);
        if held >= LOCK_GRACE {
            self.report(Some(error.clone()));
        }
        if held >= BUSY_TIMEOUT {
            for job in mem::take(&mut self.jobs) {
                match job.is_note() {
                    true => self.jobs.push_back(job),
                    false => job.finish(Err(error.clone())),
                }
            }
        }
    }

    fn report(&self, error: Option<Error>) {
        let before = mem::replace(&mut *self.error.lock(), error.clone());
        match (before, error) {
            (None, Some(error)) => tracing::error!("{error}"),
            (Some(_), None) => tracing::info!("the store can be written again"),
            _ => {}
        }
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
    fn a_lock_is_reported_after_a_second_and_fails_callers_after_ten_but_keeps_notes() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = Database::open(dir.path()).unwrap();
        let other = Connection::open(database.path()).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();

        let (error, start) = (WriteError::default(), Instant::now());
        let mut queue = WriteQueue::new(error.clone(), start);
        let permit = || Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let (call, mut result) = job::call(|_: &Connection| Ok(()), permit());
        queue.push(call, start);
        queue.push(job::note(|_: &Connection| Ok(()), permit()), start);
        for (millis, is_reported, has_failed) in
            [(0, false, false), (999, false, false), (9999, true, false), (10_000, true, true)]
        {
            let now = start + Duration::from_millis(millis);
            assert!(!queue.flush(&mut database, now));
            assert!(queue.due() > now);
            assert_eq!(error.lock().is_some(), is_reported, "{millis}");
            assert_eq!(matches!(result.try_recv(), Ok(Err(Error::Locked(_)))), has_failed);
            assert_eq!(queue.is_pending(now), !has_failed, "{millis}");
        }

        drop(other);
        assert!(queue.flush(&mut database, start + BUSY_TIMEOUT * 2), "the note is committed");
        assert!(error.lock().is_none());
    }
}
