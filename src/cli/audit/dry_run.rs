//! What a report, and the summary of a run, say of the requests that were only observed.

use std::path::Path;
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar};
use jiff::Timestamp;

use super::highlights::{Highlight, Topic};
use super::table::{Table, Value};
use super::wording::{counted, host_and_others, number, seconds};
use crate::audit::read::{AtEnd, Filter, Join, Log, LogItem, MergedLogs};
use crate::audit::report::{Limit, Report};
use crate::text::{clipped, printable};

/// How many lines of each kind the summary of a run shows.
const RUN_LINES: usize = 10;

/// What enforcing would have done, or nothing if no request was observed.
pub fn highlights(report: &Report) -> Vec<Highlight> {
    let totals = &report.totals;
    if totals.observed == 0 {
        return Vec::new();
    }
    let observed = format!(
        "The gate only observed {}, and kept neither the site's rules nor a pace for {}.",
        counted(totals.observed, "request"),
        if totals.observed == 1 { "it" } else { "them" }
    );
    let unjudged = (totals.unjudged > 0).then(|| {
        format!(
            "Whether the site's rules allow {} is unknown, since its files were not read in time.",
            counted(totals.unjudged, "request")
        )
    });
    let warnings = [
        (Topic::Observed, Some(observed)),
        (Topic::Observed, Some(refusals(report))),
        (Topic::Observed, too_soon(report)),
        (Topic::Unjudged, unjudged),
    ];
    warnings.into_iter().filter_map(|(topic, it)| Some(Highlight::warning(topic, it?))).collect()
}

pub fn too_soon_table(report: &Report) -> Table<'_> {
    let columns = [
        ("host", "Host"),
        ("requests", "Requests"),
        ("too_soon", "Too soon"),
        ("limit", "Limit"),
        ("gap_ms", "Its gap"),
        ("smallest_gap_ms", "Smallest"),
        ("mean_gap_ms", "Mean"),
        ("longer_ms", "Longer by"),
    ];
    Table::new(columns, report.forecast.too_soon().count(), || {
        report.forecast.too_soon().map(|(host, cost)| {
            let (limit, gap_ms) = cost.limit();
            let millis = |it: Option<u64>| it.map_or(Value::None, Value::Millis);
            vec![
                Value::Text(host),
                Value::Count(cost.requests),
                Value::Count(cost.too_soon()),
                Value::Text(limit.to_string()),
                millis(gap_ms),
                millis(cost.smallest_gap_ms),
                millis(cost.mean_gap_ms()),
                Value::Millis(cost.longer_ms()),
            ]
        })
    })
}

/// The lines for the summary of a run that began `since` and wrote the log at `path`.
pub fn of_run(path: &Path, since: Timestamp) -> String {
    // A pipe or a device cannot be read back.
    let report = match path.is_file().then(|| read(path, since)) {
        Some(Ok(report)) => report,
        Some(Err(error)) => return format!("What enforcing would cost is unknown: {error:#}\n"),
        None => return String::new(),
    };
    let mut lines = vec![refusals(&report)];
    let refused = report.would_refuse.rows().map(|([host, reason, ground], counts)| {
        format!("{:>11}  {host}: {reason} ({})", number(counts.requests), clipped(&ground, 80))
    });
    extend_briefly(&mut lines, refused);
    if report.forecast.too_soon().next().is_some() {
        lines.push("Asked faster than the gate would allow:".into());
    }
    let hosts = report.forecast.too_soon().map(|(host, cost)| {
        let too_soon = number(cost.too_soon());
        let limit = in_words(cost.limit());
        format!("{too_soon:>11}  {host}: under {limit}, it would take {}", longer(cost.longer_ms()))
    });
    extend_briefly(&mut lines, hosts);
    lines.iter().map(|line| format!("{}\n", printable(line))).collect()
}

fn read(path: &Path, since: Timestamp) -> anyhow::Result<Report> {
    let mut logs = MergedLogs::new(AtEnd::Stop, ProgressBar::hidden());
    logs.add(Log::Run(path.into()))?;
    let mut report = Report::new(Filter { since: Some(since), ..Filter::default() });
    let mut add = |request| {
        report.add(request);
        Ok(())
    };
    let mut join = Join::default();
    while let Some((log, item)) = logs.next()? {
        if let LogItem::LogEntry(entry) = item {
            join.add(log, entry, &mut add)?;
        }
    }
    join.finish(&logs.unfinished(), &mut add)?;
    report.finish(&logs.finish().1)?;
    Ok(report)
}

fn extend_briefly(lines: &mut Vec<String>, mut more: impl Iterator<Item = String>) {
    lines.extend(more.by_ref().take(RUN_LINES));
    if let rest @ 1.. = more.count() {
        lines.push(format!("  and {} more", number(rest as u64)));
    }
}

/// The sentence on what enforcing would refuse. Like the tables, it counts report mode's requests too.
fn refusals(report: &Report) -> String {
    let by_reason = report.would_refuse_by_reason.rows();
    let by_reason = by_reason.map(|([reason], count)| format!("{} {reason}", number(count)));
    match (report.totals.would_refuse, report.totals.unjudged) {
        (0, 0) => "Enforcing would refuse no request.".into(),
        (0, _) => "Enforcing would refuse none of the requests that were judged.".into(),
        (requests, _) => format!(
            "Enforcing would refuse {}: {}.",
            counted(requests, "request"),
            Vec::from_iter(by_reason).join(", ")
        ),
    }
}

fn too_soon(report: &Report) -> Option<String> {
    let (first, worst) = report.forecast.too_soon().next()?;
    let (hosts, requests) = (report.forecast.too_soon())
        .fold((0, 0), |(hosts, requests), (_, cost)| (hosts + 1, requests + cost.too_soon()));
    Some(format!(
        "{} to {} came faster than the gate would allow. Under {}, {first} would take {}.",
        counted(requests, "request"),
        host_and_others(&first, hosts - 1),
        in_words(worst.limit()),
        longer(worst.longer_ms()),
    ))
}

fn in_words((limit, gap_ms): (Limit, Option<u64>)) -> String {
    let gap = seconds(gap_ms.unwrap_or_default());
    match limit {
        Limit::Concurrency => "the limit on concurrency".into(),
        Limit::Delay => format!("a delay of {gap}"),
        Limit::SiteSlow => format!("a `site slow` of {gap}"),
        Limit::CrawlDelay => format!("a Crawl-delay of {gap}"),
        Limit::Bandwidth => "the limit on bandwidth".into(),
    }
}

fn longer(millis: u64) -> String {
    match millis {
        0 => "no longer, since what cannot wait is refused".into(),
        1..1000 => "under a second longer".into(),
        _ => format!("about {} longer", HumanDuration(Duration::from_millis(millis))),
    }
}
