//! The set through which a fleet's gates tell each other of overrides. Each shard and each gate keeps
//! all of them, and the gates restore what a shard has lost.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use jiff::Timestamp;

use super::client::Fleet;
use super::error::Outage;
use super::script::{Call, Script, script};
use crate::policy::overrides::{Override, OverrideSet};

static OVERRIDES: LazyLock<Script> = script!("overrides.lua");

/// What tells a change of each shard's set, by tag.
#[derive(Clone, Default)]
pub struct OverrideStamps(HashMap<String, String>);

/// A set's stamp and its members.
type StampedSet = (String, Vec<String>);

impl Fleet {
    /// Whether any shard's overrides have changed since [`Self::exchange_overrides`] gave `stamps`.
    pub async fn has_new_overrides(&self, stamps: &OverrideStamps) -> Result<bool, Outage> {
        let seen = |tag: &str| stamps.0.get(tag).map_or("", String::as_str);
        let call = |tag: &str| self.change_overrides(tag, seen(tag), &[], &[]);
        let replies = self.run_on_each_shard::<StampedSet>(call).await?;
        Ok(replies.iter().any(|(tag, (stamp, _))| stamp != seen(tag)))
    }

    /// Merges `own` with the overrides of every shard that is up, on those shards too.
    pub async fn exchange_overrides(
        &self,
        own: &OverrideSet,
    ) -> Result<(OverrideSet, OverrideStamps), Outage> {
        let read = |tag: &str| self.change_overrides(tag, "", &[], &[]);
        let replies = self.run_on_each_shard::<StampedSet>(read).await?;
        let mut merged = own.clone();
        merged.merge(replies.iter().flat_map(|(_, (_, members))| members).filter_map(parse));
        merged.expire(Timestamp::now());

        let mut stamps = OverrideStamps::default();
        for (tag, (mut stamp, mut members)) in replies {
            let kept: HashSet<_> = merged.iter().map(|it| it.id.clone()).collect();
            let shared: HashSet<_> = members.iter().filter_map(parse).map(|it| it.id).collect();
            let missing = merged.iter().filter(|it| !shared.contains(&it.id));
            let missing: Vec<_> = missing.filter_map(|it| serde_json::to_string(it).ok()).collect();
            members.retain(|member| parse(member).is_some_and(|it| !kept.contains(&it.id)));
            if !missing.is_empty() || !members.is_empty() {
                let change = self.change_overrides(&tag, "", &missing, &members);
                (stamp, members) = self.run(&change).await?;
                merged.merge(members.iter().filter_map(parse));
            }
            stamps.0.insert(tag, stamp);
        }
        Ok((merged, stamps))
    }

    fn change_overrides(&self, tag: &str, seen: &str, add: &[String], remove: &[String]) -> Call {
        let keys = ["overrides", "overrides-stamp"].map(|name| self.key(tag, name));
        OVERRIDES.call(keys, (seen, self.token(), add.len(), add, remove))
    }
}

/// What a later release has written is left alone.
fn parse(member: impl AsRef<str>) -> Option<Override> {
    serde_json::from_str(member.as_ref()).ok()
}
