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

/// The name that the log at `path` gets when the gate rotates it, with `seq` to keep it unique.
pub fn rotated_name(path: &Path, now: Timestamp, seq: u64) -> PathBuf {
    path.with_added_extension(format!("{}-{seq:012}", now.strftime(STAMP)))
}

/// The files beside `path` that were rotated out of it, by the gate or by logrotate.
pub fn rotated(path: &Path) -> io::Result<Vec<PathBuf>> {
    siblings(path, is_rotation_suffix)
}

/// The file that `path` was rotated or compressed out of, going by its name, or else `path`.
pub fn live_name(path: &Path) -> PathBuf {
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else { return path.into() };
    let name = name.strip_suffix(".gz").unwrap_or(name);
    let mut separators = name.match_indices(['.', '-']).map(|(at, _)| at);
    let end = separators.find(|&at| at > 0 && is_rotation_suffix(&name[at + 1..]));
    path.with_file_name(&name[..end.unwrap_or(name.len())])
}

/// `path` with its links resolved, as the gate names the log that it writes. `-` is stdin.
pub fn real_path(path: &Path) -> PathBuf {
    let named = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    named.canonicalize().unwrap_or_else(|_| path.into())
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

/// The head of the log at `path` when its gate last stopped cleanly.
pub fn saved_head(path: &Path) -> Option<Head> {
    fs::read_to_string(head_path(path)).ok()?.parse().ok()
}

/// Whether `path` is a file with records in it.
pub fn is_log(path: &Path) -> bool {
    path.is_file() && matches!(first_seq(path), Ok(Some(_)))
}

/// Whether a gate writes or wrote its log at `path`. The output of `audit log --json` has records
/// too, but never begins a chain and is not rotated.
pub fn is_live_log(path: &Path) -> bool {
    let first = || {
        let mut line = Vec::new();
        read_line(&mut decoded(File::open(path).ok()?).ok()?, &mut line).ok()?;
        Head::of(&line)
    };
    let is_rotated = || rotated(path).is_ok_and(|files| !files.is_empty());
    let is_jsonl = path.extension().is_some_and(|it| it == "jsonl") && path.is_file();
    head_path(path).exists() || is_jsonl && first().is_some_and(|it| it.seq == 1 || is_rotated())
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
        first = Head::of(without_ending(&line));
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

/// A line without its LF or CRLF.
pub fn without_ending(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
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
