//! An origin's entry as JSON, as a row of the table, and field by field.

use std::io::{self, Write};

use jiff::Timestamp;
use serde::Serialize;

use crate::digest::Sha256;
use crate::robots::Robots;
use crate::store::Listing;
use crate::text::printable;

/// One origin's line of the manifest.
#[derive(Serialize)]
pub struct ManifestEntry<'a> {
    origin: String,
    outcome: &'static str,
    /// The latest fetch failed, and the answer is an earlier one.
    stale: bool,
    status: Option<u16>,
    error: Option<&'a str>,
    fetched: Timestamp,
    confirmed: Option<Timestamp>,
    expires: Timestamp,
    etag: Option<&'a str>,
    last_modified: Option<&'a str>,
    robots_sha256: Option<Sha256>,
    sitemaps: Vec<&'a str>,
    asked: Vec<AgentMatch<'a>>,
}

#[derive(Serialize)]
struct AgentMatch<'a> {
    agents: &'a [String],
    matched_agent: &'a str,
}

impl<'a> ManifestEntry<'a> {
    pub fn new(Listing { origin, record, agents }: &'a Listing, robots: &'a Robots) -> Self {
        let (answer, version) = (record.answer.as_ref(), record.version());
        let asked = |agents: &'a Vec<String>| {
            let matched = robots.check(agents, "/").matched_agent();
            AgentMatch { agents, matched_agent: matched.unwrap_or("*") }
        };
        Self {
            origin: origin.to_string(),
            outcome: match (answer, version) {
                (_, Some(_)) => "rules",
                (Some(_), None) => "missing",
                (None, None) => "unreachable",
            },
            stale: record.is_stale(),
            status: answer.map(|answer| answer.status),
            error: record.failure.as_ref().map(|failure| &*failure.cause),
            fetched: record.fetched,
            confirmed: answer.map(|answer| answer.confirmed),
            expires: record.expires,
            etag: version.and_then(|version| version.etag.as_deref()),
            last_modified: version.and_then(|version| version.last_modified.as_deref()),
            robots_sha256: version.map(|version| version.sha256),
            sitemaps: robots.sitemaps().collect(),
            asked: agents.iter().map(asked).collect(),
        }
    }

    pub fn write_heading(out: &mut impl Write) -> io::Result<()> {
        write_cells(out, ["OUTCOME", "FETCHED", "EXPIRES", "ORIGIN", "MATCHED"])
    }

    pub fn write_row(&self, out: &mut impl Write) -> io::Result<()> {
        let mut matched: Vec<_> = self.asked.iter().map(|asked| asked.matched_agent).collect();
        matched.sort_unstable();
        matched.dedup();
        let outcome = if self.stale { "stale" } else { self.outcome };
        let (fetched, expires) = (time(self.fetched), time(self.expires));
        write_cells(out, [outcome, &fetched, &expires, &self.origin, &matched.join(",")])
    }

    pub fn write_fields(&self, out: &mut impl Write) -> io::Result<()> {
        let mut field = |name: &str, value: Option<&str>| match value {
            Some(value) => writeln!(out, "{name:<14} {}", printable(value)),
            None => Ok(()),
        };
        field("origin", Some(&self.origin))?;
        field("outcome", Some(self.outcome))?;
        field("status", self.status.map(|status| status.to_string()).as_deref())?;
        field("stale since", self.confirmed.filter(|_| self.stale).map(time).as_deref())?;
        field("error", self.error)?;
        field("fetched", Some(&time(self.fetched)))?;
        field("expires", Some(&time(self.expires)))?;
        field("etag", self.etag)?;
        field("last-modified", self.last_modified)?;
        field("sha256", self.robots_sha256.map(|sha256| sha256.to_string()).as_deref())?;
        for sitemap in &self.sitemaps {
            field("sitemap", Some(sitemap))?;
        }
        for AgentMatch { agents, matched_agent } in &self.asked {
            let agents = if agents.is_empty() { "no agent".into() } else { agents.join(", ") };
            field("asked by", Some(&format!("{agents} (matched {matched_agent})")))?;
        }
        Ok(())
    }
}

/// Writes a row. The widths are fixed, so that a row can be printed before the next is read.
fn write_cells(out: &mut impl Write, cells: [&str; 5]) -> io::Result<()> {
    let [outcome, fetched, expires, origin, matched] = cells;
    let row = format!("{outcome:<11}  {fetched:<20}  {expires:<20}  {origin:<32}  {matched}");
    writeln!(out, "{}", printable(row.trim_end()))
}

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}
