//! Finds where an earlier run left the chain.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::audit::files;
use crate::audit::link::{Head, MAX_LINE};
use crate::digest::Sha256;
use crate::{state, text};

/// The end of a log file.
#[derive(Default)]
pub struct Tail {
    /// The last whole record.
    pub head: Option<Head>,
    /// How many lines after that record are torn, and the hash of the last of them.
    pub torn: Option<(u64, Sha256)>,
    lacks_newline: bool,
}

impl Tail {
    pub fn read(file: &File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let mut bytes = Vec::new();
        for window in [64 << 10, 2 * MAX_LINE] {
            let start = size.saturating_sub(window as u64);
            bytes.resize((size - start) as usize, 0);
            file.read_exact_at(&mut bytes, start)?;
            let tail = Self::of(&bytes);
            if tail.head.is_some() || (start == 0 && is_torn_first_line(&bytes)) {
                return Ok(tail);
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, "the file is not an audit log"))
    }

    /// Makes the file ready for the next line.
    pub fn end_line(&self, mut file: &File) -> io::Result<()> {
        if self.lacks_newline { file.write_all(b"\n") } else { Ok(()) }
    }

    fn of(bytes: &[u8]) -> Self {
        let lacks_newline = bytes.last().is_some_and(|&byte| byte != b'\n');
        let mut tail = Self { lacks_newline, ..Self::default() };
        let lines = bytes.rsplit(|&byte| byte == b'\n').map(text::without_line_end);
        for line in lines.filter(|line| !line.is_empty()).map(without_bom) {
            tail.head = Head::of(line);
            if tail.head.is_some() {
                break;
            }
            tail.torn.get_or_insert_with(|| (0, Sha256::of(line))).0 += 1;
        }
        tail
    }
}

/// The head that the chain goes on from, if `last` is the last record of the current file.
///
/// A crash leaves the saved head out of date. But a head is saved only once its record is on the
/// disk, so one that the files do not reach means that they were cut or archived. To go on from
/// that head keeps the gap in the chain after the next stop has saved another.
pub fn head_to_continue(path: &Path, last: Option<Head>) -> io::Result<Head> {
    let last = last.map_or_else(|| last_rotated_record(path), |last| Ok(Some(last)))?;
    let saved = files::saved_head(path).inspect_err(|error| tracing::warn!("{error}"));
    Ok(match (last, saved.unwrap_or_default()) {
        (Some(last), Some(saved)) if saved.seq >= last.seq && saved != last => {
            tracing::warn!(
                "the audit log {} was cut or changed: it ends at {last}, but the gate last stopped \
                 at {saved}; the chain goes on from there, so `audit verify` will show the gap",
                path.display()
            );
            saved
        }
        (last, saved) => last.or(saved).unwrap_or_default(),
    })
}

/// Saves the head of `log`, which is the file at `path` and must have been synced.
pub fn save_head(log: &File, path: &Path, head: Head) -> io::Result<()> {
    let mode = log.metadata()?.mode() & 0o666;
    state::replace_durably(&files::head_path(path), format!("{head}\n").as_bytes(), mode)
}

fn last_rotated_record(path: &Path) -> io::Result<Option<Head>> {
    let rotated = files::rotated(path)?.into_iter();
    let newest = rotated.filter_map(|file| Some((files::first_seq(&file).ok()??, file))).max();
    newest.map_or(Ok(None), |(_, file)| last_record(&file))
}

fn last_record(path: &Path) -> io::Result<Option<Head>> {
    let file = File::open(path)?;
    if path.extension().is_none_or(|extension| extension != "gz") {
        return Ok(Tail::read(&file)?.head);
    }
    let mut input = files::decoded(file)?;
    let (mut line, mut head) = (Vec::new(), None);
    while files::read_line(&mut input, &mut line)? > 0 {
        head = Head::of(text::without_line_end(&line)).or(head);
        line.clear();
    }
    Ok(head)
}

/// A line that is not UTF-8 stays as it is: a torn one is hashed, and UTF-16 cannot be appended to.
fn without_bom(line: &[u8]) -> &[u8] {
    match text::decode(line) {
        Cow::Borrowed(text) => text.as_bytes(),
        Cow::Owned(_) => line,
    }
}

/// Whether `bytes` could be the start of a record. A power cut can leave zeros in place of data.
fn is_torn_first_line(bytes: &[u8]) -> bool {
    let start = bytes.trim_ascii_start().iter().take_while(|&&byte| byte != b'\n' && byte != 0);
    start.zip(br#"{"v":1,"seq":"#).all(|(found, expected)| found == expected)
}
