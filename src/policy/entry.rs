//! What is known about one origin's policy file, and what a fetch changes about it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::digest::Sha256;
use crate::target::Origin;

/// How long a definite answer may stand in for a file that cannot be fetched (RFC 9309, 2.3.1.4).
pub const STALE_LIMIT: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub origin: Origin,
    pub resource: Resource,
}

/// The files in which a site states its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Robots,
    Tdmrep,
}

/// A cache entry as it is stored and shared. At least one of `answer` and `failure` is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last definite answer. With a `failure` beside it, it is stale.
    pub answer: Option<Answer>,
    /// Why the latest fetch brought no answer.
    pub failure: Option<Failure>,
    /// When the latest fetch ended.
    pub fetched: Timestamp,
    pub expires: Timestamp,
    /// The User-Agent tokens that were answered 401 or 403, while no rules are known.
    pub turned_away: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// When the site last gave this answer.
    pub confirmed: Timestamp,
    pub status: u16,
    /// Absent when the site has no such file.
    pub file: Option<Version>,
}

/// One version of a file, and the validators with which to ask whether it still stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub sha256: Sha256,
    pub etag: Option<String>,
    pub last_modified: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// The RFC 9209 error type, where waiting will not help: no such name, or a bad certificate.
    pub lasting: Option<String>,
}

impl Resource {
    pub fn path(self) -> &'static str {
        match self {
            Self::Robots => "/robots.txt",
            Self::Tdmrep => "/.well-known/tdmrep.json",
        }
    }
}

impl Record {
    pub fn version(&self) -> Option<&Version> {
        self.answer.as_ref()?.file.as_ref()
    }
}
