//! The settings file as it is on disk.

use std::env;
use std::path::{Path, PathBuf};

use super::document::{NamedFiles, RawSettings};
use super::error::Error;
use super::files::{self, SERVICE_STATE, SYSTEM_SETTINGS};

pub struct SettingsFile {
    /// Without a file, the text is empty.
    pub path: Option<PathBuf>,
    pub bytes: Vec<u8>,
    text: String,
}

impl SettingsFile {
    /// Reads the file that `--config` names, or else the first of the usual ones.
    pub fn find(named: Option<&Path>) -> Result<Self, Error> {
        let path = named.map(Path::to_owned).or_else(|| files::find_settings(env::var_os));
        Self::read(path.as_deref().map(files::absolute).transpose()?)
    }

    pub fn read(path: Option<PathBuf>) -> Result<Self, Error> {
        let bytes = path.as_deref().map_or(Ok(Vec::new()), files::read);
        let bytes = bytes.map_err(|cause| Error::new(cause).in_file(path.as_deref()))?;
        Ok(Self { text: files::decode(&bytes), path, bytes })
    }

    pub fn input<'a>(&'a self, set_args: &'a [String], named_files: NamedFiles) -> RawSettings<'a> {
        let base = self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"));
        RawSettings { text: &self.text, base, set_args, named_files }
    }

    /// Names this file in an error that names no other.
    pub fn blame(&self, error: Error) -> Error {
        error.in_file(self.path.as_deref())
    }

    /// The state directory that systemd gives the service, if this is the service's file.
    pub fn service_state_dir(&self) -> Option<PathBuf> {
        (self.path.as_deref() == Some(Path::new(SYSTEM_SETTINGS))).then(|| SERVICE_STATE.into())
    }
}
