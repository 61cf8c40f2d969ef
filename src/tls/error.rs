//! Why certificates cannot be loaded or issued.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::state;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    State(#[from] state::Error),
    #[error("{} {cause}; {hint}", .path.display())]
    File { path: PathBuf, cause: String, hint: String },
    #[error("cannot make a certificate: {0}")]
    Certificate(rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Config(rustls::Error),
}

impl Error {
    pub(super) fn file(path: &Path, cause: impl fmt::Display, hint: impl Into<String>) -> Self {
        Self::File { path: path.into(), cause: cause.to_string(), hint: hint.into() }
    }

    pub(super) fn unreadable(path: &Path, error: &io::Error) -> Self {
        let hint = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as a user who may read it",
            _ => "check the path in the settings",
        };
        Self::file(path, format_args!("cannot be read: {error}"), hint)
    }
}
