//! The folder of one `run`, under `runs` in the state directory.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use jiff::civil::DateTime;

use crate::audit::{has_files, log_in};
use crate::state;

const RUNS: &str = "runs";
/// A folder is named for the second in which its run began, with `-2` and so on after the first.
const STAMP: &str = "%Y%m%dT%H%M%SZ";

/// Dropping the value removes the trust files, and the folder too unless it holds an audit log.
pub struct RunFolder {
    path: PathBuf,
}

impl RunFolder {
    pub fn make(state_dir: &Path) -> anyhow::Result<Self> {
        let runs = state_dir.join(RUNS);
        state::prepare(state_dir)?;
        state::prepare(&runs)?;
        Self::make_in(&runs).with_context(|| format!("cannot make a folder in {}", runs.display()))
    }

    /// The log of the newest run that has left one.
    pub fn newest_log(state_dir: &Path) -> Option<PathBuf> {
        let folders = fs::read_dir(state_dir.join(RUNS)).ok()?.flatten();
        let logs = folders.filter_map(|folder| {
            let name = folder.file_name().into_string().ok()?;
            let (stamp, count) = name.split_once('-').unwrap_or((&name, "1"));
            let second = DateTime::strptime(STAMP, stamp).ok()?;
            Some(((second, count.parse::<u64>().ok()?), log_in(&folder.path())))
        });
        logs.filter(|(_, log)| has_files(log)).max().map(|(_, log)| log)
    }

    pub fn audit_log(&self) -> PathBuf {
        log_in(&self.path)
    }

    pub fn trust_dir(&self) -> PathBuf {
        self.path.join("trust")
    }

    /// Removes the folder with its log, for a run whose command never started.
    pub fn discard(self) {
        let _ = fs::remove_dir_all(&self.path);
    }

    fn make_in(runs: &Path) -> io::Result<Self> {
        let stamp = Timestamp::now().strftime(STAMP).to_string();
        let (mut path, mut count) = (runs.join(&stamp), 1);
        while let Err(error) = fs::create_dir(&path) {
            if error.kind() != ErrorKind::AlreadyExists {
                return Err(error);
            }
            count += 1;
            path = runs.join(format!("{stamp}-{count}"));
        }
        Ok(Self { path })
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.trust_dir());
        let _ = fs::remove_dir(&self.path);
    }
}
