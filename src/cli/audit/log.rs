//! `crawlgate audit log`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::iter;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use super::input::{FileArgs, Input};
use super::log_rows::RowWriter;
use super::select::FilterArgs;
use super::wording::counted;
use crate::audit::read::{AtEnd, Filter, Join, MergedLogs};
use crate::audit::report::LostUrls;
use crate::cli::args::GlobalArgs;
use crate::text::printable;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: FileArgs,
    /// Go on printing requests as they end, across rotations
    #[arg(long, short)]
    follow: bool,
    /// Print JSON Lines: each decision with its retries and the fields of its response
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print the GET URLs that failed or were refused for the moment, and were not fetched afterwards
    #[arg(long, conflicts_with_all = ["follow", "json", "csv"])]
    lost: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let filter = args.filter.into_filter()?;
    let mut input = Input::find(args.files, global)?;
    if args.lost {
        print_lost(&mut input, &filter)?;
        return Ok(input.exit_code());
    }
    let at_end = if args.follow { AtEnd::Follow } else { AtEnd::Stop };
    let logs = input.merged(at_end)?;
    let stdout = BufWriter::new(io::stdout().lock());
    let out = match (args.json, args.csv) {
        (true, _) => RowWriter::Json(stdout),
        (_, true) => RowWriter::csv(stdout)?,
        _ => RowWriter::table(stdout)?,
    };
    print_requests(&mut input, logs, &filter, out, at_end)?;
    Ok(input.exit_code())
}

fn print_lost(input: &mut Input, filter: &Filter) -> anyhow::Result<()> {
    let mut lost = LostUrls::new(filter)?;
    let mut matched = 0;
    input.for_each_request(&filter.hosts_only(), |request| {
        matched += u64::from(filter.matches(request));
        Ok(lost.add(request)?)
    })?;
    input.warn_of_no_match(filter, matched);
    if lost.redacted() > 0 {
        let requests = counted(lost.redacted(), "lost request");
        input.warn(format_args!("left out {requests} whose URL is redacted (audit.redact_query)"));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    lost.for_each(|url| Ok(writeln!(out, "{}", printable(&url))?))?;
    Ok(out.flush()?)
}

fn print_requests(
    input: &mut Input,
    mut logs: MergedLogs,
    filter: &Filter,
    mut out: RowWriter,
    at_end: AtEnd,
) -> anyhow::Result<()> {
    let mut matched = 0;
    // A bar and rows cannot share a terminal, so there the bar ends at the first row.
    let shares_terminal = io::stdout().is_terminal();
    let progress = input.progress.clone();
    let mut print = |join: &mut Join, out: &mut RowWriter| -> io::Result<()> {
        for request in iter::from_fn(|| join.pop()) {
            if shares_terminal && !progress.is_finished() {
                progress.finish_and_clear();
            }
            matched += 1;
            out.write(&request)?;
        }
        Ok(())
    };

    let mut join = Join::new(filter);
    loop {
        while let Some((log, item)) = logs.next()? {
            if let Some(entry) = input.entry_of(item) {
                join.add(log, entry);
                print(&mut join, &mut out)?;
                // A followed pipe never reaches an end at which to flush.
                if at_end == AtEnd::Follow && !logs.is_following() {
                    out.flush()?;
                }
            }
        }
        input.progress.finish_and_clear();
        if !logs.is_following() {
            break;
        }
        join.release_finished();
        print(&mut join, &mut out)?;
        out.flush()?;
        thread::sleep(POLL_INTERVAL);
        logs.refresh()?;
    }
    join.finish();
    print(&mut join, &mut out)?;
    out.flush()?;
    input.warn_of_abandoned(&join);
    input.warn_of_no_match(filter, matched);
    Ok(())
}
