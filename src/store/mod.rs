//! What outlives a restart: cache entries, the files that decisions cite, and each host's pace.
//!
//! The store is one SQLite database, which any number of gates and commands use at once. A gate
//! holds a [`Store`], whose calls are jobs for a thread of its own (`worker.rs`), so that no request
//! blocks on SQLite. The thread answers reads at once, and commits writes in batches
//! (`write_queue.rs`). A command uses a [`Reader`] or [`clear`] instead, with no thread.
//!
//! A gate that is suspended keeps whatever lock it had. The others then write to a directory of
//! files (`spool.rs`), which every read consults too (`tables.rs`). `claims.rs` decides which of the
//! gates fetches a file that the store lacks.

mod claims;
mod clears;
mod database;
mod entries;
mod error;
mod job;
mod paces;
mod prune;
mod reader;
mod spool;
mod sql;
mod tables;
#[cfg(test)]
mod tests;
mod worker;
mod write_queue;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

pub use self::claims::{Claim, Claims};
pub use self::clears::{ClearMark, clear};
use self::database::Database;
pub use self::entries::{MAX_AGENT_LISTS, Put};
pub use self::error::Error;
pub use self::paces::{PaceFields, PaceRow, PaceUpdate, WWW_FIELDS};
pub use self::prune::Retention;
pub use self::reader::{Listing, Reader, is_in};
use self::spool::Spool;
use self::tables::Tables;
use self::worker::Worker;
use crate::policy::entry::{Key, Record};
use crate::target::Origin;

/// How often a gate asks what has been cleared.
pub const CLEAR_POLL: Duration = Duration::from_millis(200);

/// A handle on the thread that owns the connection.
#[derive(Clone)]
pub struct Store {
    worker: Arc<Worker>,
    claims: Arc<Claims>,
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
        let claims = Arc::new(Claims::open(state_dir)?);
        let worker = Arc::new(Worker::start(database, Spool::new(state_dir))?);
        Ok(Self { worker, claims, mark_at_open })
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Reads an entry, but leaves out its file if that has more than `max_file` bytes.
    pub async fn get(&self, key: &Key, max_file: usize) -> Result<Stored, Error> {
        let key = key.clone();
        self.worker
            .read(move |tables| {
                Ok(Stored { entry: tables.entry(&key, max_file)?, mark: tables.latest_clear()? })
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
            self.worker.write(move |tables| tables.put_entry(&key, &record, file.as_deref(), mark));
        put.await?.ok_or(Error::FileNotHeld)
    }

    /// Why the store cannot be written at present. Reads go on meanwhile. The store is tested
    /// every second, so the answer is current without any traffic.
    pub fn write_error(&self) -> Option<Error> {
        self.worker.status().error
    }

    /// Set while another process has kept the database locked for over a second. Writes go on.
    pub fn lasting_lock(&self) -> Option<Error> {
        self.worker.status().lasting_lock
    }

    pub fn mark_at_open(&self) -> ClearMark {
        self.mark_at_open
    }

    /// The origins cleared after `mark`, with `None` for all, and the mark to ask with next.
    pub async fn clears_since(
        &self,
        mark: ClearMark,
    ) -> Result<(ClearMark, Vec<Option<Origin>>), Error> {
        self.worker.read(move |tables| clears::since(tables.db(), mark)).await
    }

    /// Notes for the manifest that this agent list asked, without making the caller wait.
    pub fn note_agents(&self, origin: &Origin, agents: &[String]) {
        if agents.iter().map(String::len).sum::<usize>() <= entries::MAX_AGENT_LIST_SIZE {
            let (origin, agents) = (origin.clone(), agents.to_vec());
            self.worker.note(move |tables| tables.add_agents(&origin, &agents));
        }
    }

    /// The pace of a host or group, which has no fields if the store does not know it.
    pub async fn pace(&self, name: String) -> Result<PaceFields, Error> {
        self.worker.unless_stalled(self.worker.read(move |tables| tables.pace(&name))).await?
    }

    /// Some of the hosts that are in a back-off, each with its pace.
    pub async fn backoffs(&self) -> Result<Vec<(String, PaceFields)>, Error> {
        self.worker.read(|tables| tables.backoffs()).await
    }

    /// One step of a walk, by name, over every pace that may have counters. The last step is empty.
    pub async fn paces_after(&self, name: String) -> Result<Vec<(String, PaceFields)>, Error> {
        self.worker.read(move |tables| tables.paces_after(&name)).await
    }

    /// Saves a pace within moments, without making the caller wait.
    pub fn note_pace(&self, update: impl PaceUpdate) {
        self.worker.note(move |tables| tables.update_pace(&update));
    }

    /// Returns once the paces are committed. Many are saved in steps, so that other gates can write
    /// in between.
    pub async fn save_paces(&self, updates: Vec<impl PaceUpdate>) -> Result<(), Error> {
        let mut updates = updates.into_iter();
        loop {
            let step = Vec::from_iter(updates.by_ref().take(write_queue::MAX_BATCH));
            let saving = self
                .worker
                .write(move |tables| step.iter().try_for_each(|it| tables.update_pace(it)));
            self.worker.unless_stalled(saving).await??;
            if updates.as_slice().is_empty() {
                return Ok(());
            }
        }
    }

    /// Deletes expired rows, and the files that `retention` lets go. The work is done in small
    /// steps, between which other calls are served. What a lock prevents is left for the next time.
    pub async fn prune(&self, retention: Retention, now: Timestamp) -> Result<(), Error> {
        for sweep in prune::sweeps(retention, now) {
            let mut after = 0;
            while let Some(step) =
                self.worker.read(move |tables| sweep.next_step(tables.db(), after)).await?
            {
                after = step.last;
                if step.has_dead_rows {
                    let delete = move |tables: &Tables| match tables.is_spooling() {
                        true => Ok(()),
                        false => sweep.delete(tables.db(), step),
                    };
                    self.worker.write(delete).await?;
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
