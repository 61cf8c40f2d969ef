//! Getting a fresh entry: from memory, or by one load for all who ask.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::FetchContext;
use super::entry::Entry;
use super::error::Error;
use super::single_flight::Role;
use super::state::{Found, MaybePermit, RobotsCache};
use crate::audit::CacheUse;
use crate::policy::entry::Key;

impl RobotsCache {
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

    /// Gives a fresh entry, waiting for the one fetch if there is none. It can join a fetch without
    /// a permit, but not start one.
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
            let load = move || {
                let (cache, key, context) = (self.clone(), key.clone(), context.clone());
                async move { cache.load(&key, &context, permit).await }
            };
            let (loaded, role) = self.flights.join_or_spawn(key, load).await?;
            match (loaded?, role) {
                ((entry, _), Role::Follower)
                    if context.gets_own_fetch(&entry.record)
                        || context.credentials_to_try(&entry).is_some() => {}
                ((entry, CacheUse::Fetched), Role::Follower) => {
                    return Ok(found(entry, CacheUse::Joined));
                }
                ((entry, how), _) => return Ok(found(entry, how)),
            }
        }
    }
}

fn found(entry: Arc<Entry>, how: CacheUse) -> Found {
    let how = if entry.record.is_stale() { CacheUse::Stale } else { how };
    (entry, how)
}
