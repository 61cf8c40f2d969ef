//! `crawlgate audit log`: a row for each request, in a table, as JSON Lines or as CSV.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::cursor::Cursor;
use super::follow;
use super::input::Input;
use super::select::FilterArgs;
use super::sources::SourceArgs;
use super::spreadsheet::CsvWriter;
use super::wording::counted;
use crate::audit::read::{AtEnd, Filter, LoggedRequest, SentRetry, VerdictFilter};
use crate::audit::report::LostUrls;
use crate::audit::{PageCacheUse, Response, millis};
use crate::cli::args::GlobalArgs;
use crate::policy::usage::{Notice, Signal, Unscanned};
use crate::text::{clipped, printable, printable_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: SourceArgs,
    /// Go on printing requests as they end, across rotations, restarts and new runs
    #[arg(long, short)]
    follow: bool,
    /// Save the position to this file, so that a later --follow goes on where this one stopped
    #[arg(long, value_name = "FILE", requires = "follow")]
    cursor: Option<PathBuf>,
    /// Print JSON Lines: each decision with its retries and the fields of its response
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print the URLs to crawl again: those whose GET failed or was refused temporarily, and that
    /// were not fetched later
    #[arg(long, conflicts_with_all = ["follow", "json", "csv"])]
    lost: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let filter = args.filter.into_filter()?;
    let at_end = if args.follow { AtEnd::Follow } else { AtEnd::Stop };
    let mut input = Input::find(args.sources, global, at_end)?;
    if args.lost {
        print_lost(&mut input, &filter)?;
        return Ok(input.exit_code());
    }
    let cursor = args.cursor.map(|file| Cursor::load(file, &input.logs)).transpose()?;
    let logs = input.merged()?;
    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut out = if args.json {
        RowWriter::Json(stdout)
    } else if args.csv {
        RowWriter::Csv(CsvWriter::with_header(stdout, CSV_COLUMNS.map(|(title, _)| title))?.into())
    } else {
        write_table_row(&mut stdout, TABLE_TITLES, "REQUEST")?;
        RowWriter::Table(stdout)
    };
    let progress = input.progress.clone();
    let is_terminal = io::stdout().is_terminal();
    if args.follow {
        progress.suspend(|| out.flush())?;
    }
    let print = |request: &LoggedRequest| {
        // A bar and rows cannot share a terminal, so there the bar ends at the first row.
        if is_terminal && !progress.is_finished() {
            progress.finish_and_clear();
        }
        out.write(request)?;
        if args.follow {
            out.flush()?;
        }
        Ok(())
    };
    let matched = match args.follow {
        true => {
            follow::for_each_request(&mut input, logs, &filter, cursor.unwrap_or_default(), print)?
        }
        false => input.for_each_request(logs, &filter, print)?,
    };
    out.flush()?;
    input.warn_of_no_match(&filter, matched);
    Ok(input.exit_code())
}

fn print_lost(input: &mut Input, filter: &Filter) -> anyhow::Result<()> {
    let mut lost = LostUrls::new(filter);
    let mut matched = 0;
    input.for_each_request(input.merged()?, &filter.hosts_only(), |request| {
        matched += u64::from(filter.matches(request));
        lost.add(request);
        Ok(())
    })?;
    lost.finish()?;
    input.warn_of_no_match(filter, matched);
    if lost.redacted() > 0 {
        let requests = counted(lost.redacted(), "lost request");
        input.warn(format_args!("left out {requests} whose URL is redacted (audit.redact_query)"));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    lost.urls().try_for_each(|url| writeln!(out, "{}", printable(&url)))?;
    Ok(out.flush()?)
}

enum RowWriter {
    Table(Stdout),
    Json(Stdout),
    Csv(Box<CsvWriter<Stdout>>),
}

type Stdout = BufWriter<io::StdoutLock<'static>>;

const TABLE_TITLES: [&str; 7] =
    ["TIME (UTC)", "ID", "CLIENT", "AGENT", "VERDICT", "REASON", "STATUS"];

type CsvColumn = (&'static str, fn(&LoggedRequest) -> String);

const CSV_COLUMNS: [CsvColumn; 31] = [
    ("time", |row| format!("{:.6}", row.time)),
    ("id", |row| row.decision.id.to_string()),
    ("client", |row| cell(row.decision.client.as_ref())),
    ("peer", |row| cell(row.decision.peer.as_ref())),
    ("method", |row| cell(row.decision.method.as_ref())),
    ("url", |row| cell(row.decision.url.as_ref())),
    ("user_agent", |row| cell(row.decision.user_agent.as_ref())),
    ("agents", |row| row.decision.agents.join(" ")),
    ("matched_agent", |row| row.decision.agent().into()),
    ("verdict", |row| row.decision.verdict.as_str().into()),
    ("reason", |row| row.decision.reason.as_str().into()),
    ("enforced", |row| row.decision.enforced.to_string()),
    ("rule", |row| cell(row.decision.rule.as_ref())),
    ("rule_line", |row| cell(row.decision.rule_line)),
    ("robots_sha256", |row| cell(row.decision.robots_sha256)),
    ("cache", |row| cell(row.decision.cache.map(|cache| cache.as_str()))),
    ("waited_ms", |row| millis(row.decision.waited).to_string()),
    ("crawl_delay_ms", |row| cell(row.decision.crawl_delay.map(millis))),
    ("detail", |row| cell(row.decision.detail.as_ref())),
    ("signals", |row| row.signals().map(|seen| &*seen.signal).collect::<Vec<_>>().join("; ")),
    ("status", |row| cell(row.status())),
    ("bytes", |row| cell(row.response.as_ref().map(|response| response.bytes))),
    ("duration_ms", |row| cell(row.response.as_ref().map(|response| millis(response.duration)))),
    ("error", |row| cell(row.response.as_ref().and_then(|response| response.error.as_ref()))),
    ("withheld", |row| cell(row.response.as_ref().map(|response| response.withheld))),
    ("retries", |row| row.retries.len().to_string()),
    ("content_type", |row| cell(row.response.as_ref().and_then(|it| it.content_type.as_ref()))),
    ("notices", |row| Vec::from_iter(row.notices().map(Notice::to_string)).join("; ")),
    ("unscanned", |row| cell(row.response.as_ref().and_then(|it| Some(it.unscanned?.as_str())))),
    ("page_cache", |row| cell(row.decision.page_cache.map(PageCacheUse::as_str))),
    ("from_page_cache", |row| cell(row.response.as_ref().map(|it| it.from_page_cache))),
];

impl RowWriter {
    fn write(&mut self, request: &LoggedRequest) -> io::Result<()> {
        match self {
            Self::Table(out) => write_table(out, request),
            Self::Json(out) => write_json(out, request),
            Self::Csv(out) => out.write_row(CSV_COLUMNS.map(|(_, value)| value(request))),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Table(out) | Self::Json(out) => out.flush(),
            Self::Csv(out) => out.flush(),
        }
    }
}

fn write_table(out: &mut impl Write, request: &LoggedRequest) -> io::Result<()> {
    let decision = &request.decision;
    let verdict = if request.is_reported() {
        VerdictFilter::Reported.as_str()
    } else if request.is_withheld() {
        VerdictFilter::Withheld.as_str()
    } else {
        decision.verdict.as_str()
    };
    let agent = decision.robots_sha256.map_or("-", |_| decision.agent());
    let cells = [
        &request.time.strftime("%F %T%.3f").to_string(),
        &decision.id.to_string(),
        decision.client.as_deref().unwrap_or("-"),
        agent,
        verdict,
        decision.reason.as_str(),
        &request.status_text(),
    ];
    let retries = request.retries.iter().map(|retry| format!("retried: {}", retry.cause));
    let source = match request.response.as_ref().is_some_and(Response::is_unchanged) {
        true => "unchanged, so from the page cache",
        false if request.is_hit() => "from the page cache",
        false => "",
    };
    let notes = [source, request.explanation()].map(String::from).into_iter().chain(retries);
    let notes: Vec<_> = notes.filter(|note| !note.is_empty()).collect();
    let description = match notes.is_empty() {
        true => decision.request(),
        false => format!("{}  ({})", decision.request(), notes.join("; ")),
    };
    write_table_row(out, cells, &description)
}

/// Rows are printed as they come, so the widths are fixed.
fn write_table_row(out: &mut impl Write, cells: [&str; 7], request: &str) -> io::Result<()> {
    for (cell, width) in cells.into_iter().zip([23, 16, 10, 12, 8, 18, 7]) {
        write!(out, "{:width$} ", clipped(cell, 32))?;
    }
    writeln!(out, "{}", printable(request))
}

/// The decision's own line goes out as it is, with any fields that this release does not know.
fn write_json(out: &mut impl Write, request: &LoggedRequest) -> io::Result<()> {
    #[derive(Serialize)]
    struct Joined<'a> {
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        retries: &'a [SentRetry],
        #[serde(flatten)]
        response: Option<ResponseFields<'a>>,
        #[serde(flatten)]
        awaited_retry: Option<serde_json::Value>,
    }
    #[derive(Serialize)]
    struct ResponseFields<'a> {
        status: Option<u16>,
        bytes: u64,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        from_page_cache: bool,
        content_type: Option<&'a str>,
        duration_ms: u64,
        error: Option<&'a str>,
        fault: Option<&'a str>,
        too_fast: bool,
        response_signals: &'a [Signal],
        response_notices: &'a [Notice],
        unscanned: Option<Unscanned>,
        scanning_off: bool,
        reserved: bool,
        withheld: bool,
    }
    let response = request.response.as_ref().map(|response| ResponseFields {
        status: response.status,
        bytes: response.bytes,
        from_page_cache: response.from_page_cache,
        content_type: response.content_type.as_deref(),
        duration_ms: millis(response.duration),
        error: response.error.as_deref(),
        fault: response.fault.as_deref(),
        too_fast: response.is_too_fast(),
        response_signals: &response.signals,
        response_notices: &response.notices,
        unscanned: response.unscanned,
        scanning_off: response.scanning_off,
        reserved: response.reserved,
        withheld: response.withheld,
    });
    // The gate was killed while the request waited to be repeated after this answer.
    let status = request.status().filter(|_| response.is_none());
    let awaited_retry = status.map(|it| serde_json::json!({ "status": it, "too_fast": true }));
    let joined =
        serde_json::to_string(&Joined { retries: &request.retries, response, awaited_retry })?;
    let line = String::from_utf8_lossy(&request.line);
    match line.trim().strip_suffix('}') {
        Some(unclosed) if joined != "{}" => {
            writeln!(out, "{},{}", printable_json(unclosed), printable_json(&joined[1..]))
        }
        _ => writeln!(out, "{}", printable_json(line.trim())),
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
