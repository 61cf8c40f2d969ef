//! The lines of a log's files, in order, while the gate may be writing and rotating them.

use std::collections::VecDeque;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indicatif::ProgressBar;

use crate::audit::files;

/// Which files to read.
#[derive(Clone)]
pub enum Log {
    /// The file that a gate writes, after those rotated out of it.
    Live(PathBuf),
    /// Exactly these files. `-` is stdin, and a folder stands for all the files of its log.
    Files(Vec<PathBuf>),
}

/// What a reader does at the end of a log.
#[derive(Clone, Copy, PartialEq)]
pub enum AtEnd {
    Stop,
    Follow,
}

/// A line of a file.
#[derive(Clone, Debug)]
pub struct Location {
    pub file: Rc<Path>,
    pub line: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

pub struct RawLine {
    pub location: Location,
    /// The line without its ending.
    pub bytes: Vec<u8>,
    /// False for the last line of a file that does not end in a newline.
    pub has_newline: bool,
}

pub struct LineReader {
    queue: VecDeque<LogFile>,
    current: Option<OpenFile>,
    /// The path to watch for more, once the queue is empty.
    followed: Option<PathBuf>,
    /// The highest first record of the files queued so far.
    newest: Option<u64>,
    progress: ProgressBar,
}

struct LogFile {
    path: PathBuf,
    first_seq: Option<u64>,
    /// The live file is opened at once, because its name may pass to another.
    handle: Option<File>,
}

struct OpenFile {
    input: Box<dyn BufRead>,
    location: Location,
    first_seq: Option<u64>,
    inode: Option<u64>,
    partial_line: Vec<u8>,
}

impl LineReader {
    pub fn open(log: Log, at_end: AtEnd, progress: ProgressBar) -> Result<Self, Error> {
        let (log_files, last) = match log {
            Log::Live(path) => {
                let path = path.canonicalize().unwrap_or(path);
                (live_files(&path).map_err(read_error(&path))?, Some(path))
            }
            Log::Files(paths) => {
                let named: Result<Vec<_>, _> = paths.iter().map(|path| named_files(path)).collect();
                let log_files = ordered(named?.into_iter().flatten().collect());
                let last = log_files.last().map(|file| file.path.clone());
                (log_files, last.filter(|path| path.is_file()))
            }
        };
        let sizes = log_files.iter().filter_map(|file| fs::metadata(&file.path).ok());
        progress.inc_length(sizes.map(|metadata| metadata.len()).sum());
        let newest = log_files.iter().filter_map(|file| file.first_seq).max();
        Ok(Self {
            queue: log_files.into(),
            current: None,
            newest,
            followed: last.filter(|_| at_end == AtEnd::Follow),
            progress,
        })
    }

    /// The next line that is not blank. After `None`, [`Self::refresh`] may find more.
    pub fn next(&mut self) -> Result<Option<RawLine>, Error> {
        loop {
            let open = match &mut self.current {
                Some(open) => open,
                None => match self.queue.pop_front() {
                    Some(file) => self.current.insert(file.open(&self.progress)?),
                    None => return Ok(None),
                },
            };
            let read = files::read_line(&mut open.input, &mut open.partial_line);
            read.map_err(read_error(&open.location.file))?;
            let has_newline = open.partial_line.ends_with(b"\n");
            if !has_newline && self.followed.is_some() && self.queue.is_empty() {
                return Ok(None);
            }
            open.location.line += 1;
            let bytes = files::without_ending(&open.partial_line).to_vec();
            open.partial_line.clear();
            let line = RawLine { location: open.location.clone(), bytes, has_newline };
            if !has_newline {
                self.current = None;
            }
            if !line.bytes.is_empty() {
                return Ok(Some(line));
            }
        }
    }

    pub fn is_following(&self) -> bool {
        self.followed.is_some()
    }

    /// Queues the files that have come after the one being read. Call this at the end of the queue.
    pub fn refresh(&mut self) -> Result<(), Error> {
        let Some(path) = &self.followed else { return Ok(()) };
        let Ok(Some(first_seq)) = files::first_seq(path) else { return Ok(()) };
        let Some(open) = &mut self.current else { return Ok(()) };
        let is_same_inode = open.inode == inode_at(path);
        if is_same_inode && *open.first_seq.get_or_insert(first_seq) == first_seq {
            return Ok(());
        }
        let mut log_files = live_files(path).map_err(read_error(path))?;
        let copy = log_files.iter().position(|file| file.first_seq == open.first_seq);
        let copy = copy.filter(|_| is_same_inode).map(|at| log_files.remove(at));
        // A file that was empty when we opened it is known only by its inode.
        let newest = self.newest.max(open.first_seq);
        let is_new = |file: &LogFile| file.first_seq > newest && inode_at(&file.path) != open.inode;
        log_files.retain(|file| file.handle.is_some() || is_new(file));
        self.newest = log_files.iter().map(|file| file.first_seq).fold(newest, Ord::max);
        self.queue = log_files.into();
        if is_same_inode {
            // The file was truncated in place, so its unread lines can only be in logrotate's copy.
            let read = open.location.line;
            self.current = copy.map(|copy| copy.open(&self.progress)?.skip(read)).transpose()?;
        }
        Ok(())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

impl LogFile {
    fn at(path: &Path) -> io::Result<Self> {
        // A pipe can be read only once, so it is not looked into.
        let is_file = path != Path::new("-") && fs::metadata(path)?.is_file();
        let first_seq = if is_file { files::first_seq(path)? } else { None };
        Ok(Self { path: path.into(), first_seq, handle: None })
    }

    fn open(self, progress: &ProgressBar) -> Result<OpenFile, Error> {
        let Self { path, first_seq, handle } = self;
        let (input, inode) = if path == Path::new("-") {
            (files::decoded(io::stdin()), None)
        } else {
            let file = handle.map_or_else(|| File::open(&path), Ok).map_err(read_error(&path))?;
            let inode = file.metadata().ok().map(|metadata| metadata.ino());
            (files::decoded(progress.wrap_read(file)), inode)
        };
        let input = input.map_err(read_error(&path))?;
        let location = Location { file: path.into(), line: 0 };
        Ok(OpenFile { input, location, first_seq, inode, partial_line: Vec::new() })
    }
}

impl OpenFile {
    fn skip(mut self, lines: u64) -> Result<Self, Error> {
        while self.location.line < lines {
            self.input.skip_until(b'\n').map_err(read_error(&self.location.file))?;
            self.location.line += 1;
        }
        Ok(self)
    }
}

/// Sorts files by their first record, whatever their names, so `audit.jsonl*` reads in order.
fn ordered(mut log_files: Vec<LogFile>) -> Vec<LogFile> {
    log_files.sort_by_key(|file| file.first_seq.unwrap_or(u64::MAX));
    log_files
}

fn named_files(path: &Path) -> Result<Vec<LogFile>, Error> {
    if !path.is_dir() {
        return Ok(vec![LogFile::at(path).map_err(read_error(path))?]);
    }
    let log = files::log_in(path);
    let log_files = live_files(&log).map_err(read_error(&log))?;
    // There may be more folders than a process may hold files.
    Ok(log_files.into_iter().map(|file| LogFile { handle: None, ..file }).collect())
}

fn live_files(path: &Path) -> io::Result<Vec<LogFile>> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file; name the files that hold the log"));
    }
    let live = File::open(path);
    let rotated: io::Result<Vec<_>> =
        files::rotated(path).and_then(|paths| paths.iter().map(|path| LogFile::at(path)).collect());
    let live = match live {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return rotated.ok().filter(|found| !found.is_empty()).map(ordered).ok_or(error);
        }
        live => live?,
    };
    let mut log_files = ordered(rotated?);
    // The file that we hold may have been rotated while the others were listed.
    let inode = live.metadata()?.ino();
    if let Some(at) = log_files.iter().position(|file| inode_at(&file.path) == Some(inode)) {
        log_files.truncate(at);
    }
    let first_seq = files::first_seq_of(&live)?;
    log_files.push(LogFile { path: path.into(), first_seq, handle: Some(live) });
    Ok(log_files)
}

fn inode_at(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.ino())
}

fn read_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { path: path.into(), cause }
}
