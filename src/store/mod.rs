//! What outlives a restart: cache entries, the files that decisions cite, and each host's pace.
//!
//! The store is one SQLite database, which any number of gates and commands use at once. A gate
//! holds a [`Store`], whose calls are jobs for a thread of its own (`worker.rs`), so that no request
//! blocks on SQLite. The thread answers reads at once, and commits writes in batches
//! (`write_queue.rs`). A command uses a [`Reader`] or [`clear`] instead, with no thread.

mod clears;
mod database;
mod entries;
mod error;
mod job;
mod paces;
mod prune;
mod reader;
mod sql;
#[cfg(test)]
mod tests;
mod worker;
mod write_queue;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

pub use self::clears::{ClearMark, clear};
use self::database::Database;
pub use self::entries::Put;
pub use self::error::Error;
pub use self::paces::{PaceFields, PaceRow, PaceUpdate};
pub use self::reader::{Listing, Reader, is_in};
use self::worker::Worker;
use crate::policy::entry::{Key, Record};
use crate::target::Origin;

/// How often a gate asks what has been cleared.
pub const CLEAR_POLL: Duration = Duration::from_millis(200);

/// A handle on the thread that owns the connection.
#[derive(Clone)]
pub struct Store {
    worker: Arc<Worker>,
    mark_at_open: ClearMark,
}

#[derive(Debug)]
pub struct Stored {
    /// The record, and the file that it cites.
    pub entry: Option<(Record, Option<Bytes>)>,
    /// The latest clear when the entry was read, for the `put` that follows a fetch.
    pub mark: ClearMark,
}

impl Store {
    /// Opens the store, making it if need be. A damaged store is set aside.
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        let mut database = Database::open(state_dir)?;
        let mark_at_open = database.read(clears::latest)?;
        Ok(Self { worker: Arc::new(Worker::start(database)?), mark_at_open })
    }

    /// Reads an entry, but leaves out its file if that has more than `max_file` bytes.
    pub async fn get(&self, key: &Key, max_file: usize) -> Result<Stored, Error> {
        let key = key.clone();
        self.worker
            .read(move |db| {
                Ok(Stored { entry: entries::get(db, &key, max_file)?, mark: clears::latest(db)? })
            })
            .await
    }

    /// Returns once the entry is committed. `file` is the one that the record cites, and may be left out only
    /// if the store holds it.
    pub async fn put(
        &self,
        key: &Key,
        record: &Record,
        file: Option<Bytes>,
        mark: ClearMark,
    ) -> Result<Put, Error> {
        let (key, record) = (key.clone(), record.clone());
        let put =
            self.worker.write(move |db| entries::put(db, &key, &record, file.as_deref(), mark));
        put.await?.ok_or(Error::FileNotHeld)
    }

    /// Why the store cannot be written at present. Reads go on meanwhile. The store is tested
    /// every second, so the answer is current without any traffic.
    pub fn write_error(&self) -> Option<Error> {
        self.worker.write_error()
    }

    pub fn mark_at_open(&self) -> ClearMark {
        self.mark_at_open
    }

    /// The origins cleared after `mark`, with `None` for all, and the mark to ask with next.
    pub async fn clears_since(
        &self,
        mark: ClearMark,
    ) -> Result<(ClearMark, Vec<Option<Origin>>), Error> {
        self.worker.read(move |db| clears::since(db, mark)).await
    }

    /// Notes for the manifest that this agent list asked, without making the caller wait.
    pub fn note_agents(&self, origin: &Origin, agents: &[String]) {
        if agents.iter().map(String::len).sum::<usize>() <= entries::MAX_AGENT_LIST_SIZE {
            let (origin, agents) = (origin.clone(), agents.to_vec());
            self.worker.note(move |db| entries::add_agents(db, &origin, &agents));
        }
    }

    /// The pace of a host or group, which has no fields if the store does not know it.
    pub async fn pace(&self, name: String) -> Result<PaceFields, Error> {
        self.worker.unless_stalled(self.worker.read(move |db| paces::get(db, &name))).await?
    }

    /// Some of the hosts that are in a back-off, each with its pace.
    pub async fn backoffs(&self) -> Result<Vec<(String, PaceFields)>, Error> {
        self.worker.read(|db| paces::backoffs(db, Timestamp::now())).await
    }

    /// Saves a pace within moments, without making the caller wait.
    pub fn note_pace(&self, update: impl PaceUpdate) {
        self.worker.note(move |db| paces::update(db, &update));
    }

    /// Returns once the paces are committed.
    pub async fn save_paces(&self, updates: Vec<impl PaceUpdate>) -> Result<(), Error> {
        let saving =
            self.worker.write(move |db| updates.iter().try_for_each(|it| paces::update(db, it)));
        self.worker.unless_stalled(saving).await?
    }

    /// Deletes expired rows, and files unused for longer than `keep`. The work is done in small
    /// steps, between which other calls are served.
    pub async fn prune(&self, keep: Option<Duration>, now: Timestamp) -> Result<(), Error> {
        for sweep in prune::sweeps(keep, now) {
            let mut after = 0;
            while let Some(step) = self.worker.read(move |db| sweep.next_step(db, after)).await? {
                after = step.last;
                if step.has_dead_rows {
                    self.worker.write(move |db| sweep.delete(db, step)).await?;
                }
            }
        }
        Ok(())
    }

    /// Commits what is queued and syncs it to the disk. Later calls fail, on every handle. A
    /// disk that has stalled is not waited for.
    pub async fn close(&self) {
        self.worker.close().await;
    }
}
