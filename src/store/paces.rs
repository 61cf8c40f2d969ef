//! Each host's last request and back-off, so that a restart grants no free request.

use std::cmp::Reverse;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result};
use serde::{Deserialize, Serialize};

use super::sql::Json;

/// A site chooses how many agents it names. The ones that sent last are kept.
const MAX_AGENTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PaceRow {
    /// The host, domain or address that is paced as one.
    pub group: String,
    pub last_send: Option<Timestamp>,
    /// The last send of each matched agent.
    pub agents: Vec<(String, Timestamp)>,
    /// Named as in schema 1.
    #[serde(rename = "rest_until")]
    pub backoff_until: Option<Timestamp>,
    /// When the row stops mattering.
    pub until: Timestamp,
}

/// Other gates write the same row, so of each time the later one wins.
pub fn save(db: &Connection, row: &PaceRow) -> Result<()> {
    let stored: Option<Json<PaceRow>> = db
        .prepare_cached("SELECT pace FROM paces WHERE name = ?1")?
        .query_row([&row.group], |row| row.get(0))
        .optional()?;
    let merged = stored.map(|Json(stored)| stored.merge(row));
    let row = merged.as_ref().unwrap_or(row);
    db.prepare_cached(
        "INSERT INTO paces (name, until, pace) VALUES (?1, ?2, ?3)
         ON CONFLICT (name) DO UPDATE SET until = ?2, pace = ?3",
    )?
    .execute((&row.group, row.until.as_microsecond(), Json(row)))?;
    Ok(())
}

pub fn current(db: &Connection, now: Timestamp) -> Result<Vec<PaceRow>> {
    db.prepare("SELECT pace FROM paces WHERE until > ?1")?
        .query_map([now.as_microsecond()], |row| row.get(0).map(|Json(pace)| pace))?
        .collect()
}

impl PaceRow {
    fn merge(mut self, other: &Self) -> Self {
        self.last_send = self.last_send.max(other.last_send);
        self.backoff_until = self.backoff_until.max(other.backoff_until);
        self.until = self.until.max(other.until);
        for (agent, sent) in &other.agents {
            match self.agents.iter_mut().find(|(known, _)| known == agent) {
                Some((_, last)) => *last = (*last).max(*sent),
                None => self.agents.push((agent.clone(), *sent)),
            }
        }
        self.agents.sort_by_key(|&(_, sent)| Reverse(sent));
        self.agents.truncate(MAX_AGENTS);
        self
    }
}
