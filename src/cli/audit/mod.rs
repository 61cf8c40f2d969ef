//! `crawlgate audit`: filters, sums up and proves the log.

mod log;
mod page;
mod report;
mod select;
mod tables;
mod verify;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{bail, ensure};
use clap::Subcommand;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::civil::DateTime;

use super::args::GlobalArgs;
use super::output::NEGATIVE;
use crate::audit::read::{Entry, Item, Log, Reader};
use crate::audit::{has_files, log_in};
use crate::text::printable;

const TORN: &str = "a line torn by a crash or a full disk";

#[derive(Subcommand)]
pub enum Command {
    /// List requests, each with its response
    Log(log::Args),
    /// Sum the log up, for the terminal, as JSON or as an HTML page
    Report(report::Args),
    /// Check that no line was changed, removed or moved
    Verify(verify::Args),
}

pub fn run(command: Command, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    match command {
        Command::Log(args) => log::run(args, global),
        Command::Report(args) => report::run(args, global),
        Command::Verify(args) => verify::run(args, global),
    }
}

#[derive(clap::Args)]
struct Files {
    /// Log files in any order, gzipped or not, or a folder that holds audit.jsonl; `-` is stdin
    /// [default: the gate's log with its rotated files, or else the newest run's]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// Whose log is read.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Gate,
    NewestRun,
    Named,
}

/// A log being read, with the progress bar and the messages that go to stderr meanwhile.
struct Input {
    source: Source,
    reader: Reader,
    progress: ProgressBar,
    is_damaged: bool,
}

impl Input {
    fn open(Files { files }: Files, follow: bool, global: &GlobalArgs) -> anyhow::Result<Self> {
        let (source, log) = match &files[..] {
            [] => default_log(global)?,
            [folder] if folder.is_dir() => (Source::Named, Log::Live(log_in(folder))),
            _ => (Source::Named, Log::Files(files)),
        };
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        let reader = Reader::open(log, follow, progress.clone())?;
        Ok(Self { source, reader, progress, is_damaged: false })
    }

    /// Names a line that is not a record.
    fn entry_of(&mut self, item: Item) -> Option<Entry> {
        match item {
            Item::Entry(entry) => return Some(entry),
            Item::Torn(place) => self.say(format_args!("{place}: skipped {TORN}")),
            Item::Damaged(damage) => {
                self.is_damaged = true;
                self.say(damage);
            }
        }
        None
    }

    fn say(&self, message: impl Display) {
        self.progress.suspend(|| super::output::say(printable(&message.to_string())));
    }

    fn exit_code(&self) -> ExitCode {
        if self.is_damaged { ExitCode::from(NEGATIVE) } else { ExitCode::SUCCESS }
    }
}

fn default_log(global: &GlobalArgs) -> anyhow::Result<(Source, Log)> {
    let path = global.settings()?.audit_path();
    ensure!(path != Path::new("-"), "audit.path is stdout; name the files that hold the log");
    if has_files(&path) {
        return Ok((Source::Gate, Log::Live(path)));
    }
    let absent = format!("there is no gate's log at {}", path.display());
    let Some(log) = newest_run_log(&global.private_settings()?.state_dir) else {
        bail!(
            "{absent}, and no run has left one; name the log's files, or give the --config or \
             --state-dir that the gate had"
        );
    };
    super::output::say(printable(&format!(
        "{absent}; reading the newest run's, {}",
        log.display()
    )));
    Ok((Source::NewestRun, Log::Live(log)))
}

/// A run's folder is named for the second in which it began, with `-2` and so on after the first.
fn newest_run_log(state_dir: &Path) -> Option<PathBuf> {
    let folders = fs::read_dir(state_dir.join("runs")).ok()?.flatten();
    let logs = folders.filter_map(|folder| {
        let name = folder.file_name().into_string().ok()?;
        let (stamp, count) = name.split_once('-').unwrap_or((&name, "1"));
        let second = DateTime::strptime("%Y%m%dT%H%M%SZ", stamp).ok()?;
        Some(((second, count.parse::<u64>().ok()?), log_in(&folder.path())))
    });
    logs.filter(|(_, log)| has_files(log)).max().map(|(_, log)| log)
}

/// `12,345`.
fn number(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `1 record`, `2 records`.
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}
