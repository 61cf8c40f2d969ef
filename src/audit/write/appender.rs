//! Where requests and the writer thread meet: the backlog, and whether the log can be written.
//! Nothing here does I/O, so the lock is never held for long.

use std::io::{self, ErrorKind};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use super::Error;
use super::backlog::{Backlog, ENVELOPE_SIZE, encoded};
use super::sink::SinkKind;
use super::writer::WriterHandle;
use crate::audit::id::Id;
use crate::audit::link::{Head, MAX_LINE};
use crate::audit::record::Resume;

/// While the log cannot be written, records beyond this many bytes are counted and dropped.
const MAX_BACKLOG: usize = 8 << 20;
/// How long a line may wait for a pipe whose reader is slow, but has not stalled.
pub const PIPE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a line may wait for a regular file. A busy disk can hold a write for a second or two,
/// which should delay requests and not refuse them.
const FILE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a leader yields to let a batch grow, which bounds the delay under steady traffic.
const MAX_YIELDS: usize = 4;

pub struct Appender {
    path: PathBuf,
    kind: SinkKind,
    state: Mutex<State>,
    /// Whether a request is waiting for the writer on behalf of all. See [`Self::wait_for`].
    has_leader: AtomicBool,
    /// The writer wakes the leader after each flush.
    flushed: Notify,
    /// The leader wakes the other requests when it stops waiting.
    leader_done: Notify,
    /// The writer wakes all requests that wait here after each flush of a failing log.
    retried: Notify,
}

#[derive(Default)]
struct State {
    backlog: Backlog,
    /// Set from a failed or overdue write until a flush succeeds.
    write_error: Option<io::Error>,
    sync_error: Option<io::Error>,
    /// Whether the service log was last told that the log is failing.
    is_reported_failing: bool,
    /// When the flush that requests are waiting for is overdue. It is kept here so that a leader
    /// whose client hangs up does not give the next leader a fresh timeout.
    deadline: Option<Instant>,
    /// Records lost since the last `resume` record, if one is due.
    unrecorded: Option<u64>,
    /// Requests whose allow stays in the backlog after a failed write, and whose refusal is to come.
    already_decided: Vec<Id>,
}

/// What became of a line that had to be written.
pub enum Commit {
    Written,
    /// The write failed, and the line will never appear.
    Withdrawn(io::Error),
    /// The write failed, but the line cannot be withdrawn: it appears when the log recovers.
    Deferred(io::Error),
}

/// Gives up the leader's role, however its wait ends.
struct Leader<'a>(&'a Appender);

impl Appender {
    pub fn new(path: &Path, kind: SinkKind) -> Self {
        Self {
            path: path.into(),
            kind,
            state: Mutex::default(),
            has_leader: AtomicBool::new(false),
            flushed: Notify::new(),
            leader_done: Notify::new(),
            retried: Notify::new(),
        }
    }

    /// Links a line that must be written, and returns its `seq` for [`Self::commit`].
    pub fn stage(&self, body: &[u8]) -> io::Result<u64> {
        if body.len() + ENVELOPE_SIZE > MAX_LINE {
            return Err(io::Error::other("the record is too long"));
        }
        let mut state = self.state.lock();
        if state.backlog.unsent().len() > MAX_BACKLOG {
            self.fail(&mut state);
        }
        if let Some(error) = state.error() {
            return Err(copy(error));
        }
        state.push_resume();
        Ok(state.backlog.push(body))
    }

    /// Waits until line `seq` is written, or the log is failing.
    ///
    /// Handing work to another thread costs two context switches, which is more than the write
    /// itself. So requests share one hand-over, as in a database's group commit. The first to
    /// arrive is the leader: it yields for as long as other requests are adding lines, then wakes
    /// the writer, and keeps the only timer. The writer wakes the leader alone, because each
    /// wake-up from outside the runtime is a system call, and the leader wakes the others.
    pub async fn wait_for(&self, seq: u64, writer: &WriterHandle) {
        loop {
            let leader_done = self.leader_done.notified();
            if !self.has_leader.swap(true, Ordering::SeqCst) {
                break;
            }
            leader_done.await;
            if !self.state.lock().is_pending(seq) {
                return;
            }
        }
        let _leader = Leader(self);
        // Each yield lasts until the runtime has run every ready task and looked for I/O again.
        for _ in 0..MAX_YIELDS {
            let before = self.backlog().unsent().len();
            yield_now().await;
            if self.backlog().unsent().len() <= before {
                break;
            }
        }
        let deadline = *self.state.lock().deadline.get_or_insert(Instant::now() + self.timeout());
        writer.wake();
        while self.state.lock().is_pending(seq) {
            if timeout_at(deadline, self.flushed.notified()).await.is_err() {
                let mut state = self.state.lock();
                state.deadline = None;
                // A log that counts as failing ends the wait of the other requests too.
                if state.is_pending(seq) {
                    self.fail(&mut state);
                    self.report_health(state);
                }
                return;
            }
        }
    }

    /// Settles a staged line, for which the caller has waited as long as it will.
    pub fn commit(&self, seq: u64) -> Commit {
        let mut state = self.state.lock();
        if state.is_written(seq) {
            return Commit::Written;
        }
        let error = self.fail(&mut state);
        let commit = if state.backlog.withdraw(seq) {
            // The backlog may now be empty. The `resume` record gives the writer a line to try.
            state.unrecorded.get_or_insert(0);
            Commit::Withdrawn(error)
        } else {
            Commit::Deferred(error)
        };
        self.report_health(state);
        commit
    }

    /// Links a line that can wait for the next write, and returns its `seq` unless it was dropped.
    pub fn queue(&self, body: &[u8]) -> Option<u64> {
        let mut state = self.state.lock();
        if state.backlog.unsent().len() + body.len() > MAX_BACKLOG {
            *state.unrecorded.get_or_insert(0) += 1;
            return None;
        }
        Some(state.backlog.push(body))
    }

    /// Like [`Self::commit`], for the result of [`Self::queue`]. The line is never withdrawn.
    pub fn check_written(&self, seq: Option<u64>) -> io::Result<()> {
        let mut state = self.state.lock();
        if seq.is_some_and(|seq| state.is_written(seq)) {
            return Ok(());
        }
        Err(self.fail(&mut state))
    }

    /// Locks the backlog, for the writer and for lines that no limit may drop.
    pub fn backlog(&self) -> MappedMutexGuard<'_, Backlog> {
        MutexGuard::map(self.state.lock(), |state| &mut state.backlog)
    }

    pub fn count_lost(&self) {
        *self.state.lock().unrecorded.get_or_insert(0) += 1;
    }

    pub fn mark_decided(&self, id: Id) {
        self.state.lock().already_decided.push(id);
    }

    /// Whether the request's one decision is already in the log or its backlog.
    pub fn take_decided(&self, id: Id) -> bool {
        let decided = &mut self.state.lock().already_decided;
        let index = decided.iter().position(|&other| other == id);
        index.map(|index| decided.swap_remove(index)).is_some()
    }

    /// Links a `resume` record if one is due, and says whether it was.
    pub fn push_resume(&self) -> bool {
        self.state.lock().push_resume()
    }

    pub fn on_flush(&self, written: io::Result<()>) {
        let mut state = self.state.lock();
        if state.write_error.is_some() {
            self.retried.notify_waiters();
        }
        state.write_error = written.err();
        // No leader has asked for this flush. If one is held up, the others must not wait for it.
        if state.deadline.take().is_none() {
            self.leader_done.notify_waiters();
        }
        self.report_health(state);
        self.flushed.notify_one();
    }

    /// While syncing fails, what is written may be lost, so decisions are refused.
    pub fn on_sync(&self, synced: io::Result<()>) {
        self.state.lock().sync_error = synced.err();
    }

    pub fn is_healthy(&self) -> bool {
        self.state.lock().error().is_none()
    }

    /// If writes to a regular file are failing, gives a future that ends with the next attempt.
    pub fn next_flush_if_failing(&self) -> Option<Notified<'_>> {
        let state = self.state.lock();
        (self.kind == SinkKind::File && state.write_error.is_some())
            .then(|| self.retried.notified())
    }

    /// How long a line may wait for its write before the log counts as failing.
    pub fn timeout(&self) -> Duration {
        match self.kind {
            SinkKind::File => FILE_TIMEOUT,
            SinkKind::Pipe => PIPE_TIMEOUT,
        }
    }

    pub fn written_head(&self) -> Head {
        self.backlog().written_head()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn error(&self, cause: io::Error) -> Error {
        Error { path: self.path.clone(), cause }
    }

    /// Gives the reason why a line is not written. If no write has failed, the writer is overdue,
    /// and the log counts as failing until the writer has caught up.
    fn fail(&self, state: &mut State) -> io::Error {
        copy(state.write_error.get_or_insert_with(|| match self.kind {
            SinkKind::File => io::Error::new(ErrorKind::WouldBlock, "a write has stalled"),
            SinkKind::Pipe => io::Error::new(ErrorKind::TimedOut, "its reader is too slow"),
        }))
    }

    /// Releases the lock, and tells the service log if writing has begun to fail or has recovered.
    fn report_health(&self, mut state: MutexGuard<'_, State>) {
        let is_failing = state.error().is_some();
        if mem::replace(&mut state.is_reported_failing, is_failing) == is_failing {
            return;
        }
        let error = state.error().map(copy);
        drop(state);
        match error {
            Some(cause) => tracing::error!("refusing all requests: {}", self.error(cause)),
            None => tracing::info!("the audit log can be written again"),
        }
    }
}

impl State {
    fn error(&self) -> Option<&io::Error> {
        self.write_error.as_ref().or(self.sync_error.as_ref())
    }

    fn is_written(&self, seq: u64) -> bool {
        // Numbers stop rising at the highest, where only the backlog tells lines apart.
        self.backlog.written_head().seq >= seq && (seq < u64::MAX || self.backlog.is_empty())
    }

    fn is_pending(&self, seq: u64) -> bool {
        !self.is_written(seq) && self.write_error.is_none()
    }

    fn push_resume(&mut self) -> bool {
        let Some(unrecorded) = self.unrecorded.take_if(|_| self.sync_error.is_none()) else {
            return false;
        };
        self.backlog.push(&encoded("resume", &Resume { unrecorded }));
        true
    }
}

impl Drop for Leader<'_> {
    fn drop(&mut self) {
        self.0.has_leader.store(false, Ordering::SeqCst);
        self.0.leader_done.notify_waiters();
    }
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
