//! The records of the log. Each is declared once, for writing and for reading: it borrows when it
//! is written, and owns its text when it is read. Fields are logged in the order given here.
//!
//! Times are `Duration`s, because the metrics need more precision than the log's milliseconds.

use std::borrow::Cow;
use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::id::Id;
use crate::digest::Sha256;
use crate::policy::challenge;
use crate::policy::entry::Resource;
use crate::policy::pacing::WaitCause;
use crate::policy::usage::{Purpose, Signal};
pub use crate::policy::verdict::{Reason, Verdict};
use crate::robots;
use crate::target::{Origin, Target};

/// How a response's `error` starts if its request is on record as allowed, but never left.
pub const NOT_SENT: &str = "not sent:";

/// The one decision of a request, on record before the request leaves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision<'a> {
    pub id: Id,
    /// The name of the `[[client]]`, if any are defined and one matched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<Cow<'a, str>>,
    /// The client's address and port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<Cow<'a, str>>,
    /// Absent, like `url`, when the request could not be parsed that far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Cow<'a, str>>,
    /// As [`redact`](super::redact) gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<Cow<'a, str>>,
    /// A query value in `url` is masked.
    #[serde(default, skip_serializing_if = "is_false")]
    pub redacted: bool,
    /// The URL before masking. It is never logged: observers only use it to tell apart two URLs
    /// that differ in nothing but a masked value.
    #[serde(skip)]
    pub target: Option<&'a Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<Cow<'a, str>>,
    #[serde(default)]
    pub agents: Cow<'a, [String]>,
    pub matched_agent: Option<Cow<'a, str>>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub robots_sha256: Option<Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheUse>,
    #[serde(rename = "waited_ms", default, with = "as_millis")]
    pub waited: Duration,
    /// What most of that time went on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waited_for: Option<WaitCause>,
    /// The gap that the site asks of the matched agent, before any cap.
    #[serde(rename = "crawl_delay_ms", default, with = "as_optional_millis")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crawl_delay: Option<Duration>,
    /// The operator's reason for an exemption or tunnel, or the cause of a refusal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Cow<'a, str>>,
    /// The operator's reason for not verifying the site's certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub insecure: Option<Cow<'a, str>>,
    /// The client's declared purposes.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub purposes: Cow<'a, [Purpose]>,
    /// Usage signals that apply to this URL and were known before the request.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub signals: Cow<'a, [Signal]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tdmrep_sha256: Option<Sha256>,
    /// The fleet's server was unreachable and the gate acted alone.
    #[serde(default, skip_serializing_if = "is_false")]
    pub fleet_outage: bool,
    /// The request skipped the delay under `pace_subresources = false`.
    #[serde(default, skip_serializing_if = "is_false")]
    pub unpaced: bool,
    /// The request kept only the Crawl-delay, under `pace_subresources = "crawl-delay"`.
    #[serde(default, skip_serializing_if = "is_false")]
    pub subresource: bool,
    /// What would have kept a client from hanging up in the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<Cow<'a, str>>,
}

/// A further attempt at a request, on record before it leaves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retry<'a> {
    /// 2 for the first retry.
    pub attempt: u32,
    /// Why the attempt before this one failed.
    pub cause: Cow<'a, str>,
    /// The request as it was evaluated again for this attempt, under the same id.
    #[serde(flatten)]
    pub decision: Decision<'a>,
}

/// A retry that is on record did not leave after all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RetryCancelled<'a> {
    pub id: Id,
    pub attempt: u32,
    pub error: Cow<'a, str>,
}

/// The end of a forwarded request, however it ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response<'a> {
    pub id: Id,
    /// The site's status; absent if it never answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Body bytes relayed to the client.
    #[serde(default)]
    pub bytes: u64,
    #[serde(rename = "duration_ms", default, with = "as_millis")]
    pub duration: Duration,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Cow<'a, str>>,
    /// The site's side failed, and how: an RFC 9209 error type such as `connection_refused`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<Cow<'a, str>>,
    /// A header marks the response as a firewall's challenge.
    #[serde(default, skip_serializing_if = "is_false")]
    pub challenge: bool,
    /// Usage signals in the response's headers.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub signals: Cow<'a, [Signal]>,
    /// A signal reserves one of the client's purposes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub reserved: bool,
    /// The client got a 403 in place of the body: `reserved`, outside report mode.
    #[serde(default, skip_serializing_if = "is_false")]
    pub withheld: bool,
}

/// The end of a fetch of robots.txt (event `robots`) or tdmrep.json (event `tdmrep`).
#[derive(Clone, Debug)]
pub struct Fetch<'a> {
    pub resource: Resource,
    pub origin: &'a Origin,
    pub outcome: FetchOutcome,
    pub status: Option<u16>,
    /// Logged as `robots_sha256` or `tdmrep_sha256`.
    pub sha256: Option<&'a Sha256>,
    pub error: Option<&'a str>,
}

/// The end of a fetch of an intermediate certificate that a site left out (event `aia`).
#[derive(Serialize)]
pub struct Aia<'a> {
    pub url: String,
    /// The site whose chain names `url`.
    pub origin: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Of the file, if it holds certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<&'a Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

/// A client's TLS handshake with the gate failed, so none of its requests was seen.
#[derive(Clone, Debug, Serialize)]
pub struct HandshakeFailed<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<&'a str>,
    pub peer: &'a str,
    /// The site that the client wanted, or else the address that it dialled.
    pub host: &'a str,
    pub port: u16,
    pub cause: HandshakeCause,
    /// The cause in words.
    pub error: &'a str,
    /// What to do, if the client may have rejected the gate's certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<&'static str>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    Start,
    Reload,
    Stop,
}

/// How a request got its cache entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheUse {
    Hit,
    Fetched,
    Joined,
    /// The refetch failed, and an earlier answer is used.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FetchOutcome {
    Rules,
    Unchanged,
    Missing,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HandshakeCause {
    Alert,
    Closed,
    /// The client hung up just after the handshake.
    NoRequest,
    Timeout,
    ServerName,
    Protocol,
}

/// A duration as the log gives it.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Decision<'_> {
    /// An enforced decision with no other field set.
    pub fn new(id: Id, verdict: Verdict, reason: Reason) -> Self {
        Self {
            id,
            client: None,
            peer: None,
            method: None,
            url: None,
            redacted: false,
            target: None,
            user_agent: None,
            agents: Cow::Borrowed(&[]),
            matched_agent: None,
            verdict,
            reason,
            enforced: true,
            rule: None,
            rule_line: None,
            robots_sha256: None,
            cache: None,
            waited: Duration::ZERO,
            waited_for: None,
            crawl_delay: None,
            detail: None,
            insecure: None,
            purposes: Cow::Borrowed(&[]),
            signals: Cow::Borrowed(&[]),
            tdmrep_sha256: None,
            fleet_outage: false,
            unpaced: false,
            subresource: false,
            hint: None,
        }
    }

    /// Whether the request goes to its site. A crawler's own robots.txt comes from the cache.
    pub fn is_forwarded(&self) -> bool {
        !self.is_refused() && self.reason != Reason::RobotsTxt
    }

    pub fn is_refused(&self) -> bool {
        self.verdict == Verdict::Deny && self.enforced
    }

    /// The URL's origin, and its path and query as the client sent them.
    pub fn origin_and_path(&self) -> Option<(&str, &str)> {
        let url = self.url.as_deref()?;
        let (_, rest) = url.split_once("://")?;
        let path = rest.find(['/', '?']).map_or("", |at| &rest[at..]);
        Some((&url[..url.len() - path.len()], path))
    }

    pub fn host(&self) -> Option<&str> {
        let (_, authority) = self.origin_and_path()?.0.split_once("://")?;
        let with_port = authority.rsplit_once(':').filter(|(_, port)| !port.contains(']'));
        Some(with_port.map_or(authority, |(host, _)| host))
    }

    /// `GET https://a.test/`, as far as it is known.
    pub fn request(&self) -> String {
        let [method, url] = [&self.method, &self.url].map(|part| part.as_deref().unwrap_or("-"));
        format!("{method} {url}")
    }

    /// The product token that the site sees; empty for a plain browser.
    pub fn token(&self) -> &str {
        self.user_agent.as_deref().and_then(robots::product_token).unwrap_or_default()
    }

    /// The matched agent as people see it.
    pub fn agent(&self) -> &str {
        self.matched_agent.as_deref().unwrap_or("*")
    }
}

impl Response<'_> {
    /// A response with no other field set.
    pub fn new(id: Id) -> Self {
        Self {
            id,
            status: None,
            bytes: 0,
            duration: Duration::ZERO,
            error: None,
            fault: None,
            challenge: false,
            signals: Cow::Borrowed(&[]),
            reserved: false,
            withheld: false,
        }
    }

    /// Whether the site turned the crawler away; `None` if it never answered.
    pub fn is_refusal(&self) -> Option<bool> {
        self.status.map(|status| challenge::is_refusal(status, self.challenge))
    }
}

impl Fetch<'_> {
    pub fn event(&self) -> &'static str {
        match self.resource {
            Resource::Robots => "robots",
            Resource::Tdmrep => "tdmrep",
        }
    }
}

impl Serialize for Fetch<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("origin", &format_args!("{}", self.origin))?;
        map.serialize_entry("outcome", &self.outcome)?;
        if let Some(status) = &self.status {
            map.serialize_entry("status", status)?;
        }
        if let Some(sha256) = self.sha256 {
            map.serialize_entry(&format_args!("{}_sha256", self.event()), sha256)?;
        }
        if let Some(error) = self.error {
            map.serialize_entry("error", error)?;
        }
        map.end()
    }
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

impl FetchOutcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rules => "rules",
            Self::Unchanged => "unchanged",
            Self::Missing => "missing",
            Self::Unreachable => "unreachable",
        }
    }
}

impl HandshakeCause {
    pub const ALL: [Self; 6] = [
        Self::Alert,
        Self::Closed,
        Self::NoRequest,
        Self::Timeout,
        Self::ServerName,
        Self::Protocol,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Alert => "alert",
            Self::Closed => "closed",
            Self::NoRequest => "no_request",
            Self::Timeout => "timeout",
            Self::ServerName => "server_name",
            Self::Protocol => "protocol",
        }
    }
}

fn is_false(flag: &bool) -> bool {
    !flag
}

mod as_millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(super::millis(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        u64::deserialize(input).map(Duration::from_millis)
    }
}

mod as_optional_millis {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(time: &Option<Duration>, output: S) -> Result<S::Ok, S::Error> {
        time.map(super::millis).serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
        Ok(Option::deserialize(input)?.map(Duration::from_millis))
    }
}
