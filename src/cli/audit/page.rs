//! The report as one HTML page, for a reader who did not run the crawl.

use std::collections::HashSet;

use askama::Template;
use bytesize::ByteSize;

use super::format::{counted, date_time, number};
use super::summary::LogSummary;
use super::tables::{self, Table, Value};
use crate::audit::Reason;
use crate::audit::read::LoggedRequest;
use crate::audit::report::{Report, TimelineStep};
use crate::text::clipped;

pub fn render(summary: &LogSummary, top: usize) -> askama::Result<String> {
    let report = &summary.report;
    let tables = tables::of(report);
    let steps: Vec<_> = report.timeline.steps().collect();
    let mut latest: Vec<_> = report.latest.iter().collect();
    latest.sort_by_key(|request| request.time);
    HtmlReport {
        summary,
        report,
        highlights: highlights(report),
        tallest: steps.iter().map(TimelineStep::total).max().unwrap_or(0).max(1),
        steps,
        step: in_words(report.timeline.seconds.unsigned_abs()),
        tables: tables.into_iter().filter(|table| table.len > 0).collect(),
        top,
        latest,
    }
    .render()
}

#[derive(Template)]
#[template(path = "page.html", config = "src/cli/audit/askama.toml")]
struct HtmlReport<'a> {
    summary: &'a LogSummary,
    report: &'a Report,
    highlights: Vec<Highlight>,
    steps: Vec<TimelineStep>,
    tallest: u64,
    step: String,
    tables: Vec<Table<'a>>,
    top: usize,
    latest: Vec<&'a LoggedRequest>,
}

/// A sentence for the top of the page.
struct Highlight {
    needs_attention: bool,
    text: String,
}

impl HtmlReport<'_> {
    fn number(&self, count: &u64) -> String {
        number(*count)
    }

    fn received(&self) -> ByteSize {
        ByteSize(self.report.totals.bytes)
    }

    fn period(&self) -> Option<String> {
        let (first, last) = self.report.period?;
        Some(format!("{} to {} UTC", date_time(first), date_time(last)))
    }

    fn start(&self, step: &TimelineStep) -> String {
        date_time(step.start)
    }

    fn percent(&self, count: &u64) -> String {
        format!("{:.2}", *count as f64 * 100.0 / self.tallest as f64)
    }

    fn shown(&self, text: &str) -> String {
        clipped(text, 300).into()
    }

    /// Spells a reason out, and leaves any other value unexplained.
    fn meaning(&self, key: &str, value: &Value) -> &'static str {
        match key {
            "reason" => serde_json::from_value(value.text().into()).map_or("", meaning),
            _ => "",
        }
    }

    /// A CSS class, and what became of the request.
    fn disposition(&self, request: &LoggedRequest) -> (&'static str, &'static str) {
        let LoggedRequest { decision, response, .. } = request;
        match response {
            _ if decision.is_refused() => ("refused", "refused"),
            _ if !decision.is_forwarded() => ("", "from the cache"),
            _ if !request.is_sent() => ("", "not sent"),
            _ if !decision.enforced => ("reported", "sent in report mode"),
            Some(response) if response.withheld => ("refused", "sent, then withheld"),
            Some(response) if response.reserved => ("reported", "sent in report mode"),
            _ if !request.retries.is_empty() => ("allowed", "sent, then retried"),
            _ => ("allowed", "sent"),
        }
    }

    fn why(&self, request: &LoggedRequest) -> String {
        match request.explanation() {
            "" => meaning(request.decision.reason).into(),
            explanation => self.shown(explanation),
        }
    }
}

fn highlights(report: &Report) -> Vec<Highlight> {
    let with_reason = |reason: Reason| {
        let row = report.reasons.rows().find(|([name], _)| *name == reason.as_str());
        row.map(|(_, counts)| *counts).unwrap_or_default()
    };
    let (disallowed, unreachable) =
        (with_reason(Reason::RobotsDisallowed), with_reason(Reason::RobotsUnreachable));
    let reserved = with_reason(Reason::UsageReserved).refused + report.totals.withheld;
    let exceptions = [
        (
            report.totals.would_refuse,
            "# would have been refused, but for the operator's report mode.",
        ),
        (
            with_reason(Reason::SiteExempt).forwarded,
            "# went unchecked, under the operator's exemption.",
        ),
        (
            with_reason(Reason::Tunnel).forwarded,
            "# opened a tunnel, which the gate cannot see into.",
        ),
        (unreachable.forwarded, "# went out while robots.txt could not be read."),
    ];
    let stops = [
        (disallowed.refused, "The gate stopped # that robots.txt disallows."),
        (
            reserved,
            "The gate denied # for content that the site reserves from the crawler's purpose.",
        ),
    ];
    let highlight = |needs_attention| {
        move |(count, text): (u64, &str)| {
            let text = text.replace('#', &counted(count, "request"));
            (count > 0).then_some(Highlight { needs_attention, text })
        }
    };
    (exceptions.into_iter().filter_map(highlight(true)))
        .chain(pace(report))
        .chain(stops.into_iter().filter_map(highlight(false)))
        .collect()
}

/// Nothing, unless a gap was measured.
fn pace(report: &Report) -> Option<Highlight> {
    let measured = || report.gaps.table.rows().filter(|(_, gap)| gap.is_kept().is_some());
    let missed = || measured().filter(|(_, gap)| gap.early > 0);
    let Some(([worst, ..], _)) = missed().next() else {
        let text = "Requests were as far apart as each Crawl-delay asks.".into();
        return measured().next().map(|_| Highlight { needs_attention: false, text });
    };
    let requests = counted(missed().map(|(_, gap)| gap.early).sum(), "request");
    let hosts = match missed().map(|([host, ..], _)| host).collect::<HashSet<_>>().len() - 1 {
        0 => worst.into(),
        others => format!("{worst} and {}", counted(others as u64, "other host")),
    };
    let text = format!("{requests} to {hosts} came sooner than a Crawl-delay asks.");
    Some(Highlight { needs_attention: true, text })
}

/// `5 minutes`, or `hour`.
fn in_words(seconds: u64) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    match units.into_iter().find(|&(size, _)| seconds >= size).unwrap_or((1, "second")) {
        (size, unit) if seconds == size => unit.into(),
        (size, unit) => counted(seconds / size, unit),
    }
}

fn meaning(reason: Reason) -> &'static str {
    match reason {
        Reason::RobotsAllowed => "robots.txt allows the URL",
        Reason::RobotsMissing => "the site has no robots.txt",
        Reason::RobotsTxt => "a crawler asked for robots.txt, and got the gate's copy",
        Reason::SiteExempt => "the operator exempted the site from checks",
        Reason::Tunnel => "a connection was passed through unread",
        Reason::RobotsUnreachable => "robots.txt could not be read",
        Reason::RobotsDisallowed => "robots.txt disallows the URL",
        Reason::SiteBlocked => "the operator blocked the site",
        Reason::UsageReserved => "the site reserves the crawler's declared purpose",
        Reason::ClientDenied => "the caller may not use the gate",
        Reason::DestinationDenied => "the address is not a public one",
        Reason::RateLimited => "keeping the site's pace meant too long a wait",
        Reason::BudgetSpent => "the operator's budget for the site was spent",
        Reason::SiteRefusing => "the site kept turning the crawler away, and was left alone",
        Reason::AuthRequired => "the caller did not authenticate to the proxy",
        Reason::HostMismatch => "the request named two different hosts",
        Reason::BadRequest => "the request was malformed",
        Reason::UpstreamFailed => "the site could not be reached",
        Reason::Overloaded => "the gate was at one of its limits",
        Reason::AuditUnavailable => "the audit log could not be written",
        Reason::FleetUnavailable => "the gate could not agree a pace with its fleet",
        Reason::ClientGone => "the crawler hung up while it waited",
    }
}
