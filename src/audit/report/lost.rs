//! The URLs that a crawl lost and could still get.

use std::hash::{BuildHasher, RandomState};

use super::scratch::{ScratchDb, ScratchError};
use crate::audit::read::{Disposition, Filter, LoggedRequest};
use crate::audit::record::{Reason, Response};

/// Times are in microseconds. They decide whether an answer came after a loss, because the logs of
/// several runs or gates may be read in any order. A successful fetch has no `crawler`, since it
/// counts for every crawler.
const SCHEMA: &str = "
    CREATE TABLE losses (url TEXT, crawler INTEGER, time INTEGER);
    CREATE TABLE answers (url TEXT, crawler INTEGER, time INTEGER);";

const DROP_ANSWERED: &str = "
    CREATE TABLE lost AS
        SELECT url, crawler, min(time) AS first, max(time) AS last FROM losses GROUP BY url, crawler;
    CREATE INDEX lost_by_url ON lost (url);
    DELETE FROM lost WHERE rowid IN (
        SELECT lost.rowid FROM answers CROSS JOIN lost USING (url)
        WHERE answers.time >= lost.last AND ifnull(answers.crawler = lost.crawler, true)
    );";

pub struct LostUrls<'a> {
    filter: &'a Filter,
    db: ScratchDb,
    hasher: RandomState,
    redacted: u64,
}

/// What a request means for its URL.
enum Fate {
    Lost,
    Fetched,
    /// Asking again would get this crawler the same refusal.
    Forbidden,
}

impl<'a> LostUrls<'a> {
    /// `filter` selects the losses. A later fetch counts whether it matches or not.
    pub fn new(filter: &'a Filter) -> Result<Self, ScratchError> {
        Ok(Self { filter, db: ScratchDb::create(SCHEMA)?, hasher: RandomState::new(), redacted: 0 })
    }

    pub fn add(&mut self, request: &LoggedRequest) -> Result<(), ScratchError> {
        let decision = &request.decision;
        let (Some("GET"), Some(url), Some(fate)) =
            (decision.method.as_deref(), decision.url.as_deref(), Fate::of(request))
        else {
            return Ok(());
        };
        let crawler = self.hasher.hash_one((&decision.client, &decision.agents)).cast_signed();
        let start = request.time.as_microsecond();
        let duration = request.response.as_ref().map_or(0, |it| it.duration.as_micros());
        let end = start.saturating_add(duration.try_into().unwrap_or(i64::MAX));
        let answer = "INSERT INTO answers VALUES (?, ?, ?)";
        match fate {
            Fate::Lost if !self.filter.matches(request) => {}
            Fate::Lost if decision.redacted => self.redacted += 1,
            Fate::Lost => {
                self.db.insert("INSERT INTO losses VALUES (?, ?, ?)", (url, crawler, start))?;
            }
            Fate::Fetched => self.db.insert(answer, (url, None::<i64>, end))?,
            Fate::Forbidden => self.db.insert(answer, (url, crawler, end))?,
        }
        Ok(())
    }

    /// How many lost requests have a masked URL. The log cannot tell which URLs those were, nor
    /// whether they were fetched afterwards.
    pub fn redacted(&self) -> u64 {
        self.redacted
    }

    /// Gives each URL once, in the order in which they were first lost.
    pub fn for_each(self, visit: impl FnMut(String) -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.db.execute_batch(DROP_ANSWERED)?;
        let query = "SELECT url FROM lost GROUP BY url ORDER BY min(first), url";
        self.db.for_each(query, |row| row.get(0), visit)
    }
}

impl Fate {
    /// `None` if the request says nothing about its URL.
    fn of(request: &LoggedRequest) -> Option<Self> {
        match request.disposition() {
            Disposition::Refused => Self::of_refusal(request.decision.reason),
            Disposition::FromCache => Some(Self::Fetched),
            // A request with no response was in flight when the gate was killed.
            _ => Some(request.response.as_ref().map_or(Self::Lost, Self::of_response)),
        }
    }

    fn of_refusal(reason: Reason) -> Option<Self> {
        match reason {
            _ if reason.is_temporary() || reason == Reason::UpstreamFailed => Some(Self::Lost),
            _ if reason.is_permanent() => Some(Self::Forbidden),
            _ => None,
        }
    }

    fn of_response(response: &Response) -> Self {
        match response.status {
            _ if response.is_cut_by_block() => Self::Forbidden,
            None | Some(429 | 430 | 500..600) => Self::Lost,
            _ if response.withheld => Self::Forbidden,
            // Only a page needs its whole body. The status of a redirect or a 404 says all.
            Some(200..300) if response.error.is_some() => Self::Lost,
            _ => Self::Fetched,
        }
    }
}
