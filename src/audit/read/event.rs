//! Records as they are read back. Fields and events that this version does not know are ignored.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};

use super::filter::Filter;
use crate::audit::link::VERSION;
use crate::audit::record::{
    Decision, Held, OwnRequest, Response, Resume, Retry, RetryCancelled, Rotate, Torn, host_of,
};
use crate::digest::Sha256;
use crate::policy::entry::Resource;

/// The fields that a [`LogRecord`] reads from any line, whatever its event.
const ENVELOPE: [&str; 8] =
    ["v", "seq", "time", "event", "prev", "stream", "version", "boot_sha256"];

pub struct LogRecord {
    pub seq: u64,
    pub time: Timestamp,
    pub prev: Sha256,
    /// The first record that a run wrote to a pipe or device, which begins a chain of its own.
    pub stream: bool,
    /// The release that wrote this record and those after it.
    pub version: Option<String>,
    /// The boot of the machine that wrote this record and those after it.
    pub boot_sha256: Option<Sha256>,
    pub event: Event,
}

pub enum Event {
    Decision(Box<Decision<'static>>),
    /// The verdict on a request whose decision was `unjudged`.
    Verdict(Box<Decision<'static>>),
    Held(Held<'static>),
    Retry(Box<Retry<'static>>),
    RetryCancelled(RetryCancelled<'static>),
    Response(Response<'static>),
    /// The requests of a `robots`, `tdmrep`, `ai_txt` or `aia` record.
    OwnFetch(Vec<OwnRequest>),
    Start,
    Rotate(Rotate<'static>),
    Torn(Torn),
    Resume(Resume),
    Other,
}

impl LogRecord {
    /// The gate's own requests to the hosts and in the period of `filter`, each after its host.
    pub fn own_requests(&self, filter: &Filter) -> impl Iterator<Item = (&str, &OwnRequest)> {
        let requests = match &self.event {
            Event::OwnFetch(requests) if filter.covers(self.time) => &requests[..],
            _ => &[],
        };
        let with_host = requests.iter().filter_map(|it| Some((host_of(&it.url)?, it)));
        with_host.filter(|(host, _)| filter.covers_host(host))
    }

    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        let line = str::from_utf8(line).map_err(de::Error::custom)?;
        Self::parse_common(line).or_else(|_| Self::parse_any(line))
    }

    /// Parses in one pass the decisions, holds and responses that begin as the gate writes them,
    /// which are nearly all lines. Where this succeeds, [`Self::parse_any`] gives the same record.
    fn parse_common(line: &str) -> serde_json::Result<Self> {
        let mut input = serde_json::Deserializer::from_str(line);
        let record = input.deserialize_map(CommonRecord)?;
        input.end().map(|()| record)
    }

    /// Fields may come in any order, so a first pass finds the event.
    fn parse_any(line: &str) -> serde_json::Result<Self> {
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
            boot_sha256: Option<Sha256>,
        }
        let Envelope { v, seq, time, event, prev, stream, version, boot_sha256 } =
            serde_json::from_str(line)?;
        if v != VERSION {
            return Err(de::Error::custom(format_args!(
                "it has format {v}, which only a newer crawlgate can read"
            )));
        }
        let event = match &*event {
            "decision" => Event::Decision(serde_json::from_str(line)?),
            "verdict" => Event::Verdict(serde_json::from_str(line)?),
            "held" => Event::Held(serde_json::from_str(line)?),
            "retry" => Event::Retry(serde_json::from_str(line)?),
            "retry_cancelled" => Event::RetryCancelled(serde_json::from_str(line)?),
            "response" => Event::Response(serde_json::from_str(line)?),
            "robots" => Event::OwnFetch(own_requests(line, Resource::Robots)?),
            "tdmrep" => Event::OwnFetch(own_requests(line, Resource::Tdmrep)?),
            "ai_txt" => Event::OwnFetch(own_requests(line, Resource::AiTxt)?),
            "aia" => Event::OwnFetch(vec![serde_json::from_str(line)?]),
            "start" => Event::Start,
            "rotate" => Event::Rotate(serde_json::from_str(line)?),
            "torn" => Event::Torn(serde_json::from_str(line)?),
            "resume" => Event::Resume(serde_json::from_str(line)?),
            _ => Event::Other,
        };
        Ok(Self { seq, time, prev, stream, version, boot_sha256, event })
    }
}

/// The requests of a `robots`, `tdmrep` or `ai_txt` record. One that lists none stands for one.
fn own_requests(line: &str, resource: Resource) -> serde_json::Result<Vec<OwnRequest>> {
    #[derive(Deserialize)]
    struct Fetched {
        origin: String,
        status: Option<u16>,
        #[serde(default)]
        legacy_tls: bool,
        requests: Option<Vec<OwnRequest>>,
    }
    let Fetched { origin, status, legacy_tls, requests } = serde_json::from_str(line)?;
    let url = origin + resource.path();
    Ok(requests.unwrap_or_else(|| vec![OwnRequest { url, status, legacy_tls }]))
}

struct CommonRecord;

impl<'de> Visitor<'de> for CommonRecord {
    type Value = LogRecord;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a decision, a hold or a response")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<LogRecord, A::Error> {
        let mut fields = Fields { map, prev: None };
        let (v, seq, time) = (fields.take("v")?, fields.take("seq")?, fields.take("time")?);
        let name = fields.take("event")?;
        let rest = MapAccessDeserializer::new(&mut fields);
        let event = match (v, name) {
            (VERSION, "decision") => Event::Decision(Deserialize::deserialize(rest)?),
            (VERSION, "held") => Event::Held(Deserialize::deserialize(rest)?),
            (VERSION, "response") => Event::Response(Deserialize::deserialize(rest)?),
            _ => return Err(de::Error::unknown_variant(name, &[])),
        };
        let prev = fields.prev.ok_or_else(|| de::Error::missing_field("prev"))?;
        Ok(LogRecord { seq, time, prev, stream: false, version: None, boot_sha256: None, event })
    }
}

/// Passes a line's remaining fields on to its event, except `prev`, which is kept here.
struct Fields<A> {
    map: A,
    prev: Option<Sha256>,
}

impl<'de, A: MapAccess<'de>> Fields<A> {
    /// The value of the next field, which must be `key`.
    fn take<T: Deserialize<'de>>(&mut self, key: &'static str) -> Result<T, A::Error> {
        match self.map.next_key()? == Some(key) {
            true => self.map.next_value(),
            false => Err(de::Error::missing_field(key)),
        }
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        match self.map.next_key()? {
            Some("prev") if self.prev.is_none() => {
                self.prev = Some(self.map.next_value()?);
                self.next_key_seed(seed)
            }
            Some(key) if ENVELOPE.contains(&key) => Err(de::Error::unknown_field(key, &[])),
            key => key.map(|key| seed.deserialize(BorrowedStrDeserializer::new(key))).transpose(),
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::Id;
    use crate::audit::testing::{TestLog, allow, response};

    /// A decision and a response, as the gate writes them.
    fn written() -> Vec<String> {
        let fixture = TestLog::new();
        let log = fixture.open();
        allow(&log, "http://a.test/").unwrap();
        log.response(&response(Id(1)));
        drop(log);
        let lines = Vec::from_iter(fixture.text().lines().map(String::from));
        assert_eq!(lines.len(), 2);
        lines
    }

    fn shown(parsed: serde_json::Result<LogRecord>) -> Result<String, String> {
        let LogRecord { seq, time, prev, stream, version, boot_sha256, event } =
            parsed.map_err(|error| error.to_string())?;
        let event = match event {
            Event::Decision(decision) => format!("{decision:?}"),
            Event::Response(response) => format!("{response:?}"),
            _ => String::new(),
        };
        Ok(format!("{seq} {time} {prev} {stream} {version:?} {boot_sha256:?} {event}"))
    }

    #[test]
    fn the_gates_decisions_and_responses_take_one_pass() {
        for line in written() {
            assert_eq!(
                shown(LogRecord::parse_common(&line)).unwrap(),
                shown(LogRecord::parse_any(&line)).unwrap()
            );
        }
    }

    #[test]
    fn one_pass_changes_no_record_and_no_error() {
        let prev = format!(r#""prev":"{}""#, Sha256::default());
        let boot = format!(r#""boot_sha256":"{}""#, Sha256::default());
        let added = [
            r#""v":1"#,
            r#""seq":9"#,
            r#""s\u0065q":9"#,
            r#""time":"2026-01-01T00:00:00Z""#,
            r#""event":"start""#,
            r#""stream":true"#,
            r#""emptied":true"#,
            r#""version":"9""#,
            r#""later":{"seq":9}"#,
            &prev,
            &boot,
        ];
        for line in written() {
            let with = |field| line.replacen(r#""id":"#, &format!(r#"{field},"id":"#), 1);
            let changed =
                [(r#""v":1"#, r#""v":2"#), ("prev", "next"), ("}", "}}"), ("{", r#"{"a":1,"#)];
            let changed = changed.map(|(from, to)| line.replace(from, to));
            for line in added.map(with).into_iter().chain(changed) {
                assert_eq!(
                    shown(LogRecord::parse(line.as_bytes())),
                    shown(LogRecord::parse_any(&line)),
                    "{line}"
                );
            }
        }
    }
}
