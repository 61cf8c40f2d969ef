//! `overrides.json`. It is apart from the store, which may be cleared, damaged or deleted, and every
//! user may read it, since it binds their crawls too.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::policy::overrides::{Override, OverrideSet};
use crate::{state, text};

const FILE_NAME: &str = "overrides.json";
const VERSION: u32 = 1;

/// Inode, size and time.
pub type Stamp = (u64, u64, SystemTime);

pub struct OverrideFile {
    dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the overrides in {0}: {1}; let this user read the file and its directory")]
    Unreadable(PathBuf, io::Error),
    #[error(
        "the overrides in {0} are damaged: {1}; repair the file, or delete it and give the \
         `crawlgate site` commands again"
    )]
    Damaged(PathBuf, serde_json::Error),
    #[error("the overrides in {0} have format {1}; use the later crawlgate that wrote them")]
    TooNew(PathBuf, u32),
    #[error("cannot write the overrides to {0}: {1}")]
    Unwritable(PathBuf, io::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    v: u32,
    overrides: T,
}

impl OverrideFile {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.into() }
    }

    /// What has not expired. Without a file, there is nothing.
    pub fn read(&self) -> Result<OverrideSet, Error> {
        use io::ErrorKind::{NotADirectory, NotFound};

        let path = self.path();
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                return Ok(OverrideSet::default());
            }
            read => read.map_err(|error| Error::Unreadable(path.clone(), error))?,
        };
        let (json, damaged) = (text::decode(&bytes), |error| Error::Damaged(path.clone(), error));
        let header: Contents<serde::de::IgnoredAny> =
            serde_json::from_str(&json).map_err(damaged)?;
        if header.v > VERSION {
            return Err(Error::TooNew(path, header.v));
        }
        let contents: Contents<Vec<Override>> = serde_json::from_str(&json).map_err(damaged)?;
        let mut set = OverrideSet::from_iter(contents.overrides);
        set.expire(Timestamp::now());
        Ok(set)
    }

    /// Adds what the file lacks, so that it outlasts a power cut, and gives all that it then holds.
    pub fn merge(&self, more: &OverrideSet) -> Result<OverrideSet, Error> {
        let with_more = |mut set: OverrideSet| {
            set.merge(more.iter().cloned());
            set.expire(Timestamp::now());
            set
        };
        let found = self.read()?;
        if with_more(found.clone()) == found {
            return Ok(found);
        }
        state::prepare(&self.dir)?;
        let _lock = state::lock(&self.dir)?;
        let merged = with_more(self.read()?);
        self.write(&merged).map_err(|error| Error::Unwritable(self.path(), error))?;
        Ok(merged)
    }

    /// Differs after every write. None if there is no file, or none that this user can see.
    pub fn stamp(&self) -> Option<Stamp> {
        let found = self.path().metadata().ok()?;
        Some((found.ino(), found.len(), found.modified().ok()?))
    }

    fn write(&self, set: &OverrideSet) -> io::Result<()> {
        let contents = Contents { v: VERSION, overrides: Vec::from_iter(set.iter()) };
        let json = serde_json::to_string_pretty(&contents)? + "\n";
        state::replace_durably(&self.path(), json.as_bytes(), state::PUBLIC)
    }

    fn path(&self) -> PathBuf {
        self.dir.join(FILE_NAME)
    }
}
