//! Selects requests.

use jiff::Timestamp;
use serde::Deserialize;

use super::request::LoggedRequest;
use crate::audit::id::Id;
use crate::audit::record::{Decision, Reason, Verdict};

/// A request must meet every condition that is set, and one value of each list.
#[derive(Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Spelled as in a logged URL. `*.a.test` stands for the names below `a.test`.
    pub hosts: Vec<String>,
    pub clients: Vec<String>,
    pub verdict: Option<VerdictFilter>,
    pub reasons: Vec<Reason>,
    pub ids: Vec<String>,
    /// Part of the URL.
    pub url: Option<String>,
}

/// A logged verdict, or one of the two cases that the log's table tells apart.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerdictFilter {
    Allow,
    Deny,
    Reported,
    Withheld,
}

impl Filter {
    pub fn covers(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time < until)
    }

    /// The test of a decision whose response is not known yet.
    pub fn may_match(&self, time: Timestamp, decision: &Decision) -> bool {
        let may_be_reserved = decision.is_forwarded() && !decision.purposes.is_empty();
        let url = decision.url.as_deref().unwrap_or_default();
        self.covers(time)
            && one_of(&self.hosts, |name| {
                decision.host().is_some_and(|host| matches_host(name, host))
            })
            && one_of(&self.clients, |client| decision.client.as_deref() == Some(client))
            && self.verdict.is_none_or(|verdict| match verdict {
                VerdictFilter::Allow => decision.verdict == Verdict::Allow,
                VerdictFilter::Deny => decision.verdict == Verdict::Deny,
                VerdictFilter::Reported => !decision.enforced || may_be_reserved,
                VerdictFilter::Withheld => may_be_reserved,
            })
            && self.matches_reason(decision.reason, may_be_reserved)
            && one_of(&self.ids, |id| Id::from(id.as_str()) == decision.id)
            && self.url.as_ref().is_none_or(|part| url.contains(part))
    }

    /// The rest of the test, for a request that has passed [`Self::may_match`].
    pub fn matches_end(&self, request: &LoggedRequest) -> bool {
        let is_reserved = request.response.as_ref().is_some_and(|response| response.reserved);
        self.matches_reason(request.decision.reason, is_reserved)
            && match self.verdict {
                Some(VerdictFilter::Reported) => request.is_reported(),
                Some(VerdictFilter::Withheld) => request.is_withheld(),
                _ => true,
            }
    }

    fn matches_reason(&self, logged: Reason, is_reserved_by_header: bool) -> bool {
        one_of(&self.reasons, |&reason| {
            reason == logged || (reason == Reason::UsageReserved && is_reserved_by_header)
        })
    }
}

impl VerdictFilter {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Reported => "reported",
            Self::Withheld => "withheld",
        }
    }
}

fn one_of<T>(values: &[T], test: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(test)
}

fn matches_host(pattern: &str, host: &str) -> bool {
    pattern.strip_prefix('*').map_or(pattern == host, |suffix| host.ends_with(suffix))
}
