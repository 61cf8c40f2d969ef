//! The one writer of a log.
//!
//! A request's thread formats its record, then takes the lock to link it into the chain and, for
//! a decision, to write it. Whatever may be slow (syncing, rotating, pruning) is left to the
//! [`keeper`] thread, which does it outside the lock.

mod appender;
mod fields;
mod keeper;
mod resume;
mod sink;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::task::Poll;
use std::thread::{self, JoinHandle};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use self::appender::{Appender, Linked};
use self::keeper::{Keeper, Order};
use self::sink::Sink;
use super::link::RELEASE;
use super::{Decision, Fetch, Id, Lifecycle, Response, Retry, RetryCancelled, Running, Verdict};
use crate::config;
use crate::digest::Sha256;

/// An open audit log.
pub struct AuditLog {
    shared: Arc<Shared>,
    next_id: AtomicU64,
    observers: Vec<Arc<dyn Observer>>,
    orders: SyncSender<Order>,
    keeper: Mutex<Option<JoinHandle<()>>>,
}

/// A decision that awaits its commit. If it is dropped instead, its request cannot leave, and the
/// log says so.
struct Staged<'a> {
    log: &'a AuditLog,
    line: Option<io::Result<Linked>>,
    /// The request that would leave, and which attempt at it this is.
    unsent: Option<(Id, u32)>,
}

/// Sees records as they are logged, on the request's own thread.
pub trait Observer: Send + Sync {
    /// An allow that could not be written is not shown, because its request was not sent.
    fn decision(&self, decision: &Decision);
    fn response(&self, response: &Response);
    fn fetch(&self, fetch: &Fetch);
}

/// The log cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the audit log {}: {cause}; {}", path.display(), mend(cause))]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

struct Shared {
    path: PathBuf,
    settings: ArcSwap<config::Audit>,
    appender: Mutex<Appender>,
}

impl AuditLog {
    /// Opens the log at `path` (`-` is stdout) and carries its chain on.
    pub fn open(path: &Path, settings: &config::Audit) -> Result<Self, Error> {
        Self::start(path, settings).map_err(|cause| Error { path: path.into(), cause })
    }

    pub fn observe(&mut self, observer: Arc<dyn Observer>) {
        self.observers.push(observer);
    }

    /// Counts up from a random point in 2^64, so that runs and gates do not meet.
    pub fn next_id(&self) -> Id {
        Id(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// Succeeds only once the kernel has the line. Decisions that are ready together share a write.
    pub async fn decision(&self, decision: &Decision<'_>) -> Result<(), Error> {
        let staged = self.stage("decision", decision, decision, 1);
        let_others_run().await;
        let written = staged.commit((!decision.is_refused()).then_some(decision.id));
        if written.is_ok() || (decision.verdict == Verdict::Deny && !decision.is_forwarded()) {
            self.observers.iter().for_each(|observer| observer.decision(decision));
        }
        written
    }

    /// Records a decision whose request is refused whether or not that can be written.
    pub fn refusal(&self, decision: &Decision) {
        // The log reports its own errors.
        let _ = self.stage("decision", decision, decision, 1).commit(None);
        self.observers.iter().for_each(|observer| observer.decision(decision));
    }

    /// Succeeds only once the kernel has the line. Otherwise the attempt must not be sent.
    pub async fn retry(&self, retry: &Retry<'_>) -> Result<(), Error> {
        self.stage("retry", retry, &retry.decision, retry.attempt).commit(None)
    }

    /// The line rides along with the next write.
    pub fn response(&self, response: &Response) {
        fields::with_buffer(|body| {
            fields::encode(body, "response", response);
            self.shared.appender.lock().queue(body);
        });
        self.observers.iter().for_each(|observer| observer.response(response));
    }

    /// The line rides along with the next write.
    pub fn fetch(&self, fetch: &Fetch) {
        fields::with_buffer(|body| {
            fields::encode(body, fetch.event(), fetch);
            self.shared.appender.lock().queue(body);
        });
        self.observers.iter().for_each(|observer| observer.fetch(fetch));
    }

    /// A line that cannot be written now is kept for when it can.
    pub fn lifecycle(&self, event: Lifecycle, config_sha256: &Sha256) -> Result<(), Error> {
        let mut appender = self.shared.appender.lock();
        appender
            .queue(&fields::encoded(event.as_str(), &Running { version: RELEASE, config_sha256 }));
        appender.flush().map_err(|cause| self.shared.error(cause))
    }

    /// Applies new settings for rotation and retention.
    pub fn reconfigure(&self, settings: &config::Audit) {
        self.shared.settings.store(Arc::new(settings.clone()));
    }

    /// Reopens the file if it was moved away or truncated, as by logrotate.
    pub fn reopen(&self) -> Result<(), Error> {
        let (reply, outcome) = mpsc::sync_channel(1);
        // Both fail only after `close`, when there is nothing to reopen.
        let _ = self.orders.send(Order::Reopen(reply));
        outcome.recv().unwrap_or(Ok(())).map_err(|cause| self.shared.error(cause))
    }

    /// Writes and syncs what is left, and gives the chain's head to the service log.
    pub fn close(&self) {
        if let Some(keeper) = self.keeper.lock().take() {
            let _ = self.orders.send(Order::Close);
            let _ = keeper.join();
        }
    }

    /// False from a failed write until one succeeds, which is tried with or without traffic.
    pub fn is_healthy(&self) -> bool {
        self.shared.appender.lock().fault().is_none()
    }

    fn stage(
        &self,
        event: &str,
        record: &impl serde::Serialize,
        decision: &Decision,
        attempt: u32,
    ) -> Staged<'_> {
        let line = fields::with_buffer(|body| {
            fields::encode(body, event, record);
            self.shared.appender.lock().stage(decision.id, body)
        });
        let unsent = decision.is_forwarded().then_some((decision.id, attempt));
        Staged { log: self, line: Some(line), unsent }
    }

    fn start(path: &Path, settings: &config::Audit) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            path: path.into(),
            settings: ArcSwap::from_pointee(settings.clone()),
            appender: Mutex::new(Appender::new(Sink::open(path)?)?),
        });
        let (orders, inbox) = mpsc::sync_channel(1);
        let keeper = Keeper::new(Arc::clone(&shared));
        let keeper =
            thread::Builder::new().name("audit".into()).spawn(move || keeper.run(&inbox))?;
        Ok(Self {
            shared,
            next_id: AtomicU64::new(RandomState::new().hash_one(std::process::id())),
            observers: Vec::new(),
            orders,
            keeper: Mutex::new(Some(keeper)),
        })
    }
}

impl Staged<'_> {
    fn commit(mut self, allowed: Option<Id>) -> Result<(), Error> {
        let line = self.line.take().expect("only this and the drop take it");
        let why = "not sent: the audit log could not be written";
        let unsent = || self.unsent.map(|attempt| never_sent(attempt, why));
        let shared = &self.log.shared;
        let written = line.and_then(|line| shared.appender.lock().commit(line, allowed, unsent));
        written.map_err(|cause| shared.error(cause))
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let (Some(Ok(_)), Some(attempt)) = (&self.line, self.unsent) {
            self.log
                .shared
                .appender
                .lock()
                .queue(&never_sent(attempt, "not sent: the client hung up"));
        }
    }
}

impl Drop for AuditLog {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn error(&self, cause: io::Error) -> Error {
        Error { path: self.path.clone(), cause }
    }
}

/// The record that says that an attempt which is on record did not leave.
fn never_sent((id, attempt): (Id, u32), why: &str) -> Vec<u8> {
    match attempt {
        1 => {
            fields::encoded("response", &Response { error: Some(why.into()), ..Response::new(id) })
        }
        _ => fields::encoded("retry_cancelled", &RetryCancelled { id, attempt, error: why.into() }),
    }
}

/// Goes to the back of the run queue. Unlike `yield_now`, it does not wait for the next I/O poll.
async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

fn mend(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room for it",
        ResourceBusy => "stop that gate, or give this one its own audit.path or state directory",
        TimedOut | BrokenPipe => "check the program that reads it",
        _ => "set audit.path to a log file that the gate may write",
    }
}
