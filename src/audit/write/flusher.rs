//! The flusher thread of a regular file. It writes the records that no decision has taken along,
//! and syncs, rotates and prunes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::resume::{self, Tail};
use super::shared::{FlusherCommand, Shared};
use super::sink::Sink;
use crate::audit::files;
use crate::audit::link::Head;

const TICK: Duration = Duration::from_millis(20);
/// How often to check whether logrotate has moved or truncated the file.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// Enough under a second that a sync starts in every second.
const SYNC_INTERVAL: Duration = Duration::from_millis(900);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// How long to wait after a rotation has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Flusher {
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

impl Flusher {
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

    pub fn run(mut self, commands: &Receiver<FlusherCommand>) {
        loop {
            match commands.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => self.tick(),
                Ok(FlusherCommand::Reopen(reply)) => drop(reply.send(self.follow_logrotate())),
                Ok(FlusherCommand::Close(_done)) => return self.close(),
                Err(RecvTimeoutError::Disconnected) => return self.close(),
            }
        }
    }

    fn tick(&mut self) {
        if self.retry.is_due()
            && let Err(error) = self.rotate_and_prune()
        {
            tracing::warn!("cannot rotate the audit log {}: {error}", self.shared.path.display());
            self.retry.set(RETRY_INTERVAL);
        }
        self.flush();
        if self.syncing.as_ref().is_none_or(JoinHandle::is_finished)
            && self.sync.fires(SYNC_INTERVAL)
        {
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
            let _ = resume::save_head(path, head);
        }
    }

    fn flush(&mut self) {
        self.shared.appender.lock().flush();
        self.shared.report_health(&mut self.was_failing);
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
            let synced = sink.file.sync_data();
            shared.appender.lock().on_sync(synced);
        };
        match thread::Builder::new().name("audit-sync".into()).spawn(sync.clone()) {
            Ok(thread) => self.syncing = Some(thread),
            Err(_) => sync(),
        }
    }

    fn rotate_and_prune(&mut self) -> io::Result<()> {
        let settings = self.shared.settings.load_full();
        let (sink, size) = {
            let appender = self.shared.appender.lock();
            (appender.sink(), appender.size())
        };
        let Some(path) = &sink.path else { return Ok(()) };
        let is_full = size >= settings.rotate_size;
        if is_full || self.watch.fires(WATCH_INTERVAL) {
            self.follow_logrotate()?;
        }
        if is_full && self.shared.appender.lock().size() >= size {
            let seq = self.shared.appender.lock().written_head().seq;
            fs::rename(path, files::rotated_name(path, Timestamp::now(), seq))?;
            self.reopen(&sink, path)?;
        }
        match settings.keep {
            Some(keep) if self.prune.fires(PRUNE_INTERVAL) => prune(path, keep),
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
            appender.flush();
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
