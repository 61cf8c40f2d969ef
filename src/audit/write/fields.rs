//! The fields of each event as JSON, less those that the chain adds.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::Serialize;

use crate::audit::link::{MASK, RELEASE};
use crate::audit::{Decision, Fetch, Lifecycle, Response};
use crate::digest::Sha256;
use crate::policy::entry::Resource;
use crate::target::Target;

/// A thread keeps no more than this between records.
const KEPT_BUFFER: usize = 16 << 10;

/// Lends this thread's empty buffer.
pub fn with_buffer<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A drop guard may log while its thread is ending, when the buffer is already gone.
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    let result = work(&mut buffer);
    buffer.clear();
    buffer.shrink_to(KEPT_BUFFER);
    let _ = BUFFER.try_with(|slot| slot.set(buffer));
    result
}

/// A URL as the log spells it.
pub fn redacted(target: &Target, redact_query: &[String]) -> String {
    Url { target, redact_query, redacted: &Cell::new(false) }.to_string()
}

pub fn decision(body: &mut Vec<u8>, decision: &Decision, redact_query: &[String]) {
    let redacted = Cell::new(false);
    let url = decision.url.map(|target| Url { target, redact_query, redacted: &redacted });
    Fields::of("decision", body)
        .hex("id", Some(decision.id.hex()))
        .some("client", decision.client)
        .put("peer", decision.peer)
        .some("method", decision.method)
        .some("url", url)
        .flag("redacted", redacted.get())
        .some("user_agent", decision.user_agent)
        .put("agents", decision.agents)
        .put("matched_agent", decision.matched_agent)
        .put("verdict", decision.verdict)
        .put("reason", decision.reason)
        .put("enforced", decision.enforced)
        .some("rule", decision.rule)
        .some("rule_line", decision.rule_line)
        .hex("robots_sha256", decision.robots_sha256.map(Sha256::hex))
        .some("cache", decision.cache)
        .put("waited_ms", millis(decision.waited))
        .some("crawl_delay_ms", decision.crawl_delay.map(millis))
        .some("detail", decision.detail)
        .list("purposes", decision.purposes)
        .list("signals", decision.signals)
        .hex("tdmrep_sha256", decision.tdmrep_sha256.map(Sha256::hex))
        .flag("fleet_outage", decision.fleet_outage)
        .flag("unpaced", decision.unpaced);
}

pub fn response(body: &mut Vec<u8>, response: &Response) {
    Fields::of("response", body)
        .hex("id", Some(response.id.hex()))
        .some("status", response.status)
        .put("bytes", response.bytes)
        .put("duration_ms", millis(response.duration))
        .some("error", response.error)
        .some("fault", response.fault)
        .list("signals", response.signals)
        .flag("reserved", response.reserved)
        .flag("withheld", response.withheld);
}

pub fn fetch(body: &mut Vec<u8>, fetch: &Fetch) {
    let (event, sha256) = match fetch.resource {
        Resource::Robots => ("robots", "robots_sha256"),
        Resource::Tdmrep => ("tdmrep", "tdmrep_sha256"),
    };
    Fields::of(event, body)
        .put("origin", format_args!("{}", fetch.origin))
        .put("outcome", fetch.outcome)
        .some("status", fetch.status)
        .some(sha256, fetch.sha256)
        .some("error", fetch.error);
}

pub fn lifecycle(event: Lifecycle, config_sha256: &Sha256) -> Vec<u8> {
    let mut body = Vec::new();
    Fields::of(event.as_str(), &mut body)
        .put("version", RELEASE)
        .put("config_sha256", config_sha256);
    body
}

/// The file begins with record `first_seq` on purpose: no line was cut from its top.
pub fn rotate(first_seq: u64) -> Vec<u8> {
    let mut body = Vec::new();
    Fields::of("rotate", &mut body).put("version", RELEASE).put("first_seq", first_seq);
    body
}

/// The `lines` above were torn by a crash, and `after` is the hash of the record before them.
pub fn torn(lines: u64, after: &Sha256) -> Vec<u8> {
    let mut body = Vec::new();
    Fields::of("torn", &mut body).put("lines", lines).put("after", after);
    body
}

/// The log can be written again, and `unrecorded` records were lost while it could not.
pub fn resume(unrecorded: u64) -> Vec<u8> {
    let mut body = Vec::new();
    Fields::of("resume", &mut body).put("unrecorded", unrecorded);
    body
}

/// Appends `,"key":value` pairs.
struct Fields<'a>(&'a mut Vec<u8>);

impl<'a> Fields<'a> {
    fn of(event: &str, body: &'a mut Vec<u8>) -> Self {
        Self(body).put("event", event)
    }

    fn key(&mut self, key: &str) {
        self.0.extend_from_slice(b",\"");
        self.0.extend_from_slice(key.as_bytes());
        self.0.extend_from_slice(b"\":");
    }

    fn put(mut self, key: &str, value: impl Serialize) -> Self {
        self.key(key);
        serde_json::to_writer(&mut *self.0, &value).expect("plain values serialize into memory");
        self
    }

    /// Hex digits need no escaping.
    fn hex<const N: usize>(mut self, key: &str, digits: Option<[u8; N]>) -> Self {
        if let Some(digits) = digits {
            self.key(key);
            self.0.push(b'"');
            self.0.extend_from_slice(&digits);
            self.0.push(b'"');
        }
        self
    }

    fn some(self, key: &str, value: Option<impl Serialize>) -> Self {
        match value {
            Some(value) => self.put(key, value),
            None => self,
        }
    }

    fn list(self, key: &str, values: &[impl Serialize]) -> Self {
        self.some(key, (!values.is_empty()).then_some(values))
    }

    fn flag(self, key: &str, is_set: bool) -> Self {
        self.some(key, is_set.then_some(true))
    }
}

/// A URL that masks secret query values as it is written, and notes whether it did.
struct Url<'a> {
    target: &'a Target,
    redact_query: &'a [String],
    redacted: &'a Cell<bool>,
}

impl Url<'_> {
    /// Where the first secret value in `part` starts. Some servers also split a query at `;`,
    /// while to others that is part of the value, so the mask runs on to the next `&`.
    fn secret_at(&self, part: &str) -> Option<usize> {
        let mut start = 0;
        for pair in part.split(';') {
            match pair.split_once('=') {
                Some((name, _)) if self.is_secret(name) => return Some(start + name.len() + 1),
                _ => start += pair.len() + 1,
            }
        }
        None
    }

    fn is_secret(&self, name: &str) -> bool {
        let fold = |byte: u8| byte.to_ascii_lowercase();
        let mut secrets = self.redact_query.iter();
        match name.contains('%') {
            true => secrets.any(|s| percent_decode_str(name).map(fold).eq(s.bytes().map(fold))),
            false => secrets.any(|secret| name.eq_ignore_ascii_case(secret)),
        }
    }
}

impl fmt::Display for Url<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(query) = self.target.path.query() else { return self.target.fmt(f) };
        write!(f, "{}{}", self.target.origin, self.target.path.path())?;
        for (index, part) in query.split('&').enumerate() {
            f.write_str(if index == 0 { "?" } else { "&" })?;
            match self.secret_at(part).filter(|&at| at < part.len()) {
                Some(at) => {
                    self.redacted.set(true);
                    write!(f, "{}{MASK}", &part[..at])?;
                }
                None => f.write_str(part)?,
            }
        }
        Ok(())
    }
}

impl Serialize for Url<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
