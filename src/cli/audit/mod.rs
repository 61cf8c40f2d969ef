//! `crawlgate audit`: filters, sums up and proves the log.

mod log;
mod page;
mod report;
mod select;
mod tables;
mod verify;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use clap::Subcommand;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{NEGATIVE, Places};
use crate::audit::read::{Entry, Item, Log, Reader};
use crate::text::printable;

#[derive(Subcommand)]
pub enum Command {
    /// List requests, each with its response
    Log(log::Args),
    /// Sum the log up, for the terminal, as JSON or as an HTML page
    Report(report::Args),
    /// Check that no line was changed, removed or moved
    Verify(verify::Args),
}

pub fn run(command: Command, places: &Places) -> anyhow::Result<ExitCode> {
    match command {
        Command::Log(args) => log::run(args, places),
        Command::Report(args) => report::run(args, places),
        Command::Verify(args) => verify::run(args, places),
    }
}

#[derive(clap::Args)]
struct Files {
    /// Log files in any order, gzipped or not; `-` is stdin [default: the gate's log and the
    /// files rotated out of it]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// A log being read, with the progress bar and the messages that go to stderr meanwhile.
struct Input {
    reader: Reader,
    progress: ProgressBar,
    is_damaged: bool,
}

impl Input {
    fn open(Files { files }: Files, follow: bool, places: &Places) -> anyhow::Result<Self> {
        let log = if files.is_empty() {
            let path = places.settings()?.audit_path();
            ensure!(
                path != Path::new("-"),
                "audit.path is stdout; name the files that hold the log"
            );
            Log::Live(path)
        } else {
            Log::Files(files)
        };
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        let reader = Reader::open(log, follow, progress.clone())?;
        Ok(Self { reader, progress, is_damaged: false })
    }

    /// Names a line that is not a record.
    fn entry_of(&mut self, item: Item) -> Option<Entry> {
        match item {
            Item::Entry(entry) => return Some(entry),
            Item::Torn(place) => self.say(format_args!("{place}: skipped a line torn by a crash")),
            Item::Damaged(damage) => {
                self.is_damaged = true;
                self.say(damage);
            }
        }
        None
    }

    fn say(&self, message: impl Display) {
        self.progress.suspend(|| super::say(printable(&message.to_string())));
    }

    fn exit_code(&self) -> ExitCode {
        if self.is_damaged { ExitCode::from(NEGATIVE) } else { ExitCode::SUCCESS }
    }
}

/// `12,345`.
fn number(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `1 record`, `2 records`.
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}
