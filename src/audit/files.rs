//! The files of one log: their names, their order and their lines.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use jiff::Timestamp;

use super::link::{Head, MAX_LINE};
use crate::text;

const STAMP: &str = "%Y%m%dT%H%M%SZ";
const BUFFER: usize = 64 << 10;

/// A head file that is there, but gives no head.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the head file {} is damaged or cannot be read: {cause}", path.display())]
pub struct DamagedHead {
    path: PathBuf,
    cause: String,
}

/// The name that the log at `path` gets when the gate rotates it, with `seq` to keep it unique.
pub fn rotated_name(path: &Path, now: Timestamp, seq: u64) -> PathBuf {
    path.with_added_extension(format!("{}-{seq:012}", now.strftime(STAMP)))
}

/// The files beside `path` that were rotated or compressed out of it, by the gate, by logrotate or
/// by hand.
pub fn rotated(path: &Path) -> io::Result<Vec<PathBuf>> {
    siblings(path, |suffix| suffix == "gz" || is_rotation_suffix(suffix))
}

/// The name that gzip gives the file.
pub fn compressed_name(path: &Path) -> PathBuf {
    path.with_added_extension("gz")
}

/// The log of which `path` is a rotated file, a compressed file or the head file, going by its name.
/// Any other file is its own log.
pub fn live_name(path: &Path) -> PathBuf {
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else { return path.into() };
    let name = name.strip_suffix(".gz").unwrap_or(name);
    if let Some(log) = name.strip_prefix('.').and_then(|it| it.strip_suffix(".head")) {
        return path.with_file_name(log);
    }
    let mut separators = name.match_indices(['.', '-']).map(|(at, _)| at);
    let end = separators.find(|&at| at > 0 && is_rotation_suffix(&name[at + 1..]));
    path.with_file_name(&name[..end.unwrap_or(name.len())])
}

/// `path` with its links resolved, as the gate names the log that it writes. `-` is stdin.
pub fn real_path(path: &Path) -> PathBuf {
    let named = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let of_absent = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    named.canonicalize().ok().or_else(of_absent).unwrap_or_else(|| path.into())
}

/// The rotated files that the gate named itself, which are the only ones that the gate may delete.
pub fn rotated_by_gate(path: &Path) -> io::Result<Vec<PathBuf>> {
    siblings(path, |suffix| {
        suffix.split_once('-').is_some_and(|(stamp, seq)| {
            jiff::fmt::strtime::parse(STAMP, stamp).is_ok() && seq.parse::<u64>().is_ok()
        })
    })
}

/// The log that a folder stands for.
pub fn log_in(folder: &Path) -> PathBuf {
    folder.join("audit.jsonl")
}

/// False only if the log at `path` is known to have no file, live or rotated.
pub fn has_files(path: &Path) -> bool {
    path.try_exists().unwrap_or(true) || rotated(path).is_ok_and(|files| !files.is_empty())
}

/// Where a clean stop leaves the chain's head. The file is hidden, so that `audit.jsonl*` names
/// only log files.
pub fn head_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.head", path.file_name().unwrap_or_default().display()))
}

/// Whether a gate has stopped cleanly at `path`, which proves that there once was a log.
pub fn has_head(path: &Path) -> bool {
    head_file(path).is_some()
}

/// The head of the log at `path` when its gate last stopped cleanly.
pub fn saved_head(path: &Path) -> Result<Option<Head>, DamagedHead> {
    let Some(path) = head_file(path) else { return Ok(None) };
    let read =
        || io::read_to_string(decoded(File::open(&path)?)?)?.parse().map_err(io::Error::other);
    read().map(Some).map_err(|cause| DamagedHead { path, cause: cause.to_string() })
}

/// Whether `path` is a file with records in it.
pub fn is_log(path: &Path) -> bool {
    path.is_file() && matches!(first_seq(path), Ok(Some(_)))
}

/// Whether a gate writes or wrote its log at `path`. The output of `audit log --json` has records
/// too, but never begins a chain and is not rotated.
pub fn is_live_log(path: &Path) -> bool {
    let compressed = compressed_name(path);
    let first = || {
        let file = File::open([path, &compressed].into_iter().find(|it| it.is_file())?).ok()?;
        let mut line = Vec::new();
        read_line(&mut decoded(file).ok()?, &mut line).ok()?;
        Head::of(&line)
    };
    let is_rotated = || rotated(path).is_ok_and(|files| files.iter().any(|it| *it != compressed));
    let is_jsonl = path.extension().is_some_and(|it| it == "jsonl");
    has_head(path) || is_jsonl && first().is_some_and(|it| it.seq == 1 || is_rotated())
}

/// The number of the first record in a regular file.
pub fn first_seq(path: &Path) -> io::Result<Option<u64>> {
    Ok(first_head_of(&File::open(path)?)?.map(|head| head.seq))
}

/// The first record of a file that is open at its start. The file is rewound afterwards.
pub fn first_head_of(mut file: &File) -> io::Result<Option<Head>> {
    let mut input = decoded(file.try_clone()?)?;
    let (mut line, mut first) = (Vec::new(), None);
    while first.is_none() && read_line(&mut input, &mut line)? > 0 {
        first = Head::of(text::without_line_end(&line));
        line.clear();
    }
    file.rewind()?;
    Ok(first)
}

/// Undoes what logrotate, an editor or a shell may have done: gzip, a byte-order mark, UTF-16.
pub fn decoded(input: impl Read + 'static) -> io::Result<Box<dyn BufRead>> {
    let mut input = BufReader::with_capacity(BUFFER, input);
    let input: Box<dyn Read> = match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(input)),
        _ => Box::new(input),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER, text::decode_stream(input)?)))
}

/// Appends the rest of a line, with its newline if it has one. Of a line that is too long to be
/// a record only the start is kept.
pub fn read_line(input: &mut dyn BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    let room = (MAX_LINE + 1).saturating_sub(line.len());
    let mut read = input.take(room as u64).read_until(b'\n', line)?;
    if line.len() > MAX_LINE && !line.ends_with(b"\n") {
        read += input.skip_until(b'\n')?;
        line.push(b'\n');
    }
    Ok(read)
}

/// Finds the head file, which `gzip -r` may have compressed along with the log.
fn head_file(log: &Path) -> Option<PathBuf> {
    let head = head_path(log);
    let compressed = compressed_name(&head);
    [head, compressed].into_iter().find(|it| it.is_file())
}

fn is_rotation_suffix(suffix: &str) -> bool {
    suffix.starts_with(|c: char| c.is_ascii_digit())
        && suffix.bytes().all(|byte| byte.is_ascii_digit() || b"TZ-_.".contains(&byte))
}

/// The files named `path`, a dot or a dash, a suffix that `is_wanted`, and perhaps `.gz`.
fn siblings(path: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
    let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
        return Ok(Vec::new());
    };
    let name = name.to_string_lossy();
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let file = entry?.path();
        let other = file.file_name().unwrap_or_default().to_string_lossy();
        let suffix = other.strip_prefix(&*name).and_then(|rest| rest.strip_prefix(['.', '-']));
        let suffix = suffix.map(|suffix| suffix.strip_suffix(".gz").unwrap_or(suffix));
        if suffix.is_some_and(&is_wanted) && file.is_file() {
            found.push(file);
        }
    }
    found.sort();
    Ok(found)
}
