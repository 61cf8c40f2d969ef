//! What happens to the gate and to the log itself.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::digest::Sha256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    Start,
    Reload,
    Stop,
}

/// The fields of a [`Lifecycle`] event.
#[derive(Serialize)]
pub struct LifecycleFields<'a> {
    pub version: &'a str,
    pub config_sha256: &'a Sha256,
}

/// The file begins with record `first_seq` on purpose: no line was cut from its top.
#[derive(Serialize, Deserialize)]
pub struct Rotate<'a> {
    pub version: Option<Cow<'a, str>>,
    pub first_seq: u64,
}

/// The `lines` above were torn by a crash, and `after` is the hash of the record before them.
#[derive(Serialize, Deserialize)]
pub struct Torn {
    pub lines: u64,
    pub after: Sha256,
}

/// The log can be written again, and `unrecorded` records were lost while it could not.
#[derive(Serialize, Deserialize)]
pub struct Resume {
    pub unrecorded: u64,
}

impl Lifecycle {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Reload => "reload",
            Self::Stop => "stop",
        }
    }
}
