//! The one writer of a log.
//!
//! A request's thread encodes its record, then takes the lock to link it into the chain. What
//! happens next depends on where the log goes:
//!
//! - To a regular file, the request writes its decision itself. The [`flusher`] thread writes the
//!   remaining records, and syncs, rotates and prunes outside the lock.
//! - To anything that can block, called a pipe here, only the [`pipe`] thread writes, and the
//!   request awaits the result.

mod appender;
mod backlog;
mod encode;
mod flusher;
mod pipe;
mod resume;
mod shared;
mod sink;
mod staged;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Thread};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::appender::{Appender, Commit, too_slow};
use self::encode::{encoded, with_encoded};
use self::flusher::Flusher;
use self::pipe::PipeFlusher;
pub use self::shared::Error;
use self::shared::{FlusherCommand, Shared};
use self::sink::Sink;
use self::staged::{PIPE_TIMEOUT, Staged};
use super::id::Id;
use super::link::RELEASE;
use super::record::{
    Aia, Decision, Fetch, HandshakeFailed, Lifecycle, LifecycleFields, OverrideChange, Response,
    Retry,
};
use crate::config;
use crate::digest::Sha256;

/// How long a slow reader of a pipe has, at the end, to take what is left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// An open audit log. Only `lifecycle`, `override_changed`, `reopen` and `close` block on anything
/// but a file write.
pub struct AuditLog {
    shared: Arc<Shared>,
    next_id: AtomicU64,
    observers: Vec<Arc<dyn Observer>>,
    /// Each sender waits for its reply, which bounds the channel.
    commands: Sender<FlusherCommand>,
    flusher: Thread,
    is_pipe: bool,
    is_closed: AtomicBool,
}

/// Sees records as they are logged, on the request's own thread.
pub trait Observer: Send + Sync {
    /// An allow that could not be written is not shown, because its request was not sent.
    fn decision(&self, decision: &Decision);
    fn response(&self, response: &Response);
    /// A retry that could not be written is not shown.
    fn retry(&self, _retry: &Retry) {}
    fn fetch(&self, _fetch: &Fetch) {}
    fn handshake_failed(&self, _failure: &HandshakeFailed) {}
}

impl AuditLog {
    /// Opens the log at `path` (`-` is stdout) and continues its chain.
    pub fn open(path: &Path, settings: &config::Audit) -> Result<Self, Error> {
        Self::start(path, settings).map_err(|cause| Error::new(path, cause))
    }

    pub fn observe(&mut self, observer: Arc<dyn Observer>) {
        self.observers.push(observer);
    }

    /// Counts up from a random point in 2^64, so that the ids of runs and gates do not collide.
    pub fn next_id(&self) -> Id {
        Id(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// Succeeds only once the kernel has the line. If an allow fails, follow it with a
    /// [`Self::refusal`]; a refusal that fails needs no other.
    ///
    /// From the first poll on, this is the request's one decision. If the future is dropped, the
    /// log adds a response that says that the request was not sent.
    pub async fn decision(&self, decision: &Decision<'_>) -> Result<(), Error> {
        let notify = || self.observers.iter().for_each(|observer| observer.decision(decision));
        // A refusal stands whatever becomes of its line.
        if decision.is_refused() {
            notify();
        }
        self.write(Staged::decision(&self.shared, decision)).await?;
        if !decision.is_refused() {
            notify();
        }
        Ok(())
    }

    /// Records a refusal without waiting for a pipe. It is left out if the request's failed allow
    /// could not be withdrawn.
    pub fn refusal(&self, decision: &Decision) {
        if let Ok(staged) = Staged::decision(&self.shared, decision) {
            staged.write_without_waiting(&self.flusher);
        }
        self.observers.iter().for_each(|observer| observer.decision(decision));
    }

    /// Succeeds only once the kernel has the line; otherwise the attempt must not be sent. If it
    /// fails or is dropped, the line is withdrawn or a `retry_cancelled` record follows it.
    pub async fn retry(&self, retry: &Retry<'_>) -> Result<(), Error> {
        self.write(Staged::retry(&self.shared, retry)).await?;
        self.observers.iter().for_each(|observer| observer.retry(retry));
        Ok(())
    }

    /// The line goes out with the next write.
    pub fn response(&self, response: &Response) {
        with_encoded("response", response, |body| self.shared.appender.lock().queue(body));
        self.observers.iter().for_each(|observer| observer.response(response));
    }

    /// The line goes out with the next write.
    pub fn fetch(&self, fetch: &Fetch) {
        with_encoded(fetch.event(), fetch, |body| self.shared.appender.lock().queue(body));
        self.observers.iter().for_each(|observer| observer.fetch(fetch));
    }

    /// The line goes out with the next write.
    pub fn aia(&self, fetch: &Aia) {
        with_encoded("aia", fetch, |body| self.shared.appender.lock().queue(body));
    }

    /// The line goes out with the next write.
    pub fn handshake_failed(&self, failure: &HandshakeFailed) {
        with_encoded("handshake_failed", failure, |body| self.shared.appender.lock().queue(body));
        self.observers.iter().for_each(|observer| observer.handshake_failed(failure));
    }

    /// An override takes effect whether or not its line can be written. This blocks until it is.
    pub fn override_changed(&self, change: &OverrideChange) -> Result<(), Error> {
        self.write_or_keep(&encoded("override", change)).map_err(|cause| self.shared.error(cause))
    }

    /// A start or a reload must take effect exactly if this succeeds: after an error its record
    /// never appears. That is why a line that a full disk cut short counts as a success: it has to
    /// be finished. A stop happens either way, so its record is kept for [`Self::close`].
    pub fn lifecycle(&self, event: Lifecycle, config_sha256: &Sha256) -> Result<(), Error> {
        let body = encoded(event.as_str(), &LifecycleFields { version: RELEASE, config_sha256 });
        let recorded = match event {
            Lifecycle::Start | Lifecycle::Reload => self.write_or_withdraw(&body),
            Lifecycle::Stop => self.write_or_keep(&body),
        };
        recorded.map_err(|cause| self.shared.error(cause))
    }

    /// Applies new settings for rotation and retention.
    pub fn reconfigure(&self, settings: &config::Audit) {
        self.shared.settings.store(Arc::new(settings.clone()));
    }

    /// Reopens the file if it was moved away or truncated, as by logrotate.
    pub fn reopen(&self) -> Result<(), Error> {
        if self.is_pipe {
            return Ok(());
        }
        let (reply, reopened) = mpsc::sync_channel(1);
        // Both fail only after `close`, when there is nothing to reopen.
        let _ = self.commands.send(FlusherCommand::Reopen(reply));
        reopened.recv().unwrap_or(Ok(())).map_err(|cause| self.shared.error(cause))
    }

    /// Writes and syncs what is left, and gives the chain's head to the service log.
    pub fn close(&self) {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let (reply, done) = mpsc::sync_channel(1);
        let _ = self.commands.send(FlusherCommand::Close(reply));
        self.flusher.unpark();
        let _ = done.recv_timeout(if self.is_pipe { CLOSE_TIMEOUT } else { Duration::MAX });
        let head = self.shared.appender.lock().written_head();
        tracing::info!(%head, "audit log closed");
    }

    /// False from a failed write until one succeeds, which is tried with or without traffic.
    pub fn is_healthy(&self) -> bool {
        self.shared.appender.lock().error().is_none()
    }

    fn start(path: &Path, settings: &config::Audit) -> io::Result<Self> {
        let sink = Sink::open(path)?;
        let is_pipe = sink.may_block;
        let shared = Arc::new(Shared {
            path: path.into(),
            settings: ArcSwap::from_pointee(settings.clone()),
            appender: Mutex::new(Appender::new(sink)?),
            pipe_progress: Condvar::new(),
        });
        let ((commands, inbox), state) = (mpsc::channel(), Arc::clone(&shared));
        let flusher = thread::Builder::new().name("audit".into()).spawn(move || match is_pipe {
            true => PipeFlusher::new(state).run(&inbox),
            false => Flusher::new(state).run(&inbox),
        })?;
        Ok(Self {
            shared,
            next_id: AtomicU64::new(RandomState::new().hash_one(std::process::id())),
            observers: Vec::new(),
            commands,
            flusher: flusher.thread().clone(),
            is_pipe,
            is_closed: AtomicBool::new(false),
        })
    }

    async fn write(&self, staged: io::Result<Staged<'_>>) -> Result<(), Error> {
        let written = async { staged?.written(&self.flusher).await };
        written.await.map_err(|cause| self.shared.error(cause))
    }

    fn write_or_withdraw(&self, body: &[u8]) -> io::Result<()> {
        let mut appender = self.shared.appender.lock();
        let seq = appender.stage(body)?;
        self.wait_for_pipe(&mut appender, seq);
        match appender.commit(seq) {
            Commit::Written | Commit::Deferred(_) => Ok(()),
            Commit::Withdrawn(cause) => Err(cause),
        }
    }

    fn write_or_keep(&self, body: &[u8]) -> io::Result<()> {
        let mut appender = self.shared.appender.lock();
        let seq = appender.queue(body);
        appender.flush();
        seq.inspect(|&seq| self.wait_for_pipe(&mut appender, seq));
        match seq {
            Some(seq) if appender.is_written(seq) => Ok(()),
            _ => Err(appender.error().unwrap_or_else(too_slow)),
        }
    }

    /// Blocks, with the lock released, while line `seq` is on its way to a pipe.
    fn wait_for_pipe(&self, appender: &mut MutexGuard<'_, Appender>, seq: u64) {
        self.flusher.unpark();
        self.shared.pipe_progress.wait_while_for(appender, |it| it.is_pending(seq), PIPE_TIMEOUT);
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        self.close();
    }
}
