//! Records as they are read back. Fields and events that this version does not know are ignored.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, de};

use crate::audit::link::VERSION;
use crate::audit::{CacheUse, Reason, Verdict, is_forwarded};
use crate::digest::Sha256;
use crate::policy::usage::{Purpose, Signal};

pub struct Record {
    pub seq: u64,
    pub time: Timestamp,
    pub prev: Sha256,
    /// The first record that a run wrote to a pipe or device, which begins a chain of its own.
    pub stream: bool,
    /// The release that wrote this record and those after it.
    pub version: Option<String>,
    pub event: Event,
}

pub enum Event {
    Decision(Box<Decision>),
    Response(Response),
    Start,
    Rotate(Rotate),
    Torn(Torn),
    Resume(Resume),
    Other,
}

#[derive(Deserialize)]
pub struct Decision {
    pub id: String,
    pub client: Option<String>,
    pub peer: Option<String>,
    pub method: Option<String>,
    pub url: Option<String>,
    #[serde(default)]
    pub redacted: bool,
    pub user_agent: Option<String>,
    #[serde(default)]
    pub agents: Vec<String>,
    pub matched_agent: Option<String>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    pub rule: Option<String>,
    pub rule_line: Option<u32>,
    pub robots_sha256: Option<Sha256>,
    pub cache: Option<CacheUse>,
    #[serde(default)]
    pub waited_ms: u64,
    pub crawl_delay_ms: Option<u64>,
    pub detail: Option<String>,
    #[serde(default)]
    pub purposes: Vec<Purpose>,
    #[serde(default)]
    pub signals: Vec<Signal>,
    pub tdmrep_sha256: Option<Sha256>,
    #[serde(default)]
    pub fleet_outage: bool,
    #[serde(default)]
    pub unpaced: bool,
}

#[derive(Deserialize)]
pub struct Response {
    pub id: String,
    pub status: Option<u16>,
    #[serde(default)]
    pub bytes: u64,
    #[serde(default)]
    pub duration_ms: u64,
    pub error: Option<String>,
    pub fault: Option<String>,
    #[serde(default)]
    pub signals: Vec<Signal>,
    #[serde(default)]
    pub reserved: bool,
    #[serde(default)]
    pub withheld: bool,
}

#[derive(Deserialize)]
pub struct Rotate {
    pub first_seq: u64,
}

#[derive(Deserialize)]
pub struct Torn {
    pub lines: u64,
    pub after: Sha256,
}

#[derive(Deserialize)]
pub struct Resume {
    pub unrecorded: u64,
}

impl Record {
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Envelope<'a> {
            v: u32,
            seq: u64,
            time: Timestamp,
            #[serde(borrow)]
            event: Cow<'a, str>,
            prev: Sha256,
            #[serde(default)]
            stream: bool,
            version: Option<String>,
        }
        let line = str::from_utf8(line).map_err(de::Error::custom)?;
        let Envelope { v, seq, time, event, prev, stream, version } = serde_json::from_str(line)?;
        if v != VERSION {
            return Err(de::Error::custom(format_args!("format {v} needs a later crawlgate")));
        }
        let event = match &*event {
            "decision" => Event::Decision(serde_json::from_str(line)?),
            "response" => Event::Response(serde_json::from_str(line)?),
            "start" => Event::Start,
            "rotate" => Event::Rotate(serde_json::from_str(line)?),
            "torn" => Event::Torn(serde_json::from_str(line)?),
            "resume" => Event::Resume(serde_json::from_str(line)?),
            _ => Event::Other,
        };
        Ok(Self { seq, time, prev, stream, version, event })
    }
}

impl Decision {
    pub fn is_forwarded(&self) -> bool {
        is_forwarded(self.verdict, self.reason, self.enforced)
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

    /// The matched agent as people see it.
    pub fn agent(&self) -> &str {
        self.matched_agent.as_deref().unwrap_or("*")
    }
}
