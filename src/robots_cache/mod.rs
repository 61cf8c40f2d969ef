//! What each origin's robots.txt says, fetched once per lifetime however many ask. tdmrep.json is
//! cached the same way.

mod context;
mod cookies;
mod deadline;
mod entry;
mod error;
mod fetch;
mod load;
mod redirect;
mod reply;
mod single_flight;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use parking_lot::Mutex;
use quick_cache::{OptionsBuilder, Weighter};
use tokio::task::spawn_blocking;

pub use self::context::FetchContext;
pub use self::entry::Entry;
use self::entry::ParsedFiles;
pub use self::error::Error;
use self::single_flight::{Role, SingleFlight};
use crate::audit::{AuditLog, CacheUse};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::policy::entry::Key;
use crate::store::{self, ClearMark, Store};
use crate::target::Origin;

/// Few enough that the largest file fits into one shard's share of the default size.
const SHARDS: usize = 16;
const TYPICAL_ENTRY: u64 = 2048;

pub struct RobotsCache {
    entries: quick_cache::sync::Cache<Key, Arc<Entry>, ByHeapSize, ahash::RandomState>,
    files: ParsedFiles,
    flights: SingleFlight<Result<Found, Error>>,
    store_reads: SingleFlight<Option<Arc<Entry>>>,
    backing: Option<Backing>,
    /// Counts the clears that have been applied to `entries`.
    clears: AtomicU64,
    clear_mark: Mutex<ClearMark>,
}

/// What a running gate has beyond memory. A one-off check has none of it.
pub struct Backing {
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub fleet: Option<Arc<Fleet>>,
}

/// An entry, and how a request came by it.
pub type Found = (Arc<Entry>, CacheUse);

impl RobotsCache {
    pub fn new(settings: &Settings, backing: Option<Backing>) -> Self {
        let size = settings.robots.cache_size;
        let options = OptionsBuilder::new()
            .shards(SHARDS)
            .weight_capacity(size)
            .estimated_items_capacity((size / TYPICAL_ENTRY).max(1) as usize)
            .build()
            .expect("both capacities are given");
        let mark = backing.as_ref().map(|backing| backing.store.mark_at_open());
        Self {
            entries: quick_cache::sync::Cache::with_options(
                options,
                ByHeapSize,
                Default::default(),
                Default::default(),
            ),
            files: ParsedFiles::default(),
            flights: SingleFlight::new(settings.limits.robots_fetches),
            store_reads: SingleFlight::new(settings.limits.robots_fetches),
            backing,
            clears: AtomicU64::new(0),
            clear_mark: Mutex::new(mark.unwrap_or_default()),
        }
    }

    /// Gives a fresh entry if there is one in memory.
    pub fn get_in_memory(&self, key: &Key, context: &FetchContext) -> Option<Found> {
        let entry = self.entries.get(key)?;
        (entry.saved.load(Relaxed) && context.can_use(&entry)).then(|| found(entry, CacheUse::Hit))
    }

    /// Gives a fresh entry if the store has one that memory lacks. In a fleet, only
    /// [`RobotsCache::get`] can tell whether it still holds.
    pub async fn get_stored(self: &Arc<Self>, key: &Key, context: &FetchContext) -> Option<Found> {
        if self.backing.as_ref()?.fleet.is_some() || self.entries.contains_key(key) {
            return self.get_in_memory(key, context);
        }
        let restore = || {
            let (cache, key) = (self.clone(), key.clone());
            async move { cache.restore(&key).await }
        };
        let entry = self.store_reads.join_or_spawn(key, restore).await.ok()?.0?;
        context.can_use(&entry).then(|| found(entry, CacheUse::Hit))
    }

    /// Gives a fresh entry, waiting for the one fetch if there is none.
    pub async fn get(self: &Arc<Self>, key: &Key, context: &FetchContext) -> Result<Found, Error> {
        if let Some(found) = self.get_in_memory(key, context) {
            return Ok(found);
        }
        let load = || {
            let (cache, key, context) = (self.clone(), key.clone(), context.clone());
            async move { cache.load(&key, &context).await }
        };
        loop {
            let (loaded, role) = self.flights.join_or_spawn(key, load).await?;
            match (loaded?, role) {
                ((entry, _), Role::Follower)
                    if entry.record.should_refetch_for(context.token()) => {}
                ((entry, CacheUse::Fetched), Role::Follower) => {
                    return Ok(found(entry, CacheUse::Joined));
                }
                ((entry, how), _) => return Ok(found(entry, how)),
            }
        }
    }

    /// Notes for the crawl manifest that `agents` asked about `origin`.
    pub fn note_agents(&self, origin: &Origin, entry: &Entry, agents: &Arc<[String]>) {
        if let Some(backing) = &self.backing
            && entry.insert_agents(agents)
        {
            backing.store.note_agents(origin, agents);
        }
    }

    /// Applies the `cache clear` commands that the store has seen since the last call.
    pub async fn follow_clears(self: &Arc<Self>) -> Result<(), store::Error> {
        let Some(backing) = &self.backing else { return Ok(()) };
        let mark = *self.clear_mark.lock();
        let (mark, cleared) = backing.store.clears_since(mark).await?;
        *self.clear_mark.lock() = mark;
        self.evict(cleared).await;
        Ok(())
    }

    /// Drops the entries of these origins from memory. None stands for all origins.
    pub async fn evict(self: &Arc<Self>, origins: Vec<Option<Origin>>) {
        if origins.is_empty() {
            return;
        }
        let (cache, origins) = (self.clone(), origins.into_iter().collect::<Option<HashSet<_>>>());
        cache.clears.fetch_add(1, SeqCst);
        // It visits every entry.
        let _ = spawn_blocking(move || {
            cache.entries.retain(|key, entry| {
                let is_cleared =
                    origins.as_ref().is_none_or(|origins| origins.contains(&key.origin));
                if is_cleared {
                    entry.supersede();
                }
                !is_cleared
            });
        })
        .await;
    }

    pub fn sweep(&self) {
        self.files.sweep();
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The bytes that count against `cache_size`.
    pub fn size(&self) -> u64 {
        self.entries.weight()
    }
}

fn found(entry: Arc<Entry>, how: CacheUse) -> Found {
    let how = if entry.record.is_stale() { CacheUse::Stale } else { how };
    (entry, how)
}

#[derive(Clone)]
struct ByHeapSize;

impl Weighter<Key, Arc<Entry>> for ByHeapSize {
    fn weight(&self, _: &Key, entry: &Arc<Entry>) -> u64 {
        entry.weight() as u64
    }
}
