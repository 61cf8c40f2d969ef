//! The overrides that bind one state directory, followed as their files change.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;

use super::file::{Error, OverrideFile, Stamp};
use crate::policy::overrides::OverrideSet;

pub struct OverrideSources {
    own: FollowedFile,
    /// Those of the directory that the settings name, if that is another. They are obeyed, but
    /// neither copied nor passed on.
    inherited: Option<FollowedFile>,
}

struct FollowedFile {
    file: OverrideFile,
    /// It has all that the file ever had, so deleting that ends no block in a running gate.
    set: Arc<OverrideSet>,
    stamp: Option<Stamp>,
    /// The last attempt to read or write the file failed.
    has_failed: bool,
}

impl OverrideSources {
    /// The arguments are those of [`Settings`](crate::config::Settings).
    pub fn read(state_dir: &Path, file_state_dir: Option<&Path>) -> Result<Self, Error> {
        let inherited = file_state_dir.filter(|dir| *dir != state_dir);
        Ok(Self {
            own: FollowedFile::read(state_dir)?,
            inherited: inherited.map(FollowedFile::read).transpose()?,
        })
    }

    /// Its address changes whenever it does.
    pub fn own(&self) -> Arc<OverrideSet> {
        self.own.set.clone()
    }

    pub fn in_force(&self) -> OverrideSet {
        let sources = self.inherited.iter().chain([&self.own]);
        sources.flat_map(|source| source.set.iter().cloned()).collect()
    }

    /// Takes in what is new in the files and in `more`, drops what has expired, and writes to the own
    /// file what that lacks. Says whether anything has changed, which it may have despite an error.
    pub fn sync(&mut self, more: Option<OverrideSet>) -> (bool, Result<(), Error>) {
        let own = self.own.sync(more, OverrideFile::merge);
        let inherited = self.inherited.as_mut().map(|it| it.sync(None, |file, _| file.read()));
        let inherited = inherited.unwrap_or((false, Ok(())));
        (own.0 || inherited.0, own.1.and(inherited.1))
    }
}

impl FollowedFile {
    /// A directory that is closed to this user may well hold no overrides, so it is only a warning.
    fn read(dir: &Path) -> Result<Self, Error> {
        let file = OverrideFile::new(dir);
        let stamp = file.stamp();
        let set = match file.read() {
            Err(error @ Error::Unreadable(..)) if stamp.is_none() => {
                tracing::warn!("{error}; until then, none of them is obeyed");
                OverrideSet::default()
            }
            read => read?,
        };
        Ok(Self { file, set: set.into(), stamp, has_failed: false })
    }

    fn sync(
        &mut self,
        more: Option<OverrideSet>,
        exchange: impl FnOnce(&OverrideFile, &OverrideSet) -> Result<OverrideSet, Error>,
    ) -> (bool, Result<(), Error>) {
        let (stamp, now) = (self.file.stamp(), Timestamp::now());
        let is_due = more.is_some() || self.has_failed || stamp != self.stamp;
        if !is_due && !self.set.iter().any(|it| it.has_expired(now)) {
            return (false, Ok(()));
        }
        let mut set = OverrideSet::clone(&self.set);
        set.merge(more.iter().flat_map(OverrideSet::iter).cloned());
        let result = exchange(&self.file, &set).map(|found| set.merge(found.iter().cloned()));
        set.expire(now);
        (self.stamp, self.has_failed) = (stamp, result.is_err());
        let has_changed = set != *self.set;
        if has_changed {
            self.set = set.into();
        }
        (has_changed, result)
    }
}
