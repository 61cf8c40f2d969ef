//! The lines of a log's files, in order, while the gate may be writing and rotating them.

use std::collections::VecDeque;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, Cursor, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indicatif::ProgressBar;

use super::log::Log;
use crate::audit::files;
use crate::audit::link::Head;
use crate::text;

/// The size below which a file is read at once.
const SMALL_FILE: u64 = 64 << 10;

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
    /// The log is followed only until its gate has gone.
    is_of_run: bool,
    /// The highest first record of the files queued so far.
    newest: Option<u64>,
    progress: ProgressBar,
}

struct LogFile {
    path: PathBuf,
    /// The first record, by which files are ordered and copies are known.
    first: Option<Head>,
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
        let is_of_run = matches!(log, Log::Run(_));
        let (log_files, last) = match log {
            Log::Live(path) | Log::Run(path) => {
                let path = files::real_path(&path);
                let has_ended = is_of_run && at_end == AtEnd::Follow && run_has_ended(&path);
                // The folder of a run can be deleted at any time, and a head can outlast its log.
                let may_be_gone = is_of_run || files::has_head(&path);
                let log_files = match live_files(&path) {
                    Err(error) if may_be_gone && error.kind() == ErrorKind::NotFound => Vec::new(),
                    log_files => log_files.map_err(read_error(&path))?,
                };
                (log_files, (!has_ended).then_some(path))
            }
            Log::Files(paths) => {
                let named = paths.iter().map(|path| LogFile::at(path).map_err(read_error(path)));
                let log_files = ordered(named.collect::<Result<_, _>>()?);
                let last = log_files.last().map(|file| file.path.clone());
                (log_files, last.filter(|path| path.is_file()))
            }
        };
        let sizes = log_files.iter().filter_map(|file| fs::metadata(&file.path).ok());
        progress.inc_length(sizes.map(|metadata| metadata.len()).sum());
        let newest = log_files.iter().filter_map(LogFile::first_seq).max();
        Ok(Self {
            queue: log_files.into(),
            current: None,
            newest,
            is_of_run,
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
                    Some(file) => {
                        let may_grow = self.followed.is_some() && self.queue.is_empty();
                        let at_end = if may_grow { AtEnd::Follow } else { AtEnd::Stop };
                        self.current.insert(file.open(at_end, &self.progress)?)
                    }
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
            let bytes = text::without_line_end(&open.partial_line).to_vec();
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
        // A run that has ended by now writes no file after those that are then queued.
        let has_ended = self.is_of_run && self.followed.as_deref().is_some_and(run_has_ended);
        self.queue_new_files()?;
        self.followed.take_if(|_| has_ended);
        Ok(())
    }

    fn queue_new_files(&mut self) -> Result<(), Error> {
        let Some(path) = &self.followed else { return Ok(()) };
        let Ok(Some(first_seq)) = files::first_seq(path) else { return Ok(()) };
        let Some(open) = &mut self.current else {
            // The log had no file until now.
            self.queue = live_files(path).map_err(read_error(path))?.into();
            self.newest = Some(first_seq);
            return Ok(());
        };
        let is_same_inode = open.inode == inode_at(path);
        if is_same_inode && *open.first_seq.get_or_insert(first_seq) == first_seq {
            return Ok(());
        }
        let mut log_files = match live_files(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            log_files => log_files.map_err(read_error(path))?,
        };
        let copy = log_files.iter().position(|file| file.first_seq() == open.first_seq);
        let copy = copy.filter(|_| is_same_inode).map(|at| log_files.remove(at));
        // A file that was empty when we opened it is known only by its inode.
        let newest = self.newest.max(open.first_seq);
        let is_new =
            |file: &LogFile| file.first_seq() > newest && inode_at(&file.path) != open.inode;
        log_files.retain(|file| file.handle.is_some() || is_new(file));
        self.newest = log_files.iter().map(LogFile::first_seq).fold(newest, Ord::max);
        self.queue = log_files.into();
        if is_same_inode {
            // The file was truncated in place, so its unread lines can only be in logrotate's copy.
            let read = open.location.line;
            let rest = copy.map(|it| it.open(AtEnd::Stop, &self.progress)?.skip(read));
            self.current = rest.transpose()?;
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
        let first = if is_file { files::first_head_of(&File::open(path)?)? } else { None };
        Ok(Self { path: path.into(), first, handle: None })
    }

    fn first_seq(&self) -> Option<u64> {
        self.first.map(|head| head.seq)
    }

    /// How many bytes can be read from the file, once it is decompressed.
    fn decoded_len(&self) -> u64 {
        let input = File::open(&self.path).and_then(files::decoded);
        input.and_then(|mut input| io::copy(&mut input, &mut io::sink())).unwrap_or(0)
    }

    fn open(self, at_end: AtEnd, progress: &ProgressBar) -> Result<OpenFile, Error> {
        let first_seq = self.first_seq();
        let Self { path, handle, .. } = self;
        let (input, inode) = if path == Path::new("-") {
            (files::decoded(io::stdin()), None)
        } else {
            let file = handle.map_or_else(|| File::open(&path), Ok).map_err(read_error(&path))?;
            let metadata = file.metadata().map_err(read_error(&path))?;
            let input = files::decoded(progress.wrap_read(file));
            let is_complete = metadata.is_file() && at_end == AtEnd::Stop;
            (if is_complete { input.and_then(close_if_small) } else { input }, Some(metadata.ino()))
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
    log_files.sort_by_key(|file| file.first_seq().unwrap_or(u64::MAX));
    log_files
}

/// Reads a small file at once, so that thousands of short logs can be merged without holding a
/// descriptor and buffers for each.
fn close_if_small(mut input: Box<dyn BufRead>) -> io::Result<Box<dyn BufRead>> {
    let mut start = Vec::new();
    let is_all = input.by_ref().take(SMALL_FILE).read_to_end(&mut start)? < SMALL_FILE as usize;
    let start = Cursor::new(start);
    Ok(if is_all { Box::new(start) } else { Box::new(start.chain(input)) })
}

/// The rotated files in order. Of several copies of one file, only the longest is given.
fn rotated_files(path: &Path) -> io::Result<Vec<LogFile>> {
    let paths = files::rotated(path)?;
    let mut found: Vec<LogFile> = Vec::new();
    for path in &paths {
        let is_being_compressed = || path.with_extension("").exists();
        let file = match LogFile::at(path) {
            // The gate or logrotate has deleted the file since it was listed.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof && is_being_compressed() => {
                continue;
            }
            file => file?,
        };
        match found.iter_mut().find(|other| file.first.is_some() && other.first == file.first) {
            Some(other) if other.decoded_len() < file.decoded_len() => *other = file,
            Some(_) => {}
            None => found.push(file),
        }
    }
    Ok(ordered(found))
}

/// Whether the gate of a run has stopped or died. It locks each file of its log before it writes
/// there, so a look at the lock of a file that has records never gets in its way.
fn run_has_ended(path: &Path) -> bool {
    let Ok(file) = File::open(path) else {
        // The gate names a new file within a moment of a rotation, and saves its head at a stop.
        let is_deleted = path.parent().is_some_and(|it| !it.exists());
        return is_deleted || files::has_head(path) || files::compressed_name(path).exists();
    };
    file.metadata().is_ok_and(|opened| {
        opened.len() > 0 && file.try_lock_shared().is_ok() && inode_at(path) == Some(opened.ino())
    })
}

fn live_files(path: &Path) -> io::Result<Vec<LogFile>> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file; name the files that hold the log"));
    }
    let live = File::open(path);
    let rotated = rotated_files(path);
    let live = match live {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return rotated.ok().filter(|found| !found.is_empty()).ok_or(error);
        }
        live => live?,
    };
    let mut log_files = rotated?;
    // The file that we hold may have been rotated while the others were listed.
    let inode = live.metadata()?.ino();
    if let Some(at) = log_files.iter().position(|file| inode_at(&file.path) == Some(inode)) {
        log_files.truncate(at);
    }
    let first = files::first_head_of(&live)?;
    log_files.retain(|file| first.is_none() || file.first != first);
    log_files.push(LogFile { path: path.into(), first, handle: Some(live) });
    Ok(log_files)
}

fn inode_at(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.ino())
}

pub(super) fn read_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { path: path.into(), cause }
}
