//! Sums a log up, in bounded memory.
//!
//! A [`Report`] takes requests from a [`Join`] one at a time, and adds each to its tables. What
//! must be exact however large the log is ([`DomainTotals`], [`LostUrls`]) goes through a temporary
//! database. `cli/audit/` turns the figures into text.

mod domains;
mod gaps;
mod host_set;
mod lost;
mod opt_outs;
mod scratch;
mod timeline;

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

pub use self::domains::DomainTotals;
pub use self::gaps::{DelayGap, Gaps};
use self::host_set::HostSet;
pub use self::lost::LostUrls;
use self::opt_outs::{MissedScan, MissedScans, SignalEffect};
pub use self::scratch::ScratchDb;
pub use self::timeline::{Timeline, TimelineStep};
use super::read::{Disposition, Event, Filter, Join, LogRecord, LoggedRequest};
use super::record::{Reason, host_of, millis};
use super::tally::{Ranked, RefusingHosts, RequestCounts, Tally};
use crate::policy::usage::{Notice, Purpose, includes_mining};

/// The figures of a log. They are complete after [`Self::finish`].
#[derive(Default)]
pub struct Report {
    /// Selects the requests that are counted, and the hosts whose gaps are given.
    pub filter: Filter,
    /// The first and last decision.
    pub period: Option<(Timestamp, Timestamp)>,
    pub totals: RequestCounts,
    pub dispositions: DispositionCounts,
    /// By name and declared purposes.
    pub clients: Tally<RequestCounts, 2, 1>,
    pub hosts: Tally<RequestCounts, 1, 20>,
    pub agents: Tally<RequestCounts, 1, 1>,
    pub user_agents: Tally<RequestCounts, 1, 1>,
    pub reasons: Tally<RequestCounts, 1, 1>,
    pub statuses: Tally<RequestCounts, 1, 1>,
    /// By host, rule and line. Requests that something else stopped are left out.
    pub rules: Tally<RequestCounts, 3, 8>,
    /// By origin and SHA-256.
    pub files: Tally<RequestCounts, 2>,
    /// By host, signal, source and the purposes reserved. A request counts as refused or withheld
    /// only under the signals that reserve one of its own purposes.
    pub signals: Tally<RequestCounts, 4>,
    /// By host, kind, source and value.
    pub notices: Tally<RequestCounts, 4>,
    /// Pages whose meta tags were not all read, by host and cause.
    pub unscanned: Tally<RequestCounts, 2, 2>,
    pub missed_scans: MissedScans,
    /// Requests that were sent although an opt-out file could not be fetched, by host and file.
    pub unreachable_opt_outs: Tally<RequestCounts, 2, 2>,
    pub without_opt_out_file: u64,
    /// Requests that were sent for a client without a purpose for which pages are scanned.
    pub without_ai_purpose: u64,
    /// By host, reason and the operator's reason.
    pub exemptions: Tally<RequestCounts, 3>,
    /// By host, reason, and the rule or signal.
    pub would_refuse: Tally<RequestCounts, 3>,
    /// By host and `waited_for`.
    pub waits: Tally<WaitCounts, 2>,
    /// The gate's own fetches, by URL and status.
    pub own_fetches: Tally<u64, 2>,
    pub refusing: RefusingHosts,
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
    /// The hosts that were sent a request, including those whose row `hosts` has dropped.
    visited: HostSet,
}

/// Requests by what became of them.
#[derive(Default)]
pub struct DispositionCounts([u64; Disposition::ALL.len()]);

#[derive(Default)]
pub struct WaitCounts {
    pub requests: u64,
    pub total_ms: u64,
    pub longest_ms: u64,
}

impl Report {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Adds and returns the next request that `join` has ready and the filter takes. The gaps need
    /// all of a host's requests, so `join` must filter by [`Filter::hosts_only`].
    pub fn take_next(&mut self, join: &mut Join) -> Option<LoggedRequest> {
        loop {
            let request =
                join.pop_with(|log, time, decision| self.gaps.add(log, time, decision))?;
            if self.filter.matches(&request) {
                self.add(&request);
                return Some(request);
            }
        }
    }

    /// Adds all the requests that `join` has ready.
    #[cfg(any(test, fuzzing))]
    pub fn take_from(&mut self, join: &mut Join) {
        while self.take_next(join).is_some() {}
    }

    /// Counts the records that belong to no request: the gate's own fetches, and losses.
    pub fn observe(&mut self, record: &LogRecord) {
        match &record.event {
            _ if !self.filter.covers(record.time) => {}
            Event::Resume(resume) => {
                self.unrecorded = self.unrecorded.saturating_add(resume.unrecorded);
            }
            Event::OwnFetch(fetch)
                if host_of(&fetch.url).is_some_and(|host| self.filter.covers_host(host)) =>
            {
                let status = fetch.status.map_or("no answer".into(), |status| status.to_string());
                *self.own_fetches.at([&fetch.url, &status]) += 1;
            }
            _ => {}
        }
    }

    /// Drops the gaps and fetches of the hosts of which the filter took no request.
    pub fn finish(&mut self) {
        if !self.filter.is_narrower_than_hosts() {
            return;
        }
        let is_selected = |host: &str| self.hosts.get([host]).is_some();
        self.gaps.table.retain(|[host, ..]| is_selected(host));
        self.gaps.hosts.retain(|[host]| is_selected(host));
        self.own_fetches.retain(|[url, _]| host_of(url).is_some_and(is_selected));
        if self.hosts.is_partial() {
            self.gaps.table.mark_partial();
            self.gaps.hosts.mark_partial();
            self.own_fetches.mark_partial();
        }
    }

    fn add(&mut self, request: &LoggedRequest) {
        let (time, decision) = (request.time, &request.decision);
        let (first, last) = self.period.unwrap_or((time, time));
        self.period = Some((first.min(time), last.max(time)));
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
        self.totals += counts;
        *self.timeline.at(time) += counts;
        *self.clients.at([or_blank(&decision.client), &comma_separated(&decision.purposes)]) +=
            counts;
        *self.agents.at([decision.agent()]) += counts;
        *self.user_agents.at([or_blank(&decision.user_agent)]) += counts;
        *self.reasons.at([decision.reason.as_str()]) += counts;
        if request.is_attempted() {
            *self.statuses.at([&request.status_text()]) += counts;
        }
        self.add_to_host(request, counts);
    }

    /// Hosts whose own rules refused requests, and to which none was sent.
    pub fn closed_hosts(&self) -> impl Iterator<Item = ([&str; 1], &RequestCounts)> {
        // A row that was dropped and made again has forgotten its forwarded requests.
        let may_be_visited = |host| self.hosts.is_partial() && self.visited.may_contain(host);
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
        *self.hosts.at([host]) += counts;
        if request.is_attempted() {
            self.visited.insert(host);
        }
        if let waited_ms @ 1.. = millis(decision.waited) {
            let waits = self.waits.at([host, decision.waited_for.map_or("", |it| it.as_str())]);
            waits.requests += 1;
            waits.total_ms = waits.total_ms.saturating_add(waited_ms);
            waits.longest_ms = waits.longest_ms.max(waited_ms);
        }
        if let Some(response) = &request.response {
            self.refusing.add(host, &decision.crawler(), response);
        }
        let is_decided_by_rule = request.is_attempted()
            || (decision.is_refused() && decision.reason == Reason::RobotsDisallowed);
        if let Some(rule) = decision.rule.as_ref().filter(|_| is_decided_by_rule) {
            let line = decision.rule_line.unwrap_or_default();
            *self.rules.at([host, rule, itoa::Buffer::new().format(line)]) += counts;
        }
        if let Some(sha256) = decision.robots_sha256 {
            *self.files.at([origin, sha256.hex().as_str()]) += counts;
        }
        if decision.reason.is_exemption() {
            *self.exemptions.at([host, reason, or_blank(&decision.detail)]) += counts;
        }
        if counts.would_refuse > 0 {
            let reason = if decision.enforced { Reason::UsageReserved.as_str() } else { reason };
            *self.would_refuse.at([host, reason, request.explanation()]) += counts;
        }
        self.add_opt_outs(host, request, counts);
    }

    fn add_opt_outs(&mut self, host: &str, request: &LoggedRequest, counts: RequestCounts) {
        for signal in request.signals() {
            let reserves = comma_separated(&signal.reserves);
            let row =
                self.signals.at([host, &signal.signal, &signal.source.to_string(), &reserves]);
            let effect = SignalEffect::of(signal, request);
            row.requests += 1;
            row.refused += u64::from(effect == SignalEffect::Refused);
            row.withheld += u64::from(effect == SignalEffect::Withheld);
        }
        for Notice { kind, source, value } in request.notices() {
            let value = value.as_deref().unwrap_or_default();
            *self.notices.at([host, kind.as_str(), &source.to_string(), value]) += counts;
        }
        if request.is_sent() && !request.decision.unreachable.is_empty() {
            self.without_opt_out_file += 1;
            for file in request.decision.unreachable.iter() {
                *self.unreachable_opt_outs.at([host, &file.to_string()]) += counts;
            }
        }
        if let Some(missed) = MissedScan::of(request) {
            *self.unscanned.at([host, missed.as_str()]) += counts;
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
        serializer.collect_map(Disposition::ALL.map(|it| (it, self.get(it))))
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
