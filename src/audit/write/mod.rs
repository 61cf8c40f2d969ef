//! Writes the log.
//!
//! A request encodes its record and links it into the chain, in memory (`appender.rs`). Only the
//! writer thread touches the file or pipe (`writer.rs`), so a disk or a reader that stalls cannot
//! stop the runtime. A request waits until its decision is written, and is refused if the write
//! fails or takes too long. Nobody waits for responses and fetches, which go out with the next
//! write. A second thread syncs a regular file and deletes old ones (`syncer.rs`).

mod appender;
mod backlog;
mod sink;
mod staged;
mod syncer;
mod tail;
#[cfg(test)]
mod tests;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::Serialize;

use self::appender::{Appender, Commit};
use self::backlog::{encoded, with_encoded};
use self::sink::Sink;
use self::staged::{Attempt, Staged};
use self::writer::{Task, WriterHandle};
use super::id::Id;
use super::link::{Head, RELEASE, boot_sha256};
use super::record::{
    Aia, Decision, Fetch, HandshakeFailed, Held, Lifecycle, LifecycleFields, NOT_SENT,
    OverrideChange, Response, Retry,
};
use crate::config;
use crate::digest::Sha256;

/// How long a record waits for the writer to try a failing log once more.
const RECOVERY_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a stop waits for a log that is already failing.
const FAILING_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// An open audit log. `lifecycle`, `override_changed`, `reopen` and `close` can block for seconds,
/// so they are not for a runtime thread that is serving requests.
pub struct AuditLog {
    appender: Arc<Appender>,
    writer: WriterHandle,
    settings: Arc<ArcSwap<config::Audit>>,
    next_id: AtomicU64,
    observers: Vec<Arc<dyn Observer>>,
    is_closed: AtomicBool,
}

/// Sees records as they are logged, on the request's own thread.
pub trait Observer: Send + Sync {
    /// An allow that could not be written is not shown, because its request was not sent.
    fn decision(&self, decision: &Decision);
    fn response(&self, response: &Response);
    /// A retry that could not be written is not shown.
    fn retry(&self, _retry: &Retry) {}
    /// The verdict on a request whose decision was `unjudged`.
    fn verdict(&self, _verdict: &Decision) {}
    fn fetch(&self, _fetch: &Fetch) {}
    fn handshake_failed(&self, _failure: &HandshakeFailed) {}
}

/// The log cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the audit log {}: {cause}; {}", path.display(), hint(cause))]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

impl AuditLog {
    /// Opens the log at `path` (`-` is stdout) and continues its chain.
    pub fn open(path: &Path, settings: &config::Audit) -> Result<Self, Error> {
        let opened = Sink::open(path).and_then(|sink| Self::start(path, sink, settings));
        opened.map_err(|cause| Error { path: path.into(), cause })
    }

    pub fn observe(&mut self, observer: Arc<dyn Observer>) {
        self.observers.push(observer);
    }

    /// Ids count up from a random point in 2^64, so that those of runs and gates do not collide.
    pub fn next_id(&self) -> Id {
        Id(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// Succeeds only once the kernel has the line. If an allow fails, follow it with the
    /// refusal; a refusal that fails needs no other.
    ///
    /// From the first poll on, this is the request's one decision. If the future is dropped, the
    /// log adds a response that says that the request was not sent.
    pub async fn decision(&self, decision: &Decision<'_>) -> Result<(), Error> {
        let notify = || self.observers.iter().for_each(|observer| observer.decision(decision));
        // A refusal stands whatever becomes of its line.
        if decision.is_refused() {
            notify();
        }
        self.try_recovery().await;
        self.write(self.stage("decision", decision, Attempt::first(decision))).await?;
        if !decision.is_refused() {
            notify();
        }
        Ok(())
    }

    /// Records a refusal for a caller that cannot await. The record is left out if the log already
    /// holds the request's allow, which failed and could not be withdrawn.
    pub fn refusal(&self, decision: &Decision) {
        // A refusal's line stays in the backlog although nobody waits for it.
        let _ = self.stage("decision", decision, Attempt::first(decision));
        self.observers.iter().for_each(|observer| observer.decision(decision));
    }

    /// Waits until the kernel has every line so far, or the log is failing. A client's answer waits
    /// for this after a [`Self::refusal`], so that the id in the answer can be looked up at once.
    pub async fn flushed(&self) {
        let last = self.appender.backlog().last_head().seq;
        Box::pin(self.appender.wait_for(last, &self.writer)).await;
    }

    /// Succeeds only once the kernel has the line; otherwise the attempt must not be sent. If the
    /// future fails or is dropped, the line is withdrawn or a `retry_cancelled` record follows it.
    pub async fn retry(&self, retry: &Retry<'_>) -> Result<(), Error> {
        self.try_recovery().await;
        self.write(self.stage("retry", retry, Attempt::retry(retry))).await?;
        // If the attempt before never left, the site gets only this one.
        if !retry.cause.starts_with(NOT_SENT) {
            self.observers.iter().for_each(|observer| observer.retry(retry));
        }
        Ok(())
    }

    pub fn held(&self, held: &Held) {
        self.queue("held", held);
    }

    pub fn verdict(&self, verdict: &Decision) {
        self.queue("verdict", verdict);
        self.observers.iter().for_each(|observer| observer.verdict(verdict));
    }

    pub fn response(&self, response: &Response) {
        self.queue("response", response);
        self.observers.iter().for_each(|observer| observer.response(response));
    }

    pub fn fetch(&self, fetch: &Fetch) {
        self.queue(fetch.event(), fetch);
        self.observers.iter().for_each(|observer| observer.fetch(fetch));
    }

    pub fn aia(&self, fetch: &Aia) {
        self.queue("aia", fetch);
    }

    pub fn handshake_failed(&self, failure: &HandshakeFailed) {
        self.queue("handshake_failed", failure);
        self.observers.iter().for_each(|observer| observer.handshake_failed(failure));
    }

    /// An override takes effect either way, so after an error its line is kept for a later write.
    pub fn override_changed(&self, change: &OverrideChange) -> Result<(), Error> {
        self.write_or_keep("override", change)
    }

    /// A start or a reload must take effect exactly if this succeeds: after an error its record
    /// never appears. A line that a full disk cut short therefore counts as a success, because it
    /// has to be finished. A stop happens either way, so its record is kept for [`Self::close`].
    pub fn lifecycle(&self, event: Lifecycle, config_sha256: &Sha256) -> Result<(), Error> {
        let fields =
            LifecycleFields { version: RELEASE, boot_sha256: boot_sha256(), config_sha256 };
        if event == Lifecycle::Stop {
            return self.write_or_keep(event.as_str(), &fields);
        }
        let body = encoded(event.as_str(), &fields);
        if !self.is_healthy() {
            self.flush();
        }
        let seq = self.appender.stage(&body).map_err(|cause| self.appender.error(cause))?;
        self.flush();
        match self.appender.commit(seq) {
            Commit::Written | Commit::Deferred(_) => Ok(()),
            Commit::Withdrawn(cause) => Err(self.appender.error(cause)),
        }
    }

    /// Applies new settings for rotation and retention.
    pub fn reconfigure(&self, settings: &config::Audit) {
        self.settings.store(Arc::new(settings.clone()));
    }

    /// Reopens the file if it was moved away or truncated, as by logrotate. A writer that does not
    /// answer in time reopens the file when it gets that far.
    pub fn reopen(&self) -> Result<(), Error> {
        let reopened = self.writer.ask(Task::Reopen, self.appender.timeout());
        reopened.unwrap_or(Ok(())).map_err(|cause| self.appender.error(cause))
    }

    /// Writes and syncs what is left, and gives the chain's head to the service log.
    pub fn close(&self) {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let timeout =
            if self.is_healthy() { 2 * self.appender.timeout() } else { FAILING_CLOSE_TIMEOUT };
        self.writer.ask(Task::Close, timeout);
        tracing::info!(head = %self.head(), "audit log closed");
    }

    /// The last record that has been written.
    pub fn head(&self) -> Head {
        self.appender.written_head()
    }

    /// False from a failed write until one succeeds. The writer tries with or without traffic.
    pub fn is_healthy(&self) -> bool {
        self.appender.is_healthy()
    }

    fn start(path: &Path, sink: Sink, settings: &config::Audit) -> io::Result<Self> {
        let settings = Arc::new(ArcSwap::from_pointee(settings.clone()));
        let appender = Arc::new(Appender::new(path, sink.kind()));
        Ok(Self {
            writer: WriterHandle::spawn(sink, appender.clone(), settings.clone())?,
            appender,
            settings,
            next_id: AtomicU64::new(RandomState::new().hash_one(std::process::id())),
            observers: Vec::new(),
            is_closed: AtomicBool::new(false),
        })
    }

    fn stage(
        &self,
        event: &str,
        record: &impl Serialize,
        attempt: Attempt,
    ) -> io::Result<Staged<'_>> {
        with_encoded(event, record, |body| {
            Staged::new(&self.appender, body, attempt).inspect_err(|_| self.appender.count_lost())
        })
    }

    async fn write(&self, staged: io::Result<Staged<'_>>) -> Result<(), Error> {
        let written = async { staged?.written(&self.writer).await };
        written.await.map_err(|cause| self.appender.error(cause))
    }

    /// Links a record that nobody waits for.
    fn queue(&self, event: &str, record: &impl Serialize) -> Option<u64> {
        with_encoded(event, record, |body| self.appender.queue(body))
    }

    fn write_or_keep(&self, event: &str, record: &impl Serialize) -> Result<(), Error> {
        let seq = self.queue(event, record);
        self.flush();
        self.appender.check_written(seq).map_err(|cause| self.appender.error(cause))
    }

    /// If a file is failing, has the writer try it again, so that the first request after room is
    /// made on a full disk goes through.
    async fn try_recovery(&self) {
        if let Some(next_flush) = self.appender.next_flush_if_failing() {
            self.writer.wake();
            let _ = Box::pin(tokio::time::timeout(RECOVERY_TIMEOUT, next_flush)).await;
        }
    }

    /// Blocks until the writer has tried the backlog, but only briefly for a log that is failing.
    fn flush(&self) {
        let timeout = if self.is_healthy() { self.appender.timeout() } else { RECOVERY_TIMEOUT };
        self.writer.ask(Task::Flush, timeout);
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        self.close();
    }
}

fn hint(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room for it",
        ResourceBusy => {
            "stop that gate, or give this one a log of its own with --set audit.path=FILE, and put \
             FILE in the state directory so that reports include it"
        }
        TimedOut | BrokenPipe => "check the program that reads it",
        WouldBlock => "check the disk",
        _ => "set audit.path to a log file that the gate may write",
    }
}
