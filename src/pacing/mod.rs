//! Pacing: every host's schedule, and the requests that wait on them.

mod allowance;
mod asked;
mod place;
mod rest;
mod saved;
mod schedule;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::asked::Asked;
pub use self::place::{PacingError, PacingRequest, Reservation, Turn};
pub use self::rest::Feedback;
use self::schedule::Schedule;
pub use self::schedule::{PacingParams, Ticket};
use crate::config::GroupBy;
use crate::fleet::Fleet;
use crate::sharded::Sharded;
use crate::store::Store;
use crate::target::Host;

#[derive(Default)]
pub struct Pacer {
    /// By host, and by the name of each group.
    members: Sharded<HashMap<Host, (GroupBy, Arc<Group>)>>,
    queued: AtomicUsize,
    /// Counts reloads, after which waiting requests are judged again.
    reloads: AtomicU64,
    closed: AtomicBool,
    store: Option<Store>,
    fleet: Option<Arc<Fleet>>,
}

/// A host that has requests waiting or is resting.
pub struct Busy {
    pub host: Host,
    pub waiting: usize,
    pub in_flight: u32,
    pub rest: Duration,
}

/// The hosts that share one schedule.
struct Group {
    name: Host,
    state: Mutex<GroupState>,
}

#[derive(Default)]
struct GroupState {
    schedule: Schedule,
    asked: Asked,
    sleepers: HashMap<Ticket, Arc<Notify>>,
    /// Swept away: whoever still finds it must look again.
    retired: bool,
}

impl Pacer {
    pub fn new(store: Store, fleet: Option<Arc<Fleet>>) -> Self {
        Self { store: Some(store), fleet, ..Self::default() }
    }

    /// Sends every waiting request back to be judged again. Each keeps its place.
    pub fn interrupt(&self) {
        self.reloads.fetch_add(1, Relaxed);
        self.for_each_group(|_, state| state.sleepers.values().for_each(|s| s.notify_one()));
    }

    /// From now on, whoever would have to wait is turned away.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.interrupt();
    }

    /// Forgets the hosts whose past no longer bears on anything.
    pub fn sweep(&self) {
        let now = Instant::now();
        for mut members in self.members.each() {
            members.retain(|_, (_, group)| {
                let mut state = group.state.lock();
                state.retired |= state.schedule.is_spent(now);
                !state.retired
            });
            let room = members.len() * 2;
            members.shrink_to(room);
        }
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub fn busy(&self) -> Vec<Busy> {
        let (mut busy, now) = (Vec::new(), Instant::now());
        self.for_each_group(|name, GroupState { schedule, .. }| {
            let rest = schedule.rest_until().map_or(Duration::ZERO, |until| until - now);
            let (waiting, in_flight) = (schedule.waiting(), schedule.in_flight());
            if waiting > 0 || !rest.is_zero() {
                busy.push(Busy { host: name.clone(), waiting, in_flight, rest });
            }
        });
        busy
    }

    /// Finds the group of `host`. A host stays in its group while that lives, though its address
    /// may change, and takes its past along when `group_by` does.
    fn group(&self, host: &Host, by: GroupBy, name: &Host) -> Arc<Group> {
        let live = |(how, group): &(GroupBy, Arc<Group>)| {
            (*how == by && !group.state.lock().retired).then(|| group.clone())
        };
        if let Some(group) = self.members.lock(host).get(host).and_then(live) {
            return group;
        }
        let group = match host == name {
            true => Arc::new(Group { name: name.clone(), state: Mutex::default() }),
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

    fn for_each_group(&self, mut visit: impl FnMut(&Host, &GroupState)) {
        for members in self.members.each() {
            for (_, (_, group)) in members.iter().filter(|(host, (_, group))| **host == group.name)
            {
                visit(&group.name, &group.state.lock());
            }
        }
    }
}

impl GroupState {
    fn wake_heads(&self) {
        if !self.sleepers.is_empty() {
            let heads = self.schedule.heads().filter_map(|ticket| self.sleepers.get(&ticket));
            heads.for_each(|sleeper| sleeper.notify_one());
        }
    }
}
