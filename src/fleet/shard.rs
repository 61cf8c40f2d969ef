//! The fleet's primaries, and which of them holds each key.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::NodeAddress;
use redis::cluster_routing::Slot;
use tokio::sync::OwnedMutexGuard;

use super::error::Outage;
use super::keys::{FIRST_TAG, Keys};
use super::other_nodes::OtherNodes;
use super::servers::Servers;

/// What the servers say of themselves.
#[derive(Clone, PartialEq)]
pub enum Layout {
    Single(NodeAddress),
    /// The ranges are in the order of their slots.
    Cluster(Vec<SlotRange>),
}

#[derive(Clone, PartialEq)]
pub struct SlotRange {
    pub slots: RangeInclusive<u16>,
    pub primary: NodeAddress,
    pub replicas: Vec<NodeAddress>,
}

pub struct ShardMap {
    layout: Layout,
    shards: Vec<Arc<Shard>>,
    other_nodes: OtherNodes,
    /// The index in `shards` of each slot's owner. Empty for a single server.
    owners: HashMap<Slot, usize>,
    /// The latest loss at any shard before slots moved, since their hosts may not have waited yet.
    inherited_loss: u64,
}

/// One primary.
pub struct Shard {
    address: NodeAddress,
    /// The hash tag of the shard's own copy of the heartbeat's state, the clears and the overrides.
    tag: String,
    /// When the shard was last found to have lost data, in microseconds on its clock; zero if never.
    emptied: AtomicU64,
    /// Where the search for entries to evict goes on.
    eviction_cursor: AtomicU64,
    /// Held while a heartbeat is under way.
    beating: Arc<tokio::sync::Mutex<()>>,
    /// Only a heartbeat changes the state. So requests fail fast in an outage, and none reaches a server
    /// that has not been checked for lost data.
    state: Mutex<State>,
}

enum State {
    New,
    Up(MultiplexedConnection),
    Down(Outage),
}

impl ShardMap {
    pub fn single(address: NodeAddress) -> Self {
        Self {
            shards: vec![Shard::new(address.clone(), FIRST_TAG.into()).into()],
            layout: Layout::Single(address),
            other_nodes: OtherNodes::default(),
            owners: HashMap::new(),
            inherited_loss: 0,
        }
    }

    /// Keeps the shards whose address and tag stay the same. A primary that can hold none of the
    /// `keys` is no shard.
    pub fn with_layout(&self, layout: Layout, keys: &Keys) -> Self {
        let ranges = match &layout {
            Layout::Single(address) => return Self::single(address.clone()),
            Layout::Cluster(ranges) => ranges,
        };
        let mut primaries = Vec::<(&NodeAddress, HashSet<Slot>)>::new();
        for SlotRange { slots, primary, .. } in ranges {
            let slots = slots.clone().filter_map(Slot::new);
            match primaries.iter_mut().find(|(address, _)| *address == primary) {
                Some((_, owned)) => owned.extend(slots),
                None => primaries.push((primary, slots.collect())),
            }
        }
        let mut shards = Vec::new();
        let mut owners = HashMap::new();
        for (address, slots) in primaries {
            let Some(tag) = keys.first_tag(|slot| slots.contains(&slot)) else { continue };
            owners.extend(slots.into_iter().map(|slot| (slot, shards.len())));
            let known = self.shards.iter().find(|it| it.address == *address && it.tag == tag);
            shards.push(known.cloned().unwrap_or_else(|| Shard::new(address.clone(), tag).into()));
        }
        let inherited_loss = self.shards.iter().map(|it| self.emptied(it)).max().unwrap_or(0);
        Self { layout, shards, other_nodes: OtherNodes::default(), owners, inherited_loss }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn shards(&self) -> &[Arc<Shard>] {
        &self.shards
    }

    pub fn shard_of(&self, key: &str) -> Result<&Arc<Shard>, Outage> {
        let index = match self.layout {
            Layout::Single(_) => Some(0),
            Layout::Cluster(_) => self.owners.get(&Slot::for_key(key)).copied(),
        };
        (index.and_then(|index| self.shards.get(index)))
            .ok_or_else(|| Outage(format!("no node of the Cluster serves the slot of {key}")))
    }

    /// The connection to a node that a redirection names. That can be a shard that is not up: the
    /// heartbeats of two shards may each be redirected to the other.
    pub async fn connection_to(
        &self,
        address: &NodeAddress,
        servers: &Arc<Servers>,
    ) -> Result<MultiplexedConnection, Outage> {
        match self.shards.iter().find(|shard| shard.address == *address && shard.is_up()) {
            Some(shard) => shard.connection(),
            None => self.other_nodes.connection_to(address, servers).await,
        }
    }

    /// When the hosts that `shard` holds may last have lost data.
    pub fn emptied(&self, shard: &Shard) -> u64 {
        shard.emptied.load(Relaxed).max(self.inherited_loss)
    }

    pub fn primaries(&self) -> Vec<&NodeAddress> {
        self.shards.iter().map(|shard| &shard.address).collect()
    }
}

impl Shard {
    fn new(address: NodeAddress, tag: String) -> Self {
        Self {
            address,
            tag,
            emptied: AtomicU64::new(0),
            eviction_cursor: AtomicU64::new(0),
            beating: Arc::default(),
            state: Mutex::new(State::New),
        }
    }

    pub fn address(&self) -> &NodeAddress {
        &self.address
    }

    pub fn tag(&self) -> &str {
        &self.tag
    }

    pub fn eviction_cursor(&self) -> &AtomicU64 {
        &self.eviction_cursor
    }

    /// Gives `None` while an earlier heartbeat is still under way.
    pub fn try_begin_beat(&self) -> Option<OwnedMutexGuard<()>> {
        self.beating.clone().try_lock_owned().ok()
    }

    /// Notes when the server last lost data, and says whether that is news.
    pub fn note_emptied(&self, micros: u64) -> bool {
        self.emptied.swap(micros, Relaxed) != micros
    }

    pub fn connection(&self) -> Result<MultiplexedConnection, Outage> {
        match &*self.state.lock() {
            State::New => Err(Outage("not connected yet".into())),
            State::Up(connection) => Ok(connection.clone()),
            State::Down(outage) => Err(outage.clone()),
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.state.lock(), State::Up(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(*self.state.lock(), State::Down(_))
    }

    pub fn set_up(&self, connection: MultiplexedConnection) {
        let earlier = std::mem::replace(&mut *self.state.lock(), State::Up(connection));
        if matches!(earlier, State::Down(_)) {
            tracing::info!("the fleet's server is back: {}", self.address);
        }
    }

    /// Ends the connection: after a failover the same address may lead to a new primary, while the
    /// old connection stays with a read-only or silent one.
    pub fn set_down(&self, outage: Outage) {
        let earlier = std::mem::replace(&mut *self.state.lock(), State::Down(outage.clone()));
        if !matches!(earlier, State::Down(_)) {
            tracing::warn!("the fleet's server is unavailable: {outage}");
        }
    }

    /// Ends the connection although nothing is wrong with it. The next heartbeat makes a new one.
    pub fn disconnect(&self) {
        *self.state.lock() = State::New;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(ranges: &[(RangeInclusive<u16>, u16)]) -> Layout {
        let range = |(slots, port): &(RangeInclusive<u16>, u16)| SlotRange {
            slots: slots.clone(),
            primary: NodeAddress::new("node", *port),
            replicas: Vec::new(),
        };
        Layout::Cluster(ranges.iter().map(range).collect())
    }

    #[test]
    fn each_shard_holds_its_own_tag_and_a_loss_follows_slots_that_move() {
        let keys = Keys::new("crawlgate");
        let seed = ShardMap::single(NodeAddress::new("node", 1));
        let before = seed.with_layout(cluster(&[(0..=8000, 1), (8001..=16_383, 2)]), &keys);
        before.shards[0].emptied.store(7, Relaxed);
        assert_eq!(before.emptied(&before.shards[1]), 0);

        let after =
            before.with_layout(cluster(&[(0..=0, 3), (1..=8000, 1), (8001..=16_383, 2)]), &keys);
        for shard in &after.shards {
            assert!(Arc::ptr_eq(after.shard_of(&shard.tag).unwrap(), shard));
        }
        assert!(Arc::ptr_eq(&after.shards[1], &before.shards[0]));
        assert_eq!(after.emptied(&after.shards[0]), 7);
    }
}
