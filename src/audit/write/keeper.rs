//! The thread that flushes stragglers, syncs, rotates and prunes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::resume::Tail;
use super::sink::Sink;
use super::{Shared, resume};
use crate::audit::files;
use crate::audit::link::Head;

const TICK: Duration = Duration::from_millis(20);
/// How often to look for the work of logrotate.
const WATCH: Duration = Duration::from_millis(200);
/// Short of a second by enough that a sync starts in every second.
const SYNC: Duration = Duration::from_millis(900);
const PRUNE: Duration = Duration::from_secs(60);
/// How long a rotation that failed is left before the next try.
const RETRY: Duration = Duration::from_secs(5);

pub enum Order {
    Reopen(SyncSender<io::Result<()>>),
    Close,
}

pub struct Keeper {
    shared: Arc<Shared>,
    watch: Timer,
    sync: Timer,
    prune: Timer,
    retry: Timer,
    /// The last line that a sync was started for.
    synced: Head,
    /// A sync can take seconds on a busy disk, and lines must still go out meanwhile.
    syncing: Option<JoinHandle<()>>,
    was_failing: bool,
}

impl Keeper {
    pub fn new(shared: Arc<Shared>) -> Self {
        let due = Timer(Instant::now());
        Self {
            shared,
            watch: due,
            sync: due,
            prune: due,
            retry: due,
            synced: Head::default(),
            syncing: None,
            was_failing: false,
        }
    }

    pub fn run(mut self, orders: &Receiver<Order>) {
        loop {
            match orders.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => self.tick(),
                Ok(Order::Reopen(reply)) => drop(reply.send(self.follow_logrotate())),
                Ok(Order::Close) | Err(RecvTimeoutError::Disconnected) => return self.close(),
            }
        }
    }

    fn tick(&mut self) {
        if self.retry.is_due()
            && let Err(error) = self.tend_files()
        {
            tracing::warn!("cannot rotate the audit log {}: {error}", self.shared.path.display());
            self.retry.set(RETRY);
        }
        self.flush();
        if self.syncing.as_ref().is_none_or(JoinHandle::is_finished) && self.sync.fires(SYNC) {
            self.start_sync();
        }
    }

    fn close(mut self) {
        if let Err(error) = self.follow_logrotate() {
            tracing::warn!("cannot reopen the audit log {}: {error}", self.shared.path.display());
        }
        self.flush();
        let _ = self.syncing.take().map(JoinHandle::join);
        let (sink, head) = {
            let appender = self.shared.appender.lock();
            (appender.sink(), appender.written_head())
        };
        if let Some(path) = &sink.path {
            if let Err(cause) = sink.file.sync_data() {
                tracing::error!("{}", self.shared.error(cause));
            }
            // Only a log that is moved away before the next start needs it.
            let _ = resume::leave_bookmark(path, head);
        }
        tracing::info!(%head, "audit log closed");
    }

    /// Also tells the service log, outside the lock and once, when writing fails or recovers.
    fn flush(&mut self) {
        let mut appender = self.shared.appender.lock();
        let fault = appender.flush().err().or_else(|| appender.fault());
        drop(appender);
        match (std::mem::replace(&mut self.was_failing, fault.is_some()), fault) {
            (false, Some(cause)) => {
                tracing::error!("refusing all requests: {}", self.shared.error(cause));
            }
            (true, None) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
    }

    fn start_sync(&mut self) {
        let appender = self.shared.appender.lock();
        let (sink, head) = (appender.sink(), appender.written_head());
        drop(appender);
        if sink.path.is_none() || (head == self.synced && !self.was_failing) {
            return;
        }
        self.synced = head;
        let shared = Arc::clone(&self.shared);
        let sync = move || {
            let outcome = sink.file.sync_data();
            shared.appender.lock().note_sync(outcome);
        };
        match thread::Builder::new().name("audit-sync".into()).spawn(sync.clone()) {
            Ok(thread) => self.syncing = Some(thread),
            Err(_) => sync(),
        }
    }

    fn tend_files(&mut self) -> io::Result<()> {
        let settings = self.shared.settings.load_full();
        let (sink, size) = {
            let appender = self.shared.appender.lock();
            (appender.sink(), appender.size())
        };
        let Some(path) = &sink.path else { return Ok(()) };
        let is_full = size >= settings.rotate_size;
        if is_full || self.watch.fires(WATCH) {
            self.follow_logrotate()?;
        }
        if is_full && self.shared.appender.lock().size() >= size {
            let seq = self.shared.appender.lock().written_head().seq;
            fs::rename(path, files::rotated_name(path, Timestamp::now(), seq))?;
            self.reopen(&sink, path)?;
        }
        match settings.keep {
            Some(keep) if self.prune.fires(PRUNE) => prune(path, keep),
            _ => Ok(()),
        }
    }

    fn follow_logrotate(&mut self) -> io::Result<()> {
        let sink = self.shared.appender.lock().sink();
        let Some(path) = &sink.path else { return Ok(()) };
        if sink.was_moved()? {
            return self.reopen(&sink, path);
        }
        let mut appender = self.shared.appender.lock();
        if appender.was_truncated()? {
            let _ = appender.flush();
            let head = appender.written_head();
            drop(appender);
            tracing::info!(%head, "audit log truncated");
        }
        Ok(())
    }

    fn reopen(&mut self, old: &Sink, path: &Path) -> io::Result<()> {
        let new = Sink::open_file(path).and_then(|new| {
            Tail::read(&new.file)?.end_line(&new.file)?;
            Ok(new)
        });
        // Lines that go to a renamed file are safe there, but those to a deleted one are lost.
        if new.is_err() && old.file.metadata()?.nlink() == 0 {
            self.shared.appender.lock().is_deleted = true;
        }
        let head = self.shared.appender.lock().switch_to(new?)?;
        self.flush();
        tracing::info!(%head, "audit log rotated");
        self.prune.set(Duration::ZERO);
        old.file.sync_data()?;
        path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }
}

#[derive(Clone, Copy)]
struct Timer(Instant);

impl Timer {
    fn is_due(self) -> bool {
        Instant::now() >= self.0
    }

    fn set(&mut self, wait: Duration) {
        self.0 = Instant::now() + wait;
    }

    fn fires(&mut self, period: Duration) -> bool {
        let is_due = self.is_due();
        if is_due {
            self.set(period);
        }
        is_due
    }
}

/// Deletes from the oldest on, and stops at the first file to keep, so the chain has no hole.
fn prune(path: &Path, keep: Duration) -> io::Result<()> {
    for file in files::rotated_by_gate(path)? {
        if !fs::metadata(&file)?.modified()?.elapsed().is_ok_and(|age| age > keep) {
            break;
        }
        fs::remove_file(&file)?;
        tracing::info!("deleted {}, which is older than audit.keep", file.display());
    }
    Ok(())
}
