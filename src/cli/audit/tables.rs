//! The report as tables, from which the terminal, JSON and HTML forms are all made.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use super::format::number;
use crate::audit::report::{Report, RequestCounts, Tally};

pub struct Table<'a> {
    /// Its name in JSON.
    pub key: &'static str,
    pub title: &'static str,
    /// For a reader who does not know the gate.
    pub about: &'static str,
    pub columns: Vec<Column>,
    pub len: usize,
    /// The table outgrew its memory, so rows are missing and figures may be too low.
    pub is_partial: bool,
    rows: Box<dyn Fn() -> Rows<'a> + 'a>,
}

pub struct Column {
    pub key: &'static str,
    pub title: &'static str,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Value<'a> {
    Text(&'a str),
    Count(u64),
    Bytes(u64),
    Millis(u64),
    Kept(bool),
    None,
}

type Rows<'a> = Box<dyn Iterator<Item = Vec<Value<'a>>> + 'a>;

/// A column of counts.
#[derive(Clone, Copy)]
struct Figure(&'static str, &'static str, fn(&RequestCounts) -> Value<'static>);

const REQUESTS: Figure = Figure("requests", "Requests", |counts| Value::Count(counts.requests));
const FORWARDED: Figure = Figure("forwarded", "Sent", |counts| Value::Count(counts.forwarded));
const REFUSED: Figure = Figure("refused", "Refused", |counts| Value::Count(counts.refused));
const WITHHELD: Figure = Figure("withheld", "Withheld", |counts| Value::Count(counts.withheld));
const BYTES: Figure = Figure("bytes", "Received", |counts| Value::Bytes(counts.bytes));
const SPLIT: &[Figure] = &[REQUESTS, FORWARDED, REFUSED];
const VOLUME: &[Figure] = &[REQUESTS, FORWARDED, REFUSED, BYTES];

const HOST: (&str, &str) = ("host", "Host");
const REASON: (&str, &str) = ("reason", "Reason");

/// In the order in which a site's owner would ask.
pub fn of(report: &Report) -> Vec<Table<'_>> {
    vec![
        counts(&report.hosts, [HOST], VOLUME).named("hosts", "Hosts", ""),
        counts(&report.would_refuse, [HOST, REASON, ("ground", "Rule or signal")], &[REQUESTS]).named(
            "would_refuse",
            "What report mode would have refused",
            "These requests were sent although the gate denied them, because the operator \
             had set it to report and not to enforce.",
        ),
        counts(&report.exemptions, [HOST, REASON, ("detail", "Operator's words")], &[REQUESTS]).named(
            "exemptions",
            "Exemptions and tunnels",
            "An exempt host is not checked against robots.txt. A tunnel is one encrypted \
             connection, whose requests the gate does not see.",
        ),
        counts(&report.reasons, [REASON], SPLIT).named("reasons", "Reasons", ""),
        counts(&report.rules, [HOST, ("rule", "Rule"), ("rule_line", "Line")], SPLIT).named(
            "rules",
            "Rules",
            "The lines of robots.txt that matched. A URL that no rule matches is allowed. A request \
             that was stopped for another cause, such as the pace, is not counted here: see Reasons.",
        ),
        gaps(report).named(
            "crawl_delays",
            "Crawl-delay",
            "The pause that robots.txt asks for, and the smallest gap between two requests sent \
             under it, over all crawlers behind the gate. A retry counts as one more.",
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
             declared purpose it reserves. One in a response's header comes too late to stop the \
             request, so the content is withheld from the crawler.",
        ),
        closed_hosts(report).named(
            "closed_hosts",
            "Hosts that refused everything",
            "No request was sent to these hosts: their rules refused it, or could not be read.",
        ),
        refusing_hosts(report).named(
            "refusing_hosts",
            "Hosts that turned a crawler away, which pacing.max_refusals leaves alone",
            "These hosts answered 403 or a challenge many times in a row. Unless that setting \
             is used, the gate goes on sending them requests.",
        ),
        counts(&report.clients, [("client", "Client"), ("purposes", "Declared purposes")], VOLUME)
            .named("clients", "Clients", "The crawlers, as the operator named them."),
        counts(&report.agents, [("matched_agent", "Matched agent")], SPLIT).named(
            "matched_agents",
            "Matched agents",
            "The User-agent group of robots.txt that was obeyed; * means that none named the crawler.",
        ),
        counts(&report.user_agents, [("user_agent", "User-Agent")], SPLIT)
            .named("user_agents", "User-Agent headers", ""),
        counts(&report.statuses, [("status", "Status")], &[REQUESTS, BYTES]).named(
            "statuses",
            "Responses",
            "How the requests that were sent ended; unknown means that the log does not say.",
        ),
        counts(&report.files, [("origin", "Origin"), ("robots_sha256", "SHA-256")], &[REQUESTS]).named(
            "robots_files",
            "robots.txt files consulted",
            "Compare a hash with that of your own file: sha256sum robots.txt.",
        ),
    ]
}

impl<'a> Table<'a> {
    pub fn rows(&self) -> Rows<'a> {
        (self.rows)()
    }

    /// What a reader of the first `shown` rows must know about the rest.
    pub fn remainder(&self, shown: usize) -> String {
        let more = match self.len.saturating_sub(shown) {
            0 => String::new(),
            more => format!("{} more not shown. ", number(more as u64)),
        };
        let partial = match self.is_partial {
            true => "There were too many rows to keep, so the figures cover only part of the log.",
            false => "",
        };
        format!("{more}{partial}").trim_end().into()
    }

    fn new(
        columns: impl IntoIterator<Item = (&'static str, &'static str)>,
        len: usize,
        is_partial: bool,
        rows: impl Fn() -> Rows<'a> + 'a,
    ) -> Self {
        let columns = columns.into_iter().map(|(key, title)| Column { key, title }).collect();
        Self { key: "", title: "", about: "", columns, len, is_partial, rows: Box::new(rows) }
    }

    fn named(self, key: &'static str, title: &'static str, about: &'static str) -> Self {
        Self { key, title, about, ..self }
    }
}

impl Value<'_> {
    pub fn text(&self) -> String {
        match *self {
            Self::Text(text) => text.into(),
            Self::Count(count) => number(count),
            Self::Bytes(bytes) => ByteSize(bytes).to_string(),
            Self::Millis(millis) => format!("{:.3} s", Duration::from_millis(millis).as_secs_f64()),
            Self::Kept(is_kept) => if is_kept { "yes" } else { "NO" }.into(),
            Self::None => "-".into(),
        }
    }
}

impl Column {
    /// Figures are aligned to the right.
    pub fn is_figure(&self) -> bool {
        let is_count = VOLUME.iter().chain([&WITHHELD]).any(|figure| figure.0 == self.key);
        is_count
            || self.key.ends_with("_ms")
            || matches!(self.key, "rule_line" | "kept" | "in_a_row")
    }
}

fn counts<'a, const N: usize>(
    tally: &'a Tally<RequestCounts, N>,
    keys: [(&'static str, &'static str); N],
    figures: &'static [Figure],
) -> Table<'a> {
    let columns = keys.into_iter().chain(figures.iter().map(|figure| (figure.0, figure.1)));
    let row = move |(parts, counts): ([&'a str; N], &RequestCounts)| {
        let parts = parts.into_iter().zip(keys).map(|(part, (key, _))| match (key, part) {
            (_, "") => Value::None,
            ("rule_line", line) => line.parse().map_or(Value::None, Value::Count),
            _ => Value::Text(part),
        });
        parts.chain(figures.iter().map(|figure| figure.2(counts))).collect()
    };
    Table::new(columns, tally.len(), tally.is_partial, move || Box::new(tally.rows().map(row)))
}

fn closed_hosts(report: &Report) -> Table<'_> {
    let columns = [HOST, (REFUSED.0, REFUSED.1)];
    Table::new(columns, report.closed_hosts().count(), report.hosts.is_partial, || {
        let rows = report.closed_hosts();
        Box::new(rows.map(|([host], counts)| vec![Value::Text(host), Value::Count(counts.refused)]))
    })
}

fn refusing_hosts(report: &Report) -> Table<'_> {
    let (columns, hosts) =
        ([HOST, ("token", "Crawler"), ("in_a_row", "In a row")], &report.refusing);
    Table::new(columns, hosts.rows().count(), hosts.is_partial(), || {
        Box::new(hosts.rows().map(|([host, token], run)| {
            let token = if token.is_empty() { Value::None } else { Value::Text(token) };
            vec![Value::Text(host), token, Value::Count(run)]
        }))
    })
}

fn gaps(report: &Report) -> Table<'_> {
    let columns = [
        HOST,
        ("matched_agent", "Matched agent"),
        (FORWARDED.0, FORWARDED.1),
        ("crawl_delay_ms", "Asked for"),
        ("smallest_gap_ms", "Smallest gap"),
        ("kept", "Kept"),
    ];
    let tally = &report.gaps.table;
    Table::new(columns, tally.len(), tally.is_partial, || {
        Box::new(tally.rows().map(|([host, agent, _], gap)| {
            vec![
                Value::Text(host),
                Value::Text(agent),
                Value::Count(gap.requests),
                Value::Millis(gap.delay_ms),
                gap.smallest_ms.map_or(Value::None, Value::Millis),
                gap.is_kept().map_or(Value::None, Value::Kept),
            ]
        }))
    })
}
