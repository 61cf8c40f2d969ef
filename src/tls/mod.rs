//! TLS on both sides: the CA and leaves that crawlers see, and the roots that sites must chain to.

mod authority;
mod ca;
mod client;
pub mod pem;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::{fmt, io};

pub use self::authority::Authority;
pub use self::ca::CaCertificate;
pub use self::client::{client_config, provider, system_roots, trusted_roots};
use crate::state;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    State(#[from] state::Error),
    #[error("{} {fault}; {mend}", .path.display())]
    File { path: PathBuf, fault: String, mend: String },
    #[error("cannot make a certificate: {0}")]
    Certificate(rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Setup(rustls::Error),
}

impl Error {
    fn file(path: &Path, fault: impl fmt::Display, mend: impl Into<String>) -> Self {
        Self::File { path: path.into(), fault: fault.to_string(), mend: mend.into() }
    }

    fn unreadable(path: &Path, error: &io::Error) -> Self {
        let mend = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as a user who may read it",
            _ => "check the path in the settings",
        };
        Self::file(path, format_args!("cannot be read: {error}"), mend)
    }
}
