//! Which group each host is in.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use tokio::time::Instant;

use super::group::{GroupName, HostGroup};
use super::summary::{Summarizer, Summary};
use crate::sharded::{SHARDS, Sharded};
use crate::target::Host;

/// A sweep leaves so many groups whole, and summarizes the idle ones beyond that.
pub const MAX_WHOLE: usize = 16_384;
/// Idle groups that stay in memory only so that `status` can list their pauses.
const MAX_PAUSED: usize = 10_000;

#[derive(Default)]
pub struct Groups {
    shards: Sharded<GroupShard>,
    summarizer: Summarizer,
}

#[derive(Default)]
struct GroupShard {
    whole: HashMap<GroupName, GroupRefs>,
    /// By the keyed hash of a name that is not in `whole`.
    summaries: BTreeMap<u64, Summary>,
}

/// What one name stands for. `a.test` can name the group of its subdomains, and be in another itself.
#[derive(Default)]
struct GroupRefs {
    named: Option<Arc<HostGroup>>,
    /// The group that the host of this name was last in, if that is another.
    joined: Option<Arc<HostGroup>>,
}

impl Groups {
    /// The group called `name`, for `host`. A host that changes groups takes its gaps along. One
    /// that is grouped by address stays where it is, though its address may change.
    pub fn find(&self, host: &Host, name: &GroupName) -> Arc<HostGroup> {
        let is_own = |name: &GroupName| matches!(name, GroupName::Host(it) if it == host);
        if is_own(name)
            && let Some(group) =
                self.with_refs(name, |refs| refs.joined.is_none().then(|| refs.named_or_new(name)))
        {
            return group;
        }
        let own_name = GroupName::Host(host.clone());
        let is_address =
            |name: &GroupName| matches!(name, GroupName::Host(Host::Ip(_))) && !is_own(name);
        let fits = |group: &Arc<HostGroup>| {
            group.name == *name || (is_address(&group.name) && is_address(name))
        };
        if let Some(group) = self.with_refs(&own_name, |refs| refs.current()).filter(fits) {
            return group;
        }
        let group = self.named(name);
        self.with_refs(&own_name, |refs| {
            match refs.current() {
                Some(winner) if fits(&winner) => return winner,
                Some(old) => {
                    let pace = old.state.lock().schedule.pace.clone();
                    group.state.lock().schedule.pace.merge(&pace);
                }
                None => {}
            }
            refs.joined = (!is_own(name)).then(|| group.clone());
            group.clone()
        })
    }

    pub fn named(&self, name: &GroupName) -> Arc<HostGroup> {
        self.with_refs(name, |refs| refs.named_or_new(name))
    }

    /// The group that `host` is in at present.
    pub fn of(&self, host: &Host) -> Option<Arc<HostGroup>> {
        let name = GroupName::Host(host.clone());
        live(&self.shards.lock(&name).whole.get(&name)?.joined)
    }

    /// Like [`Self::find`], but it makes no group and moves no host, and so may find none.
    pub fn peek(&self, host: &Host, name: &GroupName) -> Option<Arc<HostGroup>> {
        self.of(host).or_else(|| {
            let shard = &mut *self.shards.lock(name);
            self.expand(shard, name);
            live(&shard.whole.get(name)?.named)
        })
    }

    /// Drops the groups that are idle and can no longer delay a request, and summarizes those
    /// beyond [`MAX_WHOLE`].
    pub fn sweep(&self, now: Instant) {
        let mut paused = 0;
        let mut is_dead = |group: &mut Arc<HostGroup>| {
            let mut state = group.state.lock();
            let is_paused = state.is_paused(now);
            paused += usize::from(is_paused);
            state.evicted |= state.is_expired(now) && !(is_paused && paused <= MAX_PAUSED);
            state.evicted
        };
        for mut shard in self.shards.each() {
            shard.whole.retain(|_, GroupRefs { named, joined }| {
                named.take_if(&mut is_dead);
                joined.take_if(&mut is_dead);
                named.is_some() || joined.is_some()
            });
            self.summarize_excess(&mut shard, now);
            shard.summaries.retain(|_, summary| !self.summarizer.has_expired(summary, now));
            let capacity = shard.whole.len() * 2;
            shard.whole.shrink_to(capacity);
        }
        self.summarizer.sweep();
    }

    /// Leaves out the groups that have been summarized.
    pub fn for_each(&self, mut visit: impl FnMut(&Arc<HostGroup>)) {
        for shard in self.shards.each() {
            shard.whole.values().filter_map(|refs| refs.named.as_ref()).for_each(&mut visit);
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shards.each().all(|shard| shard.whole.is_empty() && shard.summaries.is_empty())
    }

    fn with_refs<T>(&self, name: &GroupName, work: impl FnOnce(&mut GroupRefs) -> T) -> T {
        let shard = &mut *self.shards.lock(name);
        if let Some(refs) = shard.whole.get_mut(name) {
            return work(refs);
        }
        self.expand(shard, name);
        work(shard.whole.entry(name.clone()).or_default())
    }

    /// Makes the group whole again, if it has been summarized.
    fn expand(&self, shard: &mut GroupShard, name: &GroupName) {
        if let Some(summary) = shard.summaries.remove(&shard.whole.hasher().hash_one(name)) {
            let group = HostGroup::new(name.clone());
            self.summarizer.expand(&summary, name, &mut group.state.lock(), Instant::now());
            shard.whole.entry(name.clone()).or_default().named = Some(group);
        }
    }

    /// Takes the groups that have been idle the longest, and last those that `status` lists.
    fn summarize_excess(&self, GroupShard { whole, summaries }: &mut GroupShard, now: Instant) {
        let excess @ 1.. = whole.len().saturating_sub(MAX_WHOLE / SHARDS) else { return };
        let rank = |group: &Arc<HostGroup>| {
            let state = group.state.lock();
            let pace = &state.schedule.pace;
            (state.is_paused(now) || pace.backoff.is_active(now), pace.last_send)
        };
        let mut idle: Vec<_> = whole.values().filter_map(GroupRefs::unused).collect();
        idle.sort_by_cached_key(|group| rank(group));
        let summarized = idle.into_iter().filter_map(|group| {
            let summary = self.summarizer.summarize(&group.name, &group.state.lock(), now)?;
            Some((group.name.clone(), summary))
        });
        for (name, summary) in Vec::from_iter(summarized.take(excess)) {
            whole.remove(&name);
            summaries.insert(whole.hasher().hash_one(&name), summary);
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

    /// The named group, if no request, no write to the store and no other host holds it. None can
    /// take it while its shard is locked.
    fn unused(&self) -> Option<&Arc<HostGroup>> {
        self.named.as_ref().filter(|group| Arc::strong_count(group) == 1 && self.joined.is_none())
    }
}

fn live(group: &Option<Arc<HostGroup>>) -> Option<Arc<HostGroup>> {
    group.as_ref().filter(|group| !group.state.lock().evicted).cloned()
}
