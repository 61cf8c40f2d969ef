//! Each host's last request and back-off, so that a restart grants no free request.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result};
use serde::{Deserialize, Serialize};

use super::sql::Json;

/// A site chooses how many agents it names. The ones that sent last are kept.
const MAX_AGENTS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PaceRow {
    /// The host, domain, address or named group that is paced as one.
    pub group: String,
    pub last_send: Option<Timestamp>,
    /// The last send of each matched agent.
    pub agents: Vec<(String, Timestamp)>,
    /// Named as in schema 1.
    #[serde(rename = "rest_until")]
    pub backoff_until: Option<Timestamp>,
    /// When the row stops mattering.
    pub until: Timestamp,
    /// When it was written. Rows of 0.1.0 lack this field and those below.
    pub saved: Option<Timestamp>,
    /// The last back-off that the gate chose itself, which the next one doubles.
    pub pause: Option<Duration>,
    /// The status and URL that started the back-off.
    pub backoff_cause: Option<(Option<u16>, String)>,
    pub backoff_began: Option<Timestamp>,
    /// When the operator last ended the back-off.
    pub resumed: Option<Timestamp>,
    pub bandwidth_until: Option<Timestamp>,
    /// Origin, matched agent, and the Crawl-delay that the origin asks of it.
    #[serde(default)]
    pub crawl_delays: Vec<(String, String, Duration)>,
}

/// Other gates write the same row, so of each time the later one wins. A row from the future was
/// written before the clock was set back, and is replaced.
pub fn save(db: &Connection, row: &PaceRow) -> Result<()> {
    let now = Timestamp::now();
    let stored: Option<Json<PaceRow>> = db
        .prepare_cached("SELECT pace FROM paces WHERE name = ?1")?
        .query_row([&row.group], |row| row.get(0))
        .optional()?;
    let stored = stored.map(|Json(stored)| stored).filter(|stored| stored.written() <= Some(now));
    let row = row.clone().merge(stored.unwrap_or_default());
    db.prepare_cached(
        "INSERT INTO paces (name, until, pace) VALUES (?1, ?2, ?3)
         ON CONFLICT (name) DO UPDATE SET until = ?2, pace = ?3",
    )?
    .execute((&row.group, row.until.as_microsecond(), Json(&row)))?;
    Ok(())
}

pub fn current(db: &Connection, now: Timestamp) -> Result<Vec<PaceRow>> {
    db.prepare("SELECT pace FROM paces WHERE until > ?1")?
        .query_map([now.as_microsecond()], |row| row.get(0).map(|Json(pace)| pace))?
        .collect()
}

impl PaceRow {
    /// When the row was written, as far as it shows.
    pub fn written(&self) -> Option<Timestamp> {
        self.saved.or(self.last_send)
    }

    fn merge(mut self, stored: Self) -> Self {
        let is_ended = self.resumed > stored.resumed && stored.backoff_began <= self.resumed;
        if stored.backoff_until > self.backoff_until && !is_ended {
            (self.backoff_until, self.backoff_cause) = (stored.backoff_until, stored.backoff_cause);
            self.backoff_began = stored.backoff_began;
        }
        self.last_send = self.last_send.max(stored.last_send);
        self.bandwidth_until = self.bandwidth_until.max(stored.bandwidth_until);
        self.until = self.until.max(stored.until);
        self.agents.extend(stored.agents);
        self.agents.sort_by_key(|&(_, sent)| Reverse(sent));
        let mut seen = HashSet::new();
        self.agents.retain(|(agent, _)| seen.len() < MAX_AGENTS && seen.insert(agent.clone()));
        self
    }
}
