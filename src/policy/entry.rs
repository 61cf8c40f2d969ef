//! What is known about one origin's policy file, and what a fetch changes about it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::digest::Sha256;
use crate::target::Origin;

/// How long a definite answer may be used in place of a file that cannot be fetched (RFC 9309, 2.3.1.4).
pub const STALE_LIMIT: Duration = Duration::from_secs(30 * 24 * 3600);

/// How many User-Agent tokens may each try a site that answers the others 401 or 403.
const MAX_TRIES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub origin: Origin,
    pub resource: Resource,
}

/// The files in which a site states its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Robots,
    Tdmrep,
}

/// A cache entry as it is stored and shared. At least one of `answer` and `failure` is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last definite answer. With a `failure` beside it, it is stale.
    pub answer: Option<Answer>,
    /// Why the latest fetch brought no answer.
    pub failure: Option<Failure>,
    /// When the latest fetch ended.
    pub fetched: Timestamp,
    pub expires: Timestamp,
    /// The User-Agent tokens that were answered 401 or 403, while no rules are known.
    #[serde(rename = "turned_away")]
    pub refused_tokens: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// When the site last gave this answer.
    pub confirmed: Timestamp,
    pub status: u16,
    /// Absent when the site has no such file.
    pub file: Option<Version>,
}

/// One version of a file, and the validators with which to ask whether it has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub sha256: Sha256,
    pub etag: Option<String>,
    pub last_modified: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// The RFC 9209 error type, where waiting will not help: no such name, or a bad certificate.
    #[serde(rename = "lasting")]
    pub permanent: Option<String>,
}

/// The result of one fetch.
#[derive(Clone, Debug, PartialEq)]
pub enum FetchResult {
    File { status: u16, version: Version },
    Unchanged,
    Missing { status: u16 },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ttl: Duration,
    pub miss_ttl: Duration,
}

impl Resource {
    pub fn path(self) -> &'static str {
        match self {
            Self::Robots => "/robots.txt",
            Self::Tdmrep => "/.well-known/tdmrep.json",
        }
    }
}

impl Record {
    /// The record once a fetch under the User-Agent `token` has ended, at `now`.
    pub fn after(
        previous: Option<&Self>,
        result: FetchResult,
        token: &str,
        now: Timestamp,
        lifetimes: Lifetimes,
    ) -> Self {
        let last = previous.and_then(|previous| previous.answer.clone());
        let recent = last.clone().filter(|answer| now < later(answer.confirmed, STALE_LIMIT));
        let has_rules = recent.as_ref().is_some_and(|answer| answer.file.is_some());
        let was_refused = recent.as_ref().is_some_and(|it| matches!(it.status, 401 | 403));
        let earlier_tries = previous.filter(|previous| previous.should_refetch_for(token));
        let earlier_tries = earlier_tries.filter(|previous| now < previous.expires);
        let mut tries = earlier_tries.map_or_else(Vec::new, |record| record.refused_tokens.clone());
        tries.push(token.to_owned());

        let definite = |status, file| Some(Answer { confirmed: now, status, file });
        let (answer, failure, refused_tokens) = match result {
            FetchResult::File { status, version } => {
                (definite(status, Some(version)), None, vec![])
            }
            FetchResult::Unchanged => {
                (last.and_then(|it| definite(it.status, it.file)), None, vec![])
            }
            // These may be aimed at one crawler, and must not lift the rules for all.
            FetchResult::Missing { status: status @ (401 | 403) } if has_rules => {
                let cause = format!("the site answered {status}");
                (recent, Some(Failure { cause, permanent: None }), vec![])
            }
            FetchResult::Missing { status: status @ (401 | 403) } => {
                (definite(status, None), None, tries)
            }
            FetchResult::Missing { status } => (definite(status, None), None, vec![]),
            // The stale answer is a 401 or 403, so other agents still get their own try.
            FetchResult::Failed(failure) if was_refused => (recent, Some(failure), tries),
            FetchResult::Failed(failure) => (recent, Some(failure), vec![]),
        };
        let mut record = Self { answer, failure, fetched: now, expires: now, refused_tokens };
        record.expires = later(now, record.configured_lifetime(lifetimes));
        record
    }

    pub fn version(&self) -> Option<&Version> {
        self.answer.as_ref()?.file.as_ref()
    }

    /// Whether the latest fetch failed, and an earlier answer is used.
    pub fn is_stale(&self) -> bool {
        self.answer.is_some() && self.failure.is_some()
    }

    /// Whether `token` gets a fetch of its own, though the record is fresh.
    pub fn should_refetch_for(&self, token: &str) -> bool {
        (1..MAX_TRIES).contains(&self.refused_tokens.len())
            && !self.refused_tokens.iter().any(|tried| tried.eq_ignore_ascii_case(token))
    }

    /// Counted from `fetched`. Settings that have changed since can shorten it.
    pub fn lifetime(&self, lifetimes: Lifetimes) -> Duration {
        let granted = self.expires.duration_since(self.fetched).unsigned_abs();
        granted.min(self.configured_lifetime(lifetimes))
    }

    fn configured_lifetime(&self, lifetimes: Lifetimes) -> Duration {
        match (self.version(), &self.failure) {
            (Some(_), None) => lifetimes.ttl,
            _ => lifetimes.miss_ttl,
        }
    }
}

fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIMES: Lifetimes =
        Lifetimes { ttl: Duration::from_secs(3600), miss_ttl: Duration::from_secs(300) };
    const DAY: i64 = 24 * 3600;

    fn rules() -> FetchResult {
        let version = Version { sha256: Sha256::of(b"rules"), etag: None, last_modified: None };
        FetchResult::File { status: 200, version }
    }

    fn missing(status: u16) -> FetchResult {
        FetchResult::Missing { status }
    }

    fn failed() -> FetchResult {
        FetchResult::Failed(Failure { cause: "timed out".into(), permanent: None })
    }

    /// The record after fetches at these seconds, under these tokens.
    fn after<const N: usize>(fetches: [(i64, &str, FetchResult); N]) -> Record {
        let step = |previous: Option<Record>, (second, token, result): (i64, &str, FetchResult)| {
            let now = Timestamp::from_second(second).unwrap();
            Some(Record::after(previous.as_ref(), result, token, now, LIFETIMES))
        };
        fetches.into_iter().fold(None, step).unwrap()
    }

    #[test]
    fn only_confirmed_rules_get_the_long_lifetime() {
        let seconds = |record: Record| record.lifetime(LIFETIMES).as_secs();
        assert_eq!(seconds(after([(0, "a", rules())])), 3600);
        assert_eq!(seconds(after([(0, "a", rules()), (DAY, "a", FetchResult::Unchanged)])), 3600);
        assert_eq!(seconds(after([(0, "a", missing(404))])), 300);
        assert_eq!(seconds(after([(0, "a", failed())])), 300);
        assert_eq!(seconds(after([(0, "a", rules()), (DAY, "a", failed())])), 300);
    }

    #[test]
    fn new_settings_shorten_a_lifetime_and_never_lengthen_it() {
        let record = after([(0, "a", rules())]);
        let under = |ttl| record.lifetime(Lifetimes { ttl: Duration::from_secs(ttl), ..LIFETIMES });
        assert_eq!((under(60).as_secs(), under(7200).as_secs()), (60, 3600));
    }

    #[test]
    fn a_definite_answer_outlasts_failures_for_thirty_days_from_its_confirmation() {
        for first in [rules(), missing(404)] {
            let outage = |days| {
                after([(0, "a", first.clone()), (DAY, "a", failed()), (days * DAY, "a", failed())])
            };
            assert!(outage(29).is_stale());
            assert_eq!(outage(30).answer, None);
        }
        let renewed = (20 * DAY, "a", FetchResult::Unchanged);
        assert!(after([(0, "a", rules()), renewed, (40 * DAY, "a", failed())]).is_stale());
    }

    #[test]
    fn a_401_or_403_does_not_replace_recent_rules() {
        for status in [401, 403] {
            let then = |days| after([(0, "a", rules()), (days * DAY, "b", missing(status))]);
            assert!(then(29).version().is_some() && !then(29).should_refetch_for("c"));
            assert_eq!(then(31).version(), None);
        }
        assert_eq!(after([(0, "a", rules()), (DAY, "b", missing(404))]).version(), None);
    }

    #[test]
    fn four_tokens_get_one_try_each_per_miss_lifetime() {
        let no = || missing(403);
        let three = after([(0, "a", no()), (1, "b", failed()), (2, "c", no())]);
        assert_eq!(
            ["A", "b", "c", "d"].map(|t| three.should_refetch_for(t)),
            [false, false, false, true]
        );
        let four = after([(0, "a", no()), (1, "b", no()), (2, "c", no()), (3, "d", no())]);
        assert!(!four.should_refetch_for("e"));
        assert!(after([(0, "a", no()), (301, "b", no())]).should_refetch_for("a"));
        assert!(after([(0, "a", no()), (301, "a", failed())]).should_refetch_for("b"));
        assert!(!after([(0, "a", missing(404))]).should_refetch_for("b"));
    }
}
