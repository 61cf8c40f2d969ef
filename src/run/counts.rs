//! What became of a run's requests, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use parking_lot::{Mutex, MutexGuard};

use crate::audit::report::{Cell, Tally};
use crate::audit::{Decision, Fetch, Id, Observer, Reason, Response, Verdict};
use crate::text::clipped;

/// URLs that are watched for a later fetch. Refusals beyond that are only counted.
const MOST_POSTPONED: usize = 20_000;
/// Requests whose URL is kept until their response.
const MOST_UNDER_WAY: usize = 100_000;
const LONGEST_URL: usize = 300;

pub struct Counter {
    counts: Mutex<Counts>,
    hasher: RandomState,
}

pub struct Counts {
    pub total: Verdicts,
    /// Allowed, but the site gave no whole answer.
    pub failed: u64,
    /// Allowed, but the answer reserved the client's purpose.
    pub withheld: u64,
    pub hosts: Tally<Verdicts, 1>,
    /// Denied and withheld requests by host, and by the rule or else the reason.
    pub grounds: Tally<Verdicts, 2>,
    /// By the hash of the whole URL, since two may differ only in what is redacted.
    pub postponed: HashMap<u64, Postponed>,
    /// Refusals for the moment that found no room.
    pub unwatched: u64,
    /// How many refusals for the moment there have been.
    postponements: u64,
    under_way: HashMap<Id, Page>,
}

/// What is kept of a request until its response.
struct Page {
    /// The hash of the URL before masking.
    key: u64,
    host: String,
    url: String,
}

#[derive(Clone, Copy, Default)]
pub struct Verdicts {
    pub allowed: u64,
    pub refused: u64,
    /// Those of the allowed that only report mode let through.
    pub reported: u64,
}

/// A URL that the gate or the site refused only for the moment, and that has not been fetched since.
pub struct Postponed {
    /// Sorts by the time of refusal.
    pub order: u64,
    pub url: String,
    pub cause: &'static str,
}

impl Counter {
    pub fn new(_: &[String]) -> Self {
        let counts = Counts {
            total: Verdicts::default(),
            failed: 0,
            withheld: 0,
            hosts: Tally::with_megabytes(8),
            grounds: Tally::with_megabytes(4),
            postponed: HashMap::new(),
            unwatched: 0,
            postponements: 0,
            under_way: HashMap::new(),
        };
        Self { counts: counts.into(), hasher: RandomState::new() }
    }

    /// Requests wait while this is held.
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock()
    }

    fn page(&self, decision: &Decision) -> Option<Page> {
        let (host, url) = (decision.host()?, decision.url.as_deref()?);
        let unmasked = decision.target.map(|target| target.path.as_str());
        let key = self.hasher.hash_one((url, unmasked));
        Some(Page { key, host: host.into(), url: clipped(url, LONGEST_URL).into_owned() })
    }
}

impl Counts {
    fn follow(&mut self, decision: &Decision, page: Page) {
        let reason = decision.reason;
        if decision.is_forwarded() {
            if self.under_way.len() < MOST_UNDER_WAY {
                self.under_way.insert(decision.id, page);
            }
        } else if is_for_the_moment(reason) {
            self.postpone(page, reason.as_str());
        } else if is_final(reason) || reason == Reason::RobotsTxt {
            // The cache answers for robots.txt, so no response will follow.
            self.postponed.remove(&page.key);
        }
    }

    fn postpone(&mut self, Page { key, url, .. }: Page, cause: &'static str) {
        self.postponements += 1;
        if self.postponed.len() < MOST_POSTPONED || self.postponed.contains_key(&key) {
            self.postponed.insert(key, Postponed { order: self.postponements, url, cause });
        } else {
            self.unwatched += 1;
        }
    }
}

impl Observer for Counter {
    fn decision(&self, decision: &Decision) {
        let verdicts = Verdicts::of(decision);
        let (host, page) = (decision.host().unwrap_or("(no host)"), self.page(decision));
        let counts = &mut *self.counts();
        counts.total.add(verdicts);
        counts.hosts.at([host]).add(verdicts);
        if decision.verdict == Verdict::Deny {
            let rule =
                decision.rule.as_deref().filter(|_| decision.reason == Reason::RobotsDisallowed);
            counts.grounds.at([host, rule.unwrap_or(decision.reason.as_str())]).add(verdicts);
        }
        if let Some(page) = page {
            counts.follow(decision, page);
        }
    }

    fn response(&self, response: &Response) {
        let counts = &mut *self.counts();
        counts.failed += u64::from(response.fault.is_some());
        counts.withheld += u64::from(response.withheld);
        let put_off = match response.status {
            _ if response.withheld => None,
            Some(429) => Some("the site answered 429"),
            Some(503) => Some("the site answered 503"),
            _ => None,
        };
        let Some(page) = counts.under_way.remove(&response.id) else {
            counts.unwatched += u64::from(put_off.is_some());
            return;
        };
        if response.withheld {
            counts.grounds.at([&page.host, "usage_reserved (withheld)"]).allowed += 1;
        }
        if let Some(cause) = put_off {
            counts.postpone(page, cause);
        } else if response.fault.is_none() && response.status.is_some() {
            counts.postponed.remove(&page.key);
        }
    }

    fn fetch(&self, _: &Fetch) {}
}

impl Verdicts {
    fn of(decision: &Decision) -> Self {
        let is_denied = decision.verdict == Verdict::Deny;
        Self {
            allowed: u64::from(!is_denied || !decision.enforced),
            refused: u64::from(is_denied && decision.enforced),
            reported: u64::from(is_denied && !decision.enforced),
        }
    }

    fn add(&mut self, other: Self) {
        self.allowed += other.allowed;
        self.refused += other.refused;
        self.reported += other.reported;
    }
}

impl Cell for Verdicts {
    fn rank(&self) -> u64 {
        self.allowed + self.refused
    }
}

/// Whether the same request may well pass later.
fn is_for_the_moment(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason,
        RateLimited
            | RobotsUnreachable
            | Overloaded
            | AuditUnavailable
            | FleetUnavailable
            | ClientGone
    )
}

/// Whether a refusal says that the URL is not to be had at all.
fn is_final(reason: Reason) -> bool {
    use Reason::*;
    matches!(reason, RobotsDisallowed | UsageReserved | SiteBlocked | DestinationDenied)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::testing::{decision, response};

    fn decide(counter: &Counter, id: u64, url: &str, verdict: Verdict, reason: Reason) {
        let target = url.parse().unwrap();
        let (url, _) = crate::audit::redact(&target, &["key".into()]);
        let decision = decision(Id(id), &url, verdict, reason);
        counter.decision(&Decision { target: Some(&target), ..decision });
    }

    fn fetch(counter: &Counter, url: &str, status: Option<u16>) {
        decide(counter, 7, url, Verdict::Allow, Reason::RobotsAllowed);
        counter.response(&Response { status, ..response(Id(7)) });
    }

    #[test]
    fn a_url_stays_postponed_until_it_is_fetched_or_refused_for_good() {
        let counter = Counter::new(&["key".into()]);
        let postponed = || counter.counts().postponed.len();
        let (one, two) = ("http://a.test/?key=1", "http://a.test/?key=2");
        for url in [one, one, two] {
            decide(&counter, 1, url, Verdict::Deny, Reason::RateLimited);
        }
        for status in [None, Some(429), Some(503)] {
            fetch(&counter, one, status);
        }
        decide(&counter, 1, two, Verdict::Deny, Reason::UpstreamFailed);
        assert_eq!(postponed(), 2);
        fetch(&counter, one, Some(404));
        assert_eq!(postponed(), 1);
        decide(&counter, 1, two, Verdict::Deny, Reason::RobotsDisallowed);
        assert_eq!((postponed(), counter.counts().under_way.len()), (0, 0));
    }

    #[test]
    fn urls_that_the_site_puts_off_take_bounded_room() {
        let counter = Counter::new(&[]);
        for page in 0..MOST_POSTPONED + 5 {
            fetch(&counter, &format!("http://a.test/{page}"), Some(429));
        }
        let counts = counter.counts();
        assert_eq!((counts.postponed.len(), counts.unwatched), (MOST_POSTPONED, 5));
        assert!(counts.under_way.is_empty());
    }

    #[test]
    fn a_huge_crawl_fills_the_tables_and_keeps_exact_totals() {
        let counter = Counter::new(&[]);
        for id in 0..60_000 {
            decide(&counter, id, &format!("http://h{id}.test/"), Verdict::Deny, Reason::Overloaded);
        }
        let counts = counter.counts();
        assert_eq!((counts.total.refused, counts.unwatched), (60_000, 40_000));
        assert_eq!(counts.postponed.len(), MOST_POSTPONED);
        assert!(counts.hosts.is_partial && counts.grounds.is_partial);
    }
}
