//! The overrides that bind one state directory, followed as their files change.
//!
//! Overrides have a file of their own because the store may be cleared, damaged or deleted. Every
//! user may read the file, since it binds their crawls too.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::policy::overrides::{Override, OverrideSet};
use crate::{state, text};

const FILE_NAME: &str = "overrides.json";
const VERSION: u32 = 1;

pub struct OverrideSources {
    own: OverrideFile,
    /// The file in the state directory that the settings name, if this process uses another. Its
    /// overrides are obeyed, but neither copied nor passed on.
    inherited: Option<OverrideFile>,
}

/// One state directory's `overrides.json`, with the overrides seen in it.
struct OverrideFile {
    dir: PathBuf,
    /// Every unexpired override that the file has ever held, so that deleting the file ends no
    /// block in a running gate.
    set: Arc<OverrideSet>,
    stamp: Option<Stamp>,
    /// Whether the last attempt to read or write the file failed.
    has_failed: bool,
}

/// A file's inode, size and time of modification. Every write changes one of them.
type Stamp = (u64, u64, SystemTime);

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    v: u32,
    overrides: T,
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
    #[error("the overrides in {0} have format {1}; use the newer crawlgate that wrote them")]
    TooNew(PathBuf, u32),
    #[error(
        "cannot write the overrides to {0}: {1}; check the disk and the directory's permissions"
    )]
    Unwritable(PathBuf, io::Error),
    #[error(transparent)]
    State(#[from] state::Error),
}

impl OverrideSources {
    /// The arguments are the fields of the same names in [`Settings`](crate::config::Settings).
    pub fn read(state_dir: &Path, file_state_dir: Option<&Path>) -> Result<Self, Error> {
        let inherited = file_state_dir.filter(|dir| *dir != state_dir);
        Ok(Self {
            own: OverrideFile::open(state_dir)?,
            inherited: inherited.map(OverrideFile::open).transpose()?,
        })
    }

    /// The state directory's own overrides. Every change makes a new `Arc`, so callers can compare
    /// pointers.
    pub fn own(&self) -> Arc<OverrideSet> {
        self.own.set.clone()
    }

    pub fn in_force(&self) -> OverrideSet {
        let sources = self.inherited.iter().chain([&self.own]);
        sources.flat_map(|source| source.set.iter().cloned()).collect()
    }

    /// Takes in new overrides from the files and from `more`, drops expired ones, and saves any
    /// that the own file lacks. The flag says whether anything changed, as it may despite an error.
    pub fn sync(&mut self, more: Option<OverrideSet>) -> (bool, Result<(), Error>) {
        let (has_changed, result) = self.own.sync(more, OverrideFile::merge);
        let Some(inherited) = &mut self.inherited else { return (has_changed, result) };
        let (has_changed_too, read) = inherited.sync(None, |file, _| file.read());
        (has_changed || has_changed_too, result.and(read))
    }
}

impl OverrideFile {
    fn open(dir: &Path) -> Result<Self, Error> {
        let mut file =
            Self { dir: dir.into(), set: Arc::default(), stamp: None, has_failed: false };
        file.stamp = file.stamp();
        match file.read() {
            // A directory that is closed to this user may well hold no overrides.
            Err(error @ Error::Unreadable(..)) if file.stamp.is_none() => {
                tracing::warn!("{error}; until then, none of them is obeyed");
            }
            read => file.set = read?.into(),
        }
        Ok(file)
    }

    /// `exchange` is given the overrides known here, and returns those that the file holds.
    fn sync(
        &mut self,
        more: Option<OverrideSet>,
        exchange: impl FnOnce(&Self, &OverrideSet) -> Result<OverrideSet, Error>,
    ) -> (bool, Result<(), Error>) {
        let stamp = self.stamp();
        let now = Timestamp::now();
        let is_due = more.is_some() || self.has_failed || stamp != self.stamp;
        if !is_due && !self.set.iter().any(|it| it.has_expired(now)) {
            return (false, Ok(()));
        }
        let mut set = OverrideSet::clone(&self.set);
        set.merge(more.iter().flat_map(OverrideSet::iter).cloned());
        let result = exchange(self, &set).map(|found| set.merge(found.iter().cloned()));
        set.expire(now);
        self.stamp = stamp;
        self.has_failed = result.is_err();
        let has_changed = set != *self.set;
        if has_changed {
            self.set = set.into();
        }
        (has_changed, result)
    }

    /// Reads the unexpired overrides. A missing file holds none.
    fn read(&self) -> Result<OverrideSet, Error> {
        use io::ErrorKind::{NotADirectory, NotFound};

        let path = self.path();
        let bytes = match fs::read(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                return Ok(OverrideSet::default());
            }
            read => read.map_err(|error| Error::Unreadable(path.clone(), error))?,
        };
        let json = text::decode(&bytes);
        let damaged = |error| Error::Damaged(path.clone(), error);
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

    /// Durably adds the overrides that the file lacks, and returns all that the file then holds.
    fn merge(&self, more: &OverrideSet) -> Result<OverrideSet, Error> {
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
        state::exclusively(&self.dir, |dir| {
            let merged = with_more(self.read()?);
            let contents = Contents { v: VERSION, overrides: Vec::from_iter(merged.iter()) };
            let write = || {
                let json = serde_json::to_string_pretty(&contents)? + "\n";
                state::replace_durably(&dir.join(FILE_NAME), json.as_bytes(), state::PUBLIC)
            };
            write().map_err(|error| Error::Unwritable(self.path(), error))?;
            Ok(merged)
        })?
    }

    /// Returns `None` if there is no file, or none that this user can see.
    fn stamp(&self) -> Option<Stamp> {
        let found = self.path().metadata().ok()?;
        Some((found.ino(), found.len(), found.modified().ok()?))
    }

    fn path(&self) -> PathBuf {
        self.dir.join(FILE_NAME)
    }
}
