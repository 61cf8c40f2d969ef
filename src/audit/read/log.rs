//! A log as a set of files, and which of the files that a user names make up one log.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use jiff::Timestamp;

use super::event::{Event, LogRecord};
use super::lines::{AtEnd, Error, read_error};
use super::reader::{LogItem, LogReader};
use crate::audit::files::{self, DamagedHead};
use crate::audit::link::Head;
use crate::digest::Sha256;
use crate::text;

/// Which files to read.
#[derive(Clone)]
pub enum Log {
    /// The file that a gate writes, after those rotated out of it.
    Live(PathBuf),
    /// Like `Live`, for a gate that is never started again, so that following it comes to an end.
    Run(PathBuf),
    /// Exactly these files. `-` is stdin.
    Files(Vec<PathBuf>),
}

/// What the files beside a log say about its end.
#[derive(Clone, Default)]
pub enum LogEnd {
    #[default]
    Unknown,
    /// The head of the gate's last clean stop.
    Saved(Head),
    Damaged(DamagedHead),
    /// The log goes on in a file that was not named, after this head.
    Before(PathBuf, Head),
}

/// A file that a user has named.
struct NamedFile {
    path: PathBuf,
    /// The real path of the file that it was rotated out of, or its own.
    live: PathBuf,
    first: Option<LogRecord>,
    /// The head and the time of the last record. They are read only if the names leave a doubt.
    last: OnceCell<Option<(Head, Timestamp)>>,
}

impl Log {
    /// Sorts files into logs. They may come from several gates and runs, and some may be copies.
    pub fn of_files(paths: Vec<PathBuf>) -> Result<Vec<Self>, Error> {
        let (pipes, mut paths): (Vec<_>, Vec<_>) = paths.into_iter().partition(|it| is_pipe(it));
        let mut seen = HashSet::new();
        paths.retain(|path| seen.insert(files::real_path(path)));
        let mut named = paths.into_iter().map(NamedFile::at).collect::<Result<Vec<_>, _>>()?;
        named.sort_by_key(NamedFile::first_seq);

        let mut logs: Vec<Vec<NamedFile>> = Vec::new();
        let mut by_name: HashMap<PathBuf, usize> = HashMap::new();
        for file in named {
            let is_before = |&log: &usize| {
                logs[log].last().is_some_and(|last| last.first_seq() < file.first_seq())
            };
            let log = by_name.get(&file.live).copied().filter(is_before);
            let log = log.or_else(|| file.log_to_continue(&logs)).unwrap_or_else(|| {
                logs.push(Vec::new());
                logs.len() - 1
            });
            by_name.entry(file.live.clone()).or_insert(log);
            logs[log].push(file);
        }
        let logs = logs.into_iter().map(|log| log.into_iter().map(|file| file.path).collect());
        Ok(logs.chain((!pipes.is_empty()).then_some(pipes)).map(Self::Files).collect())
    }

    /// The file that a gate writes, or the newest of those that were named.
    pub fn path(&self) -> &Path {
        match self {
            Self::Live(path) | Self::Run(path) => path,
            Self::Files(paths) => paths.last().map_or("-".as_ref(), PathBuf::as_path),
        }
    }

    /// Whether the log can be read only once.
    pub fn is_pipe(&self) -> bool {
        matches!(self, Self::Files(paths) if paths.iter().any(|path| is_pipe(path)))
    }

    pub fn end(&self) -> LogEnd {
        if let Some((next, head)) = self.next_file() {
            return LogEnd::Before(next, head);
        }
        let path = files::real_path(self.path());
        let live = if files::has_head(&path) { path } else { files::live_name(&path) };
        match files::saved_head(&live) {
            Ok(head) => head.map_or(LogEnd::Unknown, LogEnd::Saved),
            Err(error) => LogEnd::Damaged(error),
        }
    }

    /// Whether the last line of the log is the record that `head` names.
    pub fn ends_at(&self, head: Head) -> bool {
        !self.is_pipe() && last_line(self.path()).is_ok_and(|it| Sha256::of(&it) == head.hash)
    }

    /// Whether a gate has the log open for writing, which it shows by a lock.
    pub fn is_being_written(&self) -> bool {
        let is_locked =
            |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        self.path().is_file() && File::open(self.path()).is_ok_and(is_locked)
    }

    /// The file that follows the named ones in their folder, and the head that it follows.
    pub fn next_file(&self) -> Option<(PathBuf, Head)> {
        let Self::Files(_) = self else { return None };
        let path = Some(files::real_path(self.path())).filter(|it| it.is_file())?;
        let live =
            Some(files::live_name(&path)).filter(|it| *it != path && !files::has_head(&path))?;
        let own = files::first_seq(&path).ok()??;
        let others = files::rotated(&live).ok()?.into_iter().chain(live.is_file().then_some(live));
        let others = others.filter_map(|file| Some((files::first_seq(&file).ok()??, file)));
        let (seq, next) = others.filter(|(seq, _)| *seq > own).min()?;
        let first = NamedFile::at(next.clone()).ok()?.first?;
        let hash = if let Event::Torn(torn) = first.event { torn.after } else { first.prev };
        Some((next, Head { seq: seq - 1, hash }))
    }
}

impl NamedFile {
    fn at(path: PathBuf) -> Result<Self, Error> {
        let alone = Log::Files(vec![path.clone()]);
        let mut reader = LogReader::open(alone, AtEnd::Stop, ProgressBar::hidden())?;
        let first = loop {
            match reader.next()? {
                Some(LogItem::LogEntry(entry)) => break Some(entry.record),
                Some(LogItem::Torn(_) | LogItem::Damaged(_)) => {}
                None => break None,
            }
        };
        let live = files::live_name(&path.canonicalize().map_err(read_error(&path))?);
        Ok(Self { path, live, first, last: OnceCell::new() })
    }

    /// A file with no records comes last, as a live file does just after a rotation.
    fn first_seq(&self) -> u64 {
        self.first.as_ref().map_or(u64::MAX, |record| record.seq)
    }

    /// The log that this file continues under another name, as after a move to an archive. If no
    /// chain leads to the file, it joins a log that ends before it, so that `verify` shows the gap.
    fn log_to_continue(&self, logs: &[Vec<Self>]) -> Option<usize> {
        let first = self.first.as_ref().filter(|record| record.seq > 1)?;
        let ends = || {
            let ends =
                logs.iter().enumerate().filter_map(|(log, files)| Some((log, files.last()?)));
            ends.filter_map(|(log, file)| Some((log, file, file.last()?)))
        };
        let linked = ends().find(|(_, _, (head, _))| head.hash == first.prev);
        let before = || {
            ends().find(|(_, file, (head, time))| {
                let is_complete = files::saved_head(&file.live).is_ok_and(|it| it == Some(*head));
                head.seq < first.seq && *time <= first.time && !is_complete
            })
        };
        linked.or_else(before).map(|(log, ..)| log)
    }

    /// A file that cannot be read to its end has no last record. Its reader will say why.
    fn last(&self) -> Option<(Head, Timestamp)> {
        *self.last.get_or_init(|| {
            let line = last_line(&self.path).ok()?;
            let record = LogRecord::parse(&line).ok()?;
            Some((Head { seq: record.seq, hash: Sha256::of(&line) }, record.time))
        })
    }
}

fn is_pipe(path: &Path) -> bool {
    path == Path::new("-") || fs::metadata(path).is_ok_and(|found| !found.is_file())
}

/// The last line that is not blank or torn.
fn last_line(path: &Path) -> io::Result<Vec<u8>> {
    let mut input = files::decoded(File::open(path)?)?;
    let (mut line, mut last) = (Vec::new(), Vec::new());
    while files::read_line(&mut input, &mut line)? > 0 {
        if text::without_line_end(&line).ends_with(b"}") {
            std::mem::swap(&mut line, &mut last);
        }
        line.clear();
    }
    Ok(text::without_line_end(&last).to_vec())
}
