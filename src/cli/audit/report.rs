//! `crawlgate audit report`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;

use super::attention::Commands;
use super::input::Input;
use super::listing::RequestListing;
use super::select::{self, FilterArgs};
use super::sources::SourceArgs;
use super::spreadsheet::CsvWriter;
use super::summary::{LogSummary, Operator};
use super::{brief, page, tables, terminal};
use crate::audit::read::{AtEnd, Filter};
use crate::audit::report::{DomainTotals, Report};
use crate::cli::args::GlobalArgs;
use crate::cli::output::say;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: SourceArgs,
    /// Print every table, and not only what fits on one screen
    #[arg(long)]
    full: bool,
    /// Print only these tables
    #[arg(long = "table", value_name = "NAME", value_delimiter = ',', value_parser = table_names())]
    #[arg(conflicts_with_all = ["full", "html", "json", "csv"])]
    tables: Vec<String>,
    /// Write one self-contained HTML page to this file; `-` is stdout
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON, with every row
    #[arg(long)]
    json: bool,
    /// Print CSV, with a row for each registrable domain, the largest first
    #[arg(long, conflicts_with_all = ["html", "json", "top"])]
    csv: bool,
    /// How many rows of each table to show; alone, it implies --full
    /// [default: 15, 100 in HTML, 1000 with --table]
    #[arg(long, value_name = "ROWS")]
    top: Option<usize>,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    if let Some(path) = &args.html {
        // `--html audit.jsonl` is an easy mistake, and would overwrite the log.
        ensure!(
            !crate::audit::files::is_log(path),
            "{} is an audit log; --html takes the name of the page to write",
            path.display()
        );
    }
    let filter = args.filter.into_filter()?;
    let sources = args.sources.flags() + &global.location_flags();
    let commands = Commands {
        reads_stdin: args.sources.reads_stdin(),
        sources,
        filters: select::flags(&filter),
    };
    let mut input = Input::find(args.sources, global, AtEnd::Stop)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if args.csv {
        write_domains(out, &mut input, &filter)?;
        return Ok(input.exit_code());
    }
    let summary = LogSummary::read(&mut input, &filter, operator(global))?;
    // The short and the full report say so themselves.
    if args.html.is_some() || args.json || !args.tables.is_empty() {
        input.warn_of_no_match(&filter, summary.report.totals.requests);
    }
    if let Some(path) = &args.html {
        write_page(&mut out, path, &summary, args.top.unwrap_or(100))?;
    }
    if args.json {
        serde_json::to_writer_pretty(&mut out, &summary).map_err(io::Error::from)?;
        writeln!(out)?;
    } else if !args.tables.is_empty() {
        terminal::write_tables(&mut out, &summary.report, &args.tables, args.top.unwrap_or(1000))?;
    } else if args.html.is_none() {
        match args.top.or(args.full.then_some(15)) {
            Some(top) => terminal::write_full(&mut out, &summary, top)?,
            None => brief::write(&mut out, &summary, &commands, input.announcement.as_deref())?,
        }
    }
    out.flush()?;
    Ok(input.exit_code())
}

fn table_names() -> PossibleValuesParser {
    PossibleValuesParser::new(tables::of(&Report::default()).iter().map(|table| table.key))
}

/// The operator from the settings. Named logs are summed up even if no settings can be read.
fn operator(global: &GlobalArgs) -> Operator {
    match global.settings().map(|settings| settings.identity) {
        Ok(identity) => Operator { name: identity.name, contact: identity.contact },
        Err(error) => {
            say(format_args!("the report goes without [identity]: {error:#}"));
            Operator::default()
        }
    }
}

fn write_domains(out: impl Write, input: &mut Input, filter: &Filter) -> anyhow::Result<()> {
    let mut domains = DomainTotals::new()?;
    let logs = input.merged()?;
    let matched = input.for_each_request(logs, filter, |request| Ok(domains.add(request)?))?;
    input.warn_of_no_match(filter, matched);
    let mut out = CsvWriter::with_header(out, DomainTotals::column_names())?;
    domains.for_each(|row| Ok(out.write_row(row)?))?;
    Ok(out.flush()?)
}

fn write_page(
    stdout: &mut impl Write,
    path: &Path,
    summary: &LogSummary,
    top: usize,
) -> anyhow::Result<()> {
    let csv = match summary.listing.has_earlier() {
        true => write_requests_beside(path, summary)?,
        false => remove_stale_requests(path).map(|()| None)?,
    };
    let page = page::render(summary, top, csv)?;
    if path == Path::new("-") {
        return Ok(stdout.write_all(page.as_bytes())?);
    }
    fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))?;
    say(printable(&format!("wrote {}", path.display())));
    if summary.report.filter.names_hosts() && summary.operator.name.is_none() {
        say("the page does not say who you are; set name and contact under [identity]");
    }
    Ok(())
}

/// Writes every request to a CSV file beside the page, and gives the file's name. A page that goes
/// to stdout or a device gets no such file.
fn write_requests_beside(page: &Path, summary: &LogSummary) -> anyhow::Result<Option<String>> {
    if page == Path::new("-") || fs::metadata(page).is_ok_and(|it| !it.is_file()) {
        say(
            "the page has room only for the last requests; --html FILE puts all in a CSV beside it",
        );
        return Ok(None);
    }
    let path = requests_path(page);
    let write = || summary.listing.write_csv(File::create(&path)?);
    write().with_context(|| format!("cannot write {}", path.display()))?;
    say(printable(&format!("every request is in {}; hand it over with the page", path.display())));
    Ok(path.file_name().map(|name| name.to_string_lossy().into_owned()))
}

/// Removes the requests that an earlier page of this name left, which may be another site's.
fn remove_stale_requests(page: &Path) -> anyhow::Result<()> {
    let path = requests_path(page);
    if page != Path::new("-") && RequestListing::is_csv_at(&path) {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        say(printable(&format!("removed {}, which belonged to an earlier page", path.display())));
    }
    Ok(())
}

fn requests_path(page: &Path) -> PathBuf {
    page.with_extension("requests.csv")
}
