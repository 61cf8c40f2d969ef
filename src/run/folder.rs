//! The folder of one `run`, under `runs` in the state directory.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use jiff::civil::DateTime;

use crate::audit::files::log_in;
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
        let runs = Self::parent_in(state_dir);
        state::prepare(state_dir)?;
        state::prepare(&runs)?;
        Self::make_in(&runs).with_context(|| format!("cannot make a folder in {}", runs.display()))
    }

    /// The folder that holds the folders of all runs.
    pub fn parent_in(state_dir: &Path) -> PathBuf {
        state_dir.join(RUNS)
    }

    /// Where each folder in `runs` would have its log, with the newest run last.
    pub fn logs_in(runs: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(runs) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.flatten(),
        };
        let folders = entries.filter(|it| it.file_type().is_ok_and(|kind| !kind.is_file()));
        let mut folders = Vec::from_iter(folders.map(|it| (start_of(&it.path()), it.path())));
        folders.sort();
        Ok(folders.iter().map(|(_, folder)| log_in(folder)).collect())
    }

    /// Whether `folder` has the name that a run would give it.
    pub fn is_named_like(folder: &Path) -> bool {
        start_of(folder).is_some()
    }

    /// Whether no other run has begun since this one.
    pub fn is_newest(&self) -> bool {
        let logs = self.path.parent().and_then(|runs| Self::logs_in(runs).ok());
        logs.is_some_and(|logs| logs.last() == Some(&self.audit_log()))
    }

    pub fn path(&self) -> &Path {
        &self.path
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

/// The second in which the run of this folder began, and its number within that second.
fn start_of(folder: &Path) -> Option<(DateTime, u64)> {
    let name = folder.file_name()?.to_str()?;
    let (stamp, count) = name.split_once('-').unwrap_or((name, "1"));
    Some((DateTime::strptime(STAMP, stamp).ok()?, count.parse().ok()?))
}
