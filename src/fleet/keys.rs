//! The names of a fleet's keys, and the slots in which a Cluster keeps them.

use std::fmt::Display;

use redis::cluster_routing::Slot;

/// The version of the keys and their contents.
const VERSION: &str = "v1";
/// The tag of a single server. In a Cluster, the other shards have this with a number added.
pub const FIRST_TAG: &str = "fleet";
/// Every slot has one of the tags up to this number.
const LAST_TAG: u32 = 500_000;

pub struct Keys {
    /// `fleet.prefix` and the version.
    prefix: String,
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        Self { prefix: format!("{prefix}:{VERSION}") }
    }

    /// The `tag` decides the key's slot, and so its shard.
    pub fn key(&self, tag: impl Display, name: impl Display) -> String {
        format!("{}:{{{tag}}}:{name}", self.prefix)
    }

    /// The key that the heartbeat of the shard with this tag writes.
    pub fn state(&self, tag: &str) -> String {
        self.key(tag, "state")
    }

    /// The key that lists the clears on the shard with this tag.
    pub fn clears(&self, tag: &str) -> String {
        self.key(tag, "clears")
    }

    /// The pattern by which `SCAN` finds every entry of this fleet, and none of another.
    pub fn entry_pattern(&self) -> String {
        let literal: String = self.prefix.chars().flat_map(|it| ['\\', it]).collect();
        format!("{literal}:{{*}}:entry:*")
    }

    /// The pattern of all keys under this `fleet.prefix`, as an operator would write it in an ACL.
    pub fn acl_pattern(prefix: &str) -> String {
        let escape = |it: char| r"*?[]\".contains(it).then_some('\\').into_iter().chain([it]);
        prefix.chars().flat_map(escape).chain(":*".chars()).collect()
    }

    /// The first tag whose [`Self::state`] is in a slot that `accepts`. If the prefix holds a hash tag
    /// of its own, as in `{crawl}`, all keys are in one slot, and no other has a tag.
    pub fn first_tag(&self, accepts: impl Fn(Slot) -> bool) -> Option<String> {
        let own_tag = self.prefix.split_once('{').and_then(|(_, rest)| rest.split_once('}'));
        let last = if own_tag.is_some_and(|(tag, _)| !tag.is_empty()) { 0 } else { LAST_TAG };
        tags(last).find(|tag| accepts(Slot::for_key(self.state(tag))))
    }
}

fn tags(last: u32) -> impl Iterator<Item = String> {
    let numbered = (1..=last).map(|number| format!("{FIRST_TAG}-{number}"));
    [FIRST_TAG.to_owned()].into_iter().chain(numbered)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_shard_of_any_one_slot_has_a_tag() {
        assert_eq!(tags(LAST_TAG).map(Slot::for_key).collect::<HashSet<_>>().len(), 16_384);
    }
}
