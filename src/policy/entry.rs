//! What is known about one origin's policy file, and what a fetch changes about it.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::challenge::Challenge;
use super::identity::share_a_key;
use super::restriction::{CredentialsId, Restriction, TryOutcome};
use crate::digest::Sha256;
use crate::target::{Host, Origin};

/// How long a definite answer may be used in place of a file that cannot be fetched (RFC 9309,
/// 2.3.1.4).
pub const STALE_LIMIT: Duration = Duration::from_secs(30 * 24 * 3600);

/// How many crawlers get a fetch of their own from a site that answers the others with 401, 403 or
/// a challenge. The limit applies to unsigned crawlers together, and to each signing key
/// separately.
const MAX_TRIES: usize = 4;

/// The shortest lifetime of an entry after a Retry-After. It doubles with each failure in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(1);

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
    AiTxt,
}

/// A cache entry as it is stored and shared. At least one of `answer` and `failure` is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last definite answer, which is stale if `failure` is set too.
    pub answer: Option<Answer>,
    /// Why the latest fetch brought no answer.
    pub failure: Option<Failure>,
    /// When the latest fetch ended.
    pub fetched: Timestamp,
    /// How long before `fetched` the gate decided to fetch, with any time that it was suspended.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    pub took: Duration,
    pub expires: Timestamp,
    /// The [crawlers](super::identity::crawler_name) that were answered 401, 403 or a challenge,
    /// while no rules are known.
    #[serde(rename = "turned_away")]
    pub refused_crawlers: Vec<String>,
    /// Set if the site kept the file from the latest fetch without credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restriction: Option<Box<Restriction>>,
    /// The origin that each redirect of the latest fetch led to.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub redirects: Box<[String]>,
    /// The hosts that had a part in the record without their certificates being verified.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub unverified: Box<[Host]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// When the site last gave this answer.
    pub confirmed: Timestamp,
    pub status: u16,
    /// The version that the site served, or `None` if the site has no such file.
    pub file: Option<Version>,
}

/// One version of a file, and the validators with which to ask whether it has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub sha256: Sha256,
    pub etag: Option<String>,
    pub last_modified: Option<String>,
    /// The site showed this version only to a crawler's credentials.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_private: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// The RFC 9209 error type, where waiting will not help: no such name, or a bad certificate.
    #[serde(rename = "lasting")]
    pub permanent: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<RetryAfter>,
    /// How many fetches in a row had failed before this one.
    #[serde(default)]
    pub earlier_failures: u8,
    /// Set if the failure may be due to the fetching gate. It then binds only gates that are alike.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approach: Option<Box<Approach>>,
}

/// How a gate tried to reach a site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approach {
    /// The file's origin, and those that redirects led to.
    pub origins: Vec<String>,
    /// A digest of the gate's settings for reaching them.
    pub route: Sha256,
    /// The limits on the whole fetch, on connecting and on reading, if one may have ended the fetch.
    pub timeouts: Option<[Duration; 3]>,
}

/// What a 429 or 503 asked for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetryAfter {
    pub status: Option<u16>,
    pub wait: Duration,
    /// False if a redirect led to another host, which does not speak for this one.
    pub from_own_host: bool,
}

/// The result of one fetch.
#[derive(Clone, Debug, PartialEq)]
pub enum FetchResult {
    File {
        status: u16,
        version: Version,
    },
    Unchanged,
    /// HTML with nothing of the file in it.
    WebPage {
        status: u16,
        version: Version,
    },
    /// A 4xx, or the last of too many redirects.
    Missing {
        status: u16,
        challenge: Option<Challenge>,
    },
    /// A challenge with any other status.
    Challenged(Failure),
    Failed(Failure),
}

/// What was known before a fetch.
#[derive(Clone, Copy)]
pub struct Previous<'a> {
    pub record: &'a Record,
    /// The record cites a real policy file, as opposed to a web page or no file.
    pub has_rules: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ttl: Duration,
    pub miss_ttl: Duration,
}

/// The file's URL. Entries are stored under this text, so it must not change between releases.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.resource.path())
    }
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::Robots, Self::Tdmrep, Self::AiTxt];

    pub fn path(self) -> &'static str {
        match self {
            Self::Robots => "/robots.txt",
            Self::Tdmrep => "/.well-known/tdmrep.json",
            Self::AiTxt => "/ai.txt",
        }
    }
}

impl Version {
    /// A public version of a file, without validators.
    pub fn of(file: &[u8]) -> Self {
        Self { sha256: Sha256::of(file), etag: None, last_modified: None, is_private: false }
    }
}

impl Failure {
    pub fn new(cause: String) -> Self {
        Self { cause, permanent: None, retry_after: None, earlier_failures: 0, approach: None }
    }

    /// The site has answered, but not with the file.
    pub fn answered(status: u16, challenge: Option<Challenge>) -> Self {
        Self::new(match challenge {
            Some(challenge) => format!("the site answered {status} with {challenge}"),
            None => format!("the site answered {status}"),
        })
    }

    fn lifetime(&self, miss_ttl: Duration) -> Duration {
        let Some(RetryAfter { wait, .. }) = self.retry_after else { return miss_ttl };
        let pause = FIRST_PAUSE * 2_u32.saturating_pow(self.earlier_failures.into());
        wait.max(pause.min(miss_ttl))
    }
}

impl FetchResult {
    /// Only a file, a 404 or a 410 replaces known rules. Anything else is a failure beside them.
    fn against_known_rules(self) -> Self {
        Self::Failed(match self {
            Self::File { .. } | Self::Unchanged | Self::Missing { status: 404 | 410, .. } => {
                return self;
            }
            Self::WebPage { status, .. } => {
                Failure::new(format!("the site answered {status} with a web page, not the file"))
            }
            Self::Missing { status: 300..400, .. } => {
                Failure::new("the site redirects in a loop, or too often".into())
            }
            Self::Missing { status, challenge } => Failure::answered(status, challenge),
            Self::Challenged(failure) | Self::Failed(failure) => failure,
        })
    }
}

impl Record {
    /// The record once a fetch for `crawler` has ended, at `now`.
    pub fn after(
        previous: Option<Previous<'_>>,
        result: FetchResult,
        crawler: &str,
        now: Timestamp,
        lifetimes: Lifetimes,
    ) -> Self {
        let earlier = previous.map(|previous| previous.record);
        let last = earlier.and_then(|record| record.answer.clone());
        let recent = last.clone().filter(|answer| answer.can_stand_in(now));
        let has_rules = recent.is_some() && previous.is_some_and(|previous| previous.has_rules);
        let result = if has_rules { result.against_known_rules() } else { result };

        let mut tries = earlier
            .filter(|record| now < record.expires && record.should_refetch_for(crawler))
            .map_or_else(Vec::new, |record| record.refused_crawlers.clone());
        let was_refused =
            !tries.is_empty() || recent.as_ref().is_some_and(|it| matches!(it.status, 401 | 403));
        let others_may_try = match &result {
            FetchResult::Missing { status, challenge } => {
                matches!(status, 401 | 403) || challenge.is_some()
            }
            FetchResult::Challenged(failure) => failure.retry_after.is_none(),
            FetchResult::Failed(failure) => was_refused && failure.retry_after.is_none(),
            _ => false,
        };
        tries.push(crawler.to_owned());
        let refused_crawlers = if others_may_try { tries } else { Vec::new() };

        let definite = |status, file| Some(Answer { confirmed: now, status, file });
        let (answer, failure) = match result {
            FetchResult::File { status, version } | FetchResult::WebPage { status, version } => {
                (definite(status, Some(version)), None)
            }
            FetchResult::Unchanged => (last.and_then(|it| definite(it.status, it.file)), None),
            FetchResult::Missing { status, .. } => (definite(status, None), None),
            FetchResult::Challenged(failure) | FetchResult::Failed(failure) => {
                let before = earlier.and_then(|record| record.failure.as_ref());
                let earlier_failures = before.map_or(0, |it| it.earlier_failures.saturating_add(1));
                (recent, Some(Failure { earlier_failures, ..failure }))
            }
        };
        let mut record = Self {
            answer,
            failure,
            fetched: now,
            took: Duration::ZERO,
            expires: now,
            refused_crawlers,
            restriction: None,
            redirects: Box::default(),
            unverified: Box::default(),
        };
        record.expires = later(now, record.configured_lifetime(lifetimes));
        record
    }

    /// Notes that the site kept the file from the fetch that made this record. The tries with
    /// credentials in `earlier` still count, unless `earlier` has expired.
    pub fn restrict(&mut self, mut restriction: Restriction, earlier: Option<&Self>) {
        let fresh = earlier.filter(|earlier| self.fetched < earlier.expires);
        if let Some(earlier) = fresh.and_then(|it| it.restriction.as_ref()) {
            restriction.tries.clone_from(&earlier.tries);
        }
        self.restriction = Some(restriction.into());
    }

    /// The record once a fetch with a crawler's credentials has ended, at `now`.
    pub fn after_try(
        previous: Previous<'_>,
        result: FetchResult,
        outcome: TryOutcome,
        credentials: CredentialsId,
        now: Timestamp,
        lifetimes: Lifetimes,
    ) -> Self {
        let earlier = previous.record;
        let anew = |result| Self::after(Some(previous), result, "", now, lifetimes);
        let mut record = match (result, outcome) {
            (FetchResult::File { status, version }, TryOutcome::Shown) => {
                let version =
                    Version { etag: None, last_modified: None, is_private: true, ..version };
                anew(FetchResult::File { status, version })
            }
            (result, TryOutcome::Failed) => {
                Self { refused_crawlers: earlier.refused_crawlers.clone(), ..anew(result) }
            }
            // The credentials got past the challenge, and the site has no such file. The page that
            // it showed instead is not kept, since it may show the crawler's own account.
            (
                FetchResult::File { status, .. }
                | FetchResult::WebPage { status, .. }
                | FetchResult::Missing { status: status @ (404 | 410), .. },
                _,
            ) if earlier.answer.is_none() => anew(FetchResult::Missing { status, challenge: None }),
            _ => Self { fetched: now, expires: earlier.expires.max(now), ..earlier.clone() },
        };
        let mut restriction = earlier.restriction.clone().unwrap_or_default();
        restriction.add_try(credentials, outcome);
        record.restriction = Some(restriction);
        record
    }

    /// Completes a record that was made from `target`, the entry of the origin to which the file
    /// redirects. The record lasts no longer than that entry, which is fresh for `remaining`.
    pub fn inherit(&mut self, target: &Self, remaining: Duration) {
        self.expires = self.expires.min(later(self.fetched, remaining));
        if self.answer.is_none() {
            self.answer = target.answer.as_ref().map(Answer::without_validators);
        }
        if self.refused_crawlers.is_empty() && !self.is_stale() {
            self.refused_crawlers.clone_from(&target.refused_crawlers);
        }
    }

    pub fn redirect_origins(&self) -> impl Iterator<Item = Origin> {
        self.redirects.iter().filter_map(|origin| origin.parse().ok())
    }

    /// Whether these credentials get a fetch of their own, `age` after the latest fetch.
    pub fn should_try(&self, credentials: &CredentialsId, age: Duration) -> bool {
        self.retry_after().is_none()
            && self.restriction.as_ref().is_some_and(|it| it.should_try(credentials, age))
    }

    /// When the latest fetch began. What the site answered may be as old as this.
    pub fn began(&self) -> Timestamp {
        self.fetched.checked_sub(self.took).unwrap_or(Timestamp::MIN)
    }

    /// Whether `stored` is the better record, so that this record must not replace it. It is if its
    /// fetch began later, or brought an answer while this record's fetch was failing. A record from
    /// the future was written before the clock was set back, and overtakes nothing.
    pub fn is_overtaken_by(&self, stored: &Self, now: Timestamp) -> bool {
        let only_this_failed = self.failure.is_some() && stored.failure.is_none();
        let stored_at = if only_this_failed { stored.fetched } else { stored.began() };
        stored_at > self.began() && stored.fetched <= now
    }

    pub fn approach(&self) -> Option<&Approach> {
        self.failure.as_ref()?.approach.as_deref()
    }

    pub fn retry_after(&self) -> Option<RetryAfter> {
        self.failure.as_ref()?.retry_after
    }

    pub fn version(&self) -> Option<&Version> {
        self.answer.as_ref()?.file.as_ref()
    }

    /// Whether the latest fetch failed, and an earlier answer is used.
    pub fn is_stale(&self) -> bool {
        self.answer.is_some() && self.failure.is_some()
    }

    /// Whether `crawler` gets a fetch of its own, though the record is fresh.
    pub fn should_refetch_for(&self, crawler: &str) -> bool {
        let tries = &self.refused_crawlers;
        !tries.is_empty()
            && tries.iter().filter(|tried| share_a_key(tried, crawler)).count() < MAX_TRIES
            && !tries.iter().any(|tried| tried.eq_ignore_ascii_case(crawler))
    }

    /// How long after `fetched` the record stays fresh. A later change of the settings can shorten
    /// the lifetime, but never lengthen it.
    pub fn lifetime(&self, lifetimes: Lifetimes) -> Duration {
        let granted = self.expires.duration_since(self.fetched).unsigned_abs();
        granted.min(self.configured_lifetime(lifetimes))
    }

    fn configured_lifetime(&self, lifetimes: Lifetimes) -> Duration {
        match (self.version(), &self.failure) {
            (_, Some(failure)) => failure.lifetime(lifetimes.miss_ttl),
            (Some(_), None) => lifetimes.ttl,
            (None, None) => lifetimes.miss_ttl,
        }
    }
}

impl Answer {
    /// A copy for an origin that redirects to this answer's file. The copy has no validators, since
    /// at that origin they could match another file.
    pub fn without_validators(&self) -> Self {
        let file = self.file.clone().map(|it| Version { etag: None, last_modified: None, ..it });
        Self { file, ..*self }
    }

    /// Whether the answer may be used while the file cannot be fetched. A 202 never may: a store
    /// written by version 0.1 holds challenges with that status as if they were the file.
    fn can_stand_in(&self, now: Timestamp) -> bool {
        now < later(self.confirmed, STALE_LIMIT) && self.status != 202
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
        FetchResult::File { status: 200, version: Version::of(b"rules") }
    }

    fn missing(status: u16) -> FetchResult {
        FetchResult::Missing { status, challenge: None }
    }

    fn failed() -> FetchResult {
        FetchResult::Failed(Failure::new("timed out".into()))
    }

    fn challenged() -> FetchResult {
        FetchResult::Challenged(Failure::answered(202, None))
    }

    fn web_page() -> FetchResult {
        FetchResult::WebPage { status: 200, version: Version::of(b"<html>") }
    }

    fn busy(seconds: u64) -> FetchResult {
        let retry_after =
            RetryAfter { status: None, wait: Duration::from_secs(seconds), from_own_host: true };
        let failure = Failure::answered(503, None);
        FetchResult::Failed(Failure { retry_after: Some(retry_after), ..failure })
    }

    /// The record after fetches at these seconds, under these tokens.
    fn after(fetches: impl IntoIterator<Item = (i64, &'static str, FetchResult)>) -> Record {
        let step = |previous: Option<Record>, (second, token, result): (i64, &str, FetchResult)| {
            let now = Timestamp::from_second(second).unwrap();
            let previous = previous.as_ref().map(|record| Previous {
                record,
                has_rules: record.version().is_some_and(|it| it.sha256 == Sha256::of(b"rules")),
            });
            Some(Record::after(previous, result, token, now, LIFETIMES))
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
    fn only_a_file_a_404_or_a_410_replaces_recent_rules() {
        let known = after([(0, "a", rules())]);
        let then = |days, result| after([(0, "a", rules()), (days * DAY, "b", result)]);
        let statuses = [302, 400, 401, 403, 451].map(missing);
        for result in statuses.into_iter().chain([web_page(), challenged()]) {
            let kept = then(29, result.clone());
            assert!(kept.is_stale() && kept.answer == known.answer, "{result:?}");
            assert!(!kept.should_refetch_for("c"));
            assert_ne!(then(31, result).version(), known.version());
        }
        assert_eq!([404, 410].map(|it| then(1, missing(it)).version().is_none()), [true; 2]);
        assert!(!after([(0, "a", web_page()), (DAY, "a", web_page())]).is_stale());
    }

    #[test]
    fn a_retry_after_sets_the_lifetime_unless_the_doubling_pause_is_longer() {
        let seconds = |record: Record| record.lifetime(LIFETIMES).as_secs();
        let in_a_row = |count, wait| seconds(after((0..count).map(|at| (at, "a", busy(wait)))));
        assert_eq!([1, 2, 3, 9, 10, 300].map(|count| in_a_row(count, 0)), [1, 2, 4, 256, 300, 300]);
        assert_eq!([1, 2, 3].map(|count| in_a_row(count, 3)), [3, 3, 4]);
        assert_eq!(in_a_row(1, 7200), 7200);
        assert_eq!(seconds(after([(0, "a", busy(1)), (1, "a", rules()), (2, "a", busy(1))])), 1);
        assert_eq!(seconds(after([(0, "a", busy(1)), (1, "a", failed())])), 300);
    }

    #[test]
    fn a_challenge_leaves_others_their_try_and_a_retry_after_does_not() {
        let two = after([(0, "a", challenged()), (1, "b", failed())]);
        assert_eq!(["a", "b", "c"].map(|it| two.should_refetch_for(it)), [false, false, true]);
        assert!(!after([(0, "a", missing(403)), (1, "b", busy(60))]).should_refetch_for("c"));
    }

    #[test]
    fn four_tokens_get_one_try_each_per_miss_lifetime() {
        let no = || missing(403);
        let three = after([(0, "a", no()), (1, "b", failed()), (2, "c", no())]);
        let refetches = ["A", "b", "c", "d"].map(|token| three.should_refetch_for(token));
        assert_eq!(refetches, [false, false, false, true]);
        let four = after([(0, "a", no()), (1, "b", no()), (2, "c", no()), (3, "d", no())]);
        assert!(!four.should_refetch_for("e"));
        assert!(after([(0, "a", no()), (301, "b", no())]).should_refetch_for("a"));
        assert!(after([(0, "a", no()), (301, "a", failed())]).should_refetch_for("b"));
        assert!(!after([(0, "a", missing(404))]).should_refetch_for("b"));
    }
}
