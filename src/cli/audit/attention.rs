//! What a report leads with: the things that need attention, the most urgent first,
//! and for each the command that shows more.

use super::highlights::{Highlight, Topic};
use super::summary::LogSummary;
use super::wording::{counted, host_and_others, number, times};
use crate::audit::Reason;
use crate::audit::report::Report;
use crate::policy::pacing::WaitCause;

/// The commands that lead to more, for the same logs and filters as the report's.
pub struct Commands {
    /// The logs came through a pipe, which the next command needs too.
    pub reads_stdin: bool,
    /// The arguments that select the logs, each after a space.
    pub sources: String,
    /// The flags of the filters, each after a space.
    pub filters: String,
}

/// The warnings among the highlights, and those about how the crawl went.
pub fn of(summary: &LogSummary) -> Vec<Highlight> {
    let report = &summary.report;
    let about_crawl = [
        (Topic::Lost, lost(report)),
        (Topic::Lost, not_cached(report)),
        (Topic::Failed, other_methods(report)),
        (Topic::Budget, over_budget(report)),
        (Topic::Quota, over_quota(report)),
        (Topic::TooFast, too_fast(report)),
        (Topic::TooFast, learned_gap(report)),
        (Topic::Down, down(report)),
        (Topic::Refusing, refusing(report)),
        (Topic::Refusing, paused(report)),
        (Topic::Closed, closed(report)),
        (Topic::Other, unrecorded(report)),
    ];
    let mut all = summary.highlights();
    all.retain(|highlight| highlight.needs_attention);
    all.extend(
        about_crawl.into_iter().filter_map(|(topic, it)| Some(Highlight::warning(topic, it?))),
    );
    all.sort_by_key(|highlight| highlight.topic);
    all
}

impl Commands {
    pub fn about(&self, topic: Topic) -> String {
        let Self { sources, filters, .. } = self;
        let pipe = self.pipe();
        let flags = match topic {
            Topic::Chain => return format!("{pipe}crawlgate audit verify{sources}"),
            Topic::Lost => return format!("{pipe}crawlgate audit log --lost{sources}{filters}"),
            Topic::Observed => "--table would_refuse,would_refuse_by_client,too_soon",
            Topic::Unjudged => "--table unjudged",
            Topic::Failed => "--table statuses,reasons",
            Topic::Budget | Topic::Quota => {
                let is_quota = topic == Topic::Quota;
                let reason = if is_quota { Reason::QuotaSpent } else { Reason::BudgetSpent };
                return format!("{pipe}crawlgate audit log --reason {reason}{sources}{filters}");
            }
            Topic::TooFast => "--table too_fast,waits",
            Topic::BrokenDelay | Topic::UncheckedDelay => "--table crawl_delays",
            Topic::Down => "--table down_hosts",
            Topic::Refusing => "--table refusing_hosts,held_back",
            Topic::Closed => "--table closed_hosts",
            Topic::ReportMode => "--table would_refuse",
            Topic::Exemptions => "--table exemptions",
            Topic::OptOuts => "--table unreachable_opt_outs,unscanned",
            Topic::Other => "--full",
        };
        self.report(flags)
    }

    pub fn report(&self, flags: &str) -> String {
        format!("{}crawlgate audit report {flags}{}{}", self.pipe(), self.sources, self.filters)
    }

    fn pipe(&self) -> &'static str {
        if self.reads_stdin { "... | " } else { "" }
    }
}

fn lost(report: &Report) -> Option<String> {
    let masked = counted(report.lost.redacted(), "request");
    match (report.lost.count(), report.lost.redacted()) {
        (0, 0) => None,
        (0, _) => {
            Some(format!("{masked} with a masked URL failed, and may not have been repeated."))
        }
        (1, 0) => {
            Some("1 URL was lost: it failed or was put off, and was not fetched later.".into())
        }
        (urls, 0) => Some(format!(
            "{} URLs were lost: they failed or were put off, and were not fetched later.",
            number(urls)
        )),
        (urls, _) => {
            let verb = if urls == 1 { "was" } else { "were" };
            Some(format!(
                "{} {verb} lost, and {masked} with a masked URL failed.",
                counted(urls, "URL")
            ))
        }
    }
}

fn not_cached(report: &Report) -> Option<String> {
    let refused = report.reasons.find([Reason::NotCached.as_str()])?.requests;
    (report.lost.count() + report.lost.redacted() > 0).then(|| {
        let requests = counted(refused, "request");
        format!("The page cache had no page for {requests} that could not go to a site.")
    })
}

fn other_methods(report: &Report) -> Option<String> {
    let requests = Some(report.lost.other_methods()).filter(|&requests| requests > 0)?;
    let verb = if requests == 1 { "was" } else { "were" };
    Some(format!("{} other than GET failed or {verb} put off.", counted(requests, "request")))
}

fn over_budget(report: &Report) -> Option<String> {
    let (hosts, requests) = held_back(report, Reason::BudgetSpent)?;
    Some(format!("The budget for {hosts} was spent, so the gate refused {requests}."))
}

fn over_quota(report: &Report) -> Option<String> {
    let requests = counted(report.reasons.find([Reason::QuotaSpent.as_str()])?.requests, "request");
    Some(format!(
        "A client's quota was spent, so the gate refused {requests}. The quota is max_requests or \
         max_bytes in its [[client]]."
    ))
}

fn paused(report: &Report) -> Option<String> {
    let (hosts, requests) = held_back(report, Reason::SiteRefusing)?;
    Some(format!("{hosts} kept turning a crawler away, so the gate refused {requests}."))
}

/// The hosts for which the gate refused requests for `reason`, and those requests, in words.
fn held_back(report: &Report, reason: Reason) -> Option<(String, String)> {
    let rows = report.held_back.rows().filter(|([_, it], _)| it == reason.as_str());
    let (hosts, requests) = sum_up(rows.map(|([host, _], counts)| (host, counts.requests)))?;
    Some((hosts, counted(requests, "request")))
}

fn too_fast(report: &Report) -> Option<String> {
    let answers = Some(report.totals.too_fast).filter(|&answers| answers > 0)?;
    let (hosts, _) = sum_up(report.hosts.rows().map(|([host], counts)| (host, counts.too_fast)))?;
    let Report { lost, held_back, filter, .. } = report;
    let may_have_lost = lost.count() + lost.redacted() + lost.other_methods() > 0
        || held_back.len() > 0
        || report.reasons.find([Reason::QuotaSpent.as_str()]).is_some()
        || filter.picks_requests();
    let outcome = if may_have_lost { "" } else { ", but no URL was lost" };
    Some(format!("{hosts} answered \"too fast\" {}{outcome}.", times(answers)))
}

fn learned_gap(report: &Report) -> Option<String> {
    let waits = report.waits.rows().filter(|([_, cause], _)| cause == WaitCause::Learned.as_str());
    let (hosts, requests) = sum_up(waits.map(|([host, _], waits)| (host, waits.requests)))?;
    Some(format!(
        "The gate learned a slower pace for {hosts}, which held {}.",
        counted(requests, "request")
    ))
}

fn down(report: &Report) -> Option<String> {
    let rows = report.down_hosts().map(|([host], counts)| (host, counts.unreachable));
    let (hosts, requests) = sum_up(rows)?;
    Some(format!("{hosts} could not be reached for {}.", counted(requests, "request")))
}

fn refusing(report: &Report) -> Option<String> {
    let ([host, _], in_a_row) = report.refusing.rows().next()?;
    let more = match report.refusing.len() as u64 - 1 {
        0 => String::new(),
        more => format!(" The log has {} like it.", counted(more, "more case")),
    };
    Some(format!("{host} turned a crawler away {} in a row.{more}", times(in_a_row)))
}

fn closed(report: &Report) -> Option<String> {
    let rows = report.closed_hosts().filter(|(_, counts)| counts.is_closed_by_rules());
    let (hosts, requests) = sum_up(rows.map(|([host], counts)| (host, counts.refused_by_site)))?;
    Some(format!(
        "The rules of {hosts} let nothing through, and refused {}.",
        counted(requests, "request")
    ))
}

fn unrecorded(report: &Report) -> Option<String> {
    let records = Some(report.unrecorded).filter(|&records| records > 0)?;
    Some(format!(
        "For a time the log could not be written, and it lacks {}.",
        counted(records, "record")
    ))
}

/// Names the hosts whose count is not zero by the one with the highest, and adds the counts up.
fn sum_up(rows: impl Iterator<Item = (String, u64)>) -> Option<(String, u64)> {
    let mut hosts = 0;
    let mut sum = 0;
    let mut highest = (String::new(), 0);
    for row in rows.filter(|(_, count)| *count > 0) {
        hosts += 1;
        sum += row.1;
        if row.1 > highest.1 {
            highest = row;
        }
    }
    (hosts > 0).then(|| (host_and_others(&highest.0, hosts - 1), sum))
}
