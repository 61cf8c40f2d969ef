//! The thread that syncs a log file and deletes old ones. Either can take seconds on a busy disk,
//! and the writer must go on meanwhile.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::time::Instant;

use super::appender::Appender;
use super::tail;
use crate::audit::files;
use crate::config;

/// The interval is a little under a second, so that a sync starts in every second.
const SYNC_INTERVAL: Duration = Duration::from_millis(900);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// With this many rotated files still to be synced, the writer waits.
const MAX_UNSYNCED_FILES: usize = 64;

pub struct Syncer {
    new_files: SyncSender<Arc<File>>,
    thread: JoinHandle<()>,
}

impl Syncer {
    pub fn spawn(
        mut file: Arc<File>,
        path: PathBuf,
        appender: Arc<Appender>,
        settings: Arc<ArcSwap<config::Audit>>,
    ) -> io::Result<Self> {
        let (new_files, inbox) = mpsc::sync_channel(MAX_UNSYNCED_FILES);
        let run = move || {
            let mut synced = None;
            let mut next_prune = Instant::now();
            loop {
                let began = Instant::now();
                let head = Some(appender.written_head());
                if head != synced || !appender.is_healthy() {
                    appender.on_sync(file.sync_data());
                    synced = head;
                }
                if let Some(keep) = settings.load().keep.filter(|_| began >= next_prune) {
                    next_prune = began + PRUNE_INTERVAL;
                    if let Err(error) = prune(&path, keep) {
                        tracing::warn!(
                            "cannot delete the files of the audit log {} that are older than \
                             audit.keep: {error}",
                            path.display()
                        );
                    }
                }
                match inbox.recv_timeout(SYNC_INTERVAL.saturating_sub(began.elapsed())) {
                    Ok(new) => {
                        if let Err(error) = file.sync_data().and_then(|()| sync_directory(&path)) {
                            let path = path.display();
                            tracing::warn!(
                                "cannot sync the audit log {path} after its rotation: {error}"
                            );
                        }
                        file = new;
                        synced = None;
                        next_prune = began;
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            if let Err(cause) = file.sync_data() {
                tracing::error!("{}", appender.error(cause));
            } else if let Err(error) = tail::save_head(&file, &path, appender.written_head()) {
                tracing::warn!("cannot write {}: {error}", files::head_path(&path).display());
            }
        };
        Ok(Self { new_files, thread: thread::Builder::new().name("audit-sync".into()).spawn(run)? })
    }

    /// Has the old file synced for the last time, and `file` from then on.
    pub fn switch_to(&self, file: Arc<File>) {
        let _ = self.new_files.send(file);
    }

    /// Blocks until everything is synced, and the chain's head is saved.
    pub fn finish(self) {
        drop(self.new_files);
        let _ = self.thread.join();
    }
}

fn sync_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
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
