//! This gate's own entries: in memory, within `cache_size`, and in the store.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ahash::RandomState;
use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};
use tokio::task::spawn_blocking;

use super::alias::{self, Aliases};
use super::context::FetchContext;
use super::entry::{Entry, ParsedFiles};
use super::large_files::{Room, SMALL_FILE};
use super::load::load;
use super::pause::{PauseChannel, Pauses};
use crate::audit::{AuditLog, CacheUse};
use crate::config::Settings;
use crate::digest::Sha256;
use crate::fleet::{Fleet, Outage};
use crate::policy::entry::{Key, Record, Resource};
use crate::policy::site::Block;
use crate::single_flight::{Role, SingleFlight, WhenFull};
use crate::store::{self, ClearMark, Put, Store};
use crate::target::Origin;

const MAX_SHARDS: u64 = 16;
/// An entry that is larger than its shard is not kept, so each has room for the largest.
const MIN_SHARD_SIZE: u64 = 16 << 20;
const TYPICAL_ENTRY: u64 = 2048;
/// How many loads may wait for the store or the fleet at once. Further loads wait for a place.
const MAX_LOOKUPS: usize = 4096;
const MAX_VERIFIED_FAILURES: usize = 1024;

pub struct RobotsCache {
    entries: Cache<Key, Arc<Entry>, ByHeapSize, RandomState>,
    /// The failures of requests that verify certificates, where `entries` has a fresh entry that was
    /// fetched without verifying. Were they to replace that entry, the two kinds of client would each
    /// fetch again after every request of the other.
    verified_failures: Cache<Key, Arc<Entry>>,
    files: ParsedFiles,
    loads: SingleFlight<Key, Result<Found, Error>>,
    store_reads: SingleFlight<Key, Option<Arc<Entry>>>,
    pauses: Pauses,
    aliases: Aliases,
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

/// Whatever entitles a load to fetch. It is dropped as soon as the load has no more use for it.
pub type MaybePermit = Option<Box<dyn Send + Sync>>;

/// The gate's own failure to load a file. A site's failure is cached as an entry instead.
#[derive(Clone, Debug)]
pub enum Error {
    /// The file must be fetched, and the load was given no permit to fetch.
    NoPermit,
    /// An override has cut the fetch. Nothing is cached, so a lift needs no `cache clear`.
    Blocked(Block),
    /// The gate is out of descriptors, ports or room, or the fetch's task panicked.
    Internal(String),
    /// The file could not be committed, so no decision may cite it.
    Store(String),
    Fleet(Outage),
}

/// The last entry that this gate had for a key, fresh or not.
pub(super) struct LastEntry {
    pub entry: Option<Arc<Entry>>,
    /// The file that the store holds for the key, which can be read again.
    pub stored_file: Option<Sha256>,
    pub clears: ClearsSeen,
}

/// The clears that memory and the store had seen when a load began. A later clear voids the load.
#[derive(Clone, Copy)]
pub(super) struct ClearsSeen {
    in_memory: u64,
    in_store: ClearMark,
}

impl RobotsCache {
    pub fn new(settings: &Settings, backing: Option<Backing>) -> Self {
        let size = settings.robots.cache_size;
        // quick_cache would round the number of shards up to a power of two.
        let shards = 1 << (size / MIN_SHARD_SIZE).clamp(1, MAX_SHARDS).ilog2();
        let options = OptionsBuilder::new()
            .shards(shards)
            .weight_capacity(size)
            .estimated_items_capacity((size / TYPICAL_ENTRY).max(1) as usize)
            .build()
            .expect("both capacities are given");
        let mark = backing.as_ref().map(|backing| backing.store.mark_at_open());
        Self {
            entries: Cache::with_options(
                options,
                ByHeapSize,
                RandomState::new(),
                Default::default(),
            ),
            verified_failures: Cache::new(MAX_VERIFIED_FAILURES),
            files: ParsedFiles::default(),
            // Each client may have one fetch past the limit, up to as many again. Each fetch may
            // wait for the loads of its redirects, which must always find a place.
            loads: SingleFlight::new(
                settings.limits.robots_fetches * 2 * (1 + alias::MAX_DEPTH) + MAX_LOOKUPS,
                WhenFull::Wait,
            ),
            store_reads: SingleFlight::new(MAX_LOOKUPS, WhenFull::Wait),
            pauses: Pauses::default(),
            aliases: Aliases::default(),
            backing,
            clears: AtomicU64::new(0),
            clear_mark: Mutex::new(mark.unwrap_or_default()),
        }
    }

    /// Gives a fresh entry if there is one in memory.
    pub fn get_in_memory(&self, key: &Key, context: &FetchContext) -> Option<Found> {
        let serves = |entry: &Arc<Entry>| entry.is_saved() && context.can_use(entry);
        let entry = match self.entries.get(key)? {
            entry if serves(&entry) => entry,
            entry if context.trusts(&entry.record) => return None,
            _ => self.verified_failures.get(key).filter(serves)?,
        };
        tracing::debug!("{key} is in memory");
        Some(found(entry, CacheUse::Hit))
    }

    /// Gives a fresh entry if the store has one that memory lacks. In a fleet, only
    /// [`RobotsCache::get`] can tell whether a stored entry still holds.
    pub async fn get_stored(self: &Arc<Self>, key: &Key, context: &FetchContext) -> Option<Found> {
        if self.backing.as_ref()?.fleet.is_some() || self.entries.contains_key(key) {
            return self.get_in_memory(key, context);
        }
        let restore = || self.clone().restore(key.clone());
        let (entry, _) = self.store_reads.join_or_spawn(key, restore).await.ok()?;
        let entry = entry.filter(|entry| context.can_use(entry))?;
        tracing::debug!("{key} is in the store");
        Some(found(entry, CacheUse::Hit))
    }

    /// Gives the entry in memory however old it is, for an offline gate. Another gate may be online
    /// and replace it in the store, so after a second [`RobotsCache::get_newest`] must look again.
    pub fn get_newest_in_memory(&self, key: &Key, context: &FetchContext) -> Option<Found> {
        let entry = self.entries.get(key).filter(|entry| entry.is_saved() && entry.is_newest())?;
        found_offline(entry, context)
    }

    /// Gives the newest entry in memory or in the store however old it is, for an offline gate.
    pub async fn get_newest(self: &Arc<Self>, key: &Key, context: &FetchContext) -> Option<Found> {
        let restore = || self.clone().restore_newest(key.clone());
        let (entry, _) = self.store_reads.join_or_spawn(key, restore).await.ok()?;
        found_offline(entry?, context)
    }

    /// Takes an origin's entries from a store into a cache that has no backing.
    pub async fn copy_from(
        &self,
        store: &store::Reader,
        origin: &Origin,
    ) -> Result<(), store::Error> {
        for resource in Resource::ALL {
            let key = Key { origin: origin.clone(), resource };
            if let Some((record, bytes)) = store.entry(&key)?
                && let Ok(Some(entry)) = self.new_entry(&key, record, bytes).await
            {
                entry.set_restored();
                self.entries.insert(key, entry);
            }
        }
        Ok(())
    }

    /// Gives a fresh entry, waiting for the one fetch if there is none. Without a permit, a request
    /// can join a fetch but not start one.
    pub async fn get(
        self: &Arc<Self>,
        key: &Key,
        context: &FetchContext,
        mut permit: MaybePermit,
    ) -> Result<Found, Error> {
        if let Some(found) = self.get_in_memory(key, context) {
            return Ok(found);
        }
        loop {
            let permit = permit.take();
            let load = || load(self.clone(), key.clone(), context.clone(), permit);
            let flight = self.loads.join_or_spawn(key, load).await;
            let (loaded, role) =
                flight.map_err(|error| Error::Internal(format!("the fetch {error}")))?;
            let (entry, how) = loaded?;
            if role == Role::Leader {
                return Ok(found(entry, how));
            }
            tracing::debug!("joined another request's load of {key}");
            // The leader may be a client with other settings, and the site may show this request a
            // file that it kept from the leader.
            if context.trusts(&entry.record)
                && !context.may_fare_better(&entry.record)
                && !context.gets_own_fetch(&entry.record)
                && context.credentials_to_try(&entry).is_none()
            {
                let how = if how == CacheUse::Fetched { CacheUse::Joined } else { how };
                return Ok(found(entry, how));
            }
        }
    }

    /// The pauses that a fetch of this file makes between its tries.
    pub fn pauses(&self, key: &Key) -> PauseChannel {
        self.pauses.channel(key)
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

    /// Drops the entries of these origins from memory. `None` stands for all origins.
    pub async fn evict(self: &Arc<Self>, origins: Vec<Option<Origin>>) {
        if origins.is_empty() {
            return;
        }
        let origins: Option<HashSet<_>> = origins.into_iter().collect();
        let cache = self.clone();
        cache.clears.fetch_add(1, SeqCst);
        cache.verified_failures.clear();
        // Visiting every entry takes too long for a runtime thread.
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
        self.pauses.sweep();
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The bytes that count against `cache_size`.
    pub fn size(&self) -> u64 {
        self.entries.weight()
    }

    pub(super) fn aliases(&self) -> &Aliases {
        &self.aliases
    }

    pub(super) fn backing(&self) -> Option<&Backing> {
        self.backing.as_ref()
    }

    pub(super) fn fleet(&self) -> Option<&Arc<Fleet>> {
        self.backing.as_ref()?.fleet.as_ref()
    }

    /// Looks in memory and in the store, and gives the newer entry.
    pub(super) async fn last_entry(&self, key: &Key, room: &Room) -> Result<LastEntry, Error> {
        let clears =
            ClearsSeen { in_memory: self.clears.load(SeqCst), in_store: *self.clear_mark.lock() };
        let mut last = LastEntry { entry: self.entries.peek(key), stored_file: None, clears };
        let Some(backing) = &self.backing else { return Ok(last) };
        // A large file is read in a second round, once there is room to parse it.
        for max_file in [SMALL_FILE, usize::MAX] {
            let Ok(stored) = backing.store.get(key, max_file).await else { break };
            // The store may know of a clear, or of another process's fetch, that memory does not.
            last.entry.take_if(|_| stored.mark > clears.in_store);
            last.clears.in_store = stored.mark;
            let Some((record, bytes)) = stored.entry else { break };
            last.stored_file = record.version().map(|version| version.sha256);
            if last.entry.as_ref().is_some_and(|entry| entry.record.began() >= record.began()) {
                break;
            }
            if let Some(entry) = self.new_entry(key, record, bytes).await? {
                entry.set_restored();
                last.entry = Some(entry);
                break;
            }
            room.admit_parsing().await;
        }
        Ok(last)
    }

    /// `None` if the record cites a file and `bytes` has none, which must not read as "no rules".
    pub(super) async fn new_entry(
        &self,
        key: &Key,
        record: Record,
        bytes: Option<Bytes>,
    ) -> Result<Option<Arc<Entry>>, Error> {
        let file = match (record.version(), bytes) {
            (None, _) => None,
            (Some(_), None) => return Ok(None),
            (Some(version), Some(bytes)) => {
                let file = self.files.get(key.resource, version.sha256, bytes).await;
                Some(file.ok_or_else(|| Error::Internal("the file could not be parsed".into()))?)
            }
        };
        Ok(Some(Arc::new(Entry::new(record, file))))
    }

    /// Saves `entry` and keeps it in memory, unless the store has been cleared since `clears`, or
    /// the entry was just fetched and the store has a later one.
    pub(super) async fn put(
        &self,
        key: &Key,
        entry: &Arc<Entry>,
        how: CacheUse,
        clears: ClearsSeen,
    ) -> Result<Put, Error> {
        let mut saved = Ok(Put::Stored);
        if let Some(backing) = self.backing.as_ref().filter(|_| !entry.is_saved()) {
            match backing.store.put(key, &entry.record, entry.bytes(), clears.in_store).await {
                Ok(Put::Cleared) => return Ok(Put::Cleared),
                // The fleet's entry holds even so, since its times are only estimates on this clock.
                Ok(Put::Overtaken) if how == CacheUse::Fetched => return Ok(Put::Overtaken),
                Err(error) if entry.file.is_some() => saved = Err(Error::Store(error.to_string())),
                // An entry without a file is cited by no decision, so losing it costs only a fetch.
                Ok(_) | Err(_) => {}
            }
        }
        if saved.is_ok() {
            entry.set_saved();
        }
        // An entry that could not be saved is kept too, or a full disk would cause a fetch per URL.
        if let Some(old) = self.entries.peek(key).filter(|old| !Arc::ptr_eq(old, entry)) {
            old.supersede();
        }
        self.entries.insert(key.clone(), entry.clone());
        if self.clears.load(SeqCst) != clears.in_memory {
            self.entries.remove(key);
        }
        saved
    }

    /// Keeps `failure` in memory for the requests that do not trust `unverified`, which stays the
    /// entry for `key`.
    pub(super) fn put_beside(&self, key: &Key, unverified: Arc<Entry>, failure: &Arc<Entry>) {
        failure.set_saved();
        self.verified_failures.insert(key.clone(), failure.clone());
        if self.entries.peek(key).is_none_or(|it| it.record.began() < unverified.record.began()) {
            self.entries.insert(key.clone(), unverified);
        }
    }

    /// Brings the stored entry into memory, fresh or not, unless a load or a clear overtakes it.
    async fn restore(self: Arc<Self>, key: Key) -> Option<Arc<Entry>> {
        let last = self.last_entry(&key, &Room::default()).await.ok()?;
        let entry = self.entries.get_or_insert_with(&key, || last.entry.ok_or(())).ok()?;
        if self.clears.load(SeqCst) != last.clears.in_memory {
            self.entries.remove(&key);
            return None;
        }
        entry.is_saved().then_some(entry)
    }

    /// Like [`Self::restore`], but replaces an older entry in memory.
    async fn restore_newest(self: Arc<Self>, key: Key) -> Option<Arc<Entry>> {
        let LastEntry { entry, clears, .. } = self.last_entry(&key, &Room::default()).await.ok()?;
        let entry = entry?;
        entry.set_newest();
        let put = self.put(&key, &entry, CacheUse::Hit, clears).await.ok()?;
        (put == Put::Stored).then_some(entry)
    }
}

fn found(entry: Arc<Entry>, how: CacheUse) -> Found {
    let how = if entry.record.is_stale() { CacheUse::Stale } else { how };
    (entry, how)
}

fn found_offline(entry: Arc<Entry>, context: &FetchContext) -> Option<Found> {
    let has_expired = entry.remaining(context.lifetimes()).is_zero();
    let how = if has_expired { CacheUse::Stale } else { CacheUse::Hit };
    context.trusts(&entry.record).then(|| found(entry, how))
}

#[derive(Clone)]
struct ByHeapSize;

impl Weighter<Key, Arc<Entry>> for ByHeapSize {
    fn weight(&self, _: &Key, entry: &Arc<Entry>) -> u64 {
        entry.weight() as u64
    }
}
