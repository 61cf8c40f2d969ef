//! The groups that are in memory, and which of them each host is in.

use std::sync::Arc;

use ahash::HashMap;
use tokio::time::Instant;

use super::group::HostGroup;
use super::ledger;
use super::request::GroupName;
use super::rules::Pace;
use crate::sharded::{SHARDS, Sharded};
use crate::target::Host;

/// How many idle groups may stay in memory only so that `status` can list their pauses.
const MAX_PAUSED: usize = 10_000;

#[derive(Default)]
pub struct Groups(Sharded<HashMap<GroupName, GroupRefs>>);

/// What one name stands for. `a.test` can name the group of its subdomains, and be in another itself.
#[derive(Default)]
struct GroupRefs {
    named: Option<Arc<HostGroup>>,
    /// The group that the host of this name was last in, if that is not the named one.
    joined: Option<Arc<HostGroup>>,
}

impl Groups {
    /// The group called `name`, for `host`. A host that changes groups takes its gaps along. A host
    /// that is grouped by address stays where it is when its address changes.
    pub fn find(&self, host: &Host, name: &GroupName) -> Arc<HostGroup> {
        if name.is_host(host)
            && let Some(group) =
                self.with_refs(name, |refs| refs.joined.is_none().then(|| refs.named_or_new(name)))
        {
            return group;
        }
        let own_name = GroupName::Host(host.clone());
        let is_address =
            |name: &GroupName| matches!(name, GroupName::Host(Host::Ip(_))) && !name.is_host(host);
        let fits = |group: &Arc<HostGroup>| {
            group.name() == name || (is_address(group.name()) && is_address(name))
        };
        if let Some(group) = self.with_refs(&own_name, |refs| refs.current()).filter(fits) {
            return group;
        }
        let group = self.named(name);
        self.with_refs(&own_name, |refs| {
            match refs.current() {
                Some(winner) if fits(&winner) => return winner,
                Some(old) => {
                    let pace = old.lock().schedule.pace.clone();
                    group.lock().schedule.pace.merge(&pace);
                }
                None => {}
            }
            refs.joined = (!name.is_host(host)).then(|| group.clone());
            group.clone()
        })
    }

    pub fn named(&self, name: &GroupName) -> Arc<HostGroup> {
        self.with_refs(name, |refs| refs.named_or_new(name))
    }

    /// The group that `host` is in at present, unless it is paced under its own name.
    pub fn joined_by(&self, host: &Host) -> Option<Arc<HostGroup>> {
        let name = GroupName::Host(host.clone());
        live(&self.0.lock(&name).get(&name)?.joined)
    }

    /// Like [`Self::find`], but this makes no group and moves no host, and so may find none.
    pub fn peek(&self, host: &Host, name: &GroupName) -> Option<Arc<HostGroup>> {
        self.joined_by(host).or_else(|| live(&self.0.lock(name).get(name)?.named))
    }

    pub fn all(&self) -> Vec<Arc<HostGroup>> {
        let mut all = Vec::new();
        for shard in self.0.each() {
            all.extend(shard.values().filter_map(|refs| refs.named.clone()));
        }
        all
    }

    /// All groups but those that hold a client's quota and rate.
    pub fn of_hosts(&self) -> Vec<Arc<HostGroup>> {
        let mut groups = self.all();
        groups.retain(|group| !matches!(group.name(), GroupName::Client(_)));
        groups
    }

    /// Drops the groups that can no longer delay a request. If more than `max` are left, returns
    /// the excess: the groups that have been idle the longest, and last those that `status` lists.
    pub fn sweep(&self, max: usize, now: Instant) -> Vec<Arc<HostGroup>> {
        let mut paused = 0;
        let mut excess = Vec::new();
        let mut is_dead = |group: &mut Arc<HostGroup>| {
            let state = group.lock();
            let is_paused = state.is_paused(now);
            paused += usize::from(is_paused);
            if state.is_expired(now) && !(is_paused && paused <= MAX_PAUSED) {
                group.set_dropped();
            }
            group.is_dropped()
        };
        for mut shard in self.0.each() {
            shard.retain(|_, GroupRefs { named, joined }| {
                named.take_if(&mut is_dead);
                joined.take_if(&mut is_dead);
                named.is_some() || joined.is_some()
            });
            let capacity = shard.len() * 2;
            shard.shrink_to(capacity);
            let count @ 1.. = shard.len().saturating_sub(max / SHARDS) else { continue };
            let unused = shard.values().filter_map(GroupRefs::unused);
            let mut idle = Vec::from_iter(unused.filter(|it| ledger::fits_store(&it.lock(), now)));
            idle.sort_by_cached_key(|group| {
                let state = group.lock();
                let pace = &state.schedule.pace;
                (state.is_paused(now) || pace.backoff.is_active(now), pace.last_send)
            });
            excess.extend(idle.into_iter().take(count).cloned());
        }
        excess
    }

    /// Drops a group from memory if nothing else holds it, and its pace is still the `saved` one.
    pub fn forget(&self, group: Arc<HostGroup>, saved: &Pace) {
        let name = group.name().clone();
        drop(group);
        let mut shard = self.0.lock(&name);
        let unused = shard.get(&name).and_then(GroupRefs::unused);
        if unused.is_some_and(|group| group.lock().schedule.pace == *saved) {
            shard.remove(&name);
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.each().all(|shard| shard.is_empty())
    }

    fn with_refs<T>(&self, name: &GroupName, work: impl FnOnce(&mut GroupRefs) -> T) -> T {
        let mut shard = self.0.lock(name);
        match shard.get_mut(name) {
            Some(refs) => work(refs),
            None => work(shard.entry(name.clone()).or_default()),
        }
    }
}

impl GroupRefs {
    fn current(&self) -> Option<Arc<HostGroup>> {
        live(&self.joined).or_else(|| live(&self.named))
    }

    fn named_or_new(&mut self, name: &GroupName) -> Arc<HostGroup> {
        live(&self.named).unwrap_or_else(|| self.named.insert(HostGroup::new(name.clone())).clone())
    }

    /// The named group, if no request, no write to the store and no other host holds it. Nothing
    /// can take hold of the group while its shard is locked.
    fn unused(&self) -> Option<&Arc<HostGroup>> {
        self.named.as_ref().filter(|group| Arc::strong_count(group) == 1 && self.joined.is_none())
    }
}

fn live(group: &Option<Arc<HostGroup>>) -> Option<Arc<HostGroup>> {
    group.as_ref().filter(|group| !group.is_dropped()).cloned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_either_kept_from_a_sweep_or_known_to_be_dropped_and_replaced() {
        let groups = Groups::default();
        let now = Instant::now();
        let [kept, swept] = ["a.test", "b.test"].map(|name| groups.named(&name.parse().unwrap()));
        assert!(kept.keep(now));
        groups.sweep(usize::MAX, now);

        assert!(Arc::ptr_eq(&groups.named(kept.name()), &kept));
        assert!(!swept.keep(now));
        assert!(groups.named(swept.name()).keep(now));
    }
}
