//! The entries in memory: their bound, and their eviction by `cache clear`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use quick_cache::{OptionsBuilder, Weighter};
use tokio::task::spawn_blocking;

use super::entry::{Entry, ParsedFiles};
use super::error::Error;
use super::single_flight::SingleFlight;
use crate::audit::{AuditLog, CacheUse};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::policy::entry::Key;
use crate::store::{self, ClearMark, Store};
use crate::target::Origin;

const MAX_SHARDS: u64 = 16;
/// An entry that is larger than its shard is not kept, so each has room for the largest.
const MIN_SHARD_SIZE: u64 = 16 << 20;
const TYPICAL_ENTRY: u64 = 2048;
/// Loads that may wait for the store or the fleet at once. Further requests wait for those.
const MAX_LOOKUPS: usize = 4096;

pub struct RobotsCache {
    pub(super) entries: quick_cache::sync::Cache<Key, Arc<Entry>, ByHeapSize, ahash::RandomState>,
    pub(super) files: ParsedFiles,
    pub(super) flights: SingleFlight<Result<Found, Error>>,
    pub(super) store_reads: SingleFlight<Option<Arc<Entry>>>,
    pub(super) backing: Option<Backing>,
    /// Counts the clears that have been applied to `entries`.
    pub(super) clears: AtomicU64,
    pub(super) clear_mark: Mutex<ClearMark>,
}

/// What a running gate has beyond memory. A one-off check has none of it.
pub struct Backing {
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub fleet: Option<Arc<Fleet>>,
}

/// An entry, and how a request came by it.
pub type Found = (Arc<Entry>, CacheUse);

/// Whatever entitles a load to fetch. It is dropped as soon as the load has no more use for it.
pub type MaybePermit = Option<Box<dyn Send>>;

impl RobotsCache {
    pub fn new(settings: &Settings, backing: Option<Backing>) -> Self {
        let size = settings.robots.cache_size;
        // quick_cache would round the number up to a power of two.
        let shards = 1 << (size / MIN_SHARD_SIZE).clamp(1, MAX_SHARDS).ilog2();
        let options = OptionsBuilder::new()
            .shards(shards)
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
            // Each client may have one fetch past the limit, up to as many again.
            flights: SingleFlight::new(settings.limits.robots_fetches * 2 + MAX_LOOKUPS),
            store_reads: SingleFlight::new(MAX_LOOKUPS),
            backing,
            clears: AtomicU64::new(0),
            clear_mark: Mutex::new(mark.unwrap_or_default()),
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

#[derive(Clone)]
pub(super) struct ByHeapSize;

impl Weighter<Key, Arc<Entry>> for ByHeapSize {
    fn weight(&self, _: &Key, entry: &Arc<Entry>) -> u64 {
        entry.weight() as u64
    }
}
