//! The report as tables, from which the terminal, JSON and HTML forms are all made.

use std::rc::Rc;

use super::clients;
use super::dry_run;
use super::table::{JSON_ONLY, Table, Value};
use crate::audit::read::Disposition;
use crate::audit::report::{ExactTally, Report};
use crate::audit::tally::RequestCounts;
use crate::policy::pacing::WaitCause;

/// Every host has short waits, as for its robots.txt. Below this sum, only the JSON lists them.
const NOTABLE_WAIT_MS: u64 = 500;

/// The keys of the tables that the JSON has only if they have rows.
pub const OPTIONAL: &[&str] =
    &["would_refuse_by_client", "too_soon", "unjudged", "page_cache", "legacy_tls", clients::KEY];

/// A column of counts: its key in JSON, its title, and how to read its value.
#[derive(Clone, Copy)]
struct Figure(&'static str, &'static str, fn(&RequestCounts) -> Value);

const REQUESTS: Figure = Figure("requests", "Requests", |counts| Value::Count(counts.requests));
const FORWARDED: Figure = Figure("forwarded", JSON_ONLY, |counts| Value::Count(counts.forwarded));
const DENIED: Figure = Figure("refused", JSON_ONLY, |counts| Value::Count(counts.refused));
const SENT: Figure = Figure("sent", "Sent", |counts| Value::Count(counts.sent));
const HITS: Figure = Figure("from_page_cache", "Cached", |counts| Value::Count(counts.hits));
const REFUSED_BY_GATE: Figure =
    Figure("refused_by_gate", "Refused", |counts| Value::Count(counts.refused_by_gate));
const OTHER: Figure = Figure("other", "Other", |counts| Value::Count(counts.other()));
const RETRIES: Figure = Figure("retries", "Retries", |counts| Value::Count(counts.retries));
const REFUSED: Figure = Figure("refused", "Refused", |counts| Value::Count(counts.refused));
const WITHHELD: Figure = Figure("withheld", "Withheld", |counts| Value::Count(counts.withheld));
const BYTES: Figure = Figure("bytes", "Received", |counts| Value::Bytes(counts.bytes));
const SPLIT: &[Figure] = &[REQUESTS, FORWARDED, DENIED, SENT, HITS, REFUSED_BY_GATE, OTHER];
const VOLUME: &[Figure] =
    &[REQUESTS, FORWARDED, DENIED, SENT, HITS, REFUSED_BY_GATE, OTHER, RETRIES, BYTES];

const HOST: (&str, &str) = ("host", "Host");
const GROUND: (&str, &str) = ("ground", "Rule or signal");
const REASON: (&str, &str) = ("reason", "Reason");

/// The parts of the total. A part with no requests is left out, unless it is sent or refused.
pub fn dispositions(report: &Report) -> impl Iterator<Item = (Disposition, u64)> {
    let counts = Disposition::ALL.into_iter().map(|it| (it, report.dispositions.get(it)));
    counts
        .filter(|(it, count)| *count > 0 || matches!(it, Disposition::Sent | Disposition::Refused))
}

/// The tables that have something to tell a person. Signals mean nothing to a crawl with no purpose.
pub fn worth_showing(report: &Report) -> Vec<Table<'_>> {
    let mut tables = of(report);
    tables.retain(|table| table.len > 0 && (table.key != "signals" || report.has_intent));
    tables
}

pub fn hosts_in_brief(report: &Report) -> Table<'_> {
    counts(
        &report.hosts,
        [HOST],
        &for_report(report, &[REQUESTS, SENT, HITS, REFUSED_BY_GATE, BYTES]),
    )
}

/// Every table, in the order in which a site's owner would ask.
pub fn of(report: &Report) -> Vec<Table<'_>> {
    let has_several_gates = report.gaps.hosts_on_several_machines > 0;
    let is_observed = report.totals.observed > 0;
    let (split, volume) = (&for_report(report, SPLIT), &for_report(report, VOLUME));
    vec![
        counts(&report.hosts, [HOST], volume).named(
            "hosts",
            "Hosts",
            "A host's own log has the requests that were sent, and their retries. The others never \
             reached it: the crawler hung up, the gate answered with its copy of robots.txt, or no \
             connection was made.",
        ),
        savings(report).named(
            "page_cache",
            "What the page cache spared each host",
            "The gate keeps pages to serve them again. A hit, which other tables count as cached, \
             never reached the host. A revalidation was sent to ask whether a page had changed, and \
             if it had not, the host sent no body. Bytes from the cache do not count as received.",
        ),
        own_fetches(report).named(
            "own_fetches",
            "The gate's own fetches",
            "These are in no other figure, and keep no gap. Each step of a redirect counts \
             under its own URL.",
        ),
        counts(&report.would_refuse, [HOST, REASON, GROUND], &[REQUESTS]).named(
            "would_refuse",
            if is_observed { "What enforcing would refuse" } else { "What report mode would have refused" },
            "These requests were let through only because the operator had set the gate to report \
             or to observe, and not to enforce.",
        ),
        counts(&report.would_refuse_by_client, [("client", "Client"), REASON, GROUND], &[REQUESTS]).named(
            "would_refuse_by_client",
            "What enforcing would refuse each client",
            "The same requests, by the operator's name for their crawler.",
        ),
        dry_run::too_soon_table(report).named(
            "too_soon",
            "Hosts that were asked faster than the gate would allow",
            "The gate kept no pace for observed requests. Here is the limit that most of them would \
             have waited for, the gap that it asks, the gaps that they had, and roughly how much longer \
             they would have taken. Requests that the site's rules or a budget would refuse are left out.",
        ),
        counts(&report.unjudged, [HOST, ("cause", "Cause")], &[REQUESTS]).named(
            "unjudged",
            "Observed requests that have no verdict",
            "These left before the gate had the site's rules, and the log does not say whether \
             those allow them.",
        ),
        counts(&report.exemptions, [HOST, REASON, ("detail", "Operator's words")], &[REQUESTS]).named(
            "exemptions",
            "Exemptions and tunnels",
            "An exempt host is not checked against robots.txt. A tunnel is one encrypted \
             connection, whose requests the gate does not see.",
        ),
        counts(&report.reasons, [REASON], split).named("reasons", "Reasons", ""),
        counts(&report.rules, [HOST, ("rule", "Rule"), ("rule_line", "Line")], split).named(
            "rules",
            "Rules",
            "The lines of robots.txt that matched. A URL that no rule matches is allowed. A request \
             that was stopped for another cause, such as the pace, is not counted here: see Reasons.",
        ),
        crawl_delays(report).named(
            "crawl_delays",
            if has_several_gates { "Crawl-delay within each machine" } else { "Crawl-delay" },
            "The pause that robots.txt asks of each agent, the smallest gap between that agent's \
             requests, and the smallest over all crawlers while it was asked for. Retries and \
             subresources count. The requests inside a tunnel are not seen, so they keep no known gap.",
        ),
        host_gaps(report).named(
            "gaps",
            if has_several_gates { "Smallest gaps within each machine" } else { "Smallest gaps" },
            "The shortest time between two requests that a host got from any of the crawlers, \
             retries and subresources included.",
        ),
        gaps_between_gates(report).named(
            "gaps_between_gates",
            "Gaps between gates",
            "The shortest time between requests to a host from gates on two machines. It compares two \
             clocks, which may differ, so it shows neither that a Crawl-delay was kept nor that it was \
             broken. The other tables have the gaps within each machine.",
        ),
        too_fast(report).named(
            "too_fast",
            "Answers of \"too fast\"",
            "Each time a host asked the crawlers to slow down, also where a retry then got the page.",
        ),
        waits(report).named(
            "waits",
            "Where the time went",
            "How long the gate held requests, by what each waited for longest. Requests that wait \
             side by side each count in full. A learned wait keeps the gap that the gate worked out from \
             the host's answers of \"too fast\".",
        ),
        counts(
            &report.signals,
            [HOST, ("signal", "Signal"), ("source", "Found in"), ("reserves", "Reserves")],
            &[REQUESTS, REFUSED, WITHHELD],
        )
        .named(
            "signals",
            "Usage signals",
            "What sites say their content may be used for. A signal stops only a crawler whose \
             declared purpose it reserves. One in a response's header or a page's meta tag comes \
             too late to stop the request, so the content is withheld from the crawler.",
        ),
        counts(
            &report.notices,
            [HOST, ("kind", "Notice"), ("source", "Found in"), ("value", "Licence or price")],
            &[REQUESTS],
        )
        .named(
            "notices",
            "Notices, which refuse nothing",
            "A crawler must be able to read these, so they are only logged. The gate pays nobody \
             and fetches no licence.",
        ),
        counts(&report.unscanned, [HOST, ("cause", "Cause")], &[REQUESTS, BYTES]).named(
            "unscanned",
            "Pages that passed unscanned",
            "These reached a crawler with an AI purpose, and their meta tags were not all read.",
        ),
        counts(&report.unreachable_opt_outs, [HOST, ("file", "File")], &[REQUESTS]).named(
            "unreachable_opt_outs",
            "Opt-out files that could not be fetched",
            "These requests were let through as if the site had no such file.",
        ),
        closed_hosts(report).named(
            "closed_hosts",
            "Hosts that got no request",
            "No request was sent to these hosts: their rules refused it, or could not be read. \
             The cause is mixed if something else stopped some of the requests.",
        ),
        down_hosts(report).named(
            "down_hosts",
            "Hosts that could not be reached",
            "These requests were refused because robots.txt could not be read, or got no connection.",
        ),
        refusing_hosts(report).named(
            "refusing_hosts",
            "Hosts that turned a crawler away (pacing.max_refusals can pause it)",
            "These hosts answered 403 or a firewall's challenge many times in a row. The gate goes \
             on sending them requests, unless the operator has set pacing.max_refusals.",
        ),
        counts(&report.held_back, [HOST, REASON], &[REQUESTS]).named(
            "held_back",
            "Requests held back by a budget or a pause",
            "The gate refused these under a limit that the operator had set.",
        ),
        counts(&report.legacy_tls, [HOST], &[REQUESTS]).named(
            "legacy_tls",
            "Hosts that were reached over old TLS",
            "These hosts offered only CBC ciphers, RSA key exchange or DHE. Requests to them were \
             encrypted less well, and were not signed.",
        ),
        counts(&report.clients, [("client", "Client"), ("purposes", "Declared purposes")], volume)
            .named("clients", "Clients", "The crawlers, as the operator named them."),
        clients::throttling(report),
        counts(&report.agents, [("matched_agent", "Matched agent")], split).named(
            "matched_agents",
            "Matched agents",
            "The User-agent group of robots.txt that applied; * means that none named the crawler, \
             or that no robots.txt was read, as for a site that the operator had blocked.",
        ),
        counts(&report.user_agents, [("user_agent", "User-Agent")], split)
            .named("user_agents", "User-Agent headers", ""),
        counts(&report.statuses, [("status", "Status")], &[REQUESTS, BYTES]).named(
            "statuses",
            "Responses",
            "How the requests that were forwarded ended; unknown means that the log does not say.",
        ),
        counts(&report.files, [("origin", "Origin"), ("robots_sha256", "SHA-256")], &[REQUESTS]).named(
            "robots_files",
            "robots.txt files consulted",
            "Compare a hash with that of your own file: sha256sum robots.txt.",
        ),
    ]
}

fn counts<'a, const N: usize>(
    tally: &'a ExactTally<RequestCounts, N>,
    keys: [(&'static str, &'static str); N],
    figures: &[Figure],
) -> Table<'a> {
    let columns = keys.into_iter().chain(figures.iter().map(|figure| (figure.0, figure.1)));
    let figures: Rc<[Figure]> = figures.into();
    let row = move |(parts, counts): ([String; N], RequestCounts)| {
        let parts = parts.into_iter().zip(keys).map(|(part, (key, _))| match key {
            "rule_line" => part.parse().map_or(Value::None, Value::Count),
            _ => Value::text_or_none(part),
        });
        parts.chain(figures.iter().map(|figure| figure.2(&counts))).collect()
    };
    Table::of_tally(columns, tally, row)
}

/// Only a report with hits has a column for them.
fn for_report(report: &Report, figures: &[Figure]) -> Vec<Figure> {
    figures.iter().filter(|it| it.0 != HITS.0 || report.totals.hits > 0).copied().collect()
}

fn savings(report: &Report) -> Table<'_> {
    let columns = [
        HOST,
        ("hits", "Hits"),
        ("revalidations", "Revalidated"),
        ("unchanged", "Unchanged"),
        ("misses", "Misses"),
        ("bytes_spared", "Spared"),
    ];
    Table::of_tally(columns, &report.savings_by_host, |([host], savings)| {
        vec![
            Value::Text(host),
            Value::Count(savings.hits),
            Value::Count(savings.revalidations),
            Value::Count(savings.unchanged),
            Value::Count(savings.misses),
            Value::Bytes(savings.bytes_spared),
        ]
    })
}

fn closed_hosts(report: &Report) -> Table<'_> {
    let columns =
        [HOST, (DENIED.0, DENIED.1), (REFUSED_BY_GATE.0, REFUSED_BY_GATE.1), ("cause", "Cause")];
    Table::new(columns, report.closed_hosts().count(), || {
        report.closed_hosts().map(|([host], counts)| {
            let cause = Value::Text(
                match counts.unreachable {
                    0 if counts.is_closed_by_rules() => "rules",
                    0 => "mixed",
                    _ => "unreachable",
                }
                .into(),
            );
            vec![Value::Text(host), DENIED.2(&counts), REFUSED_BY_GATE.2(&counts), cause]
        })
    })
}

fn down_hosts(report: &Report) -> Table<'_> {
    Table::new([HOST, (REQUESTS.0, REQUESTS.1)], report.down_hosts().count(), || {
        let row = |([host], counts): ([String; 1], RequestCounts)| {
            vec![Value::Text(host), Value::Count(counts.unreachable)]
        };
        report.down_hosts().map(row)
    })
}

fn refusing_hosts(report: &Report) -> Table<'_> {
    let columns = [HOST, ("token", "Crawler"), ("in_a_row", "In a row")];
    let hosts = &report.refusing;
    Table::new(columns, hosts.len(), || {
        hosts.rows().map(|([host, token], run)| {
            vec![Value::Text(host), Value::text_or_none(token), Value::Count(run)]
        })
    })
}

fn crawl_delays(report: &Report) -> Table<'_> {
    let columns = [
        HOST,
        ("matched_agent", "Matched agent"),
        ("forwarded", "Sent"),
        ("unpaced", "Skipped it"),
        ("crawl_delay_ms", "Asked for"),
        ("smallest_gap_ms", "Agent's gap"),
        ("smallest_overall_gap_ms", "Gap over all"),
        ("kept", "Kept"),
    ];
    let delays = &report.gaps.delays;
    Table::new(columns, delays.len(), || {
        delays.rows().map(|([host, agent, _], row)| {
            vec![
                Value::Text(host),
                Value::Text(agent),
                Value::Count(row.gap.attempts),
                Value::Count(row.unpaced),
                Value::Millis(row.delay_ms),
                row.gap.smallest_ms.map_or(Value::None, Value::Millis),
                row.overall_ms.map_or(Value::None, Value::Millis),
                match row.is_kept() {
                    Some(is_kept) => Value::Kept(is_kept),
                    None if row.has_hidden_gaps || row.gap.is_unordered => Value::Unknown,
                    None => Value::None,
                },
            ]
        })
    })
}

fn gaps_between_gates(report: &Report) -> Table<'_> {
    let columns = [HOST, ("smallest_gap_ms", "Smallest gap"), ("smallest_gap_at", "At (UTC)")];
    let gaps = &report.gaps;
    Table::new(columns, gaps.hosts_on_several_machines, || {
        let row = |(host, ms, at)| vec![Value::Text(host), Value::Millis(ms), Value::Time(at)];
        gaps.between_machines().map(row)
    })
}

fn host_gaps(report: &Report) -> Table<'_> {
    let columns = [
        HOST,
        ("attempts", "Sent"),
        ("smallest_gap_ms", "Smallest gap"),
        ("smallest_gap_at", "At (UTC)"),
    ];
    let hosts = &report.gaps.hosts;
    Table::new(columns, hosts.len(), || {
        hosts.rows().map(|([host], row)| {
            let gap = row.gap;
            vec![
                Value::Text(host),
                Value::Count(gap.attempts),
                gap.smallest_ms.map_or(Value::None, Value::Millis),
                gap.smallest_ms.map_or(Value::None, |_| Value::Time(gap.smallest_at)),
            ]
        })
    })
}

fn own_fetches(report: &Report) -> Table<'_> {
    let columns = [("url", "URL"), ("status", "Status"), ("fetches", "Fetches")];
    Table::of_tally(columns, &report.own_fetches, |([url, status], count)| {
        vec![Value::Text(url), Value::Text(status), Value::Count(count)]
    })
}

fn too_fast(report: &Report) -> Table<'_> {
    let columns = [HOST, ("status", "Status"), ("answers", "Answers")];
    Table::of_tally(columns, &report.too_fast, |([host, status], count)| {
        vec![Value::Text(host), Value::Text(status), Value::Count(count)]
    })
}

fn waits(report: &Report) -> Table<'_> {
    let columns = [
        HOST,
        ("waited_for", "Waited for"),
        ("requests", "Requests"),
        ("waited_ms", "In all"),
        ("longest_ms", "Longest"),
    ];
    Table::of_tally(columns, &report.waits, |([host, cause], waits)| {
        vec![
            Value::Text(host),
            Value::text_or_none(cause),
            Value::Count(waits.requests),
            Value::Millis(waits.total_ms),
            Value::Millis(waits.longest_ms),
        ]
    })
    .showing_only(|row| match row {
        [_, Value::Text(cause), ..] if cause == WaitCause::Learned.as_str() => true,
        _ => matches!(row, [.., Value::Millis(NOTABLE_WAIT_MS..), _]),
    })
}
