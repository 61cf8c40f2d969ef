//! The first lines of a report: what was not kept or not checked, and then what was.

use serde::Serialize;

use super::dry_run;
use super::wording::{counted, host_and_others, seconds};
use crate::audit::Reason;
use crate::audit::report::{Finding, Gaps, Report};
use crate::audit::tally::RequestCounts;

#[derive(Serialize)]
pub struct Highlight {
    pub needs_attention: bool,
    pub text: String,
    pub topic: Topic,
}

/// What a highlight is about, with the most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Chain,
    Observed,
    Unjudged,
    Lost,
    Failed,
    Budget,
    Quota,
    TooFast,
    BrokenDelay,
    Down,
    Refusing,
    Closed,
    ReportMode,
    OptOuts,
    UncheckedDelay,
    Exemptions,
    Other,
}

impl Highlight {
    pub fn warning(topic: Topic, text: String) -> Self {
        Self { needs_attention: true, text, topic }
    }
}

/// `about_log` is a warning that goes before all others.
pub fn of(report: &Report, about_log: Option<Highlight>) -> Vec<Highlight> {
    let with_reason = |reason: Reason| -> RequestCounts {
        report.reasons.find([reason.as_str()]).unwrap_or_default()
    };
    let exempt = with_reason(Reason::SiteExempt);
    let exceptions = [
        (
            Topic::ReportMode,
            if report.totals.observed == 0 { report.totals.would_refuse } else { 0 },
            "# would have been refused, but for the operator's report mode.",
        ),
        (
            Topic::Exemptions,
            exempt.sent + exempt.hits,
            "# went unchecked, under the operator's exemption.",
        ),
        (
            Topic::Exemptions,
            with_reason(Reason::Tunnel).sent,
            "# opened a tunnel. What passed inside was not checked, paced or counted.",
        ),
        (
            Topic::Exemptions,
            with_reason(Reason::Passthrough).sent,
            "# passed through to the crawler's own services, neither checked nor paced.",
        ),
        (
            Topic::Other,
            with_reason(Reason::RobotsUnreachable).sent,
            "# went out while robots.txt could not be read.",
        ),
        (
            Topic::Other,
            with_reason(Reason::RobotsUnreachable).hits,
            "# got a stored page while robots.txt could not be read.",
        ),
        (
            Topic::OptOuts,
            report.without_opt_out_file.hits,
            "# got a stored page while tdmrep.json or ai.txt could not be fetched, so an opt-out \
             there may have been missed.",
        ),
        (
            Topic::OptOuts,
            report.without_opt_out_file.sent,
            "# went out while tdmrep.json or ai.txt could not be fetched, so an opt-out there may \
             have been missed.",
        ),
        (
            Topic::OptOuts,
            report.missed_scans.failed,
            "# got a page that passed unscanned: it could not be read to its end, so an \
             opt-out in a meta tag may have been missed.",
        ),
        (
            Topic::OptOuts,
            report.missed_scans.turned_off,
            "# got a page whose meta tags were not read, since the operator turned scanning off \
             (page_signals).",
        ),
        (
            Topic::OptOuts,
            report.missed_scans.no_content_type,
            "# got content whose meta tags were not read, since the log has no content type for it.",
        ),
        (Topic::Other, report.insecure, "# went out with the site's certificate unchecked."),
        (
            Topic::Other,
            report.fleet_outage,
            "# could not be paced together with the operator's other gates.",
        ),
    ];
    let stops = [
        (
            with_reason(Reason::RobotsDisallowed).refused,
            "The gate stopped # that robots.txt disallows.",
        ),
        (
            with_reason(Reason::UsageReserved).refused + report.totals.withheld,
            "The gate denied # for content that the site reserves from the crawler's purpose.",
        ),
    ];
    let sentence = |(count, text): (u64, &str)| {
        (count > 0).then(|| text.replace('#', &counted(count, "request")))
    };
    let gaps = &report.gaps;
    let pace = [
        (Topic::UncheckedDelay, unpaced(gaps)),
        (Topic::BrokenDelay, too_soon(gaps)),
        (Topic::BrokenDelay, too_soon_together(gaps)),
        (Topic::UncheckedDelay, unchecked_gaps(gaps)),
        (Topic::UncheckedDelay, tunnelled(gaps)),
    ];
    let exceptions = exceptions.map(|(topic, count, text)| (topic, sentence((count, text))));
    let warnings = pace.into_iter().chain(exceptions);
    let warnings = warnings.filter_map(|(topic, text)| Some(Highlight::warning(topic, text?)));
    let is_observed = report.totals.observed > 0;
    let savings = (!report.savings.is_empty()).then(|| format!("{}.", report.savings));
    let notes = (savings.into_iter())
        .chain(between_gates(gaps).or_else(|| kept(gaps).filter(|_| !is_observed)))
        .chain(stops.into_iter().filter_map(sentence))
        .map(|text| Highlight { needs_attention: false, text, topic: Topic::Other });
    about_log.into_iter().chain(dry_run::highlights(report)).chain(warnings).chain(notes).collect()
}

fn unpaced(gaps: &Gaps) -> Option<String> {
    let hosts = name_hosts(&gaps.unpaced)?;
    let requests = counted(gaps.unpaced.requests, "request");
    Some(format!(
        "{requests} to {hosts} for images, styles, scripts or fonts skipped the Crawl-delay, by \
         the operator's choice."
    ))
}

fn too_soon(gaps: &Gaps) -> Option<String> {
    let (hosts, (host, worst)) = (name_hosts(&gaps.too_soon)?, gaps.too_soon.worst.as_ref()?);
    let requests = counted(gaps.too_soon.requests, "request");
    Some(format!(
        "{requests} to {hosts} came sooner than a Crawl-delay asks. {host} asks for {}, and its \
         smallest gap was {}.",
        seconds(worst.delay_ms),
        seconds(worst.overall_ms?),
    ))
}

/// The gate keeps a Crawl-delay for each agent apart, but the site sees all agents' requests.
fn too_soon_together(gaps: &Gaps) -> Option<String> {
    let finding = &gaps.too_soon_together;
    let (hosts, (host, worst)) = (name_hosts(finding)?, finding.worst.as_ref()?);
    Some(format!(
        "Over all crawlers, requests to {hosts} were closer than the Crawl-delay, which the gate \
         keeps for each agent apart. {host} asks for {}, and its smallest gap was {}.",
        seconds(worst.delay_ms),
        seconds(worst.overall_ms?),
    ))
}

fn unchecked_gaps(gaps: &Gaps) -> Option<String> {
    gaps.is_unordered.then(|| {
        "Not every gap between requests was checked: the records are not in order of time, as when \
         files of several gates are mixed."
            .into()
    })
}

fn tunnelled(gaps: &Gaps) -> Option<String> {
    let hosts = name_hosts(&gaps.tunnelled)?;
    Some(format!(
        "Whether the Crawl-delay of {hosts} was kept is unknown: a tunnel hides its requests."
    ))
}

fn between_gates(gaps: &Gaps) -> Option<String> {
    let hosts = name_hosts(&gaps.several_machines)?;
    Some(format!(
        "Requests to {hosts} came from several gates. Their clocks may differ, so these logs cannot \
         show whether the Crawl-delay held from one gate to another."
    ))
}

/// Says that the delays were kept, but only if a gap was measured and every gap was checked.
fn kept(gaps: &Gaps) -> Option<String> {
    let is_in_doubt = gaps.too_soon.hosts + gaps.tunnelled.hosts > 0 || gaps.is_unordered;
    (gaps.is_any_kept && !is_in_doubt).then(|| match gaps.too_soon_together.hosts {
        0 => "Requests were as far apart as each Crawl-delay asks.".into(),
        _ => "Each agent by itself kept its Crawl-delay.".into(),
    })
}

fn name_hosts(finding: &Finding) -> Option<String> {
    finding.worst.as_ref().map(|(first, _)| host_and_others(first, finding.hosts - 1))
}
