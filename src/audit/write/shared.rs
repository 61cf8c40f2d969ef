//! What the requests' threads and the flusher thread share.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex};

use super::appender::Appender;
use crate::config;

pub struct Shared {
    pub path: PathBuf,
    pub settings: ArcSwap<config::Audit>,
    pub appender: Mutex<Appender>,
    /// Notified after each attempt to write to a pipe.
    pub pipe_progress: Condvar,
}

/// A request to the flusher thread, with the channel for its reply.
pub enum FlusherCommand {
    Reopen(SyncSender<io::Result<()>>),
    /// The channel closes when the thread is done.
    Close(SyncSender<()>),
}

/// The log cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the audit log {}: {cause}; {}", path.display(), hint(cause))]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

impl Shared {
    pub fn error(&self, cause: io::Error) -> Error {
        Error::new(&self.path, cause)
    }

    /// Tells the service log, outside the lock and once, when writing fails or recovers.
    pub fn report_health(&self, was_failing: &mut bool) {
        let error = self.appender.lock().error();
        match (std::mem::replace(was_failing, error.is_some()), error) {
            (false, Some(cause)) => tracing::error!("refusing all requests: {}", self.error(cause)),
            (true, None) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
    }
}

impl Error {
    pub(super) fn new(path: &Path, cause: io::Error) -> Self {
        Self { path: path.into(), cause }
    }
}

fn hint(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room for it",
        ResourceBusy => "stop that gate, or give this one its own audit.path or state directory",
        TimedOut | BrokenPipe => "check the program that reads it",
        _ => "set audit.path to a log file that the gate may write",
    }
}
