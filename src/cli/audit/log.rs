//! `crawlgate audit log`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::iter;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use serde::Serialize;

use super::select::Selection;
use super::{Files, Input, counted};
use crate::audit::millis;
use crate::audit::read::{Exchange, Join, Ruling};
use crate::cli::args::GlobalArgs;
use crate::policy::usage::Signal;
use crate::text::{clipped, printable, printable_json};

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Go on printing requests as they end, across rotations
    #[arg(long, short)]
    follow: bool,
    /// Print JSON Lines: each decision with the fields of its response
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let filter = args.selection.filter()?;
    let mut input = Input::open(args.files, args.follow, global)?;
    let mut out = Output::start(args.json, args.csv)?;
    // A bar and rows cannot share a terminal, so there the bar ends at the first row.
    let shares_terminal = io::stdout().is_terminal();
    let progress = input.progress.clone();
    let mut print = |join: &mut Join, flush: bool| -> io::Result<()> {
        for exchange in iter::from_fn(|| join.pop()).filter(|it| filter.admits_end(it)) {
            if shares_terminal && !progress.is_finished() {
                progress.finish_and_clear();
            }
            out.write(&exchange)?;
        }
        if flush { out.flush() } else { Ok(()) }
    };

    let mut join = Join::default();
    loop {
        while let Some(item) = input.reader.next()? {
            if let Some(entry) = input.entry_of(item) {
                join.add(entry, &filter);
                // A followed pipe never reaches an end at which to flush.
                print(&mut join, args.follow && !input.reader.is_following())?;
            }
        }
        input.progress.finish_and_clear();
        if !input.reader.is_following() {
            break;
        }
        join.overtake();
        print(&mut join, true)?;
        thread::sleep(POLL);
        input.reader.refresh()?;
    }
    join.finish();
    print(&mut join, true)?;
    if join.abandoned > 0 {
        let requests = counted(join.abandoned, "request");
        input.say(format_args!(
            "too many were open at once to find the response of {requests}; narrow the filter"
        ));
    }
    Ok(input.exit_code())
}

enum Output {
    Table(Stdout),
    Json(Stdout),
    Csv(Box<csv::Writer<Stdout>>),
}

type Stdout = BufWriter<io::StdoutLock<'static>>;

type Column = (&'static str, fn(&Exchange) -> String);

const CSV_COLUMNS: [Column; 25] = [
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
    ("status", |row| cell(row.response.as_ref().and_then(|response| response.status))),
    ("bytes", |row| cell(row.response.as_ref().map(|response| response.bytes))),
    ("duration_ms", |row| cell(row.response.as_ref().map(|response| millis(response.duration)))),
    ("error", |row| cell(row.response.as_ref().and_then(|response| response.error.as_ref()))),
    ("withheld", |row| cell(row.response.as_ref().map(|response| response.withheld))),
];

impl Output {
    fn start(json: bool, csv: bool) -> io::Result<Self> {
        let mut out = BufWriter::new(io::stdout().lock());
        if json {
            return Ok(Self::Json(out));
        }
        if csv {
            let mut out = Box::new(csv::Writer::from_writer(out));
            out.write_record(CSV_COLUMNS.map(|(title, _)| title)).map_err(io_error)?;
            return Ok(Self::Csv(out));
        }
        let titles = ["TIME (UTC)", "ID", "CLIENT", "AGENT", "VERDICT", "REASON", "STATUS"];
        write_table_row(&mut out, titles, "REQUEST")?;
        Ok(Self::Table(out))
    }

    fn write(&mut self, exchange: &Exchange) -> io::Result<()> {
        match self {
            Self::Table(out) => write_table(out, exchange),
            Self::Json(out) => write_json(out, exchange),
            Self::Csv(out) => {
                let cells = CSV_COLUMNS.map(|(_, value)| inert(value(exchange)));
                out.write_record(cells).map_err(io_error)
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Table(out) | Self::Json(out) => out.flush(),
            Self::Csv(out) => out.flush(),
        }
    }
}

fn write_table(out: &mut impl Write, exchange: &Exchange) -> io::Result<()> {
    let decision = &exchange.decision;
    let verdict = if exchange.is_reported() {
        Ruling::Reported.as_str()
    } else if exchange.is_withheld() {
        Ruling::Withheld.as_str()
    } else {
        decision.verdict.as_str()
    };
    let cells = [
        &exchange.time.strftime("%F %T%.3f").to_string(),
        &decision.id.to_string(),
        decision.client.as_deref().unwrap_or("-"),
        decision.agent(),
        verdict,
        decision.reason.as_str(),
        &exchange.outcome(),
    ];
    let request = match exchange.ground() {
        "" => decision.request(),
        ground => format!("{}  ({ground})", decision.request()),
    };
    write_table_row(out, cells, &request)
}

/// Rows are printed as they come, so the widths are fixed.
fn write_table_row(out: &mut impl Write, cells: [&str; 7], rest: &str) -> io::Result<()> {
    for (cell, width) in cells.into_iter().zip([23, 16, 10, 12, 8, 18, 7]) {
        write!(out, "{:width$} ", clipped(cell, 32))?;
    }
    writeln!(out, "{}", printable(rest))
}

/// The decision's own line goes out as it is, with any fields that this release does not know.
fn write_json(out: &mut impl Write, exchange: &Exchange) -> io::Result<()> {
    #[derive(Serialize)]
    struct Joined<'a> {
        status: Option<u16>,
        bytes: u64,
        duration_ms: u64,
        error: Option<&'a str>,
        fault: Option<&'a str>,
        response_signals: &'a [Signal],
        reserved: bool,
        withheld: bool,
    }
    let line = String::from_utf8_lossy(&exchange.line);
    let line = line.trim();
    let (Some(response), Some(unclosed)) = (&exchange.response, line.strip_suffix('}')) else {
        return writeln!(out, "{}", printable_json(line));
    };
    let joined = Joined {
        status: response.status,
        bytes: response.bytes,
        duration_ms: millis(response.duration),
        error: response.error.as_deref(),
        fault: response.fault.as_deref(),
        response_signals: &response.signals,
        reserved: response.reserved,
        withheld: response.withheld,
    };
    let joined = serde_json::to_string(&joined)?;
    writeln!(out, "{},{}", printable_json(unclosed), printable_json(&joined[1..]))
}

/// A spreadsheet would run a cell that starts like a formula.
fn inert(cell: String) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(&cell))
}

/// Keeps the kind, by which a closed pipe is told from a failure.
fn io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
