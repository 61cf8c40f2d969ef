//! A bounded memory of the origins that have lately shown some trait.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ahash::RandomState;
use tokio::time::Instant;

use crate::sharded::{SHARDS, Sharded};
use crate::target::Origin;

/// This is enough for a trait that few origins have, where forgetting one costs only another attempt.
const DEFAULT_CAPACITY: usize = 16_384;

pub(super) struct RecentOrigins {
    shards: Sharded<Generations>,
    hasher: RandomState,
    created: Instant,
    lifetime: Duration,
    shard_capacity: usize,
    /// Until the first origin is noted, asking costs neither a hash nor a lock.
    is_used: AtomicBool,
}

/// New entries go to `newer`. Once that is full or a lifetime old, it takes the place of `older`.
#[derive(Default)]
struct Generations {
    newer: HashMap<Fingerprint, Second, RandomState>,
    older: HashMap<Fingerprint, Second, RandomState>,
    newer_since: Second,
}

/// An origin's hash under a random key. As bytes it needs no padding, so an entry takes 12 bytes.
type Fingerprint = [u8; 8];
/// A time, counted from the creation of the set.
type Second = u32;

impl RecentOrigins {
    pub fn new(lifetime: Duration) -> Self {
        Self::with_capacity(lifetime, DEFAULT_CAPACITY)
    }

    /// Holds about the latest `capacity` origins, and never more than twice as many. Memory is taken
    /// only as they come.
    pub fn with_capacity(lifetime: Duration, capacity: usize) -> Self {
        Self {
            shards: Sharded::default(),
            hasher: RandomState::new(),
            created: Instant::now(),
            lifetime,
            shard_capacity: capacity / SHARDS,
            is_used: false.into(),
        }
    }

    pub fn insert(&self, origin: &Origin) {
        self.is_used.store(true, Relaxed);
        let key = self.fingerprint(origin);
        let mut shard = self.shards.lock(&key);
        if shard.newer.len() >= self.shard_capacity || self.has_expired(shard.newer_since) {
            shard.older = mem::take(&mut shard.newer);
            shard.newer_since = self.now();
        }
        shard.newer.insert(key, self.now());
    }

    pub fn remove(&self, origin: &Origin) {
        if !self.is_used.load(Relaxed) {
            return;
        }
        let key = self.fingerprint(origin);
        let mut shard = self.shards.lock(&key);
        shard.newer.remove(&key);
        shard.older.remove(&key);
    }

    pub fn contains(&self, origin: &Origin) -> bool {
        if !self.is_used.load(Relaxed) {
            return false;
        }
        let key = self.fingerprint(origin);
        let shard = self.shards.lock(&key);
        let since = shard.newer.get(&key).or_else(|| shard.older.get(&key));
        since.is_some_and(|&since| !self.has_expired(since))
    }

    fn fingerprint(&self, origin: &Origin) -> Fingerprint {
        self.hasher.hash_one(origin).to_ne_bytes()
    }

    fn now(&self) -> Second {
        self.created.elapsed().as_secs() as Second
    }

    fn has_expired(&self, since: Second) -> bool {
        self.created.elapsed() >= Duration::from_secs(since.into()) + self.lifetime
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn insert_many(origins: &RecentOrigins, ports: std::ops::Range<u16>) {
        let origin: Origin = "https://many.test".parse().unwrap();
        ports.for_each(|port| origins.insert(&Origin { port, ..origin.clone() }));
    }

    fn entries(origins: &RecentOrigins) -> usize {
        origins.shards.each().map(|shard| shard.newer.len() + shard.older.len()).sum()
    }

    #[tokio::test(start_paused = true)]
    async fn an_origin_is_forgotten_after_its_lifetime() {
        let (origins, origin) = (RecentOrigins::new(HOUR), "https://a.test".parse().unwrap());
        advance(Duration::from_mins(30)).await;
        origins.insert(&origin);
        advance(Duration::from_mins(59)).await;
        insert_many(&origins, 0..2000);
        assert!(origins.contains(&origin));
        assert!(!origins.contains(&"https://a.test:8443".parse().unwrap()));
        advance(Duration::from_mins(1)).await;
        assert!(!origins.contains(&origin));
    }

    #[tokio::test(start_paused = true)]
    async fn the_latest_origins_are_kept_within_a_bound_and_expired_ones_are_dropped() {
        let (origins, origin) = (RecentOrigins::new(HOUR), "https://a.test".parse().unwrap());
        insert_many(&origins, 0..40_000);
        origins.insert(&origin);
        insert_many(&origins, 40_000..50_000);
        assert!(origins.contains(&origin) && entries(&origins) <= 2 * DEFAULT_CAPACITY);
        origins.remove(&origin);
        assert!(!origins.contains(&origin));

        for _ in 0..2 {
            advance(HOUR).await;
            insert_many(&origins, 0..2000);
        }
        assert_eq!(entries(&origins), 4000);
    }
}
