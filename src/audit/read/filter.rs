//! Picks decisions.

use jiff::Timestamp;

use super::Decision;
use crate::audit::{Reason, Verdict};

/// A decision must meet every condition that is set, and one value of each list.
#[derive(Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Spelled as in a logged URL. `*.a.test` stands for the names below `a.test`.
    pub hosts: Vec<String>,
    pub clients: Vec<String>,
    pub verdict: Option<Verdict>,
    pub reasons: Vec<Reason>,
    pub ids: Vec<String>,
    /// Part of the URL.
    pub url: Option<String>,
}

impl Filter {
    pub fn covers(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time < until)
    }

    pub fn admits(&self, time: Timestamp, decision: &Decision) -> bool {
        let url = decision.url.as_deref().unwrap_or_default();
        self.covers(time)
            && one_of(&self.hosts, |name| decision.host().is_some_and(|host| names(name, host)))
            && one_of(&self.clients, |client| decision.client.as_ref() == Some(client))
            && self.verdict.is_none_or(|verdict| verdict == decision.verdict)
            && one_of(&self.reasons, |&reason| reason == decision.reason)
            && one_of(&self.ids, |id| id.eq_ignore_ascii_case(&decision.id))
            && self.url.as_ref().is_none_or(|part| url.contains(part))
    }
}

fn one_of<T>(values: &[T], test: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(test)
}

fn names(pattern: &str, host: &str) -> bool {
    pattern.strip_prefix('*').map_or(pattern == host, |suffix| host.ends_with(suffix))
}
