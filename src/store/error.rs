//! Why the store cannot be used, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::ErrorCode;

use crate::state;

/// The causes are text, because one failed commit is reported to every caller in its batch.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    State(Arc<state::Error>),
    #[error("there is no store at {}; name the gate's state directory with --state-dir", .0.display())]
    Absent(PathBuf),
    #[error(
        "the store {} has version {version}, and this crawlgate reads up to {supported}; \
         upgrade crawlgate, or name another state directory with --state-dir",
        .path.display()
    )]
    Newer { path: PathBuf, version: i32, supported: i32 },
    #[error("the store {} is damaged ({cause}); move it aside, and a gate starts a new one", .path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot use the store {}: {LOCKED}", .0.display())]
    Locked(PathBuf),
    #[error("cannot use the store {}: {cause}; {hint}", .path.display())]
    Unusable { path: PathBuf, cause: String, hint: &'static str },
    #[error("the entry cites a file that the store does not hold")]
    FileNotHeld,
    #[error("the store does not answer; check the disk")]
    Stalled,
    #[error("the store is closed")]
    Closed,
}

const LOCKED: &str = "another process holds its write lock; end the program that keeps it locked";

impl Error {
    pub(super) fn from_sqlite(path: &Path, error: &rusqlite::Error) -> Self {
        use rusqlite::Error::{FromSqlConversionFailure, InvalidColumnType, Utf8Error};

        let path = path.into();
        let cause = message(error);
        let hint = match (error, error.sqlite_error_code()) {
            (FromSqlConversionFailure(..) | InvalidColumnType(..) | Utf8Error(..), _)
            | (_, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => {
                return Self::Damaged { path, cause };
            }
            (_, Some(ErrorCode::DatabaseBusy | ErrorCode::FileLockingProtocolFailed)) => {
                return Self::Locked(path);
            }
            (_, Some(ErrorCode::DiskFull)) => "make room on the disk",
            (
                _,
                Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied),
            ) => "run as the user who owns it",
            _ => "check the disk",
        };
        Self::Unusable { path, cause, hint }
    }

    pub(super) fn from_io(path: &Path, error: &io::Error) -> Self {
        let hint = "check the disk and the state directory's permissions";
        Self::Unusable { path: path.into(), cause: error.to_string(), hint }
    }

    /// The cause and the fix without any path, for callers who have not authenticated.
    pub fn summary(&self) -> String {
        match self {
            Self::State(_) => "the state directory is unusable; give this user access to it".into(),
            Self::Absent(_) => "it does not exist; check the state directory".into(),
            Self::Newer { .. } => "a newer release has written it; upgrade crawlgate".into(),
            Self::Damaged { .. } => "it is damaged; move it aside".into(),
            Self::Locked(_) => LOCKED.into(),
            Self::Unusable { path, cause, hint } => {
                format!("{}; {hint}", cause.replace(&format!(": {}", path.display()), ""))
            }
            Self::FileNotHeld | Self::Stalled | Self::Closed => self.to_string(),
        }
    }
}

/// SQLite's own words. rusqlite puts the numeric code before them for some calls only.
fn message(error: &rusqlite::Error) -> String {
    let text = error.to_string();
    let code = error.sqlite_error().map(|it| format!("Error code {}: ", it.extended_code));
    code.and_then(|code| text.strip_prefix(&code)).unwrap_or(&text).to_owned()
}

impl From<state::Error> for Error {
    fn from(error: state::Error) -> Self {
        Self::State(error.into())
    }
}
