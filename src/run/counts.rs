//! What became of a run's requests, in bounded memory. The figures are those of the reports. Beside
//! them, a run tracks the URLs that were refused for the moment, to name those that it never got.
//! [`Counts`] displays as the summary that is printed when the command has ended.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};
use std::hash::{BuildHasher, RandomState};

use indicatif::HumanCount;
use parking_lot::{Mutex, MutexGuard};

use crate::audit::tally::{RefusingHosts, RequestCounts, Tally};
use crate::audit::{Decision, HandshakeFailed, Id, Observer, Reason, Response, Retry, Verdict};
use crate::text::clipped;

/// URLs that are tracked for a later fetch. Refusals beyond that are only counted.
const MAX_POSTPONED: usize = 20_000;
/// Requests whose URL is kept until their response.
const MAX_IN_FLIGHT: usize = 100_000;
const MAX_URL_CHARS: usize = 300;
/// How many lines of each kind the summary shows.
const HOSTS: usize = 10;
const RULES_PER_HOST: usize = 3;
const URLS: usize = 20;
const MAX_RULE_CHARS: usize = 80;

#[derive(Default)]
pub struct Counter {
    counts: Mutex<Counts>,
    hasher: RandomState,
}

#[derive(Default)]
pub struct Counts {
    total: RequestCounts,
    /// Allowed requests to which the site gave no complete response.
    failed: u64,
    /// Pages that passed without being read to the end of their head.
    unscanned: u64,
    /// Connections and requests to `passthrough` hosts.
    passed_through: u64,
    hosts: Tally<RequestCounts, 1, 8>,
    /// Denied and withheld requests by host, and by the rule or else the reason.
    by_rule: Tally<RequestCounts, 2>,
    /// Requests whose client hung up in the queue, by what they waited for and what would help.
    hang_ups: Tally<u64, 2, 1>,
    /// Requests beyond a budget, by host and what the refusal said.
    over_budget: Tally<u64, 2, 1>,
    refusing: RefusingHosts,
    handshakes_failed: u64,
    /// The failed handshakes by host and error.
    handshake_errors: Tally<u64, 2, 1>,
    /// The hint about the CA, if any failed handshake had one.
    handshake_hint: Option<&'static str>,
    /// The key is the hash of the whole URL, since two URLs may differ only in what is redacted.
    postponed: HashMap<u64, Postponed>,
    /// Temporary refusals for which `postponed` had no room.
    untracked: u64,
    /// How many temporary refusals there have been.
    postponements: u64,
    in_flight: HashMap<Id, RequestUrl>,
}

/// What is kept of a request until its response.
struct RequestUrl {
    /// The hash of the URL before masking.
    key: u64,
    host: String,
    url: String,
    crawler: String,
}

/// A URL that the gate or the site refused temporarily, and that has not been fetched since.
struct Postponed {
    /// The refusal's place among all temporary refusals.
    order: u64,
    url: String,
    cause: &'static str,
}

impl Counter {
    /// Locks the counts. Requests wait until the guard is dropped.
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock()
    }

    fn request_url(&self, decision: &Decision) -> Option<RequestUrl> {
        let (host, url) = (decision.host()?, decision.url.as_deref()?);
        let unmasked = decision.target.map(|target| target.path.as_str());
        let key = self.hasher.hash_one((url, unmasked));
        let [url, crawler] =
            [url, &decision.crawler()].map(|it| clipped(it, MAX_URL_CHARS).into_owned());
        Some(RequestUrl { key, host: host.into(), url, crawler })
    }
}

impl Counts {
    pub fn has_failed_handshakes(&self) -> bool {
        self.handshakes_failed > 0
    }

    pub fn is_empty(&self) -> bool {
        self.total.requests == 0
    }

    /// `12 allowed, 3 refused`, and whatever else has happened.
    pub fn headline(&self) -> String {
        let allowed = HumanCount(self.total.allowed());
        let refused = HumanCount(self.total.refused);
        let details = [
            (self.total.reported, "only by report mode"),
            (self.passed_through, "passed through"),
            (self.failed, "failed"),
            (self.total.withheld, "withheld"),
            (self.unscanned, "unscanned"),
            (self.total.retries, if self.total.retries == 1 { "retry" } else { "retries" }),
        ];
        let details: Vec<_> = (details.into_iter().filter(|(count, _)| *count > 0))
            .map(|(count, what)| format!("{} {what}", HumanCount(count)))
            .collect();
        match details.is_empty() {
            true => format!("{allowed} allowed, {refused} refused"),
            false => format!("{allowed} allowed ({}), {refused} refused", details.join(", ")),
        }
    }

    fn track(&mut self, decision: &Decision, page: RequestUrl) {
        let reason = decision.reason;
        if decision.is_forwarded() {
            if self.in_flight.len() < MAX_IN_FLIGHT {
                self.in_flight.insert(decision.id, page);
            }
        } else if reason.is_temporary() {
            self.postpone(page, reason.as_str());
        } else if reason.is_permanent() || reason == Reason::RobotsTxt {
            // The cache answers for robots.txt, so no response will follow.
            self.postponed.remove(&page.key);
        }
    }

    fn postpone(&mut self, RequestUrl { key, url, .. }: RequestUrl, cause: &'static str) {
        self.postponements += 1;
        if self.postponed.len() < MAX_POSTPONED || self.postponed.contains_key(&key) {
            self.postponed.insert(key, Postponed { order: self.postponements, url, cause });
        } else {
            self.untracked += 1;
        }
    }

    fn write_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Counts { hosts, by_rule, .. } = self;
        let number = |count| HumanCount(count).to_string();
        if hosts.len() > 0 {
            writeln!(f, "{:>11} {:>9}  host", "allowed", "refused")?;
        }
        for ([host], counts) in hosts.rows().take(HOSTS) {
            writeln!(f, "{:>11} {:>9}  {host}", number(counts.allowed()), number(counts.refused))?;
            let of_host = by_rule.rows().filter(|([of, _], _)| *of == host);
            for ([_, rule], counts) in of_host.take(RULES_PER_HOST) {
                let [allowed, refused] = [counts.allowed(), counts.refused]
                    .map(|count| if count > 0 { number(count) } else { String::new() });
                writeln!(f, "{allowed:>11} {refused:>9}    {}", clipped(rule, MAX_RULE_CHARS))?;
            }
        }
        if hosts.is_partial() || by_rule.is_partial() {
            writeln!(
                f,
                "  and too many more to count here; `crawlgate audit report` sums up the log"
            )?;
        } else if hosts.len() > HOSTS {
            writeln!(f, "  and {} more", number((hosts.len() - HOSTS) as u64))?;
        }
        Ok(())
    }

    fn write_hang_ups(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for ([cause, hint], count) in self.hang_ups.rows() {
            writeln!(f, "Hung up in the queue, waiting for {cause}: {}", HumanCount(*count))?;
            writeln!(f, "  Hint: {hint}")?;
        }
        Ok(())
    }

    fn write_budgets(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.over_budget.rows();
        let lines = rows
            .map(|([host, why], count)| format!("{host} ({} refused): {why}", HumanCount(*count)));
        list(f, "Hosts that reached their budget:", lines)
    }

    fn write_refusing_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lines = self.refusing.rows().map(|([host, crawler], run)| {
            let crawler = if crawler.is_empty() { "the crawler" } else { crawler };
            format!(
                "{host} answered {crawler} with 403 or a challenge {} times in a row",
                HumanCount(run)
            )
        });
        list(f, "Hosts that turn a crawler away, which pacing.max_refusals leaves alone:", lines)
    }

    fn write_handshakes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Counts { handshakes_failed, handshake_errors, handshake_hint, .. } = self;
        if *handshakes_failed == 0 {
            return Ok(());
        }
        writeln!(f, "Failed TLS handshakes with the gate: {}", HumanCount(*handshakes_failed))?;
        for ([host, error], failures) in handshake_errors.rows().take(HOSTS) {
            writeln!(f, "  {host} ({}): {error}", HumanCount(*failures))?;
        }
        if handshake_errors.len() > HOSTS {
            writeln!(f, "  and more; the log has them as handshake_failed")?;
        }
        handshake_hint.map_or(Ok(()), |hint| writeln!(f, "  Hint: {hint}"))
    }

    fn write_postponed(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut urls: Vec<_> = self.postponed.values().collect();
        urls.sort_unstable_by_key(|it| it.order);
        if !urls.is_empty() {
            let count = HumanCount(urls.len() as u64);
            writeln!(f, "Refused only for the moment, and never fetched afterwards: {count}")?;
        }
        for it in urls.iter().take(URLS) {
            writeln!(f, "  {} ({})", it.url, it.cause)?;
        }
        if urls.len() > URLS {
            let more = HumanCount((urls.len() - URLS) as u64);
            writeln!(f, "  and {more} more; `crawlgate audit log --lost` lists them")?;
        }
        if self.untracked > 0 {
            let count = HumanCount(self.untracked);
            writeln!(f, "{count} more temporary refusals were not tracked; the log has them")?;
        }
        Ok(())
    }
}

/// Writes a title and the first lines, or nothing if there are no lines.
fn list(f: &mut Formatter<'_>, title: &str, lines: impl Iterator<Item = String>) -> fmt::Result {
    let mut lines = lines.peekable();
    if lines.peek().is_some() {
        writeln!(f, "{title}")?;
    }
    lines.by_ref().take(HOSTS).try_for_each(|line| writeln!(f, "  {line}"))?;
    match lines.count() {
        0 => Ok(()),
        more => writeln!(f, "  and {} more", HumanCount(more as u64)),
    }
}

impl Display for Counts {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        self.write_hosts(f)?;
        self.write_postponed(f)?;
        self.write_hang_ups(f)?;
        self.write_budgets(f)?;
        self.write_refusing_hosts(f)?;
        self.write_handshakes(f)
    }
}

impl Observer for Counter {
    fn decision(&self, decision: &Decision) {
        let added = RequestCounts::of_decision(decision);
        let host = decision.host().unwrap_or("(no host)");
        let page = self.request_url(decision);
        let counts = &mut *self.counts();
        counts.total += added;
        *counts.hosts.at([host]) += added;
        if decision.reason == Reason::Passthrough {
            counts.passed_through += 1;
            *counts.by_rule.at([host, decision.reason.as_str()]) += added;
            return;
        }
        if decision.verdict == Verdict::Deny {
            let rule =
                decision.rule.as_deref().filter(|_| decision.reason == Reason::RobotsDisallowed);
            *counts.by_rule.at([host, rule.unwrap_or(decision.reason.as_str())]) += added;
        }
        if let (Some(cause), Some(hint)) = (decision.waited_for, &decision.hint) {
            *counts.hang_ups.at([cause.as_str(), hint]) += 1;
        }
        if let (Reason::BudgetSpent, Some(detail)) = (decision.reason, &decision.detail) {
            *counts.over_budget.at([host, detail]) += 1;
        }
        if let Some(page) = page {
            counts.track(decision, page);
        }
    }

    fn response(&self, response: &Response) {
        let counts = &mut *self.counts();
        counts.failed += u64::from(response.fault.is_some());
        counts.total += RequestCounts::of_response(response);
        counts.unscanned += u64::from(response.unscanned.is_some());
        let temporary_refusal = match response.status {
            _ if response.withheld => None,
            Some(429) => Some("the site answered 429"),
            Some(430) => Some("the site answered 430"),
            Some(503) => Some("the site answered 503"),
            _ => None,
        };
        let Some(page) = counts.in_flight.remove(&response.id) else {
            counts.untracked += u64::from(temporary_refusal.is_some());
            return;
        };
        counts.refusing.add(&page.host, &page.crawler, response);
        if response.withheld {
            counts.by_rule.at([&page.host, "usage_reserved (withheld)"]).requests += 1;
        }
        if let Some(cause) = temporary_refusal {
            counts.postpone(page, cause);
        } else if response.fault.is_none() && response.status.is_some() {
            counts.postponed.remove(&page.key);
        }
    }

    fn retry(&self, _: &Retry) {
        self.counts().total.retries += 1;
    }

    fn handshake_failed(&self, failure: &HandshakeFailed) {
        let counts = &mut *self.counts();
        counts.handshakes_failed += 1;
        *counts.handshake_errors.at([failure.host, failure.error]) += 1;
        counts.handshake_hint = counts.handshake_hint.or(failure.hint);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::testing::{decision, response};

    fn decide(counter: &Counter, id: u64, url: &str, verdict: Verdict, reason: Reason) {
        let target = url.parse().unwrap();
        let (url, _) = crate::audit::redact(&target, &Default::default());
        let decision = decision(Id(id), &url, verdict, reason);
        counter.decision(&Decision { target: Some(&target), ..decision });
    }

    fn fetch(counter: &Counter, url: &str, status: Option<u16>) {
        decide(counter, 7, url, Verdict::Allow, Reason::RobotsAllowed);
        counter.response(&Response { status, ..response(Id(7)) });
    }

    #[test]
    fn a_url_stays_postponed_until_it_is_fetched_or_refused_for_good() {
        let counter = Counter::default();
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
        assert_eq!((postponed(), counter.counts().in_flight.len()), (0, 0));
    }

    #[test]
    fn a_retry_is_named_in_the_headline_and_is_not_another_request() {
        let counter = Counter::default();
        let decision = decision(Id(1), "http://a.test/", Verdict::Allow, Reason::RobotsAllowed);
        counter.decision(&decision);
        counter.retry(&Retry { attempt: 2, cause: "closed".into(), status: None, decision });
        assert_eq!(counter.counts().headline(), "1 allowed (1 retry), 0 refused");
    }

    #[test]
    fn urls_that_the_site_refuses_temporarily_take_bounded_memory() {
        let counter = Counter::default();
        for page in 0..MAX_POSTPONED + 5 {
            fetch(&counter, &format!("http://a.test/{page}"), Some(429));
        }
        let counts = counter.counts();
        assert_eq!((counts.postponed.len(), counts.untracked), (MAX_POSTPONED, 5));
        assert!(counts.in_flight.is_empty());
    }

    #[test]
    fn a_huge_crawl_fills_the_tables_and_keeps_exact_totals() {
        let counter = Counter::default();
        for id in 0..60_000 {
            decide(&counter, id, &format!("http://h{id}.test/"), Verdict::Deny, Reason::Overloaded);
        }
        let counts = counter.counts();
        assert_eq!((counts.total.refused, counts.untracked), (60_000, 40_000));
        assert_eq!(counts.postponed.len(), MAX_POSTPONED);
        assert!(counts.hosts.is_partial() && counts.by_rule.is_partial());
    }
}
