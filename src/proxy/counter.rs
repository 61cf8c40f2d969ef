//! Counts open connections, in all and per client.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::policy::client::ClientId;
use crate::sharded::Sharded;

#[derive(Default)]
pub struct ConnectionCounter {
    total: AtomicUsize,
    by_owner: Sharded<HashMap<ClientId, usize>>,
}

impl ConnectionCounter {
    pub fn total(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// Counts a new connection, and says how many were open before it.
    pub fn open(&self) -> usize {
        self.total.fetch_add(1, Relaxed)
    }

    /// Counts an open connection against `owner`, unless that has `limit` already.
    pub fn assign(&self, owner: &ClientId, limit: usize) -> bool {
        let mut counts = self.by_owner.lock(owner);
        let count = counts.entry(owner.clone()).or_default();
        let has_room = *count < limit;
        *count += usize::from(has_room);
        has_room
    }

    pub fn close(&self) {
        self.total.fetch_sub(1, Relaxed);
    }

    pub fn unassign(&self, owner: ClientId) {
        if let Entry::Occupied(mut count) = self.by_owner.lock(&owner).entry(owner) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
