//! Entries as they are held in memory, and the parsed files that they share.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::context::FetchContext;
use super::large_files::{SMALL_FILE, blocking};
use crate::digest::Sha256;
use crate::policy::entry::{Lifetimes, Record, Resource};
use crate::policy::evaluate::FileState;
use crate::policy::file::PolicyFile;
use crate::policy::refetch::MAX_PAUSE;
use crate::policy::restriction::{Restriction, TryOutcome};
use crate::policy::sniff::BodyKind;
use crate::sharded::Sharded;
use crate::store::MAX_AGENT_LISTS;

/// Heap that an entry takes beyond its own size: key, table slots, allocator headers.
const OVERHEAD: usize = 344;
const MAX_AWAITED_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Entry {
    pub record: Record,
    pub file: Option<Arc<PolicyFile>>,
    /// Freshness runs on the monotonic clock, from the age that the record had when it was loaded.
    loaded: Instant,
    age_when_loaded: Duration,
    saved: AtomicBool,
    /// The entry was read from the store, so another gate may have fetched it.
    restored: AtomicBool,
    /// The second after `loaded` in which the store last had no newer entry.
    newest_in: AtomicU32,
    superseded: Superseded,
    backoff_started: AtomicBool,
    agent_lists: Mutex<Vec<Arc<[String]>>>,
}

/// What a crawler gets that asks for robots.txt itself.
pub struct RobotsReply {
    pub status: StatusCode,
    pub file: Bytes,
    /// The values of WWW-Authenticate.
    pub authenticate: Vec<String>,
}

/// Whether a newer entry or a `cache clear` has taken an entry's place. A request that waits holds
/// this flag, and not the entry, whose file would then stay in memory beyond `cache_size`.
#[derive(Clone, Default)]
pub struct Superseded(Arc<AtomicBool>);

/// The files in use, so that identical ones are parsed and held once.
#[derive(Default)]
pub(super) struct ParsedFiles(Sharded<HashMap<(Resource, Sha256), Weak<PolicyFile>>>);

impl Entry {
    pub(super) fn new(record: Record, file: Option<Arc<PolicyFile>>) -> Self {
        Self {
            age_when_loaded: Timestamp::now().duration_since(record.fetched).unsigned_abs(),
            record,
            file,
            loaded: Instant::now(),
            saved: false.into(),
            restored: false.into(),
            newest_in: 0.into(),
            superseded: Superseded::default(),
            backoff_started: false.into(),
            agent_lists: Mutex::default(),
        }
    }

    /// How long the entry stays fresh.
    pub fn remaining(&self, lifetimes: Lifetimes) -> Duration {
        self.record.lifetime(lifetimes).saturating_sub(self.age())
    }

    /// What the entry means for the request of `context`.
    pub fn state(&self, context: &FetchContext) -> FileState<'_> {
        let has_try_failed = || {
            let tried = self.record.restriction.as_ref().zip(context.credentials_id(&self.record));
            tried.is_some_and(|(restriction, id)| restriction.has_failed_for(&id))
        };
        match (&self.file, &self.record.answer) {
            _ if self.record.failure.is_some() && !self.has_rules() && has_try_failed() => {
                FileState::Unreachable
            }
            (Some(file), _) => FileState::Found(file),
            (None, Some(_)) => FileState::Missing,
            (None, None) => FileState::Unreachable,
        }
    }

    /// Whether only the site can say what it would show the credentials of `context`. This holds if
    /// the credentials have not been tried, and after a 401, whose challenge may be good only once.
    pub fn varies_for(&self, context: &FetchContext) -> bool {
        let (Some(restriction), Some(credentials)) =
            (&self.record.restriction, &context.credentials)
        else {
            return false;
        };
        match self.outcome_for(context) {
            None => true,
            Some(TryOutcome::Shown) => false,
            Some(_) => restriction.status == Some(401) && credentials.has_authorization(),
        }
    }

    /// Whether this robots.txt shows that the credentials of `context` may matter, for itself or for
    /// the opt-out files. A 200 with a web page is no such sign, since many sites answer that way for
    /// every file that they lack.
    pub fn wants_credentials(&self, context: &FetchContext) -> bool {
        self.record.restriction.as_ref().is_some_and(|restriction| {
            restriction.was_shown()
                || restriction.status != Some(200)
                || self.record.failure.is_some()
                || context.credentials.as_ref().is_some_and(|it| it.is_for_robots_txt())
        })
    }

    /// The file, or the status that the site gave in its place. A private file goes only to the
    /// credentials that were shown it.
    pub fn reply_for(&self, context: &FetchContext) -> RobotsReply {
        let restriction = self.record.restriction.as_deref();
        let is_hidden = self.record.version().is_some_and(|version| version.is_private)
            && self.outcome_for(context) != Some(TryOutcome::Shown);
        let status = match &self.file {
            Some(_) if is_hidden => restriction.and_then(|it| it.status),
            Some(file) => {
                let file = file.bytes.clone();
                return RobotsReply { status: StatusCode::OK, file, authenticate: Vec::new() };
            }
            None => self.record.answer.as_ref().map(|answer| answer.status),
        };
        let status = status.and_then(|status| StatusCode::from_u16(status).ok());
        RobotsReply {
            status: status.filter(StatusCode::is_client_error).unwrap_or(StatusCode::NOT_FOUND),
            file: Bytes::new(),
            authenticate: restriction.map(|it| it.authenticate.clone()).unwrap_or_default(),
        }
    }

    /// What is left of a Retry-After that the file's own host gave.
    pub fn backoff(&self) -> Option<Duration> {
        let retry_after = self.record.retry_after().filter(|it| it.from_own_host)?;
        retry_after.wait.checked_sub(self.age())
    }

    /// Whether an opt-out file has just asked for a pause that was too long to ask again within the
    /// fetch, and is short enough for requests to wait out. A second failure in a row is not waited
    /// for, or a file that always fails would hold the site's pages for ever.
    pub fn is_worth_waiting_for(&self) -> bool {
        self.record.failure.as_ref().is_some_and(|failure| {
            let wait = failure.retry_after.map(|it| it.wait).unwrap_or_default();
            failure.earlier_failures == 0 && wait > MAX_PAUSE && wait <= MAX_AWAITED_RETRY_AFTER
        })
    }

    /// Whether the pacer has been told of [`Entry::backoff`].
    pub fn is_backoff_started(&self) -> bool {
        self.backoff_started.load(Acquire)
    }

    pub fn set_backoff_started(&self) {
        self.backoff_started.store(true, Release);
    }

    /// Whether the store has the entry. Only then may a decision cite its file.
    pub(super) fn is_saved(&self) -> bool {
        self.saved.load(Relaxed)
    }

    pub(super) fn set_saved(&self) {
        self.saved.store(true, Relaxed);
    }

    pub(super) fn is_restored(&self) -> bool {
        self.restored.load(Relaxed)
    }

    pub(super) fn set_restored(&self) {
        self.restored.store(true, Relaxed);
        self.set_saved();
    }

    /// Whether the store had no newer entry within the last second.
    pub(super) fn is_newest(&self) -> bool {
        self.newest_in.load(Relaxed) == self.seconds_loaded()
    }

    pub(super) fn set_newest(&self) {
        self.newest_in.store(self.seconds_loaded(), Relaxed);
    }

    fn seconds_loaded(&self) -> u32 {
        self.loaded.elapsed().as_secs().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn bytes(&self) -> Option<Bytes> {
        self.file.as_ref().map(|file| file.bytes.clone())
    }

    pub fn is_large(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.bytes.len() > SMALL_FILE)
    }

    pub fn superseded(&self) -> Superseded {
        self.superseded.clone()
    }

    pub(super) fn supersede(&self) {
        self.superseded.0.store(true, Relaxed);
    }

    /// Remembers that `agents` asked, and says whether the list is new to this entry.
    pub(super) fn insert_agents(&self, agents: &Arc<[String]>) -> bool {
        let mut agent_lists = self.agent_lists.lock();
        let new = agent_lists.len() < MAX_AGENT_LISTS && !agent_lists.contains(agents);
        if new {
            agent_lists.reserve_exact(1);
            agent_lists.push(agents.clone());
        }
        new
    }

    /// A shared file counts in full for each entry, so the bound holds whichever is evicted.
    pub(super) fn weight(&self) -> usize {
        let text = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let validators =
            self.record.version().map_or(0, |v| text(&v.etag) + text(&v.last_modified));
        let cause = self.record.failure.as_ref().map_or(0, |failure| failure.cause.len());
        let names = self.record.refused_crawlers.iter().chain(&self.record.redirects);
        let names = names.map(String::len).sum::<usize>() + size_of_val(&*self.record.unverified);
        let file = self.file.as_deref().map_or(0, |file| OVERHEAD + file.size());
        let restriction = self.record.restriction.as_deref().map_or(0, |it| {
            let challenges: usize = it.authenticate.iter().map(String::len).sum();
            size_of::<Restriction>() + challenges + size_of_val(&*it.tries)
        });
        let approach = self.record.approach().map_or(0, |it| {
            let origins: usize = it.origins.iter().map(String::len).sum();
            size_of_val(it) + size_of_val(&*it.origins) + origins
        });
        size_of::<Self>() + OVERHEAD + validators + cause + approach + names + restriction + file
    }

    pub(super) fn has_rules(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.kind == BodyKind::PolicyFile)
    }

    fn outcome_for(&self, context: &FetchContext) -> Option<TryOutcome> {
        self.record.restriction.as_ref()?.outcome(&context.credentials_id(&self.record)?)
    }

    pub(super) fn age(&self) -> Duration {
        self.age_when_loaded + self.loaded.elapsed()
    }
}

impl Superseded {
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl ParsedFiles {
    /// Gives the parsed file, or `None` if parsing panicked.
    pub async fn get(
        &self,
        resource: Resource,
        sha256: Sha256,
        bytes: Bytes,
    ) -> Option<Arc<PolicyFile>> {
        let key = (resource, sha256);
        if let Some(file) = self.0.lock(&key).get(&key).and_then(Weak::upgrade) {
            return Some(file);
        }
        let inline = bytes.len() <= SMALL_FILE;
        // The copy leaves behind whatever larger buffer the bytes are a slice of.
        let parse =
            move || Arc::new(PolicyFile::parse(resource, sha256, Bytes::copy_from_slice(&bytes)));
        let file = if inline { parse() } else { blocking(parse).await? };
        self.0.lock(&key).insert(key, Arc::downgrade(&file));
        Some(file)
    }

    pub fn sweep(&self) {
        self.0.each().for_each(|mut files| files.retain(|_, file| file.strong_count() > 0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn identical_files_share_one_parsed_copy_while_any_entry_holds_it() {
        let files = ParsedFiles::default();
        let get = async |text: &'static str| {
            files.get(Resource::Robots, Sha256::of(text.as_bytes()), text.into()).await.unwrap()
        };
        let (first, twin, other) = (get("# a").await, get("# a").await, get("# b").await);
        assert!(Arc::ptr_eq(&first, &twin) && !Arc::ptr_eq(&first, &other));

        drop((first, twin));
        files.sweep();
        assert_eq!(files.0.each().map(|shard| shard.len()).sum::<usize>(), 1);
    }
}
