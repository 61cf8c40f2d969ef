//! Sums a log up, exactly and in fixed memory.
//!
//! A [`Report`] takes requests from a [`Join`](super::read::Join) one at a time, and adds each to its
//! tables, which go to disk when they outgrow their memory. Requests may come in any order: what
//! depends on order is sorted first, and is worked out by [`Report::finish`]. `cli/audit/` turns the
//! figures into text.

mod by_host;
mod clients;
mod domains;
mod exact_tally;
mod forecast;
mod gaps;
mod lag;
mod lost;
mod opt_outs;
mod other_hosts;
mod refusing;
#[cfg(test)]
mod tests;
mod timeline;

use std::borrow::Cow;
use std::mem;
use std::ops::AddAssign;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use self::by_host::ByHost;
pub use self::clients::Throttling;
pub use self::domains::DomainTotals;
pub use self::exact_tally::ExactTally;
use self::forecast::Refused;
pub use self::forecast::{Forecast, Limit};
use self::gaps::Arrival;
pub use self::gaps::{Finding, Gaps};
pub use self::lost::{Fate, Losses, LostUrls};
use self::opt_outs::{MissedScan, MissedScans, SignalEffect};
pub use self::refusing::RefusingHosts;
pub use self::timeline::{Timeline, TimelineStep};
use super::read::{Disposition, Event, Filter, LogRecord, LoggedRequest, Machines, Reach};
use super::record::{Reason, Response, millis};
use super::savings::Savings;
use super::scratch::ScratchError;
use super::tally::{Ranked, RequestCounts};
use crate::policy::usage::{Notice, Purpose, includes_mining};

/// The figures of a log. They are complete, and the tables show their rows, after [`Self::finish`].
#[derive(Default)]
pub struct Report {
    /// Selects the requests that are counted, and the hosts whose gaps are given.
    pub filter: Filter,
    /// The first and last decision.
    pub period: Option<(Timestamp, Timestamp)>,
    pub totals: RequestCounts,
    pub dispositions: DispositionCounts,
    /// Every attempt on record, by how far it got.
    pub attempts: AttemptCounts,
    pub savings: Savings,
    /// The hosts in whose requests the page cache had a part.
    pub savings_by_host: ExactTally<Savings, 1>,
    /// Hits whose page was kept from the crawler.
    pub withheld_hits: u64,
    /// By name and declared purposes.
    pub clients: ExactTally<RequestCounts, 2>,
    /// By the client's name. It is empty in a report for a site's owner, whom it does not concern.
    pub throttling: ExactTally<Throttling, 1>,
    pub hosts: ExactTally<RequestCounts, 1>,
    pub agents: ExactTally<RequestCounts, 1>,
    pub user_agents: ExactTally<RequestCounts, 1>,
    pub reasons: ExactTally<RequestCounts, 1>,
    pub statuses: ExactTally<RequestCounts, 1>,
    /// By host, rule and line. Requests that something else stopped are left out.
    pub rules: ExactTally<RequestCounts, 3>,
    /// By origin and SHA-256.
    pub files: ExactTally<RequestCounts, 2>,
    /// By host, signal, source and the purposes reserved. A request counts as refused or withheld
    /// only under the signals that reserve one of its own purposes.
    pub signals: ExactTally<RequestCounts, 4>,
    /// By host, kind, source and value.
    pub notices: ExactTally<RequestCounts, 4>,
    /// Pages whose meta tags were not all read, by host and cause.
    pub unscanned: ExactTally<RequestCounts, 2>,
    pub missed_scans: MissedScans,
    /// Requests that were served although an opt-out file could not be fetched, by host and file.
    pub unreachable_opt_outs: ExactTally<RequestCounts, 2>,
    pub without_opt_out_file: RequestCounts,
    /// Requests that were sent for a client without a purpose for which pages are scanned.
    pub without_ai_purpose: u64,
    /// Some request came from a client with such a purpose.
    pub has_ai_purpose: bool,
    /// Some request came from a client that declares any use of content, which a signal can reserve.
    pub has_intent: bool,
    /// By host, reason and the operator's reason.
    pub exemptions: ExactTally<RequestCounts, 3>,
    /// By host, reason, and the rule, signal or setting.
    pub would_refuse: ExactTally<RequestCounts, 3>,
    /// The same by client in place of host, where clients have names. A site's owner gets none.
    pub would_refuse_by_client: ExactTally<RequestCounts, 3>,
    pub would_refuse_by_reason: ExactTally<u64, 1>,
    /// Observed requests that never got a verdict, by host and cause.
    pub unjudged: ExactTally<RequestCounts, 2>,
    pub forecast: Forecast,
    /// By host and `waited_for`.
    pub waits: ExactTally<WaitCounts, 2>,
    /// The gate's own fetches, by URL and status.
    pub own_fetches: ExactTally<u64, 2>,
    /// Answers of "too fast", by host and status.
    pub too_fast: ExactTally<u64, 2>,
    pub lost: LostUrls,
    pub refusing: RefusingHosts,
    /// Requests that were refused under a budget or `max_refusals`, by host and reason.
    pub held_back: ExactTally<RequestCounts, 2>,
    /// Requests that were sent over legacy TLS, by host.
    pub legacy_tls: ExactTally<RequestCounts, 1>,
    pub gaps: Gaps,
    pub timeline: Timeline,
    /// Requests that skipped pacing.
    pub unpaced: u64,
    /// Requests that were judged without the fleet.
    pub fleet_outage: u64,
    /// Requests that were sent without a check of the site's certificate.
    pub insecure: u64,
    /// Requests that were sent, and to which the log has no answer.
    pub unanswered: u64,
    /// Records that the gate could not write.
    pub unrecorded: u64,
    /// The filter may take some of a host's requests and hide others.
    is_narrow: bool,
    by_host: ByHost,
    /// All of each host's requests in the period. It is filled only if the filter is narrow.
    unfiltered: ExactTally<UnfilteredCounts, 1>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct UnfilteredCounts {
    all: RequestCounts,
    /// The filter took one of the requests.
    is_selected: bool,
}

/// Requests by what became of them.
#[derive(Default)]
pub struct DispositionCounts([u64; Disposition::ALL.len()]);

/// Attempts by how far they got.
#[derive(Default)]
pub struct AttemptCounts([u64; Reach::ALL.len()]);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct WaitCounts {
    pub requests: u64,
    pub total_ms: u64,
    pub longest_ms: u64,
}

impl Report {
    pub fn new(filter: Filter) -> Self {
        Self {
            lost: LostUrls::new(&filter),
            is_narrow: filter.is_narrower_than_hosts(),
            filter,
            ..Self::default()
        }
    }

    /// Counts a request, and returns it as the report may show it, unless the filter rules it out.
    /// Gaps, losses and findings about a host need all of a host's requests, so give this all that
    /// [`Filter::hosts_only`] takes.
    pub fn add(&mut self, mut request: LoggedRequest) -> Option<LoggedRequest> {
        self.lost.add(&request);
        let is_selected = self.filter.matches(&request);
        if let Some(host) = request.decision.host() {
            for attempt in request.arrivals() {
                let arrival = Arrival::new(&request, attempt);
                self.by_host.add_arrival(host, attempt.position, arrival);
            }
            if let Some(limits) = self.forecast.add(&request, is_selected) {
                self.by_host.add_observed(host, limits);
            }
            if self.filter.covers(request.time) {
                self.add_to_findings(host, &request, is_selected);
            }
        }
        if !is_selected {
            return None;
        }
        if self.filter.names_hosts() {
            other_hosts::hide(&mut request, &self.filter);
        }
        self.count(&request);
        Some(request)
    }

    /// Counts the records that belong to no request: the gate's own fetches, and losses.
    pub fn observe(&mut self, record: &LogRecord) {
        if let Event::Resume(resume) = &record.event
            && self.filter.covers(record.time)
        {
            self.unrecorded = self.unrecorded.saturating_add(resume.unrecorded);
        }
        for (host, request) in record.own_requests(&self.filter) {
            self.by_host.add_own_fetch(host, &request.url, request.status);
        }
    }

    /// Completes the figures. Hosts of which the filter took no request have no gaps or fetches.
    pub fn finish(&mut self, machines: &Machines) -> Result<(), ScratchError> {
        mem::take(&mut self.by_host).finish(
            &self.filter,
            machines,
            &mut self.gaps,
            &mut self.own_fetches,
            &mut self.forecast,
        )?;
        let mut forecast = mem::take(&mut self.forecast);
        forecast.finish(|refused| {
            self.totals.would_refuse += 1;
            self.add_would_refuse(refused);
        })?;
        self.forecast = forecast;
        self.would_refuse_by_client.finish()?;
        self.would_refuse_by_reason.finish()?;
        self.unjudged.finish()?;
        self.unfiltered.finish()?;
        self.held_back.finish()?;
        self.legacy_tls.finish()?;
        self.lost.finish()?;
        self.refusing.finish()?;
        self.clients.finish()?;
        if !self.filter.names_hosts() {
            for ([client], urls) in self.lost.by_client() {
                self.throttling.add([&client], Throttling::of_lost_urls(urls));
            }
            for ([client, ..], counts) in self.would_refuse_by_client.rows() {
                self.throttling.add([&client], Throttling::of_would_refuse(counts.requests));
            }
        }
        self.throttling.finish()?;
        self.hosts.finish()?;
        self.savings_by_host.finish()?;
        self.agents.finish()?;
        self.user_agents.finish()?;
        self.reasons.finish()?;
        self.statuses.finish()?;
        self.rules.finish()?;
        self.files.finish()?;
        self.signals.finish()?;
        self.notices.finish()?;
        self.unscanned.finish()?;
        self.unreachable_opt_outs.finish()?;
        self.exemptions.finish()?;
        self.would_refuse.finish()?;
        self.waits.finish()?;
        self.too_fast.finish()
    }

    /// Hosts whose own rules refused requests or could not be read, and of which no page was served.
    pub fn closed_hosts(&self) -> impl Iterator<Item = ([String; 1], RequestCounts)> {
        let whole = (!self.is_narrow).then(|| self.hosts.rows()).into_iter().flatten();
        let selected = self.unfiltered.rows().filter(|(_, counts)| counts.is_selected);
        let hosts = whole.chain(selected.map(|(host, counts)| (host, counts.all)));
        hosts
            .filter(|(_, counts)| counts.refused_by_site > 0 && counts.forwarded + counts.hits == 0)
    }

    /// Hosts that could not be reached for some requests, or whose robots.txt could not.
    pub fn down_hosts(&self) -> impl Iterator<Item = ([String; 1], RequestCounts)> {
        self.hosts.rows().filter(|(_, counts)| counts.unreachable > 0)
    }

    /// Counts towards the findings about a whole host. These include the requests that the filter
    /// hides, or "refused so often in a row" and "got no request" could be false.
    fn add_to_findings(&mut self, host: &str, request: &LoggedRequest, is_selected: bool) {
        if let Some(is_refusal) = request.response.as_ref().and_then(Response::is_refusal)
            && let Some(last) = request.attempts.last()
        {
            let crawler = request.decision.crawler();
            self.refusing.add(host, &crawler, last.position, is_refusal, is_selected);
        }
        if self.is_narrow {
            let all = RequestCounts::of_request(request);
            self.unfiltered.add([host], UnfilteredCounts { all, is_selected });
        }
    }

    fn count(&mut self, request: &LoggedRequest) {
        let (time, decision) = (request.time, &request.decision);
        let (first, last) = self.period.unwrap_or((time, time));
        self.period = Some((first.min(time), last.max(time)));
        self.has_ai_purpose |= includes_mining(&decision.purposes);
        self.has_intent |= !decision.intent().is_empty();
        self.fleet_outage += u64::from(decision.fleet_outage);
        if request.is_sent() {
            self.unpaced += u64::from(decision.unpaced);
            self.without_ai_purpose += u64::from(!includes_mining(&decision.purposes));
            self.insecure += u64::from(decision.insecure.is_some());
            let is_unread = matches!(decision.reason, Reason::Tunnel | Reason::Passthrough);
            self.unanswered += u64::from(request.status().is_none() && !is_unread);
        }

        let counts = RequestCounts::of_request(request);
        self.dispositions.0[request.disposition() as usize] += 1;
        for attempt in &request.attempts {
            self.attempts.0[attempt.reach as usize] += 1;
        }
        self.totals += counts;
        self.withheld_hits += counts.hits * counts.withheld;
        self.timeline.add(time, counts);
        self.clients
            .add([or_blank(&decision.client), &comma_separated(&decision.purposes)], counts);
        if let Some(client) = decision.client.as_ref().filter(|_| !self.filter.names_hosts()) {
            self.throttling.add([client], Throttling::of_request(request, counts));
        }
        self.agents.add([decision.agent()], counts);
        self.user_agents.add([or_blank(&decision.user_agent)], counts);
        self.reasons.add([decision.reason.as_str()], counts);
        if request.is_attempted() {
            self.statuses.add([&request.status_text()], counts);
        }
        self.add_to_host(request, counts);
    }

    fn add_to_host(&mut self, request: &LoggedRequest, counts: RequestCounts) {
        let decision = &request.decision;
        let (Some(host), Some((origin, _))) = (decision.host(), decision.origin_and_path()) else {
            return;
        };
        let reason = decision.reason.as_str();
        self.hosts.add([host], counts);
        let savings = Savings::of_request(request);
        if !savings.is_empty() {
            self.savings += savings;
            self.savings_by_host.add([host], savings);
        }
        if self.is_narrow {
            self.by_host.select(host);
        }
        for status in request.too_fast() {
            self.too_fast.add([host, itoa::Buffer::new().format(status)], 1);
        }
        if let waited_ms @ 1.. = millis(decision.waited) {
            let waits = WaitCounts { requests: 1, total_ms: waited_ms, longest_ms: waited_ms };
            self.waits.add([host, decision.waited_for.map_or("", |it| it.as_str())], waits);
        }
        if matches!(decision.reason, Reason::BudgetSpent | Reason::SiteRefusing)
            && decision.is_refused()
        {
            self.held_back.add([host, reason], counts);
        }
        if decision.legacy_tls && request.is_sent() {
            self.legacy_tls.add([host], counts);
        }
        let is_decided_by_rule = request.is_attempted()
            || request.is_hit()
            || (decision.is_refused() && decision.reason == Reason::RobotsDisallowed);
        if let Some(rule) = decision.rule.as_ref().filter(|_| is_decided_by_rule) {
            let line = decision.rule_line.unwrap_or_default();
            self.rules.add([host, rule, itoa::Buffer::new().format(line)], counts);
        }
        if let Some(sha256) = decision.robots_sha256 {
            self.files.add([origin, sha256.hex().as_str()], counts);
        }
        if decision.reason.is_exemption() {
            self.exemptions.add([host, reason, or_blank(&decision.detail)], counts);
        }
        if counts.would_refuse > 0 {
            let reason =
                if decision.is_reported() { decision.reason } else { Reason::UsageReserved };
            let (client, ground) = (or_blank(&decision.client), request.explanation());
            self.add_would_refuse(Refused { host, client, reason, ground });
        }
        if decision.is_unjudged() {
            self.unjudged.add([host, or_blank(&decision.detail)], counts);
        }
        self.add_opt_outs(host, request, counts);
    }

    fn add_would_refuse(&mut self, Refused { host, client, reason, ground }: Refused) {
        let reason = reason.as_str();
        let one = RequestCounts { requests: 1, ..Default::default() };
        self.would_refuse.add([host, reason, ground], one);
        if !client.is_empty() && !self.filter.names_hosts() {
            self.would_refuse_by_client.add([client, reason, ground], one);
        }
        self.would_refuse_by_reason.add([reason], 1);
    }

    fn add_opt_outs(&mut self, host: &str, request: &LoggedRequest, counts: RequestCounts) {
        for signal in request.signals() {
            let reserves = comma_separated(&signal.reserves);
            let effect = SignalEffect::of(signal, request);
            let counts = RequestCounts {
                requests: 1,
                refused: (effect == SignalEffect::Refused).into(),
                withheld: (effect == SignalEffect::Withheld).into(),
                ..RequestCounts::default()
            };
            self.signals.add([host, &signal.signal, &signal.source.to_string(), &reserves], counts);
        }
        for Notice { kind, source, value } in request.notices() {
            let value = value.as_deref().unwrap_or_default();
            self.notices.add([host, kind.as_str(), &source.to_string(), value], counts);
        }
        if request.is_served() && !request.decision.unreachable.is_empty() {
            self.without_opt_out_file += counts;
            for file in request.decision.unreachable.iter() {
                self.unreachable_opt_outs.add([host, &file.to_string()], counts);
            }
        }
        if let Some(missed) = MissedScan::of(request) {
            self.unscanned.add([host, missed.as_str()], counts);
            match missed {
                MissedScan::Failed(_) => self.missed_scans.failed += 1,
                MissedScan::TurnedOff => self.missed_scans.turned_off += 1,
                MissedScan::NoContentType => self.missed_scans.no_content_type += 1,
            }
        }
    }
}

impl DispositionCounts {
    pub fn get(&self, disposition: Disposition) -> u64 {
        self.0[disposition as usize]
    }
}

impl Serialize for DispositionCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let counts = Disposition::ALL.into_iter().map(|it| (it, self.get(it)));
        serializer.collect_map(counts.filter(|&it| it != (Disposition::FromPageCache, 0)))
    }
}

impl AttemptCounts {
    pub fn get(&self, reach: Reach) -> u64 {
        self.0[reach as usize]
    }
}

impl Serialize for AttemptCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Reach::ALL.map(|it| (it, self.get(it))))
    }
}

impl AddAssign for UnfilteredCounts {
    fn add_assign(&mut self, other: Self) {
        self.all += other.all;
        self.is_selected |= other.is_selected;
    }
}

impl Ranked for UnfilteredCounts {
    fn rank(&self) -> u64 {
        self.all.requests
    }
}

impl AddAssign for WaitCounts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.total_ms = self.total_ms.saturating_add(other.total_ms);
        self.longest_ms = self.longest_ms.max(other.longest_ms);
    }
}

impl Ranked for WaitCounts {
    fn rank(&self) -> u64 {
        self.total_ms
    }
}

fn comma_separated(purposes: &[Purpose]) -> String {
    purposes.iter().map(Purpose::to_string).collect::<Vec<_>>().join(", ")
}

fn or_blank<'a>(text: &'a Option<Cow<str>>) -> &'a str {
    text.as_deref().unwrap_or_default()
}
