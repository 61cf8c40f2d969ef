//! Sums a log up, in bounded memory.

mod gaps;
mod refusing;
mod tally;
mod timeline;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use jiff::Timestamp;
use serde::Serialize;

use self::gaps::Gaps;
pub use self::refusing::RefusingHosts;
pub use self::tally::{Ranked, Tally};
pub use self::timeline::{Timeline, TimelineStep};
use super::read::{Join, LoggedRequest};
use super::record::{Decision, Reason};
use crate::policy::usage::{self, Purpose, Signal};

/// How many of the last requests are kept to show.
const LATEST: usize = 100;
/// Bounds their memory. No record within the default limits on URLs and headers is this long.
const MAX_KEPT_LINE: usize = 128 << 10;

pub struct Report {
    /// The first and last decision.
    pub period: Option<(Timestamp, Timestamp)>,
    pub totals: RequestCounts,
    /// By name and declared purposes.
    pub clients: Tally<RequestCounts, 2>,
    pub hosts: Tally<RequestCounts, 1>,
    pub agents: Tally<RequestCounts, 1>,
    pub user_agents: Tally<RequestCounts, 1>,
    pub reasons: Tally<RequestCounts, 1>,
    pub statuses: Tally<RequestCounts, 1>,
    /// By host, rule and line. Requests that something else stopped are left out.
    pub rules: Tally<RequestCounts, 3>,
    /// By origin and SHA-256.
    pub files: Tally<RequestCounts, 2>,
    /// By host, signal, source and the purposes reserved. A request counts as refused, withheld
    /// or to be refused only under the signals that reserve one of its own purposes.
    pub signals: Tally<RequestCounts, 4>,
    /// By host, reason and the operator's reason.
    pub exemptions: Tally<RequestCounts, 3>,
    /// By host, reason, and the rule or signal.
    pub would_refuse: Tally<RequestCounts, 3>,
    pub refusing: RefusingHosts,
    pub gaps: Gaps,
    pub timeline: Timeline,
    pub latest: VecDeque<LoggedRequest>,
    /// Requests that skipped pacing, and those judged without the fleet.
    pub unpaced: u64,
    pub fleet_outage: u64,
    /// Further attempts that were sent. They count in the gaps, but not as requests.
    pub retries: u64,
    /// Requests whose allow is on record, but which never left.
    pub unsent: u64,
    /// Records that the gate could not write.
    pub unrecorded: u64,
    visited: HostSet,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct RequestCounts {
    pub requests: u64,
    pub forwarded: u64,
    pub refused: u64,
    /// Forwarded only because of report mode.
    pub would_refuse: u64,
    /// Forwarded, but the body was kept from the crawler.
    pub withheld: u64,
    pub bytes: u64,
    /// Refused by the site's own rules, not for the gate's or the operator's reasons.
    #[serde(skip)]
    refused_by_site: u64,
}

/// A set of hosts that may hold some that were never put in, but loses none.
struct HostSet {
    bits: Vec<u8>,
    hasher: RandomState,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            period: None,
            totals: RequestCounts::default(),
            clients: Tally::with_megabytes(1),
            hosts: Tally::with_megabytes(20),
            agents: Tally::with_megabytes(1),
            user_agents: Tally::with_megabytes(1),
            reasons: Tally::with_megabytes(1),
            statuses: Tally::with_megabytes(1),
            rules: Tally::with_megabytes(8),
            files: Tally::with_megabytes(4),
            signals: Tally::with_megabytes(4),
            exemptions: Tally::with_megabytes(4),
            would_refuse: Tally::with_megabytes(4),
            refusing: RefusingHosts::default(),
            gaps: Gaps::default(),
            timeline: Timeline::default(),
            latest: VecDeque::new(),
            unpaced: 0,
            fleet_outage: 0,
            retries: 0,
            unsent: 0,
            unrecorded: 0,
            visited: HostSet { bits: vec![0; 8 << 20], hasher: RandomState::new() },
        }
    }
}

impl Report {
    /// Adds the requests that `join` has ready.
    pub fn take_from(&mut self, join: &mut Join) {
        while let Some(request) = join.pop_with(|time, decision| self.gaps.add(time, decision)) {
            self.add(request);
        }
    }

    fn add(&mut self, request: LoggedRequest) {
        let (time, decision) = (request.time, &request.decision);
        let (first, last) = self.period.unwrap_or((time, time));
        self.period = Some((first.min(time), last.max(time)));
        self.fleet_outage += u64::from(decision.fleet_outage);
        self.retries += request.retries.len() as u64;
        self.unpaced += u64::from(decision.unpaced && request.is_sent());
        self.unsent += u64::from(request.why_unsent().is_some());

        let counts = RequestCounts::of(&request);
        self.totals.add(counts);
        let step = self.timeline.at(time);
        step.allowed += counts.forwarded - counts.would_refuse;
        step.would_refuse += counts.would_refuse;
        step.refused += counts.refused;

        self.clients
            .at([or_blank(&decision.client), &comma_separated(&decision.purposes)])
            .add(counts);
        self.agents.at([decision.agent()]).add(counts);
        self.user_agents.at([or_blank(&decision.user_agent)]).add(counts);
        self.reasons.at([decision.reason.as_str()]).add(counts);
        if request.is_sent() {
            self.statuses.at([&request.status_text()]).add(counts);
        }
        self.add_to_host(&request, counts);

        if request.line.len() <= MAX_KEPT_LINE {
            self.latest.push_back(request);
        }
        if self.latest.len() > LATEST {
            self.latest.pop_front();
        }
    }

    /// Hosts whose own rules refused requests, and to which none was sent.
    pub fn closed_hosts(&self) -> impl Iterator<Item = ([&str; 1], &RequestCounts)> {
        // A row that was dropped and made again has forgotten its forwarded requests.
        let may_be_visited = |host| self.hosts.is_partial && self.visited.may_contain(host);
        self.hosts.rows().filter(move |([host], counts)| {
            counts.refused_by_site > 0 && counts.forwarded == 0 && !may_be_visited(*host)
        })
    }

    fn add_to_host(&mut self, request: &LoggedRequest, counts: RequestCounts) {
        let decision = &request.decision;
        let (Some(host), Some((origin, _))) = (decision.host(), decision.origin_and_path()) else {
            return;
        };
        let reason = decision.reason.as_str();
        self.hosts.at([host]).add(counts);
        if request.is_sent() {
            self.visited.insert(host);
        }
        if let Some(is_refusal) = request.response.as_ref().and_then(|it| it.is_refusal()) {
            self.refusing.add(host, decision.token(), is_refusal);
        }
        let is_decided_by_rule = request.is_sent()
            || (decision.is_refused() && decision.reason == Reason::RobotsDisallowed);
        if let Some(rule) = decision.rule.as_ref().filter(|_| is_decided_by_rule) {
            let line = decision.rule_line.unwrap_or_default().to_string();
            self.rules.at([host, rule, &line]).add(counts);
        }
        if let Some(sha256) = decision.robots_sha256 {
            self.files.at([origin, &sha256.to_string()]).add(counts);
        }
        if matches!(decision.reason, Reason::SiteExempt | Reason::Tunnel) {
            self.exemptions.at([host, reason, or_blank(&decision.detail)]).add(counts);
        }
        if counts.would_refuse > 0 {
            let reason = if decision.enforced { Reason::UsageReserved.as_str() } else { reason };
            self.would_refuse.at([host, reason, request.explanation()]).add(counts);
        }
        for signal in request.signals() {
            self.add_signal(host, signal, decision, counts);
        }
    }

    fn add_signal(
        &mut self,
        host: &str,
        signal: &Signal,
        decision: &Decision,
        mut counts: RequestCounts,
    ) {
        let reserves = usage::reserving(std::slice::from_ref(signal), &decision.purposes).is_some();
        if !reserves {
            counts = RequestCounts { would_refuse: 0, withheld: 0, ..counts };
        }
        if decision.reason != Reason::UsageReserved || !reserves {
            counts.refused = 0;
        }
        let key =
            [host, &signal.signal, &signal.source.to_string(), &comma_separated(&signal.reserves)];
        self.signals.at(key).add(counts);
    }
}

impl RequestCounts {
    fn of(request: &LoggedRequest) -> Self {
        use Reason::{RobotsDisallowed, RobotsUnreachable, UsageReserved};
        let decision = &request.decision;
        let is_by_site =
            matches!(decision.reason, RobotsDisallowed | RobotsUnreachable | UsageReserved);
        Self {
            requests: 1,
            forwarded: request.is_sent().into(),
            refused: decision.is_refused().into(),
            would_refuse: (request.is_sent() && request.is_reported()).into(),
            withheld: request.is_withheld().into(),
            bytes: request.response.as_ref().map_or(0, |response| response.bytes),
            refused_by_site: (decision.is_refused() && is_by_site).into(),
        }
    }

    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.forwarded += other.forwarded;
        self.refused += other.refused;
        self.would_refuse += other.would_refuse;
        self.withheld += other.withheld;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.refused_by_site += other.refused_by_site;
    }
}

impl Ranked for RequestCounts {
    fn rank(&self) -> u64 {
        self.requests
    }
}

impl HostSet {
    fn insert(&mut self, host: &str) {
        let (byte, bit) = self.position(host);
        self.bits[byte] |= bit;
    }

    fn may_contain(&self, host: &str) -> bool {
        let (byte, bit) = self.position(host);
        self.bits[byte] & bit != 0
    }

    fn position(&self, host: &str) -> (usize, u8) {
        let hash = self.hasher.hash_one(host) as usize;
        (hash / 8 % self.bits.len(), 1 << (hash % 8))
    }
}

fn comma_separated(purposes: &[Purpose]) -> String {
    purposes.iter().map(Purpose::to_string).collect::<Vec<_>>().join(", ")
}

fn or_blank<'a>(text: &'a Option<Cow<str>>) -> &'a str {
    text.as_deref().unwrap_or_default()
}
