//! `crawlgate audit log`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::iter;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use super::format::counted;
use super::input::{FileArgs, Input};
use super::log_rows::RowWriter;
use super::select::FilterArgs;
use crate::audit::read::{Filter, Join, MergedLogs};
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
    match args.lost {
        true => print_lost(&mut input, &filter)?,
        false => {
            let logs = input.merged(args.follow)?;
            let out = RowWriter::start(args.json, args.csv)?;
            print_requests(&mut input, logs, &filter, out, args.follow)?;
        }
    }
    Ok(input.exit_code())
}

fn print_lost(input: &mut Input, filter: &Filter) -> anyhow::Result<()> {
    let (mut lost, mut matched) = (LostUrls::new(filter)?, 0);
    input.for_each_request(&filter.hosts_only(), |request| {
        matched += u64::from(filter.matches(request));
        Ok(lost.add(request)?)
    })?;
    input.warn_of_no_match(filter, matched);
    if lost.redacted > 0 {
        let requests = counted(lost.redacted, "lost request");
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
    follow: bool,
) -> anyhow::Result<()> {
    let mut matched = 0;
    // A bar and rows cannot share a terminal, so there the bar ends at the first row.
    let shares_terminal = io::stdout().is_terminal();
    let progress = input.progress.clone();
    let mut print = |join: &mut Join, flush: bool| -> io::Result<()> {
        for request in iter::from_fn(|| join.pop()) {
            if shares_terminal && !progress.is_finished() {
                progress.finish_and_clear();
            }
            matched += 1;
            out.write(&request)?;
        }
        if flush { out.flush() } else { Ok(()) }
    };

    let mut join = Join::new(filter);
    loop {
        while let Some((log, item)) = logs.next()? {
            if let Some(entry) = input.entry_of(item) {
                join.add(log, entry);
                // A followed pipe never reaches an end at which to flush.
                print(&mut join, follow && !logs.is_following())?;
            }
        }
        input.progress.finish_and_clear();
        if !logs.is_following() {
            break;
        }
        join.release_finished();
        print(&mut join, true)?;
        thread::sleep(POLL_INTERVAL);
        logs.refresh()?;
    }
    join.finish();
    print(&mut join, true)?;
    input.warn_of_abandoned(&join);
    input.warn_of_no_match(filter, matched);
    Ok(())
}
