//! A value split over several locks, so that work on different hosts rarely contends.

use std::hash::Hash;

use ahash::RandomState;
use parking_lot::{Mutex, MutexGuard};

pub const SHARDS: usize = 64;

pub struct Sharded<T> {
    shards: Box<[Mutex<T>]>,
    hasher: RandomState,
}

impl<T> Sharded<T> {
    /// Locks the shard that `key` belongs to.
    pub fn lock(&self, key: &impl Hash) -> MutexGuard<'_, T> {
        self.lock_at(self.hasher.hash_one(key) as usize)
    }

    /// Locks a shard by its number, which counts modulo [`SHARDS`].
    pub fn lock_at(&self, index: usize) -> MutexGuard<'_, T> {
        self.shards[index % SHARDS].lock()
    }

    /// Locks each shard in turn.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.shards.iter().map(Mutex::lock)
    }
}

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| Mutex::default()).collect(), hasher: RandomState::new() }
    }
}
