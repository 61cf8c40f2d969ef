//! Finds and opens the logs that a command reads.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::select;
use crate::audit::chain::{Chain, ChainError};
use crate::audit::read::{AtEnd, Filter, Join, Log, LogEntry, LogItem, LoggedRequest, MergedLogs};
use crate::audit::{Head, has_files, log_in, saved_head};
use crate::cli::args::GlobalArgs;
use crate::cli::output::{NEGATIVE, say};
use crate::run::RunFolder;
use crate::text::printable;

pub const TORN: &str = "a line torn by a crash or a full disk";
/// How often a followed log is looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct FileArgs {
    /// Log files in any order, gzipped or not, or folders that each hold a gate's audit.jsonl; `-` is stdin
    /// [default: the gate's log with its rotated files, or else the newest run's]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// Whose log is read.
#[derive(Clone, Copy, PartialEq)]
pub enum LogKind {
    Gate,
    NewestRun,
    Named,
}

/// The logs to read, with the progress bar and the messages that go to stderr meanwhile.
pub struct Input {
    pub kind: LogKind,
    /// A single log, or one for each folder if only folders are named.
    pub logs: Vec<InputLog>,
    pub progress: ProgressBar,
    is_damaged: bool,
}

pub struct InputLog {
    pub log: Log,
    /// The folder that was named.
    pub folder: Option<PathBuf>,
    /// The head of the last clean stop. It is read before the log, because a gate that stopped
    /// meanwhile would save a head beyond the records that were read.
    saved_head: Option<Head>,
}

impl Input {
    pub fn find(FileArgs { mut files }: FileArgs, global: &GlobalArgs) -> anyhow::Result<Self> {
        let (kind, logs) = if files.is_empty() {
            let (kind, log) = default_log(global)?;
            (kind, vec![InputLog::new(log, None)])
        } else if files.iter().all(|path| path.is_dir()) {
            let mut seen = HashSet::new();
            files.retain(|folder| seen.insert(folder.canonicalize().unwrap_or(folder.clone())));
            let log = |folder: PathBuf| InputLog::new(Log::Live(log_in(&folder)), Some(folder));
            (LogKind::Named, files.into_iter().map(log).collect())
        } else {
            (LogKind::Named, vec![InputLog::new(Log::Files(files), None)])
        };
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { kind, logs, progress, is_damaged: false })
    }

    pub fn merged(&self, at_end: AtEnd) -> anyhow::Result<MergedLogs> {
        let logs: Vec<_> = self.logs.iter().map(|it| it.log.clone()).collect();
        Ok(MergedLogs::open(&logs, at_end, self.progress.clone())?)
    }

    /// Gives `visit` each request in `logs` that `filter` takes, and returns how many there were.
    /// Logs that are followed have no end.
    pub fn for_each_request(
        &mut self,
        mut logs: MergedLogs,
        filter: &Filter,
        mut visit: impl FnMut(&LoggedRequest) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let mut count = 0;
        let mut visit = |request: LoggedRequest| {
            count += 1;
            visit(&request)
        };
        let mut join = Join::new(filter);
        loop {
            while let Some((log, item)) = logs.next()? {
                if let Some(entry) = self.entry_of(item) {
                    join.add(log, entry, &mut visit)?;
                }
            }
            self.progress.finish_and_clear();
            if !logs.is_following() {
                break;
            }
            join.release_finished(&mut visit)?;
            thread::sleep(POLL_INTERVAL);
            logs.refresh()?;
        }
        join.finish(&mut visit)?;
        Ok(count)
    }

    /// Gives the item's record, or warns that its line is not one.
    pub fn entry_of(&mut self, item: LogItem) -> Option<LogEntry> {
        match item {
            LogItem::LogEntry(entry) => return Some(entry),
            LogItem::Torn(location) => self.warn(format_args!("{location}: skipped {TORN}")),
            LogItem::Damaged(damage) => {
                self.is_damaged = true;
                self.warn(damage);
            }
        }
        None
    }

    /// Warns of an empty result, so that a mistyped filter does not pass for a site with no requests.
    pub fn warn_of_no_match(&self, filter: &Filter, matched: u64) {
        if matched == 0 && *filter != Filter::default() {
            self.warn(select::no_match(filter));
        }
    }

    pub fn warn(&self, message: impl Display) {
        self.progress.suspend(|| say(printable(&message.to_string())));
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.is_damaged { ExitCode::from(NEGATIVE) } else { ExitCode::SUCCESS }
    }
}

impl InputLog {
    fn new(log: Log, folder: Option<PathBuf>) -> Self {
        let saved_head = match &log {
            Log::Live(path) => saved_head(&path.canonicalize().unwrap_or(path.clone())),
            Log::Files(_) => None,
        };
        Self { log, folder, saved_head }
    }

    /// Whether these are all the files of one log, and not a choice of them.
    pub fn is_whole(&self) -> bool {
        matches!(self.log, Log::Live(_))
    }

    /// Whether `chain`, read to its end, or the log's directory shows that records are missing.
    pub fn check_complete(&self, chain: &Chain) -> Result<(), ChainError> {
        chain.check_start()?;
        if self.is_whole() { chain.check_whole(self.saved_head) } else { Ok(()) }
    }
}

fn default_log(global: &GlobalArgs) -> anyhow::Result<(LogKind, Log)> {
    let path = global.settings()?.audit_path();
    ensure!(path != Path::new("-"), "audit.path is stdout; name the files that hold the log");
    if has_files(&path) {
        return Ok((LogKind::Gate, Log::Live(path)));
    }
    let absent = format!("there is no gate's log at {}", path.display());
    let Some(log) = RunFolder::newest_log(&global.private_settings()?.state_dir) else {
        bail!(
            "{absent}, and no run has left one; name the log's files, or give the --config or \
             --state-dir that the gate had"
        );
    };
    say(printable(&format!("{absent}; reading the newest run's, {}", log.display())));
    Ok((LogKind::NewestRun, Log::Live(log)))
}
