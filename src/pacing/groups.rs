//! Which group each host is in.

use std::sync::Arc;

use ahash::HashMap;
use tokio::time::Instant;

use super::group::{GroupName, HostGroup};
use crate::sharded::Sharded;
use crate::target::Host;

/// Idle groups that stay in memory only so that `status` can list their pauses.
const MAX_PAUSED: usize = 10_000;

#[derive(Default)]
pub struct Groups(Sharded<HashMap<GroupName, Listing>>);

/// What one name stands for. `a.test` can name the group of its subdomains, and be in another itself.
#[derive(Default)]
struct Listing {
    named: Option<Arc<HostGroup>>,
    /// The group that the host of this name was last in, if that is another.
    joined: Option<Arc<HostGroup>>,
}

impl Groups {
    /// The group called `name`, for `host`. A host that changes groups takes its gaps along. One
    /// that is grouped by address stays where it is, though its address may change.
    pub fn find(&self, host: &Host, name: &GroupName) -> Arc<HostGroup> {
        let own_name = GroupName::Host(host.clone());
        let is_address =
            |name: &GroupName| matches!(name, GroupName::Host(Host::Ip(_))) && *name != own_name;
        let current = |listing: &Listing| live(&listing.joined).or_else(|| live(&listing.named));
        let fits = |group: &Arc<HostGroup>| {
            group.name == *name || (is_address(&group.name) && is_address(name))
        };
        if let Some(group) = self.0.lock(&own_name).get(&own_name).and_then(current).filter(fits) {
            return group;
        }
        let group = self.named(name);
        let mut listings = self.0.lock(&own_name);
        let listing = listings.entry(own_name.clone()).or_default();
        match current(listing) {
            Some(winner) if fits(&winner) => return winner,
            Some(old) => {
                let pace = old.state.lock().schedule.pace.clone();
                group.state.lock().schedule.pace.merge(&pace);
            }
            None => {}
        }
        listing.joined = (*name != own_name).then(|| group.clone());
        group
    }

    pub fn named(&self, name: &GroupName) -> Arc<HostGroup> {
        let mut listings = self.0.lock(name);
        let named = &mut listings.entry(name.clone()).or_default().named;
        live(named).unwrap_or_else(|| named.insert(HostGroup::new(name.clone())).clone())
    }

    /// The group that `host` is in at present.
    pub fn of(&self, host: &Host) -> Option<Arc<HostGroup>> {
        let name = GroupName::Host(host.clone());
        live(&self.0.lock(&name).get(&name)?.joined)
    }

    /// Like [`Self::find`], but it changes nothing, and so may find none.
    pub fn peek(&self, host: &Host, name: &GroupName) -> Option<Arc<HostGroup>> {
        self.of(host).or_else(|| live(&self.0.lock(name).get(name)?.named))
    }

    /// Drops the groups that are idle and can no longer delay a request.
    pub fn sweep(&self, now: Instant) {
        let mut paused = 0;
        let mut is_dead = |group: &mut Arc<HostGroup>| {
            let mut state = group.state.lock();
            let is_paused =
                state.pause.as_ref().is_some_and(|pause| pause.remaining(now).is_some());
            paused += usize::from(is_paused);
            state.evicted |= state.is_expired(now) && !(is_paused && paused <= MAX_PAUSED);
            state.evicted
        };
        for mut listings in self.0.each() {
            listings.retain(|_, Listing { named, joined }| {
                named.take_if(&mut is_dead);
                joined.take_if(&mut is_dead);
                named.is_some() || joined.is_some()
            });
            let capacity = listings.len() * 2;
            listings.shrink_to(capacity);
        }
    }

    pub fn for_each(&self, mut visit: impl FnMut(&Arc<HostGroup>)) {
        for listings in self.0.each() {
            listings.values().filter_map(|listing| listing.named.as_ref()).for_each(&mut visit);
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.each().all(|listings| listings.is_empty())
    }
}

fn live(group: &Option<Arc<HostGroup>>) -> Option<Arc<HostGroup>> {
    group.clone().filter(|group| !group.state.lock().evicted)
}
