//! Records as they are read back. Fields and events that this version does not know are ignored.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, de};

use crate::audit::link::VERSION;
use crate::audit::record::{Decision, Response, Resume, Retry, RetryCancelled, Rotate, Torn};
use crate::digest::Sha256;
use crate::policy::entry::Resource;

pub struct LogRecord {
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
    Decision(Box<Decision<'static>>),
    Retry(Box<Retry<'static>>),
    RetryCancelled(RetryCancelled<'static>),
    Response(Response<'static>),
    OwnFetch(OwnFetch),
    Start,
    Rotate(Rotate<'static>),
    Torn(Torn),
    Resume(Resume),
    Other,
}

/// A `robots`, `tdmrep`, `ai_txt` or `aia` record.
#[derive(Deserialize)]
pub struct OwnFetch {
    /// The URL that was asked for, before any redirect.
    pub url: String,
    /// The status of the last response.
    pub status: Option<u16>,
}

impl LogRecord {
    /// Fields may come in any order, so a first pass over the line finds the event.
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
            "retry" => Event::Retry(serde_json::from_str(line)?),
            "retry_cancelled" => Event::RetryCancelled(serde_json::from_str(line)?),
            "response" => Event::Response(serde_json::from_str(line)?),
            "robots" => Event::OwnFetch(OwnFetch::parse(line, Resource::Robots)?),
            "tdmrep" => Event::OwnFetch(OwnFetch::parse(line, Resource::Tdmrep)?),
            "ai_txt" => Event::OwnFetch(OwnFetch::parse(line, Resource::AiTxt)?),
            "aia" => Event::OwnFetch(serde_json::from_str(line)?),
            "start" => Event::Start,
            "rotate" => Event::Rotate(serde_json::from_str(line)?),
            "torn" => Event::Torn(serde_json::from_str(line)?),
            "resume" => Event::Resume(serde_json::from_str(line)?),
            _ => Event::Other,
        };
        Ok(Self { seq, time, prev, stream, version, event })
    }
}

impl OwnFetch {
    fn parse(line: &str, resource: Resource) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Fetched {
            origin: String,
            status: Option<u16>,
        }
        let Fetched { origin, status } = serde_json::from_str(line)?;
        Ok(Self { url: origin + resource.path(), status })
    }
}
