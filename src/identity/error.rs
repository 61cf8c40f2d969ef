//! Why a key cannot be made, read or used. No message holds any part of one.

use std::io;
use std::path::PathBuf;

use aws_lc_rs::error::Unspecified;

use crate::tls;

pub(super) const MAKE_ONE: &str = "make one with `crawlgate identity keygen FILE`";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the signing key {0}")]
    Unreadable(tls::Error),
    #[error("the signing key {} is not an Ed25519 key; {MAKE_ONE}", .0.display())]
    NotEd25519(PathBuf),
    #[error("the signing key {} is RFC 9421's test key, which anybody has; {MAKE_ONE}", .0.display())]
    TestKey(PathBuf),
    #[error("{} exists, and a key is never written over; name a new file", .0.display())]
    Exists(PathBuf),
    #[error("cannot write {}: {cause}; name a file in a folder that you may write to", .path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("the cryptography library failed")]
    Crypto(#[from] Unspecified),
    #[error("a signature does not fit a header")]
    Header(#[from] http::Error),
}
