//! The journal on the disk, as `v1.NUMBER.jsonl` with a line for each record.
//!
//! The kernel puts each append after all earlier ones, and no signal can suspend a process in the
//! middle of one. That order is all the agreement that gates need, so none of them takes a lock.
//!
//! A file that has grown is sealed by a record. Whichever gate then gets there first makes the next
//! file, whose first line has the [`Contents`] so far.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::contents::{Change, Contents, GateId, Position, Record};
use crate::state;

const PREFIX: &str = "v1.";
const SUFFIX: &str = ".jsonl";
/// How often the newest file is looked for. A try fails only because another gate has made progress.
const MAX_OPENS: usize = 64;
/// How much room for unread bytes is kept from one read to the next.
const BUFFER_KEPT: usize = 64 << 10;
const CHUNK_SIZE: usize = 8 << 10;

pub struct JournalFile {
    dir: PathBuf,
    gate: GateId,
    number: u64,
    file: File,
    contents: Contents,
    /// The start of a line whose end has yet to be read.
    unread: Vec<u8>,
    first_line_size: usize,
    records_size: usize,
}

impl JournalFile {
    /// Opens the newest file, making the first if need be.
    pub fn open(dir: &Path, gate: GateId) -> io::Result<Self> {
        for _ in 0..MAX_OPENS {
            let Some(number) = newest(dir)? else {
                create(dir, 1, gate, &Contents::default())?;
                continue;
            };
            let mut file = match OpenOptions::new().read(true).append(true).open(path(dir, number))
            {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened?,
            };
            // A gate that wakes from a suspension can make a file again that has been replaced.
            if newest(dir)? != Some(number) {
                continue;
            }
            let mut unread = Vec::new();
            file.read_to_end(&mut unread)?;
            let first_line_size = memchr::memchr(b'\n', &unread).unwrap_or(unread.len());
            // A power cut can leave the line incomplete. Every gate then starts from nothing.
            let contents = serde_json::from_slice(&unread[..first_line_size]).unwrap_or_default();
            unread.drain(..first_line_size);
            remove_older(dir, number);
            let dir = dir.into();
            return Ok(Self {
                dir,
                gate,
                number,
                file,
                contents,
                unread,
                first_line_size,
                records_size: 0,
            });
        }
        Err(io::Error::other("its files keep changing"))
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// Applies the records that have been appended since the last call.
    pub fn catch_up(&mut self) -> io::Result<()> {
        self.read().map(drop)
    }

    /// Appends a record, catches up, and says whether the record was accepted.
    pub fn append(&mut self, seen: Position, change: Change) -> io::Result<bool> {
        // The first line break ends any record that a full disk or a killed gate has left unfinished.
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, &Record { gate: self.gate, seen, change })?;
        line.push(b'\n');
        // The rest of a short write is not sent after it, since another record may lie between.
        if self.file.write(&line)? < line.len() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.read()
    }

    /// Whether the records outweigh a new first line by more than `allowance` bytes.
    pub fn has_outgrown(&self, allowance: usize) -> bool {
        self.records_size > allowance + self.first_line_size * 4
            || (self.contents.alone().is_some() && self.first_line_size > allowance)
    }

    pub fn is_deleted(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.nlink() == 0)
    }

    /// A handle by which another thread can wait for the disk.
    pub fn handle(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    /// Reads to the end of the journal, and says whether this gate's last record there was accepted.
    fn read(&mut self) -> io::Result<bool> {
        let mut is_accepted = false;
        loop {
            self.read_new_bytes()?;
            let whole = memchr::memrchr(b'\n', &self.unread).map_or(0, |end| end + 1);
            let lines = self.unread[..whole].split(|&byte| byte == b'\n');
            for line in lines.filter(|line| !line.is_empty()) {
                if !self.contents.is_sealed()
                    && let Ok(record) = serde_json::from_slice::<Record>(line)
                {
                    let is_own = record.gate == self.gate;
                    let outcome = self.contents.apply(record);
                    is_accepted = if is_own { outcome } else { is_accepted };
                }
            }
            self.unread.drain(..whole);
            self.unread.shrink_to(BUFFER_KEPT);
            self.records_size += whole;
            if !self.contents.is_sealed() {
                return Ok(is_accepted);
            }
            if newest(&self.dir)? <= Some(self.number) {
                create(&self.dir, self.number + 1, self.gate, &self.contents)?;
            }
            *self = Self::open(&self.dir, self.gate)?;
        }
    }

    /// Reads by offset, because an append moves the file's own position past records that are unread.
    fn read_new_bytes(&mut self) -> io::Result<()> {
        let mut chunk = [0; CHUNK_SIZE];
        loop {
            let offset = self.first_line_size + self.records_size + self.unread.len();
            match self.file.read_at(&mut chunk, offset as u64)? {
                0 => return Ok(()),
                size => self.unread.extend_from_slice(&chunk[..size]),
            }
        }
    }
}

/// Makes a file with its first line in one step. It is no error if another gate has come first.
fn create(dir: &Path, number: u64, gate: GateId, contents: &Contents) -> io::Result<()> {
    let mut line = serde_json::to_vec(contents)?;
    line.push(b'\n');
    let draft = dir.join(format!("{PREFIX}{number}.{gate}.new"));
    let written = state::create(&draft, state::PRIVATE).and_then(|mut file| file.write_all(&line));
    let linked = written.map(|()| fs::hard_link(&draft, path(dir, number)));
    let _ = fs::remove_file(&draft);
    match linked? {
        // A gate that has opened a newer file removes the draft.
        Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {
            Ok(())
        }
        linked => linked,
    }
}

fn path(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("{PREFIX}{number}{SUFFIX}"))
}

/// The number and the name of each file and each draft.
fn list(dir: &Path) -> io::Result<impl Iterator<Item = (u64, String)>> {
    let entries: Vec<_> = fs::read_dir(dir)?.collect::<Result<_, _>>()?;
    Ok(entries.into_iter().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some((name.strip_prefix(PREFIX)?.split_once('.')?.0.parse().ok()?, name))
    }))
}

fn newest(dir: &Path) -> io::Result<Option<u64>> {
    Ok(list(dir)?.filter(|(_, name)| name.ends_with(SUFFIX)).map(|(number, _)| number).max())
}

fn remove_older(dir: &Path, newest: u64) {
    for (_, name) in list(dir).into_iter().flatten().filter(|(number, _)| *number < newest) {
        let _ = fs::remove_file(dir.join(name));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::store::PaceFields;

    fn joined(dir: &Path, gate: GateId) -> JournalFile {
        let mut file = JournalFile::open(dir, gate).unwrap();
        while !file.append(0, Change::Join).unwrap() {}
        file
    }

    fn count(file: &JournalFile) -> u32 {
        file.contents().pace("a.test").map_or(0, |fields| fields["count"].parse().unwrap())
    }

    fn add_one(file: &mut JournalFile) -> bool {
        let fields = PaceFields::from([("count".into(), (count(file) + 1).to_string())]);
        let change = Change::Put { group: "a.test".into(), fields };
        file.append(file.contents().position(), change).unwrap()
    }

    #[test]
    fn gates_that_race_and_replace_the_file_lose_no_change_and_make_none_twice() {
        let dir = tempfile::tempdir().unwrap();
        let mut suspended = joined(dir.path(), 9);
        thread::scope(|scope| {
            for gate in 0..4 {
                let dir = dir.path();
                scope.spawn(move || {
                    let mut file = joined(dir, gate);
                    for round in 0..200 {
                        while !add_one(&mut file) {}
                        if round % 20 == 0 {
                            file.append(0, Change::Seal).unwrap();
                        }
                    }
                });
            }
        });
        assert!(!add_one(&mut suspended));
        assert_eq!(count(&suspended), 800);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_unfinished_record_costs_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = joined(dir.path(), 1);
        let mut other = OpenOptions::new().append(true).open(path(dir.path(), 1)).unwrap();
        other.write_all(b"\n{\"gate\":2,\"seen\":\0\xff").unwrap();
        assert!(add_one(&mut file));
        assert_eq!(count(&joined(dir.path(), 2)), 1);
    }
}
