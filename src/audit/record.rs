//! What the gate puts on record. These types borrow, so that writing one allocates nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use crate::digest::Sha256;
use crate::policy::entry::Resource;
use crate::policy::usage::{Purpose, Signal};
pub use crate::policy::verdict::{Reason, Verdict};
use crate::target::{Origin, Target};

/// The one decision of a request, on record before the request leaves.
#[derive(Clone, Debug)]
pub struct Decision<'a> {
    pub id: Id,
    /// The name of the `[[client]]`, if any are defined and one matched.
    pub client: Option<&'a str>,
    /// The client's address and port.
    pub peer: &'a str,
    /// Absent, like `url`, when the request could not be parsed that far.
    pub method: Option<&'a str>,
    pub url: Option<&'a Target>,
    pub user_agent: Option<&'a str>,
    pub agents: &'a [String],
    pub matched_agent: Option<&'a str>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    pub rule: Option<&'a str>,
    pub rule_line: Option<u32>,
    pub robots_sha256: Option<&'a Sha256>,
    pub cache: Option<CacheUse>,
    pub waited: Duration,
    /// The gap that the site asks of the matched agent, before any cap. Logged as `crawl_delay_ms`.
    pub crawl_delay: Option<Duration>,
    /// The operator's reason for an exemption or tunnel, or the cause of a refusal.
    pub detail: Option<&'a str>,
    /// The client's declared purposes.
    pub purposes: &'a [Purpose],
    /// Usage signals that apply to this URL and were known before the request.
    pub signals: &'a [Signal],
    pub tdmrep_sha256: Option<&'a Sha256>,
    /// The fleet's server was out of reach and the gate acted alone. Logged only when true.
    pub fleet_outage: bool,
    /// The request skipped the delay under `pace_subresources = false`. Logged only when true.
    pub unpaced: bool,
}

/// The end of a forwarded request, however it ends.
#[derive(Clone, Debug)]
pub struct Response<'a> {
    pub id: Id,
    /// The site's status; absent if it never answered.
    pub status: Option<u16>,
    /// Body bytes relayed to the client.
    pub bytes: u64,
    pub duration: Duration,
    pub error: Option<&'a str>,
    /// The site's side failed, and how: an RFC 9209 error type such as `connection_refused`.
    pub fault: Option<&'static str>,
    /// Usage signals in the response's headers.
    pub signals: &'a [Signal],
    /// A signal reserves one of the client's purposes. Logged only when true.
    pub reserved: bool,
    /// The client got a 403 in place of the body: `reserved`, outside report mode.
    pub withheld: bool,
}

/// The end of a fetch of robots.txt (event `robots`) or tdmrep.json (event `tdmrep`).
#[derive(Clone, Debug)]
pub struct Fetch<'a> {
    pub resource: Resource,
    pub origin: &'a Origin,
    pub outcome: Outcome,
    pub status: Option<u16>,
    /// Logged as `robots_sha256` or `tdmrep_sha256`.
    pub sha256: Option<&'a Sha256>,
    pub error: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    Start,
    Reload,
    Stop,
}

/// How a request came by its cache entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheUse {
    Hit,
    Fetched,
    Joined,
    /// The refetch failed, and an earlier answer stands in.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Rules,
    Unchanged,
    Missing,
    Unreachable,
}

/// Names a request in the log and in `Crawlgate-Id`: 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

impl Id {
    pub fn hex(self) -> [u8; 16] {
        let mut digits = [0; 16];
        hex::encode_to_slice(self.0.to_be_bytes(), &mut digits).expect("8 bytes make 16 digits");
        digits
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(str::from_utf8(&self.hex()).map_err(|_| std::fmt::Error)?)
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Whether a request was sent to its site. A crawler's own robots.txt comes from the cache.
pub fn is_forwarded(verdict: Verdict, reason: Reason, enforced: bool) -> bool {
    (verdict == Verdict::Allow || !enforced) && reason != Reason::RobotsTxt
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

impl CacheUse {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::Fetched => "fetched",
            Self::Joined => "joined",
            Self::Stale => "stale",
        }
    }
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rules => "rules",
            Self::Unchanged => "unchanged",
            Self::Missing => "missing",
            Self::Unreachable => "unreachable",
        }
    }
}
