//! Loading an entry: from the store, else from the fleet, and only then from the site.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::context::FetchContext;
use super::entry::Entry;
use super::error::Error;
use super::fetch::{Ask, fetch};
use super::large_files::{SMALL_FILE, Slot};
use super::reply::Fetched;
use super::state::{Found, MaybePermit, RobotsCache};
use crate::audit::{self, AuditLog, CacheUse, FetchOutcome};
use crate::fleet::{Claimed, Fleet, Lease, Outage};
use crate::policy::entry::{Failure, FetchResult, Key, Record, Resource};
use crate::policy::file::PolicyFile;
use crate::policy::site::Treatment;
use crate::store::{self, ClearMark, Put, Store, Stored};

/// How often a load starts over because the cache was cleared under it.
const MAX_RESTARTS: usize = 3;
/// What a lease allows beyond the fetches, for parsing and publishing.
const LEASE_MARGIN: Duration = Duration::from_secs(2);
const LEASE_POLL: Duration = Duration::from_millis(50);
/// How many holders in a row may die before a waiting gate gives up.
const MAX_LEASES: u32 = 3;

/// The pauses before an opt-out file is asked for again. One that still fails counts as absent, so
/// a single bad answer must not decide that.
const OPT_OUT_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
/// The longest such pause. A longer Crawl-delay is cut to it, and a longer Retry-After ends the fetch.
pub(super) const MAX_PAUSE: Duration = Duration::from_secs(5);

/// Whether this gate or its fleet has a fresh entry.
enum CacheLookup {
    Hit(Arc<Entry>, CacheUse),
    /// The file must be fetched; in a fleet, under this lease.
    Miss {
        lease: Option<Lease>,
        /// A `cache clear` may have ended the gate's own entry, although it looks fresh.
        is_cleared: bool,
    },
}

impl RobotsCache {
    pub(super) async fn load(
        &self,
        key: &Key,
        context: &FetchContext,
        mut permit: MaybePermit,
    ) -> Result<Found, Error> {
        for _ in 0..=MAX_RESTARTS {
            if let Some(loaded) = self.try_load(key, context, &mut permit).await? {
                return Ok(loaded);
            }
        }
        Err(Error::Internal("the cache was cleared again and again during the fetch".into()))
    }

    /// Brings the stored entry into memory, fresh or not, unless a load or a clear overtakes it.
    pub(super) async fn restore(&self, key: &Key) -> Option<Arc<Entry>> {
        let clears = self.clears.load(SeqCst);
        let slot = Slot::default();
        let stored = self.load_stored(key, &slot).await.ok()?.0?;
        let entry = self.entries.get_or_insert_with(key, || Ok::<_, Error>(stored)).ok()?;
        if self.clears.load(SeqCst) != clears {
            self.entries.remove(key);
            return None;
        }
        entry.saved.load(Relaxed).then_some(entry)
    }

    /// None if a `cache clear` came in between: what was loaded may be the very file that the
    /// operator wanted gone.
    async fn try_load(
        &self,
        key: &Key,
        context: &FetchContext,
        permit: &mut MaybePermit,
    ) -> Result<Option<Found>, Error> {
        let clears = self.clears.load(SeqCst);
        let slot = Slot::default();
        let (mut previous, mark) = self.load_stored(key, &slot).await?;
        let lookup = match self.backing.as_ref().and_then(|backing| backing.fleet.as_ref()) {
            Some(fleet) => {
                Box::pin(self.look_up_in_fleet(fleet, key, context, &mut previous, permit)).await?
            }
            None => CacheLookup::of(&previous, context),
        };
        let (entry, how) = match lookup {
            CacheLookup::Hit(entry, how) => (entry, how),
            CacheLookup::Miss { lease, .. } if permit.is_none() => {
                if let Some(lease) = lease {
                    lease.release().await;
                }
                return Err(Error::NoPermit);
            }
            CacheLookup::Miss { lease, is_cleared } => {
                let entry = self.fetch_entry(key, context, previous, is_cleared, &slot).await?;
                if let Some(lease) = lease
                    && !lease.publish(&entry.record, bytes(&entry)).await
                {
                    return Ok(None);
                }
                (entry, CacheUse::Fetched)
            }
        };

        let saved = self.save(key, &entry, mark).await;
        if let Ok(Put::Cleared) = saved {
            return Ok(None);
        }
        // Kept even if it could not be saved, so that a full disk does not cause a fetch per URL.
        if let Some(old) = self.entries.peek(key).filter(|old| !Arc::ptr_eq(old, &entry)) {
            old.supersede();
        }
        self.entries.insert(key.clone(), entry.clone());
        if self.clears.load(SeqCst) != clears {
            self.entries.remove(key);
        }
        saved.map(|_| Some((entry, how)))
    }

    /// The last entry that this gate had, fresh or not.
    async fn load_stored(
        &self,
        key: &Key,
        slot: &Slot,
    ) -> Result<(Option<Arc<Entry>>, ClearMark), Error> {
        let in_memory = self.entries.peek(key);
        let mark = *self.clear_mark.lock();
        let Some(backing) = &self.backing else { return Ok((in_memory, mark)) };
        let Ok(stored) = read_store(&backing.store, key, slot).await else {
            return Ok((in_memory, mark));
        };
        // The store may know of a clear, or of another process's fetch, that memory does not.
        let in_memory = in_memory.filter(|_| stored.mark <= mark);
        let fetched = in_memory.as_ref().map(|entry| entry.record.fetched);
        let previous = match stored.entry.filter(|(record, _)| Some(record.fetched) > fetched) {
            Some((record, bytes)) => self.new_entry(key, record, bytes, true).await?,
            None => in_memory,
        };
        Ok((previous, stored.mark))
    }

    async fn look_up_in_fleet(
        &self,
        fleet: &Arc<Fleet>,
        key: &Key,
        context: &FetchContext,
        previous: &mut Option<Arc<Entry>>,
        permit: &mut MaybePermit,
    ) -> Result<CacheLookup, Error> {
        // Only the commit failed last time; the fleet has nothing to add.
        if previous
            .as_ref()
            .is_some_and(|entry| !entry.saved.load(Relaxed) && context.can_use(entry))
        {
            return Ok(CacheLookup::of(previous, context));
        }
        let lease_time = longest_load(key, context) + LEASE_MARGIN;
        let give_up = Instant::now() + lease_time * MAX_LEASES;
        let (mut seen, mut how) = (String::new(), CacheUse::Hit);
        while Instant::now() < give_up {
            match fleet.claim(key, &seen, lease_time).await {
                Ok(Claimed::Lease(lease)) => {
                    let lifetimes = context.lifetimes();
                    let fresh = previous.as_ref().filter(|own| !own.remaining(lifetimes).is_zero());
                    let is_cleared = match fresh {
                        Some(own) => lease.may_have_cleared(&own.record).await,
                        None => false,
                    };
                    let Some(own) = fresh.filter(|own| !is_cleared && context.can_use(own)) else {
                        return Ok(CacheLookup::Miss { lease: Some(lease), is_cleared });
                    };
                    // The server has lost the entry, or had no room for it.
                    if lease.publish(&own.record, bytes(own)).await {
                        return Ok(CacheLookup::Hit(own.clone(), how));
                    }
                }
                Ok(Claimed::Busy) => {
                    (how, *permit) = (CacheUse::Joined, None);
                    sleep(LEASE_POLL).await;
                }
                Ok(Claimed::Unreadable { stamp }) => seen = stamp,
                Ok(Claimed::Entry { stamp, record, file }) => {
                    seen = stamp;
                    match self.new_entry(key, *record, file, false).await? {
                        Some(entry) if context.can_use(&entry) => {
                            return Ok(CacheLookup::Hit(entry, how));
                        }
                        shared => {
                            let known = previous.take().into_iter().chain(shared);
                            *previous = known.max_by_key(|entry| entry.record.fetched);
                        }
                    }
                }
                Err(outage) => {
                    return match CacheLookup::of(previous, context) {
                        CacheLookup::Miss { .. } if !fleet.may_act_alone() => {
                            Err(Error::Fleet(outage))
                        }
                        lookup => Ok(lookup),
                    };
                }
            }
        }
        Err(Error::Fleet(Outage("other gates began the fetch and never finished it".into())))
    }

    /// Fetches without credentials, unless `previous` has that answer. If the site keeps the file
    /// back, it then fetches with the request's own.
    async fn fetch_entry(
        &self,
        key: &Key,
        context: &FetchContext,
        previous: Option<Arc<Entry>>,
        is_cleared: bool,
        slot: &Slot,
    ) -> Result<Arc<Entry>, Error> {
        let lifetimes = context.lifetimes();
        let entry = match previous {
            Some(entry) if !is_cleared && context.is_current(&entry) => entry,
            previous => {
                let earlier = previous.as_deref().map(Entry::as_previous);
                let ask = Ask::Anonymously(earlier.and_then(|it| it.record.version()));
                let update = |fetched: &Fetched| {
                    let (result, now) = (fetched.result.clone(), Timestamp::now());
                    let mut record =
                        Record::after(earlier, result, &context.crawler(), now, lifetimes);
                    if let Some(restriction) = fetched.restriction_after(earlier) {
                        let tried = earlier.filter(|_| !is_cleared).map(|it| it.record);
                        record.restrict(restriction, tried);
                    }
                    record
                };
                self.ask(key, context, ask, previous.as_deref(), update, slot).await?
            }
        };
        let (Some(id), Some(credentials)) =
            (context.credentials_to_try(&entry), &context.credentials)
        else {
            return Ok(entry);
        };
        let update = |fetched: &Fetched| {
            let (previous, now) = (entry.as_previous(), Timestamp::now());
            let result = fetched.result.clone();
            Record::after_try(previous, result, fetched.try_outcome(), id.clone(), now, lifetimes)
        };
        Box::pin(self.ask(key, context, Ask::With(credentials), Some(&entry), update, slot)).await
    }

    /// Asks the site, and gives the entry for the record that `update` makes of its answer.
    async fn ask(
        &self,
        key: &Key,
        context: &FetchContext,
        ask: Ask<'_>,
        previous: Option<&Entry>,
        update: impl Fn(&Fetched) -> Record,
        slot: &Slot,
    ) -> Result<Arc<Entry>, Error> {
        let mut pauses = pauses(key).iter();
        let (record, body) = loop {
            let fetched = self.fetch_unless_blocked(key, context, ask, slot).await?;
            let record = update(&fetched);
            if let Some(backing) = &self.backing {
                log_fetch(&backing.audit, key, ask, &fetched, &record);
            }
            match fetched.retry_in.filter(|&asked| asked <= MAX_PAUSE).zip(pauses.next()) {
                Some((asked, &pause)) => {
                    sleep(pause.max(asked).max(context.crawl_delay.min(MAX_PAUSE))).await;
                }
                None if is_cited(&fetched.result, &record) => break (record, fetched.body),
                None => break (record, None),
            }
        };
        // The record may cite the earlier file, whatever has come in its place.
        let entry = self.new_entry(key, record, body.or_else(|| bytes(previous?)), false).await?;
        entry.ok_or_else(|| Error::Internal("the fetched file went missing".into()))
    }

    async fn fetch_unless_blocked(
        &self,
        key: &Key,
        context: &FetchContext,
        ask: Ask<'_>,
        slot: &Slot,
    ) -> Result<Fetched, Error> {
        let (overrides, host) = (&context.upstream.overrides, &key.origin.host);
        if let Some(Treatment::Block(block)) = overrides.current().host_treatment(host) {
            return Err(Error::Blocked(block.clone()));
        }
        let block = tokio::select! {
            biased;
            block = overrides.blocked(|it| it.host_treatment(host)) => block,
            fetched = fetch(key, context, ask, slot) => return fetched,
        };
        if let Some(backing) = &self.backing {
            backing.audit.fetch(&audit::Fetch {
                resource: key.resource,
                origin: &key.origin,
                outcome: FetchOutcome::Unreachable,
                status: None,
                sha256: None,
                error: Some(audit::CUT_BY_BLOCK),
                with_credentials: matches!(ask, Ask::With(_)),
            });
        }
        Err(Error::Blocked(block))
    }

    /// None if the record cites a file and `bytes` has none, which must not read as "no rules".
    async fn new_entry(
        &self,
        key: &Key,
        record: Record,
        bytes: Option<Bytes>,
        saved: bool,
    ) -> Result<Option<Arc<Entry>>, Error> {
        let file: Option<Arc<PolicyFile>> = match (record.version(), bytes) {
            (None, _) => None,
            (Some(_), None) => return Ok(None),
            (Some(version), Some(bytes)) => {
                let file = self.files.get(key.resource, version.sha256, bytes).await;
                Some(file.ok_or_else(|| Error::Internal("the file could not be parsed".into()))?)
            }
        };
        Ok(Some(Arc::new(Entry::new(record, file, saved))))
    }

    async fn save(&self, key: &Key, entry: &Entry, mark: ClearMark) -> Result<Put, Error> {
        let put = match &self.backing {
            Some(backing) if !entry.saved.load(Relaxed) => {
                match backing.store.put(key, &entry.record, bytes(entry), mark).await {
                    Ok(put) => put,
                    Err(error) if entry.file.is_some() => {
                        return Err(Error::Store(error.to_string()));
                    }
                    // A miss cites no file, and losing it costs one fetch after a restart.
                    Err(_) => Put::Stored,
                }
            }
            _ => Put::Stored,
        };
        entry.saved.store(true, Relaxed);
        Ok(put)
    }
}

impl CacheLookup {
    fn of(previous: &Option<Arc<Entry>>, context: &FetchContext) -> Self {
        match previous {
            Some(entry) if context.can_use(entry) => Self::Hit(entry.clone(), CacheUse::Hit),
            _ => Self::Miss { lease: None, is_cleared: false },
        }
    }
}

async fn read_store(store: &Store, key: &Key, slot: &Slot) -> Result<Stored, store::Error> {
    let stored = store.get(key, SMALL_FILE).await?;
    if !matches!(&stored.entry, Some((record, None)) if record.version().is_some()) {
        return Ok(stored);
    }
    slot.acquire().await;
    store.get(key, usize::MAX).await
}

fn pauses(key: &Key) -> &'static [Duration] {
    if key.resource == Resource::Robots { &[] } else { &OPT_OUT_PAUSES }
}

/// The longest that the fetches of one load can take.
fn longest_load(key: &Key, context: &FetchContext) -> Duration {
    let (timeout, repeats) = (context.settings.robots.fetch_timeout, pauses(key).len() as u32);
    (timeout + (MAX_PAUSE + timeout) * repeats) * (1 + u32::from(context.credentials.is_some()))
}

/// Whether the file that `record` cites is the one that a fetch has just brought or confirmed.
fn is_cited(result: &FetchResult, record: &Record) -> bool {
    match result {
        FetchResult::File { version, .. } | FetchResult::WebPage { version, .. } => {
            record.version().is_some_and(|cited| cited.sha256 == version.sha256)
        }
        FetchResult::Unchanged => true,
        _ => false,
    }
}

/// `record` is what came of the fetch.
fn log_fetch(log: &AuditLog, key: &Key, ask: Ask<'_>, fetched: &Fetched, record: &Record) {
    let (result, is_cited) = (&fetched.result, is_cited(&fetched.result, record));
    let outcome = match result {
        FetchResult::File { .. } | FetchResult::WebPage { .. } if is_cited => FetchOutcome::Rules,
        FetchResult::Unchanged => FetchOutcome::Unchanged,
        FetchResult::Challenged(_) | FetchResult::Failed(_) => FetchOutcome::Unreachable,
        _ => FetchOutcome::Missing,
    };
    let challenged = match *result {
        FetchResult::Missing { status, challenge: challenge @ Some(_) } => {
            Some(Failure::answered(status, challenge))
        }
        _ => None,
    };
    let failure = match result {
        FetchResult::Challenged(failure) | FetchResult::Failed(failure) => Some(failure),
        _ => record.failure.as_ref().or(challenged.as_ref()),
    };
    log.fetch(&audit::Fetch {
        resource: key.resource,
        origin: &key.origin,
        outcome,
        status: fetched.status,
        sha256: record.version().filter(|_| is_cited).map(|version| &version.sha256),
        error: failure.map(|it| it.cause.as_str()),
        with_credentials: matches!(ask, Ask::With(_)),
    });
}

fn bytes(entry: &Entry) -> Option<Bytes> {
    entry.file.as_ref().map(|file| file.bytes.clone())
}
