//! What each origin's robots.txt says, fetched once per lifetime however many ask. tdmrep.json goes
//! the same way.

mod body;
mod entry;
mod fetch;
mod load;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use http::HeaderValue;
use parking_lot::Mutex;
use quick_cache::{OptionsBuilder, Weighter};
use tokio::sync::{Mutex as FairMutex, Semaphore};

pub use self::body::decode;
pub use self::entry::Entry;
use self::entry::Files;
use crate::audit::{AuditLog, CacheUse};
use crate::config::Settings;
use crate::fleet::{Fleet, Outage};
use crate::policy::entry::{Key, Lifetimes};
use crate::robots;
use crate::sharded::Sharded;
use crate::store::{self, ClearMark, Store};
use crate::target::Origin;
use crate::upstream::Upstream;

/// Few enough that the largest file fits into one shard's share of the default size.
const SHARDS: usize = 16;
const TYPICAL_ENTRY: u64 = 2048;

pub struct RobotsCache {
    entries: quick_cache::sync::Cache<Key, Arc<Entry>, ByHeapSize>,
    files: Files,
    flights: Sharded<HashMap<Key, Flight>>,
    room: Arc<Semaphore>,
    backing: Option<Backing>,
    /// Counts the clears that have been applied to `entries`.
    clears: AtomicU64,
    clear_mark: Mutex<ClearMark>,
}

/// What stands behind the memory of a running gate. A one-off check has none of it.
pub struct Backing {
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub fleet: Option<Arc<Fleet>>,
}

/// The request on whose behalf a file is fetched, should it come to that.
#[derive(Clone)]
pub struct Asker {
    pub settings: Arc<Settings>,
    pub upstream: Arc<Upstream>,
    pub user_agent: HeaderValue,
    pub from_loopback: bool,
}

/// The gate's own trouble. A site's trouble is an entry.
#[derive(Clone, Debug)]
pub enum Error {
    TooManyFetches,
    /// Out of descriptors, or the fetch died.
    Internal(String),
    /// The file could not be committed, so no decision may cite it.
    Store(String),
    Fleet(Outage),
}

/// Locked by the task that loads an entry. Waiters get the lock, and so the result, in the order in
/// which they came; None means that the task died.
type Flight = Arc<FairMutex<Option<Result<(Arc<Entry>, CacheUse), Error>>>>;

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
            files: Files::default(),
            flights: Sharded::default(),
            room: Arc::new(Semaphore::new(settings.limits.robots_fetches)),
            backing,
            clears: AtomicU64::new(0),
            clear_mark: Mutex::new(mark.unwrap_or_default()),
        }
    }

    /// Gives a fresh entry, waiting for the one fetch if there is none.
    pub async fn get(
        self: &Arc<Self>,
        key: &Key,
        asker: &Asker,
    ) -> Result<(Arc<Entry>, CacheUse), Error> {
        let in_memory = self.entries.get(key);
        let (entry, how) = match in_memory.filter(|e| e.saved.load(Relaxed) && asker.accepts(e)) {
            Some(entry) => (entry, CacheUse::Hit),
            None => Box::pin(self.await_flight(key, asker)).await?,
        };
        let how = if entry.record.is_stale() { CacheUse::Stale } else { how };
        Ok((entry, how))
    }

    /// Notes for the crawl manifest that `agents` asked about `origin`.
    pub fn note_asker(&self, origin: &Origin, entry: &Entry, agents: &Arc<[String]>) {
        if let Some(backing) = &self.backing
            && entry.is_new_asker(agents)
        {
            backing.store.note_agents(origin, agents);
        }
    }

    /// Applies the `cache clear` commands that the store has seen since the last call.
    pub async fn follow_clears(&self) -> Result<(), store::Error> {
        let Some(backing) = &self.backing else { return Ok(()) };
        let mark = *self.clear_mark.lock();
        let (mark, cleared) = backing.store.clears_since(mark).await?;
        *self.clear_mark.lock() = mark;
        cleared.iter().for_each(|origin| self.forget(origin.as_ref()));
        Ok(())
    }

    /// Drops one origin's entries from memory, or all.
    pub fn forget(&self, origin: Option<&Origin>) {
        self.clears.fetch_add(1, SeqCst);
        self.entries.retain(|key, entry| {
            let cleared = origin.is_none_or(|origin| key.origin == *origin);
            if cleared {
                entry.supersede();
            }
            !cleared
        });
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

    async fn await_flight(
        self: &Arc<Self>,
        key: &Key,
        asker: &Asker,
    ) -> Result<(Arc<Entry>, CacheUse), Error> {
        loop {
            let (flight, leads) = self.board(key, asker)?;
            let landed = flight.lock().await.clone();
            match landed.ok_or_else(|| Error::Internal("the fetch ended abnormally".into()))?? {
                found if leads => return Ok(found),
                (entry, _) if entry.record.owes_try(asker.token()) => {}
                (entry, CacheUse::Fetched) => return Ok((entry, CacheUse::Joined)),
                found => return Ok(found),
            }
        }
    }

    /// Joins the flight for `key`, or starts it. It is a task of its own, which no caller can
    /// cancel.
    fn board(self: &Arc<Self>, key: &Key, asker: &Asker) -> Result<(Flight, bool), Error> {
        let mut flights = self.flights.lock(key);
        if let Some(flight) = flights.get(key) {
            return Ok((flight.clone(), false));
        }
        let room = self.room.clone().try_acquire_owned().map_err(|_| Error::TooManyFetches)?;
        let flight = Flight::default();
        let mut result = flight.clone().try_lock_owned().expect("nobody else has seen this lock");
        flights.insert(key.clone(), flight.clone());
        drop(flights);

        let (mark, asker) = (InFlight { cache: self.clone(), key: key.clone() }, asker.clone());
        tokio::spawn(async move {
            *result = Some(mark.cache.load(&mark.key, &asker).await);
            drop((mark, room, result));
        });
        Ok((flight, true))
    }
}

impl Asker {
    pub fn lifetimes(&self) -> Lifetimes {
        Lifetimes { ttl: self.settings.robots.ttl, miss_ttl: self.settings.robots.miss_ttl }
    }

    fn accepts(&self, entry: &Entry) -> bool {
        let owed_a_try =
            !entry.record.turned_away.is_empty() && entry.record.owes_try(self.token());
        !owed_a_try && !entry.remaining(self.lifetimes()).is_zero()
    }

    /// What the site can tell this asker by; empty for a plain browser.
    fn token(&self) -> &str {
        self.user_agent.to_str().ok().and_then(robots::product_token).unwrap_or_default()
    }
}

/// Clears the in-flight mark however the task ends, a panic included.
struct InFlight {
    cache: Arc<RobotsCache>,
    key: Key,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.cache.flights.lock(&self.key).remove(&self.key);
    }
}

#[derive(Clone)]
struct ByHeapSize;

impl Weighter<Key, Arc<Entry>> for ByHeapSize {
    fn weight(&self, _: &Key, entry: &Arc<Entry>) -> u64 {
        entry.weight() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::policy::entry::Resource;

    #[tokio::test]
    async fn a_flight_that_panics_clears_its_mark() {
        let cache = Arc::new(RobotsCache::new(&Settings::parse("", Path::new("/")).unwrap(), None));
        let key = Key { origin: "http://a.test".parse().unwrap(), resource: Resource::Robots };
        cache.flights.lock(&key).insert(key.clone(), Flight::default());
        let mark = InFlight { cache: cache.clone(), key: key.clone() };
        let task = tokio::spawn(async move { panic!("while loading {:?}", mark.key.origin) });
        assert!(task.await.unwrap_err().is_panic());
        assert!(cache.flights.lock(&key).is_empty());
    }
}
