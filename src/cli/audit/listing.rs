//! The requests that a report lists one by one.

use std::collections::VecDeque;
use std::io::Write;
use std::path::Path;

use jiff::Timestamp;
use serde::ser::{Error as _, SerializeSeq};
use serde::{Deserialize, Serialize, Serializer};

use super::spreadsheet::CsvWriter;
use super::wording::{label, meaning};
use crate::audit::Id;
use crate::audit::read::{Disposition, Filter, LoggedRequest};
use crate::audit::scratch::ScratchDb;
use crate::text::clipped;

/// How many requests a report on all sites shows.
const LATEST: usize = 100;
/// How many requests a report on named hosts shows.
const LATEST_OF_HOSTS: usize = 1000;
/// Texts are cut, to bound the listing's memory. Servers refuse far shorter URLs than this.
const MAX_URL_CHARS: usize = 16 << 10;
const MAX_TEXT_CHARS: usize = 300;

/// The latest requests. A complete listing keeps the earlier ones too, on disk.
pub struct RequestListing {
    latest: VecDeque<ListedRequest>,
    earlier: Option<ScratchDb>,
    is_complete: bool,
}

/// What a site's owner may see of a request, which leaves out the caller's address.
#[derive(Serialize, Deserialize)]
pub struct ListedRequest {
    pub time: Timestamp,
    id: Id,
    pub method: String,
    pub url: String,
    user_agent: String,
    pub disposition: Disposition,
    pub status: String,
    bytes: u64,
    retries: u64,
    pub reported: bool,
    pub withheld: bool,
    pub why: String,
}

type CsvColumn = (&'static str, fn(&ListedRequest) -> String);

const CSV_COLUMNS: [CsvColumn; 10] = [
    ("time", |row| format!("{:.6}", row.time)),
    ("id", |row| row.id.to_string()),
    ("method", |row| row.method.clone()),
    ("url", |row| row.url.clone()),
    ("user_agent", |row| row.user_agent.clone()),
    ("outcome", |row| row.outcome().into()),
    ("status", |row| row.status.clone()),
    ("bytes", |row| row.bytes.to_string()),
    ("retries", |row| row.retries.to_string()),
    ("why", |row| row.why.clone()),
];

impl RequestListing {
    pub fn new(filter: &Filter) -> Self {
        Self { latest: VecDeque::new(), earlier: None, is_complete: filter.names_hosts() }
    }

    /// Whether every request is kept, as it is when the filter names hosts.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn add(&mut self, request: &LoggedRequest) -> anyhow::Result<()> {
        self.latest.push_back(ListedRequest::of(request));
        let room = if self.is_complete { LATEST_OF_HOSTS } else { LATEST };
        if self.latest.len() > room
            && let Some(oldest) = self.latest.pop_front()
            && self.is_complete
        {
            let db = match &self.earlier {
                Some(db) => db,
                None => self.earlier.insert(ScratchDb::create("CREATE TABLE requests (json)")?),
            };
            db.execute("INSERT INTO requests VALUES (?)", [serde_json::to_string(&oldest)?])?;
        }
        Ok(())
    }

    /// The latest requests, in order of time.
    pub fn latest(&self) -> Vec<&ListedRequest> {
        let mut latest: Vec<_> = self.latest.iter().collect();
        latest.sort_by_key(|request| request.time);
        latest
    }

    /// Whether the listing holds more than the latest.
    pub fn has_earlier(&self) -> bool {
        self.earlier.is_some()
    }

    pub fn write_csv(&self, out: impl Write) -> anyhow::Result<()> {
        let mut out = CsvWriter::with_header(out, CSV_COLUMNS.map(|(title, _)| title))?;
        self.for_each(|row| Ok(out.write_row(CSV_COLUMNS.map(|(_, cell)| cell(row)))?))?;
        Ok(out.flush()?)
    }

    /// Whether the file at `path` begins as [`Self::write_csv`] would begin it.
    pub fn is_csv_at(path: &Path) -> bool {
        let titles = || csv::Reader::from_path(path)?.headers().cloned();
        let ours = CSV_COLUMNS.map(|(title, _)| title);
        path.is_file() && titles().is_ok_and(|titles| titles.iter().take(ours.len()).eq(ours))
    }

    fn for_each(
        &self,
        mut visit: impl FnMut(&ListedRequest) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if let Some(db) = &self.earlier {
            let parse = |json: String| visit(&serde_json::from_str(&json)?);
            db.for_each("SELECT json FROM requests ORDER BY rowid", |row| row.get(0), parse)?;
        }
        self.latest().into_iter().try_for_each(visit)
    }
}

impl Serialize for RequestListing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut rows = serializer.serialize_seq(None)?;
        // The serializer's own error is passed on as it is, since it tells of a closed pipe.
        let mut written = Ok(());
        let read = self.for_each(|row| {
            written = rows.serialize_element(row);
            anyhow::ensure!(written.is_ok());
            Ok(())
        });
        written.and(read.map_err(S::Error::custom))?;
        rows.end()
    }
}

impl ListedRequest {
    fn of(request: &LoggedRequest) -> Self {
        let decision = &request.decision;
        let text = |text: Option<&str>, width| clipped(text.unwrap_or("-"), width).into_owned();
        let why = match request.explanation() {
            "" => meaning(decision.reason),
            explanation => explanation,
        };
        Self {
            time: request.time,
            id: decision.id,
            method: text(decision.method.as_deref(), MAX_TEXT_CHARS),
            url: text(decision.url.as_deref(), MAX_URL_CHARS),
            user_agent: text(decision.user_agent.as_deref(), MAX_TEXT_CHARS),
            disposition: request.disposition(),
            status: text(Some(&request.status_text()), MAX_TEXT_CHARS),
            bytes: request.bytes(),
            retries: request.retries_sent(),
            reported: request.is_reported(),
            withheld: request.is_withheld(),
            why: text(Some(why), MAX_TEXT_CHARS),
        }
    }

    pub fn outcome(&self) -> &'static str {
        match self.disposition {
            Disposition::Sent if self.reported => "sent in report mode",
            Disposition::Sent if self.withheld => "sent, then withheld",
            Disposition::Sent if self.retries > 0 => "sent, then retried",
            disposition => label(disposition),
        }
    }
}
