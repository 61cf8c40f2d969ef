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
pub enum Log {
    /// The file that a gate writes, after those rotated out of it.
    Live(PathBuf),
    /// Exactly these; `-` is stdin, and a folder stands for all the files of the log in it.
    Files(Vec<PathBuf>),
}

/// A line of a file.
#[derive(Clone)]
pub struct Place {
    pub file: Rc<Path>,
    pub line: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

pub struct Line {
    pub place: Place,
    /// Without the line ending.
    pub bytes: Vec<u8>,
    /// False for the last line of a file that does not end in a newline.
    pub is_ended: bool,
}

pub struct Lines {
    queue: VecDeque<Part>,
    current: Option<Open>,
    /// The path to watch for more, once the queue is empty.
    followed: Option<PathBuf>,
    /// The highest first record of the files queued so far.
    newest: Option<u64>,
    progress: ProgressBar,
}

struct Part {
    path: PathBuf,
    first_seq: Option<u64>,
    /// The live file is opened at once, because its name may pass to another.
    held: Option<File>,
}

struct Open {
    input: Box<dyn BufRead>,
    place: Place,
    first_seq: Option<u64>,
    inode: Option<u64>,
    unended: Vec<u8>,
}

impl Lines {
    pub fn open(log: Log, follow: bool, progress: ProgressBar) -> Result<Self, Error> {
        let (parts, last) = match log {
            Log::Live(path) => {
                let path = path.canonicalize().unwrap_or(path);
                (live_parts(&path).map_err(failed(&path))?, Some(path))
            }
            Log::Files(paths) => {
                let named: Result<Vec<_>, _> = paths.iter().map(|path| named_parts(path)).collect();
                let parts = ordered(named?.into_iter().flatten().map(Ok::<_, Error>))?;
                let last = parts.last().map(|part| part.path.clone());
                (parts, last.filter(|path| path.is_file()))
            }
        };
        let sizes = parts.iter().filter_map(|part| fs::metadata(&part.path).ok());
        progress.set_length(sizes.map(|metadata| metadata.len()).sum());
        let newest = parts.iter().filter_map(|part| part.first_seq).max();
        Ok(Self {
            queue: parts.into(),
            current: None,
            newest,
            followed: last.filter(|_| follow),
            progress,
        })
    }

    /// The next line that is not blank. After `None`, [`Self::refresh`] may find more.
    pub fn next(&mut self) -> Result<Option<Line>, Error> {
        loop {
            let open = match &mut self.current {
                Some(open) => open,
                None => match self.queue.pop_front() {
                    Some(part) => self.current.insert(part.open(&self.progress)?),
                    None => return Ok(None),
                },
            };
            let read = files::read_line(&mut open.input, &mut open.unended);
            read.map_err(failed(&open.place.file))?;
            let is_ended = open.unended.ends_with(b"\n");
            if !is_ended && self.followed.is_some() && self.queue.is_empty() {
                return Ok(None);
            }
            let line = open.take_line(is_ended);
            if !is_ended {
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

    /// At the end of the queue: adds the files that have come after the one being read.
    pub fn refresh(&mut self) -> Result<(), Error> {
        let Some(path) = &self.followed else { return Ok(()) };
        let Ok(Some(first_seq)) = files::first_seq(path) else { return Ok(()) };
        let Some(open) = &mut self.current else { return Ok(()) };
        let is_same_inode = open.inode == inode_at(path);
        if is_same_inode && *open.first_seq.get_or_insert(first_seq) == first_seq {
            return Ok(());
        }
        let mut parts = live_parts(path).map_err(failed(path))?;
        let copy = parts.iter().position(|part| part.first_seq == open.first_seq);
        let copy = copy.filter(|_| is_same_inode).map(|at| parts.remove(at));
        // A file that was empty when we opened it is known only by its inode.
        let newest = self.newest.max(open.first_seq);
        let is_new = |part: &Part| part.first_seq > newest && inode_at(&part.path) != open.inode;
        parts.retain(|part| part.held.is_some() || is_new(part));
        self.newest = parts.iter().map(|part| part.first_seq).fold(newest, Ord::max);
        self.queue = parts.into();
        if is_same_inode {
            // Truncated in place, so the lines not yet read are in logrotate's copy, if anywhere.
            let read = open.place.line;
            self.current = copy.map(|copy| copy.open(&self.progress)?.skip(read)).transpose()?;
        }
        Ok(())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

impl Part {
    fn at(path: &Path) -> io::Result<Self> {
        // A pipe can be read only once, so it is not looked into.
        let is_file = path != Path::new("-") && fs::metadata(path)?.is_file();
        let first_seq = if is_file { files::first_seq(path)? } else { None };
        Ok(Self { path: path.into(), first_seq, held: None })
    }

    fn open(self, progress: &ProgressBar) -> Result<Open, Error> {
        let Self { path, first_seq, held } = self;
        let (input, inode) = if path == Path::new("-") {
            (files::decoded(io::stdin()), None)
        } else {
            let file = held.map_or_else(|| File::open(&path), Ok).map_err(failed(&path))?;
            let inode = file.metadata().ok().map(|metadata| metadata.ino());
            (files::decoded(progress.wrap_read(file)), inode)
        };
        let input = input.map_err(failed(&path))?;
        let place = Place { file: path.into(), line: 0 };
        Ok(Open { input, place, first_seq, inode, unended: Vec::new() })
    }
}

impl Open {
    fn skip(mut self, lines: u64) -> Result<Self, Error> {
        while self.place.line < lines {
            self.input.skip_until(b'\n').map_err(failed(&self.place.file))?;
            self.place.line += 1;
        }
        Ok(self)
    }

    fn take_line(&mut self, is_ended: bool) -> Line {
        self.place.line += 1;
        let bytes = files::without_ending(&self.unended).to_vec();
        self.unended.clear();
        Line { place: self.place.clone(), bytes, is_ended }
    }
}

/// Files go by their first record, whatever their names, so `audit.jsonl*` reads in order.
fn ordered<E>(parts: impl Iterator<Item = Result<Part, E>>) -> Result<Vec<Part>, E> {
    let mut parts = parts.collect::<Result<Vec<_>, E>>()?;
    parts.sort_by_key(|part| part.first_seq.unwrap_or(u64::MAX));
    Ok(parts)
}

fn named_parts(path: &Path) -> Result<Vec<Part>, Error> {
    if !path.is_dir() {
        return Ok(vec![Part::at(path).map_err(failed(path))?]);
    }
    let log = files::log_in(path);
    let parts = live_parts(&log).map_err(failed(&log))?;
    // There may be more folders than a process may hold files.
    Ok(parts.into_iter().map(|part| Part { held: None, ..part }).collect())
}

fn live_parts(path: &Path) -> io::Result<Vec<Part>> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file; name the files that hold the log"));
    }
    let live = File::open(path);
    let rotated = || ordered(files::rotated(path)?.iter().map(|path| Part::at(path)));
    let live = match live {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return rotated().ok().filter(|parts| !parts.is_empty()).ok_or(error);
        }
        live => live?,
    };
    let mut parts = rotated()?;
    // The file that we hold may have been rotated while the others were listed.
    let inode = live.metadata()?.ino();
    if let Some(at) = parts.iter().position(|part| inode_at(&part.path) == Some(inode)) {
        parts.truncate(at);
    }
    parts.push(Part {
        path: path.into(),
        first_seq: files::first_seq_of(&live)?,
        held: Some(live),
    });
    Ok(parts)
}

fn inode_at(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.ino())
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { path: path.into(), cause }
}
