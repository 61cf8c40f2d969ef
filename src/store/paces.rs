//! Each host's pace, so that a restart grants no free request. The store holds a pace as named
//! fields, whose meaning is `pacing/ledger/fields.rs`.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, Result};
use serde::{Deserialize, Serialize};

use super::sql::Json;
use crate::policy::domain::without_www;

/// How many rows of each table [`backoffs`] reads, so that a start is quick however many there are.
const MAX_BACKOFFS: u32 = 2048;
/// How many names [`names_after`] reads at once, so that other reads are served in between.
const NAMES_PER_STEP: u32 = 256;

/// Schema 1 has a pace of its own for a host's `www.` name, whose fields get this prefix.
pub const WWW_FIELDS: &str = "www:";

pub type PaceFields = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct PaceRow {
    pub fields: PaceFields,
    /// When the row stops mattering.
    pub until: Timestamp,
    pub backoff_until: Option<Timestamp>,
}

/// A change to one host's row, which is worked out inside the transaction that writes it.
pub trait PaceUpdate: Send + 'static {
    /// The host, domain, address or named group that is paced as one.
    fn row_name(&self) -> String;
    /// The row that replaces the fields `found`. `None` leaves the row as it is.
    fn apply(&self, found: &PaceFields) -> Option<PaceRow>;
}

/// A pace as schema 1 has it. These are converted when they are read, since converting a million at
/// once would hold up the first start.
#[derive(Deserialize)]
struct Schema1Pace {
    last_send: Option<Timestamp>,
    agents: Vec<(String, Timestamp)>,
    rest_until: Option<Timestamp>,
    until: Timestamp,
    saved: Option<Timestamp>,
    pause: Option<Duration>,
    backoff_cause: Option<(Option<u16>, String)>,
    backoff_began: Option<Timestamp>,
    resumed: Option<Timestamp>,
    bandwidth_until: Option<Timestamp>,
    #[serde(default)]
    crawl_delays: Vec<(String, String, Duration)>,
}

/// A host that the store does not know has no fields.
pub fn get(db: &Connection, name: &str) -> Result<PaceFields> {
    db.prepare_cached(
        "SELECT (SELECT fields FROM hosts WHERE name = ?1),
                (SELECT pace FROM paces WHERE name = ?1),
                (SELECT counters FROM counters WHERE name = ?1),
                (SELECT pace FROM paces WHERE name = 'www.' || ?1),
                (SELECT counters FROM counters WHERE name = 'www.' || ?1)",
    )?
    .query_row([name], |row| {
        if let Some(Json(fields)) = row.get(0)? {
            return Ok(fields);
        }
        let mut fields = PaceFields::new();
        for (column, prefix) in [(1, ""), (3, WWW_FIELDS)] {
            let pace: Option<Json<Schema1Pace>> = row.get(column)?;
            let counters: Option<String> = row.get(column + 1)?;
            let pace = pace.into_iter().flat_map(|Json(pace)| pace.into_fields());
            let found = pace.chain(counters.map(|json| ("counters".into(), json)));
            fields.extend(found.map(|(name, value)| ([prefix, &name].concat(), value)));
        }
        Ok(fields)
    })
}

/// When the fields were written. This is the only one of them that the store itself reads.
pub fn written(fields: &PaceFields) -> Option<Timestamp> {
    Timestamp::from_microsecond(fields.get("at")?.parse().ok()?).ok()
}

/// Writes `row` in place of the fields `found`.
pub fn put(db: &Connection, name: &str, row: &PaceRow, found: &PaceFields) -> Result<()> {
    let PaceRow { fields, until, backoff_until } = row;
    if !found.is_empty() {
        db.prepare_cached("DELETE FROM paces WHERE name IN (?1, 'www.' || ?1)")?.execute([name])?;
        db.prepare_cached("DELETE FROM counters WHERE name IN (?1, 'www.' || ?1)")?
            .execute([name])?;
    }
    let backoff_until = backoff_until.map(Timestamp::as_microsecond);
    db.prepare_cached(
        "INSERT INTO hosts (name, until, backoff_until, fields) VALUES (?1, ?2, ?3, ?4)
         ON CONFLICT (name) DO UPDATE SET until = ?2, backoff_until = ?3, fields = ?4",
    )?
    .execute((name, until.as_microsecond(), backoff_until, Json(fields)))
    .map(drop)
}

/// The names and fields of the hosts whose back-offs end last.
pub fn backoffs(db: &Connection, now: Timestamp) -> Result<Vec<(String, PaceFields)>> {
    db.prepare(
        "SELECT name FROM (SELECT name FROM hosts WHERE backoff_until > ?1
                           ORDER BY backoff_until DESC LIMIT ?2)
         UNION
         SELECT name FROM (SELECT * FROM paces ORDER BY id DESC LIMIT ?2)
         WHERE until > ?1 AND pace LIKE '%\"rest_until\":\"%'",
    )?
    .query_map((now.as_microsecond(), MAX_BACKOFFS), |row| {
        let name: String = row.get(0)?;
        let name = name.parse().map_or(name, |host| without_www(&host).to_string());
        get(db, &name).map(|fields| (name, fields))
    })?
    .collect()
}

/// The next names, in order, of the hosts that may have counters.
pub fn names_after(db: &Connection, name: &str) -> Result<Vec<String>> {
    db.prepare_cached(
        "SELECT name FROM hosts WHERE name > ?1 UNION SELECT name FROM counters WHERE name > ?1
         ORDER BY name LIMIT ?2",
    )?
    .query_map((name, NAMES_PER_STEP), |row| row.get(0))?
    .collect()
}

impl Schema1Pace {
    fn into_fields(self) -> PaceFields {
        let time = |at: Timestamp| at.as_microsecond().to_string();
        let cause = self.rest_until.zip(self.backoff_cause).map(|(rest, (status, url))| {
            format!("{} {} {url}", time(rest), status.map_or("-".into(), |it| it.to_string()))
        });
        let fixed = [
            ("at", self.saved.map(time)),
            ("last", self.last_send.map(time)),
            ("rest", self.rest_until.map(time)),
            ("pause", self.pause.map(|pause| pause.as_micros().to_string())),
            ("cause", cause),
            ("began", self.backoff_began.map(time)),
            ("bandwidth", self.bandwidth_until.map(time)),
            ("expires", Some(time(self.until))),
            ("resumed", self.resumed.map(|at| at.to_string())),
        ];
        let fixed = fixed.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        let sends =
            self.agents.into_iter().map(|(agent, sent)| (format!("last:{agent}"), time(sent)));
        let delays = self.crawl_delays.into_iter().map(|(origin, agent, delay)| {
            (format!("delay:{origin} {agent}"), delay.as_micros().to_string())
        });
        fixed.chain(sends).chain(delays).collect()
    }
}
