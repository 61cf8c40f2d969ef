//! The set through which a fleet's gates tell each other of overrides. Each gate keeps all of them,
//! and restores what the server has lost.

use std::collections::HashSet;
use std::sync::LazyLock;

use jiff::Timestamp;
use redis::Script;

use super::client::Fleet;
use super::error::Outage;
use super::script::script;
use crate::policy::overrides::{Override, OverrideSet};

static OVERRIDES: LazyLock<Script> = script!("overrides.lua");

impl Fleet {
    /// Whether the server's overrides have changed since [`Self::exchange_overrides`] gave `stamp`.
    pub async fn has_new_overrides(&self, stamp: &str) -> Result<bool, Outage> {
        Ok(self.change_overrides(stamp, &[], &[]).await?.0 != stamp)
    }

    /// Merges `own` with the server's overrides, on the server too. Gives the result and its stamp.
    pub async fn exchange_overrides(
        &self,
        own: &OverrideSet,
    ) -> Result<(OverrideSet, String), Outage> {
        let mut merged = own.clone();
        let (mut stamp, mut members) = self.change_overrides("", &[], &[]).await?;
        // What a later release has written is left alone.
        let parse = |member: &String| serde_json::from_str::<Override>(member).ok();
        merged.merge(members.iter().filter_map(parse));
        merged.expire(Timestamp::now());

        let kept: HashSet<_> = merged.iter().map(|it| it.id.clone()).collect();
        let shared: HashSet<_> = members.iter().filter_map(parse).map(|it| it.id).collect();
        let missing = merged.iter().filter(|it| !shared.contains(&it.id));
        let missing: Vec<_> = missing.filter_map(|it| serde_json::to_string(it).ok()).collect();
        members.retain(|member| parse(member).is_some_and(|it| !kept.contains(&it.id)));
        if !missing.is_empty() || !members.is_empty() {
            (stamp, members) = self.change_overrides("", &missing, &members).await?;
            merged.merge(members.iter().filter_map(parse));
        }
        Ok((merged, stamp))
    }

    async fn change_overrides(
        &self,
        seen: &str,
        add: &[String],
        remove: &[String],
    ) -> Result<(String, Vec<String>), Outage> {
        let mut call = OVERRIDES.key(self.key("fleet", "overrides"));
        call.key(self.key("fleet", "overrides-stamp"));
        self.run(call.arg((seen, self.token(), add.len())).arg(add).arg(remove)).await
    }
}
