//! Reads the logs of a command, with a progress bar and warnings on stderr.

use std::fmt::Display;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::select;
use super::sources::{Finder, Found, Source, SourceArgs};
use crate::audit::read::{
    AtEnd, Filter, Join, LogEntry, LogItem, LogRecord, LoggedRequest, MergedLogs,
};
use crate::cli::args::GlobalArgs;
use crate::cli::output::{NEGATIVE, say};
use crate::sys;
use crate::text::printable;

pub const TORN: &str = "a line torn by a crash or a full disk";

/// The logs to read, with the progress bar and the messages that go to stderr meanwhile.
pub struct Input {
    pub logs: Vec<Source>,
    pub progress: ProgressBar,
    /// The line on stderr that said which logs these are.
    pub announcement: Option<String>,
    finder: Finder,
    at_end: AtEnd,
    is_damaged: bool,
    /// The gate itself made a request to a host that the filter names.
    has_own_requests: bool,
}

impl Input {
    pub fn find(args: SourceArgs, global: &GlobalArgs, at_end: AtEnd) -> anyhow::Result<Self> {
        // Logs that overlap in time are open together.
        sys::process::raise_descriptor_limit();
        let Found { logs, finder, announcement } = args.find(global, at_end)?;
        let announcement = announcement.map(|it| printable(&it).into_owned());
        announcement.iter().for_each(say);
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self {
            logs,
            progress,
            announcement,
            finder,
            at_end,
            is_damaged: false,
            has_own_requests: false,
        })
    }

    pub fn merged(&self) -> anyhow::Result<MergedLogs> {
        let mut merged = MergedLogs::new(self.at_end, self.progress.clone());
        self.logs.iter().try_for_each(|source| merged.add(source.log.clone()))?;
        Ok(merged)
    }

    /// Whether a gate or a run could yet begin a log that belongs with these.
    pub fn may_gain_logs(&self) -> bool {
        self.finder.is_watching()
    }

    pub fn add_new_logs(&mut self, merged: &mut MergedLogs) -> anyhow::Result<()> {
        for source in self.finder.new_logs()? {
            merged.add(source.log.clone())?;
            self.logs.push(source);
        }
        Ok(())
    }

    /// Gives `visit` each request in `logs` that `filter` takes, and returns how many there were.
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
        while let Some((log, item)) = logs.next()? {
            if let Some(entry) = self.entry_of(item) {
                self.note_own_requests(&entry.record, filter);
                join.add(log, entry, &mut visit)?;
            }
        }
        self.progress.finish_and_clear();
        join.finish(&logs.unfinished(), &mut visit)?;
        for Source { log, .. } in self.logs.iter().filter(|it| it.is_gone()) {
            self.warn(format_args!("{} is gone; only its head file is left", log.path().display()));
        }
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

    pub fn note_own_requests(&mut self, record: &LogRecord, filter: &Filter) {
        self.has_own_requests |= record.own_requests(filter).next().is_some();
    }

    /// Warns of an empty result, so that a mistyped filter does not pass for a site with no requests.
    pub fn warn_of_no_match(&self, filter: &Filter, matched: u64) {
        if matched == 0 && *filter != Filter::default() {
            self.warn(select::no_match(filter, self.has_own_requests));
        }
    }

    pub fn warn(&self, message: impl Display) {
        self.progress.suspend(|| say(printable(&message.to_string())));
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.is_damaged { ExitCode::from(NEGATIVE) } else { ExitCode::SUCCESS }
    }
}
