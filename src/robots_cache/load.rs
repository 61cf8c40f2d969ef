//! Loading an entry: from this gate's store, else from the fleet, and only then from the site.
//!
//! A load first claims its file among the gates of the state directory, and then looks in the store.
//! If the store has nothing fresh and another gate has the claim, it waits and looks again.
//! A fetch that another has overtaken, as happens to a suspended gate, is dropped, and the load
//! starts over.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::approach;
use super::cache::{ClearsSeen, Error, Found, MaybePermit, RobotsCache};
use super::context::FetchContext;
use super::entry::Entry;
use super::fetch::{Ask, fetch};
use super::large_files::Room;
use super::leader::Leader;
use super::pause::Pause;
use super::reply::Fetched;
use crate::audit::{self, CacheUse, FetchOutcome, OwnRequest};
use crate::digest::Sha256;
use crate::fleet::{Claimed, Fleet, Lease, Outage};
use crate::policy::entry::{Failure, FetchResult, Key, Previous, Record};
use crate::policy::refetch::MAX_PAUSING;
use crate::policy::site::Treatment;
use crate::store::{Claim, Put};
use crate::target::Host;

/// How often a load starts over because the cache was cleared under it, or its fetch overtaken.
const MAX_RESTARTS: usize = 3;
/// What a lease allows beyond the fetches, for parsing and publishing.
const LEASE_MARGIN: Duration = Duration::from_secs(2);
const LEASE_POLL: Duration = Duration::from_millis(50);
/// How many lease holders in a row may die before a waiting gate gives up.
const MAX_LEASES: u32 = 3;
/// How long a download may wait for room beyond `fetch_timeout`. In a fleet it gets no extra time,
/// because it would outlive its lease, and another gate would fetch the file too.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(60);

/// The one load of a file, on behalf of the request that began it.
struct Load<'a> {
    cache: &'a Arc<RobotsCache>,
    key: &'a Key,
    context: &'a FetchContext,
    permit: MaybePermit,
    room: Room,
    stored_file: Option<Sha256>,
    /// The newest entry that the load has found so far, fresh or not.
    known: Option<Known>,
    /// When the load last began to look for an entry. A fetch counts as begun then, because its
    /// record builds on what was known then.
    looked: Timestamp,
}

struct Known {
    record: Record,
    has_rules: bool,
    /// An expired entry with a large file is not held during a fetch, if the store has that file.
    /// Otherwise a thousand stalled sites would keep a thousand such files in memory.
    entry: Option<Arc<Entry>>,
    /// A `cache clear` may have ended the entry, although it looks fresh.
    is_cleared: bool,
}

/// Whether this gate or its fleet has a fresh entry.
enum CacheLookup {
    Hit(Arc<Entry>, CacheUse),
    /// The file must be fetched. In a fleet, the lease makes this gate the one to do so.
    Miss(Option<Lease>),
}

pub(super) async fn load(
    cache: Arc<RobotsCache>,
    key: Key,
    context: FetchContext,
    permit: MaybePermit,
) -> Result<Found, Error> {
    let (cache, key, context) = (&cache, &key, &context);
    let mut load = Load {
        cache,
        key,
        context,
        permit,
        room: Room::default(),
        stored_file: None,
        known: None,
        looked: Timestamp::now(),
    };
    for _ in 0..=MAX_RESTARTS {
        if let Some(found) = load.claim_and_try().await? {
            return Ok(found);
        }
    }
    Err(Error::Internal("the entry was cleared or replaced during each fetch".into()))
}

impl Load<'_> {
    /// Like [`Load::try_once`], but fetches only with the claim, and holds that until the entry is
    /// saved. The permit is kept during a wait, so that this gate can take over at once.
    async fn claim_and_try(&mut self) -> Result<Option<Found>, Error> {
        let Some(backing) = self.cache.backing() else {
            let clears = self.recall().await?;
            return self.try_once(None, clears).await;
        };
        let patience = self.longest_fetching() + LEASE_MARGIN;
        let mut claimant =
            backing.store.claims().claimant(&self.key.to_string(), patience, patience * MAX_LEASES);
        let mut has_waited = false;
        let (claim, clears) = loop {
            let claim = claimant.try_claim();
            let clears = self.recall().await?;
            if claim.is_some() || self.known_entry().is_some_and(|it| self.context.can_use(&it)) {
                break (claim, clears);
            }
            tracing::debug!("another gate is fetching {}", self.key);
            has_waited = true;
            self.room.release();
            claimant.wait().await;
        };
        let found = tokio::select! {
            biased;
            found = self.try_once(claim.as_ref(), clears) => found?,
            Some(never) = async { Some(claim.as_ref()?.keep_alive().await) } => match never {},
        };
        Ok(found.map(|(entry, how)| match how {
            CacheUse::Hit if has_waited => (entry, CacheUse::Joined),
            how => (entry, how),
        }))
    }

    /// Takes up the last entry that memory or the store has.
    async fn recall(&mut self) -> Result<ClearsSeen, Error> {
        self.looked = Timestamp::now();
        let last = self.cache.last_entry(self.key, &self.room).await?;
        self.stored_file = last.stored_file;
        self.known = last.entry.map(|entry| self.know(entry));
        Ok(last.clears)
    }

    /// `None` if a `cache clear` came in between: what was loaded may be the very file that the
    /// operator wanted gone. Also `None` if another gate has fetched the file since.
    async fn try_once(
        &mut self,
        claim: Option<&Claim<'_>>,
        clears: ClearsSeen,
    ) -> Result<Option<Found>, Error> {
        let lookup = match self.cache.fleet() {
            Some(fleet) => Box::pin(self.look_up_in_fleet(fleet)).await?,
            None => self.look_up_here(),
        };
        let (entry, how) = match lookup {
            CacheLookup::Hit(entry, how) => (entry, how),
            CacheLookup::Miss(lease) => {
                let Self { cache, key, context, .. } = *self;
                let leader = Leader {
                    cache,
                    key,
                    context,
                    claim,
                    lease: lease.as_ref(),
                    is_following: false.into(),
                };
                let unverified = self.known_entry().filter(|it| {
                    !context.trusts(&it.record) && !it.remaining(context.lifetimes()).is_zero()
                });
                let fetched = self.fetch_entry(&leader).await;
                let Ok(Some(entry)) = fetched else {
                    if let Some(lease) = lease {
                        lease.release().await;
                    }
                    return fetched.map(|_| None);
                };
                if let Some(unverified) = unverified.filter(|_| entry.record.answer.is_none()) {
                    if let Some(lease) = lease {
                        lease.release().await;
                    }
                    cache.put_beside(key, unverified, &entry);
                    return Ok(Some((entry, CacheUse::Fetched)));
                }
                if let Some(lease) = lease
                    && !lease.publish(&entry.record, entry.bytes()).await
                {
                    return Ok(None);
                }
                (entry, CacheUse::Fetched)
            }
        };
        let put = self.cache.put(self.key, &entry, how, clears).await?;
        Ok((put == Put::Stored).then_some((entry, how)))
    }

    fn know(&self, entry: Arc<Entry>) -> Known {
        let can_let_go = entry.is_large()
            && entry.record.version().map(|version| version.sha256) == self.stored_file
            && entry.remaining(self.context.lifetimes()).is_zero();
        Known {
            record: entry.record.clone(),
            has_rules: entry.has_rules(),
            entry: (!can_let_go).then_some(entry),
            is_cleared: false,
        }
    }

    fn known_entry(&self) -> Option<Arc<Entry>> {
        self.known.as_ref().filter(|known| !known.is_cleared)?.entry.clone()
    }

    fn look_up_here(&self) -> CacheLookup {
        let Some(entry) = self.known_entry().filter(|entry| self.context.can_use(entry)) else {
            return CacheLookup::Miss(None);
        };
        tracing::debug!("{} is in the store", self.key);
        CacheLookup::Hit(entry, CacheUse::Hit)
    }

    async fn look_up_in_fleet(&mut self, fleet: &Arc<Fleet>) -> Result<CacheLookup, Error> {
        let Self { key, context, .. } = *self;
        // If only the commit failed last time, the fleet has nothing to add.
        if self.known_entry().is_some_and(|entry| !entry.is_saved() && context.can_use(&entry)) {
            return Ok(self.look_up_here());
        }
        let lease_time = self.longest_fetching() + LEASE_MARGIN;
        // A holder renews its lease for each further try.
        let leases = MAX_LEASES + context.settings.pacing.retries;
        let give_up = Instant::now() + lease_time * leases + MAX_PAUSING;
        let mut seen = String::new();
        let mut how = CacheUse::Hit;
        while Instant::now() < give_up {
            self.looked = Timestamp::now();
            match fleet.claim(key, &seen, lease_time).await {
                Ok(Claimed::Lease(lease)) => {
                    let fresh = self
                        .known_entry()
                        .filter(|own| !own.remaining(context.lifetimes()).is_zero());
                    if let (Some(own), Some(known)) = (fresh, &mut self.known) {
                        known.is_cleared = lease.may_have_cleared(&own.record).await;
                    }
                    let Some(own) = self.known_entry().filter(|own| context.can_use(own)) else {
                        return Ok(CacheLookup::Miss(Some(lease)));
                    };
                    // The server has lost the entry, or had no room for it.
                    if lease.publish(&own.record, own.bytes()).await {
                        return Ok(CacheLookup::Hit(own, how));
                    }
                }
                Ok(Claimed::Busy) => {
                    if how != CacheUse::Joined {
                        tracing::debug!("another gate is fetching {key}");
                    }
                    how = CacheUse::Joined;
                    self.permit = None;
                    self.room.release();
                    sleep(LEASE_POLL).await;
                }
                Ok(Claimed::Unreadable { stamp }) => seen = stamp,
                Ok(Claimed::Entry { stamp, record, file }) => {
                    seen = stamp;
                    let Some(shared) = self.cache.new_entry(key, *record, file).await? else {
                        continue;
                    };
                    if context.can_use(&shared) {
                        tracing::debug!("{key} is in the fleet");
                        return Ok(CacheLookup::Hit(shared, how));
                    }
                    let own = self.known.as_ref();
                    if own.is_none_or(|own| own.record.began() <= shared.record.began()) {
                        self.known = Some(self.know(shared));
                    }
                }
                Err(outage) => {
                    return match self.look_up_here() {
                        CacheLookup::Miss(_) if !fleet.may_act_alone() => Err(Error::Fleet(outage)),
                        lookup => Ok(lookup),
                    };
                }
            }
        }
        Err(Error::Fleet(Outage("other gates began the fetch and never finished it".into())))
    }

    /// Fetches without credentials, unless the known entry has that answer. If the site keeps the
    /// file back, a second fetch carries the request's credentials. `None` is as for [`Load::ask`].
    async fn fetch_entry(&mut self, leader: &Leader<'_>) -> Result<Option<Arc<Entry>>, Error> {
        self.permit.as_ref().ok_or(Error::NoPermit)?;
        let context = self.context;
        let lifetimes = context.lifetimes();
        let mut entry = self.known_entry().filter(|entry| context.is_current(entry));
        if entry.is_none() {
            let known = self.known.as_ref().filter(|known| context.trusts(&known.record));
            let previous = known.map(|it| Previous { record: &it.record, has_rules: it.has_rules });
            let uncleared = known.filter(|it| !it.is_cleared).map(|it| &it.record);
            // Credentials that failed for another gate's reasons are tried again.
            let uncleared = uncleared.filter(|record| !context.may_fare_better(record));
            let crawler = context.crawler();
            let update = |fetched: &Fetched| {
                let result = fetched.result.clone();
                let mut record =
                    Record::after(previous, result, &crawler, Timestamp::now(), lifetimes);
                if let Some(restriction) = fetched.restriction_after(previous) {
                    record.restrict(restriction, uncleared);
                }
                record
            };
            let ask = Ask { known: known.and_then(|it| it.record.version()), credentials: None };
            entry = self.ask(leader, ask, update).await?;
        }
        let Some(entry) = entry else { return Ok(None) };
        let Some(id) = context.credentials_to_try(&entry) else { return Ok(Some(entry)) };
        self.known = Some(self.know(entry.clone()));
        let previous = Previous { record: &entry.record, has_rules: entry.has_rules() };
        let update = |fetched: &Fetched| {
            let result = fetched.result.clone();
            let outcome = fetched.try_outcome();
            Record::after_try(previous, result, outcome, id.clone(), Timestamp::now(), lifetimes)
        };
        let ask = Ask { known: None, credentials: context.credentials.as_deref() };
        Box::pin(self.ask(leader, ask, update)).await
    }

    /// Asks the site, and gives the entry for the record that `update` makes of the answer. `None`
    /// if the record cites the known file, and that file has left the store meanwhile.
    async fn ask(
        &self,
        leader: &Leader<'_>,
        ask: Ask<'_>,
        update: impl Fn(&Fetched) -> Record,
    ) -> Result<Option<Arc<Entry>>, Error> {
        let mut retries = self.context.retries(self.key.resource);
        let (record, fetched) = loop {
            self.room.release();
            let mut requests = Vec::new();
            let fetched = self.fetch_unless_blocked(leader, ask, &mut requests).await?;
            let record = self.stamp(update(&fetched), &fetched);
            let pause = fetched.passing_failure(self.key.resource).and_then(|failure| {
                let length =
                    retries.take(failure.retry_after.map_or(Duration::ZERO, |it| it.wait))?;
                Some(Pause::new(Instant::now() + length, failure.retry_after))
            });
            let fetch =
                audit::Fetch { retried: pause.is_some(), ..self.unreachable(ask, &requests) };
            self.log_fetch(fetch, &fetched, &record);
            let Some(pause) = pause else { break (record, fetched) };
            self.room.release();
            leader.pause(pause).await;
        };
        let is_targets_file = |target: &Arc<Entry>| {
            target.file.as_ref().map(|it| it.sha256) == record.version().map(|it| it.sha256)
        };
        let is_at_hand = is_cited(&fetched.result, &record)
            || fetched.target.as_ref().is_some_and(is_targets_file);
        let mut bytes = fetched.body.filter(|_| is_at_hand);
        // The record may cite the known file, whatever has come in its place.
        if let (None, Some(cited)) = (&bytes, record.version()) {
            let earlier = match self.known.as_ref().and_then(|known| known.entry.clone()) {
                Some(entry) => Some(entry),
                None => self.cache.last_entry(self.key, &self.room).await?.entry,
            };
            let file = earlier.and_then(|entry| entry.file.clone());
            bytes = file.filter(|file| file.sha256 == cited.sha256).map(|file| file.bytes.clone());
        }
        self.cache.new_entry(self.key, record, bytes).await
    }

    /// Adds what other gates need to judge the record: when its fetch began, and where it went.
    fn stamp(&self, mut record: Record, fetched: &Fetched) -> Record {
        record.redirects = fetched.origins.iter().skip(1).map(ToString::to_string).collect();
        record.unverified = self.unverified_hosts(&record, fetched);
        if let Some(target) = &fetched.target {
            record.inherit(&target.record, target.remaining(self.context.lifetimes()));
        }
        record.took = record.fetched.duration_since(self.looked).try_into().unwrap_or_default();
        if let Some(failure) = record.failure.as_mut().filter(|it| it.approach.is_none()) {
            failure.approach = approach::of(self.context, fetched, failure).map(Box::new);
            failure.cause = fetched.attribute(&failure.cause);
        }
        record
    }

    /// The hosts that the fetch took on trust, and those behind whatever the record keeps of an
    /// earlier fetch or of another origin's.
    fn unverified_hosts(&self, record: &Record, fetched: &Fetched) -> Box<[Host]> {
        let own = fetched.origins.iter().filter(|origin| self.context.skips_verification(origin));
        let earlier = self.known.as_ref().map(|known| &known.record).filter(|_| record.is_stale());
        let sources = earlier.into_iter().chain(fetched.target.as_ref().map(|it| &it.record));
        let inherited = sources.flat_map(|record| record.unverified.iter().cloned());
        let hosts = HashSet::<_>::from_iter(own.map(|origin| origin.host.clone()).chain(inherited));
        hosts.into_iter().collect()
    }

    async fn fetch_unless_blocked(
        &self,
        leader: &Leader<'_>,
        ask: Ask<'_>,
        requests: &mut Vec<OwnRequest>,
    ) -> Result<Fetched, Error> {
        let overrides = &self.context.upstream.overrides;
        let host = &self.key.origin.host;
        if let Some(Treatment::Block(block)) = overrides.current().host_treatment(host) {
            return Err(Error::Blocked(block.clone()));
        }
        tracing::debug!("fetching {}", self.key);
        let wait_for_room = self.cache.fleet().map_or(MAX_WAIT_FOR_ROOM, |_| Duration::ZERO);
        let block = tokio::select! {
            biased;
            block = overrides.blocked(|it| it.host_treatment(host)) => block,
            fetched = fetch(leader, ask, &self.room, wait_for_room, requests) => return fetched,
        };
        self.log(&audit::Fetch {
            error: Some(audit::CUT_BY_BLOCK),
            ..self.unreachable(ask, requests)
        });
        Err(Error::Blocked(block))
    }

    /// The longest that this load can take to fetch without renewing its claim.
    fn longest_fetching(&self) -> Duration {
        let timeout = self.context.settings.robots.fetch_timeout;
        if self.context.credentials.is_some() { 2 * timeout } else { timeout }
    }

    /// Logs `fetch` with its result. `record` is what came of it.
    fn log_fetch(&self, fetch: audit::Fetch<'_>, fetched: &Fetched, record: &Record) {
        let result = &fetched.result;
        let is_cited = is_cited(result, record);
        let outcome = match result {
            FetchResult::File { .. } | FetchResult::WebPage { .. } if is_cited => {
                FetchOutcome::Rules
            }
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
        self.log(&audit::Fetch {
            outcome,
            status: fetched.status,
            sha256: record.version().filter(|_| is_cited).map(|version| &version.sha256),
            error: failure.map(|it| fetched.attribute(&it.cause)).as_deref(),
            ..fetch
        });
    }

    /// The audit record of a fetch that brought nothing.
    fn unreachable<'a>(&'a self, ask: Ask<'_>, requests: &'a [OwnRequest]) -> audit::Fetch<'a> {
        audit::Fetch {
            resource: self.key.resource,
            origin: &self.key.origin,
            outcome: FetchOutcome::Unreachable,
            status: None,
            sha256: None,
            error: None,
            with_credentials: ask.credentials.is_some(),
            retried: false,
            requests,
        }
    }

    fn log(&self, fetch: &audit::Fetch<'_>) {
        let audit::Fetch { outcome, status, error, .. } = fetch;
        tracing::debug!(status, error, "fetched {}: {outcome:?}", self.key);
        if let Some(backing) = self.cache.backing() {
            backing.audit.fetch(fetch);
        }
    }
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
