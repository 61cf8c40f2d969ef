//! What is wrong with the settings, and where.

use std::fmt;
use std::path::{Path, PathBuf};

/// One line that gives the location, the cause and the fix. It never holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Error {
    location: Location,
    message: String,
}

#[derive(Clone, Debug)]
enum Location {
    File {
        path: Option<PathBuf>,
        line: Option<usize>,
    },
    /// The key of a `--set`.
    Override(String),
}

impl Error {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self { location: Location::File { path: None, line: None }, message: message.into() }
    }

    pub(super) fn at_line(line: usize, message: impl Into<String>) -> Self {
        Self { location: Location::File { path: None, line: Some(line) }, message: message.into() }
    }

    pub(super) fn in_override(key: &str, message: impl Into<String>) -> Self {
        Self { location: Location::Override(key.to_owned()), message: message.into() }
    }

    /// Names the settings file, unless the error is in an override.
    pub(super) fn in_file(mut self, file: Option<&Path>) -> Self {
        if let Location::File { path, .. } = &mut self.location {
            *path = file.map(Path::to_owned);
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = match &self.location {
            Location::File { path, line } => match (path, line) {
                (Some(path), Some(line)) => format!("{}:{line}: ", path.display()),
                (Some(path), None) => format!("{}: ", path.display()),
                (None, Some(line)) => format!("line {line}: "),
                (None, None) => String::new(),
            },
            Location::Override(key) => format!("{}: ", format!("--set {key}").trim_end()),
        };
        // Keys and paths may hold line breaks or terminal escapes.
        location.chars().chain(self.message.chars()).try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}
