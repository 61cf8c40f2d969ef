//! The schedules of all hosts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::backoff::{Feedback, MAX_PAUSE, MIN_PAUSE};
use super::group::{GroupState, HostGroup};
use crate::config::GroupBy;
use crate::fleet::Fleet;
use crate::sharded::Sharded;
use crate::store::Store;
use crate::target::Host;

#[derive(Default)]
pub struct Pacer {
    /// The group of each host. A group is also listed under its own name.
    pub(super) members: Sharded<HashMap<Host, (GroupBy, Arc<HostGroup>)>>,
    pub(super) queued: AtomicUsize,
    /// Counts reloads, after which waiting requests are judged again.
    pub(super) reloads: AtomicU64,
    pub(super) closed: AtomicBool,
    pub(super) store: Option<Store>,
    pub(super) fleet: Option<Arc<Fleet>>,
}

/// A host that has requests waiting or is in a back-off.
pub struct BusyHost {
    pub host: Host,
    pub waiting: usize,
    pub in_flight: u32,
    /// What is left of its back-off.
    pub backoff: Duration,
}

impl Pacer {
    pub fn new(store: Store, fleet: Option<Arc<Fleet>>) -> Self {
        Self { store: Some(store), fleet, ..Self::default() }
    }

    /// Sends every waiting request back to be judged again. Each keeps its place.
    pub fn interrupt(&self) {
        self.reloads.fetch_add(1, Relaxed);
        self.for_each_group(|_, state| state.wakers.values().for_each(|it| it.notify_one()));
    }

    /// From now on, a request that would have to wait is refused.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.interrupt();
    }

    /// Sends `host` nothing for `wait`, as after a 429 to a page. It applies to the group that the
    /// host is in, or else to the one that `by` and `name` give.
    pub async fn back_off(&self, host: &Host, by: GroupBy, name: &Host, wait: Duration) {
        let group = loop {
            let current = self.members.lock(host).get(host).map(|(_, group)| group.clone());
            let live = current.filter(|group| !group.state.lock().evicted);
            let group = live.unwrap_or_else(|| self.group(host, by, name));
            let mut state = group.state.lock();
            if !state.evicted {
                state.schedule.on_response(Feedback::SlowDown(Some(wait)), Instant::now());
                state.wake_heads();
                self.save_soon(&group.name, state.schedule.history());
                break group.name.clone();
            }
        };
        if let Some(fleet) = &self.fleet {
            // In an outage, each gate learns of it from the robots.txt that it fetches itself.
            let _ = fleet.back_off(&group, Some(wait), MIN_PAUSE..=MAX_PAUSE).await;
        }
    }

    /// Drops the groups that are idle and whose history can no longer delay a request.
    pub fn sweep(&self) {
        let now = Instant::now();
        for mut members in self.members.each() {
            members.retain(|_, (_, group)| {
                let mut state = group.state.lock();
                state.evicted |= state.schedule.is_expired(now);
                !state.evicted
            });
            let capacity = members.len() * 2;
            members.shrink_to(capacity);
        }
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub fn busy(&self) -> Vec<BusyHost> {
        let (mut busy, now) = (Vec::new(), Instant::now());
        self.for_each_group(|name, GroupState { schedule, .. }| {
            let backoff = schedule.backoff_until().map_or(Duration::ZERO, |until| until - now);
            let (waiting, in_flight) = (schedule.waiting(), schedule.in_flight());
            if waiting > 0 || !backoff.is_zero() {
                busy.push(BusyHost { host: name.clone(), waiting, in_flight, backoff });
            }
        });
        busy
    }

    /// Finds the group of `host`. A host stays in its group while that lives, though its address
    /// may change, and takes its history along when `group_by` does.
    pub(super) fn group(&self, host: &Host, by: GroupBy, name: &Host) -> Arc<HostGroup> {
        let live = |(how, group): &(GroupBy, Arc<HostGroup>)| {
            (*how == by && !group.state.lock().evicted).then(|| group.clone())
        };
        if let Some(group) = self.members.lock(host).get(host).and_then(live) {
            return group;
        }
        let group = match host == name {
            true => Arc::new(HostGroup { name: name.clone(), state: Mutex::default() }),
            false => self.group(name, by, name),
        };
        let mut members = self.members.lock(host);
        if let Some(winner) = members.get(host).and_then(live) {
            return winner;
        }
        if let Some((_, old)) = members.insert(host.clone(), (by, group.clone())) {
            let history = old.state.lock().schedule.history();
            group.state.lock().schedule.inherit(history);
        }
        group
    }

    pub(super) fn for_each_group(&self, mut visit: impl FnMut(&Host, &GroupState)) {
        for members in self.members.each() {
            for (_, (_, group)) in members.iter().filter(|(host, (_, group))| **host == group.name)
            {
                visit(&group.name, &group.state.lock());
            }
        }
    }
}
