//! What is wrong with the settings, and where.

use std::fmt;
use std::path::{Path, PathBuf};

/// One line that gives the location, the cause and the fix. It never holds a secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct Error {
    location: ErrorLocation,
    message: String,
}

#[derive(Clone, Debug, PartialEq)]
enum ErrorLocation {
    File {
        path: Option<PathBuf>,
        line: Option<usize>,
    },
    /// The key of a `--set`.
    SetArg(String),
}

impl Error {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self { location: ErrorLocation::File { path: None, line: None }, message: message.into() }
    }

    pub(super) fn at_line(line: usize, message: impl Into<String>) -> Self {
        Self {
            location: ErrorLocation::File { path: None, line: Some(line) },
            message: message.into(),
        }
    }

    pub(super) fn in_set_arg(key: &str, message: impl Into<String>) -> Self {
        Self { location: ErrorLocation::SetArg(key.to_owned()), message: message.into() }
    }

    /// Names the settings file, unless the error is in a `--set` or in another file.
    pub(super) fn in_file(mut self, file: Option<&Path>) -> Self {
        if let ErrorLocation::File { path: path @ None, .. } = &mut self.location {
            *path = file.map(Path::to_owned);
        }
        self
    }

    /// Where it is, for the message of another.
    pub(super) fn location(&self) -> String {
        match &self.location {
            ErrorLocation::File { path, line } => match (path, line) {
                (Some(path), Some(line)) => format!("{}:{line}", path.display()),
                (Some(path), None) => path.display().to_string(),
                (None, Some(line)) => format!("line {line}"),
                (None, None) => String::new(),
            },
            ErrorLocation::SetArg(key) => format!("--set {key}").trim_end().into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = self.location();
        let text = [location.as_str(), if location.is_empty() { "" } else { ": " }, &self.message]
            .concat();
        // Keys and paths may hold line breaks or terminal escapes.
        text.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}
