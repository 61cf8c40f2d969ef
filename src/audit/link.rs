//! What the writer and the readers agree on: the limits of a line, and its link in the chain.

use std::str::FromStr;
use std::{env, fmt};

use serde::Deserialize;

use crate::digest::Sha256;
use crate::sys;

/// The format's version: `v` in every line.
pub const VERSION: u32 = 1;
/// The `version` that this program writes.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// What stands for a secret query value.
pub const MASK: &str = "REDACTED";
/// No line is written, or read, that is longer than this.
pub const MAX_LINE: usize = 16 << 20;

/// A record's number and the hash of its line, which vouches for every line before it.
/// The default is the head of a log with no records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub seq: u64,
    pub hash: Sha256,
}

#[derive(Debug, thiserror::Error)]
#[error("expected SEQ:HASH, a record's number and 64 hex digits")]
pub struct InvalidHead;

/// Stands for this machine until its next boot, and so for the clock that stamps the records. The
/// systemd unit hides the kernel's id from the gate, and passes it in the environment instead.
pub fn boot_sha256() -> Option<Sha256> {
    let id = env::var("CRAWLGATE_BOOT_ID").ok().or_else(sys::process::boot_id)?;
    let digits = id.trim().replace('-', "");
    (!digits.is_empty()).then(|| Sha256::of(digits.as_bytes()))
}

impl Head {
    /// The head that `line` makes, if it is a whole record.
    pub fn of(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Numbered {
            seq: u64,
        }
        let Numbered { seq } = serde_json::from_slice(line).ok()?;
        line.starts_with(b"{").then(|| Self { seq, hash: Sha256::of(line) })
    }
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.seq, self.hash)
    }
}

impl FromStr for Head {
    type Err = InvalidHead;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The service log prints `head=SEQ:HASH`.
        let parts = text.trim().trim_start_matches("head=").split_once(':');
        parts
            .and_then(|(seq, hash)| Some(Self { seq: seq.parse().ok()?, hash: hash.parse().ok()? }))
            .ok_or(InvalidHead)
    }
}
