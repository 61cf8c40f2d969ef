//! How far a follower has read each log, kept in a file so that the next one prints nothing twice.
//!
//! A new follower still reads each log from its start, to find the requests that were open. It only
//! keeps quiet about those that had ended by the saved position.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::mem;
use std::path::{self, PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sources::Source;
use crate::audit::read::LogRecord;
use crate::state;

#[derive(Default)]
pub struct Cursor {
    file: Option<PathBuf>,
    /// The saved positions that have not been passed yet, by the index of the log.
    saved: HashMap<usize, Position>,
    /// Each log's name in the file and its position, by the same index.
    read: BTreeMap<usize, (String, Position)>,
    has_moved: bool,
}

/// The last record that was read. Its time tells it from that of a new chain under the same name.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Position {
    seq: u64,
    time: Timestamp,
    /// The log's gate was gone, so its open requests have been printed too.
    has_ended: bool,
}

impl Cursor {
    /// A file that does not exist yet is made, so that a wrong path fails before anything is printed.
    pub fn load(file: PathBuf, logs: &[Source]) -> anyhow::Result<Self> {
        let file = path::absolute(file)?;
        let failed = || format!("cannot use {} as a cursor; name a new file", file.display());
        let by_name: HashMap<String, Position> = match fs::read(&file) {
            Ok(bytes) if bytes.is_empty() => HashMap::new(),
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(failed)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                state::replace(&file, b"", state::PRIVATE).with_context(failed)?;
                HashMap::new()
            }
            Err(error) => return Err(error).with_context(failed),
        };
        let mut cursor = Self { file: Some(file), ..Self::default() };
        for (index, name) in logs.iter().map(name_of).enumerate() {
            let Some(&position) = by_name.get(&name) else { continue };
            cursor.saved.insert(index, position);
            cursor.read.insert(index, (name, position));
        }
        Ok(cursor)
    }

    /// Whether an earlier follower has printed the requests of `log` that have ended so far.
    pub fn is_behind(&self, log: usize) -> bool {
        self.saved.contains_key(&log)
    }

    /// Whether the end of `log` is news, although its records were not.
    pub fn is_new_end(&self, log: usize) -> bool {
        self.saved.get(&log).is_some_and(|saved| !saved.has_ended)
    }

    pub fn catch_up(&mut self, log: usize) {
        self.saved.remove(&log);
    }

    /// A log's position stays as it was saved until a record comes that the earlier follower did not
    /// read, so that a save on the way there loses nothing.
    pub fn note_record(&mut self, log: usize, source: &Source, record: &LogRecord) {
        if self.saved.get(&log).is_some_and(|it| record.seq <= it.seq && record.time <= it.time) {
            return;
        }
        self.catch_up(log);
        let position = Position { seq: record.seq, time: record.time, has_ended: false };
        self.read.entry(log).or_insert_with(|| (name_of(source), position)).1 = position;
        self.has_moved = true;
    }

    pub fn note_end(&mut self, log: usize) {
        self.read.entry(log).and_modify(|(_, position)| position.has_ended = true);
        self.has_moved = true;
    }

    /// Call this only when every request that has ended is printed.
    pub fn save(&mut self) -> anyhow::Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| mem::take(&mut self.has_moved)) else {
            return Ok(());
        };
        let by_name = BTreeMap::from_iter(self.read.values().map(|(name, it)| (name, it)));
        state::replace(file, &serde_json::to_vec(&by_name)?, state::PRIVATE)
            .with_context(|| format!("cannot write the cursor {}", file.display()))
    }
}

fn name_of(source: &Source) -> String {
    let path = source.log.path();
    path::absolute(path).unwrap_or_else(|_| path.into()).display().to_string()
}
