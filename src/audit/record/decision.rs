//! What the gate decided about a request, and about each further attempt at it.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fields::{as_millis, as_optional_millis, is_false};
use super::terms::Terms;
use crate::audit::id::Id;
use crate::digest::Sha256;
use crate::policy::identity::crawler_name;
use crate::policy::named::named_enum;
use crate::policy::pacing::WaitCause;
use crate::policy::usage::{ContentUse, Intent, Notice, Purpose, Signal, SignalSource};
use crate::policy::verdict::{Reason, Verdict};
use crate::robots;
use crate::target::Target;

/// The id and the wait of a decision that only explains a URL. Neither is written.
const NO_ID: Id = Id(u64::MAX);
const NO_WAIT: Duration = Duration::MAX;

/// The one decision of a request, on record before the request leaves. The `verdict` record that
/// follows an `unjudged` decision has the same fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision<'a> {
    #[serde(skip_serializing_if = "is_no_id")]
    pub id: Id,
    /// The name of the `[[client]]`, if any are defined and one matched.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<Cow<'a, str>>,
    /// The client's address and port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<Cow<'a, str>>,
    /// The method and the URL are absent when the request could not be parsed that far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Cow<'a, str>>,
    /// The URL, with its secrets masked by [`redact`](crate::audit::redact).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<Cow<'a, str>>,
    /// A secret in `url` is masked.
    #[serde(default, skip_serializing_if = "is_false")]
    pub redacted: bool,
    /// The URL before masking. It is never logged: observers only use it to tell apart two URLs
    /// that differ in nothing but a masked value.
    #[serde(skip)]
    pub target: Option<&'a Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<Cow<'a, str>>,
    /// The id of the key that the gate signs the request with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signed_by: Option<Cow<'a, str>>,
    /// The request leaves on a connection with legacy TLS, and is therefore not signed.
    #[serde(default, skip_serializing_if = "is_false")]
    pub legacy_tls: bool,
    #[serde(default)]
    pub agents: Cow<'a, [String]>,
    pub matched_agent: Option<Cow<'a, str>>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    /// The request was let through under `mode = "observe"`, whatever its verdict and the pace.
    #[serde(default, skip_serializing_if = "is_false")]
    pub observed: bool,
    /// The pace and the budget that an observed request has skipped on its way to the site.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_keep: Option<Box<Terms>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub robots_sha256: Option<Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheUse>,
    /// Absent if the page cache had no part in the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page_cache: Option<PageCacheUse>,
    #[serde(rename = "waited_ms", default, with = "as_millis", skip_serializing_if = "is_no_wait")]
    pub waited: Duration,
    /// The cause of most of the wait.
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_use: Option<ContentUse>,
    /// Usage signals that apply to this URL and were known before the request.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub signals: Cow<'a, [Signal]>,
    /// The licences that robots.txt names.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub notices: Cow<'a, [Notice]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tdmrep_sha256: Option<Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ai_txt_sha256: Option<Sha256>,
    /// The opt-out files that could not be fetched, and counted as absent.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub unreachable: Cow<'a, [SignalSource]>,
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
    /// The number of the attempt, which is 2 for the first retry.
    pub attempt: u32,
    /// Why the attempt before this one failed.
    pub cause: Cow<'a, str>,
    /// The status with which the site told the attempt before this one that it came too fast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The request as it was evaluated again for this attempt, under the same id.
    #[serde(flatten)]
    pub decision: Decision<'a>,
}

/// The gate is holding a request. If the gate is then killed, this is the last that the log says of
/// it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held<'a> {
    pub id: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<Cow<'a, str>>,
    pub method: Cow<'a, str>,
    /// The URL, masked as in a [`Decision`].
    pub url: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub redacted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<Cow<'a, str>>,
    /// The time since the request arrived.
    #[serde(rename = "waited_ms", with = "as_millis")]
    pub waited: Duration,
    /// The site has answered "too fast" with this status, and the request waits for a retry.
    /// Without a status, the request has no decision yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
}

/// A retry that is on record did not leave after all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RetryCancelled<'a> {
    pub id: Id,
    pub attempt: u32,
    pub error: Cow<'a, str>,
}

named_enum! {
    /// How a request got its cache entry.
    pub enum CacheUse {
        Hit = "hit",
        Fetched = "fetched",
        Joined = "joined",
        /// An earlier answer is used, because the refetch failed or the gate is offline.
        Stale = "stale",
    }
}

named_enum! {
    /// What the page cache had for a request.
    pub enum PageCacheUse {
        /// A stored page answers the request, and nothing goes to the site.
        Hit = "hit",
        /// The site is asked whether a stored page still holds. The response says whether it did.
        Revalidated = "revalidated",
        Miss = "miss",
    }
}

impl Decision<'_> {
    /// An enforced decision with no other field set.
    #[cfg(test)]
    pub fn new(id: Id, verdict: Verdict, reason: Reason) -> Self {
        let fields =
            serde_json::json!({"id": id, "verdict": verdict, "reason": reason, "enforced": true});
        serde_json::from_value(fields).unwrap()
    }

    /// The decision without the id and the wait that only a real request has.
    pub fn without_request(self) -> Self {
        Self { id: NO_ID, waited: NO_WAIT, ..self }
    }

    pub fn intent(&self) -> Intent<'_> {
        Intent { purposes: &self.purposes, content_use: self.content_use }
    }

    /// Whether the request goes on to its site or to the page cache, so that a response follows.
    pub fn is_let_through(&self) -> bool {
        self.verdict.forwards(self.reason, self.enforced)
    }

    /// Whether the request goes to its site.
    pub fn is_forwarded(&self) -> bool {
        self.is_let_through() && !self.is_hit()
    }

    /// Whether the page cache answers the request, without the site.
    pub fn is_hit(&self) -> bool {
        self.page_cache == Some(PageCacheUse::Hit) && self.is_let_through()
    }

    pub fn is_refused(&self) -> bool {
        self.verdict == Verdict::Deny && self.enforced
    }

    /// Whether only a dry run lets the request through.
    pub fn is_reported(&self) -> bool {
        self.verdict == Verdict::Deny && !self.enforced
    }

    pub fn is_unjudged(&self) -> bool {
        self.reason == Reason::Unjudged
    }

    /// Whether the request opens a connection whose requests the gate does not see.
    pub fn is_tunnel(&self) -> bool {
        self.reason == Reason::Tunnel || self.method.as_deref() == Some("CONNECT")
    }

    /// The URL's origin, and its path and query as the client sent them.
    pub fn origin_and_path(&self) -> Option<(&str, &str)> {
        split_url(self.url.as_deref()?)
    }

    pub fn host(&self) -> Option<&str> {
        host_of(self.url.as_deref()?)
    }

    /// Notes that the request leaves on a connection with legacy TLS.
    pub fn set_legacy_tls(&mut self) {
        self.legacy_tls = true;
        self.signed_by = None;
    }

    /// The method and URL, as in `GET https://a.test/`, with `-` for a part that is unknown.
    pub fn request(&self) -> String {
        let [method, url] = [&self.method, &self.url].map(|part| part.as_deref().unwrap_or("-"));
        format!("{method} {url}")
    }

    /// The crawler's name as the site sees it, which is empty for a plain, unsigned browser.
    pub fn crawler(&self) -> Cow<'_, str> {
        let token = self.user_agent.as_deref().and_then(robots::product_token);
        crawler_name(token.unwrap_or_default(), self.signed_by.as_deref())
    }

    /// The matched agent as it is shown to people: `*` if no named group was obeyed.
    pub fn agent(&self) -> &str {
        self.matched_agent.as_deref().unwrap_or("*")
    }
}

/// The host of a logged URL or origin.
pub fn host_of(url: &str) -> Option<&str> {
    let (_, authority) = split_url(url)?.0.split_once("://")?;
    let with_port = authority.rsplit_once(':').filter(|(_, port)| !port.contains(']'));
    Some(with_port.map_or(authority, |(host, _)| host))
}

fn split_url(url: &str) -> Option<(&str, &str)> {
    let (_, rest) = url.split_once("://")?;
    let path = rest.find(['/', '?']).map_or("", |at| &rest[at..]);
    Some((&url[..url.len() - path.len()], path))
}

fn is_no_id(id: &Id) -> bool {
    *id == NO_ID
}

fn is_no_wait(waited: &Duration) -> bool {
    *waited == NO_WAIT
}
