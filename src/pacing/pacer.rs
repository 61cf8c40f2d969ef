//! The schedules of all hosts, and the limits that they share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;

use super::accounts::Accounts;
use super::domains::Domains;
use super::error::PacingError;
use super::fetches::Fetches;
use super::group::{HostGroup, HostState};
use super::groups::Groups;
use super::journal::JournalError;
use super::ledger::{Directory, Home, Ledger};
use super::page_loads::PageLoads;
use super::request::{GroupName, PacingRequest};
use super::rules::{BackoffCause, BudgetUse, Counters, Event, Observation};
use super::waiters::WaitingRoom;
use crate::fleet::Fleet;
use crate::policy::client::Client;
use crate::policy::pacing::WaitCause;
use crate::store::{self, Store};

/// A sweep leaves so many groups in memory, and moves the idle ones beyond that to the store.
const MAX_IN_MEMORY: usize = 16_384;
/// How many groups are written to the store in one transaction.
const SAVE_BATCH: usize = 256;

pub struct Pacer {
    groups: Arc<Groups>,
    ledger: Arc<Ledger>,
    fetches: Arc<Fetches>,
    waiting_room: Arc<WaitingRoom>,
    accounts: Accounts,
    domains: Domains,
    page_loads: PageLoads,
}

impl Pacer {
    /// Without a store, a pacer remembers each host only in memory.
    pub fn new(max_fetches: usize, store: Option<Store>, fleet: Option<Arc<Fleet>>) -> Arc<Self> {
        let ledger = Ledger::new(fleet.map_or(Home::Memory, Home::Fleet), store);
        Self::with_ledger(max_fetches, Arc::default(), ledger)
    }

    /// A pacer that acts as one with all others on `state_dir`.
    pub fn in_directory(
        max_fetches: usize,
        store: Store,
        state_dir: &Path,
    ) -> Result<Arc<Self>, JournalError> {
        let groups = Arc::<Groups>::default();
        let directory = Directory::join(state_dir, store.clone(), groups.clone())?;
        let ledger = Ledger::new(Home::Directory(directory), Some(store));
        Ok(Self::with_ledger(max_fetches, groups, ledger))
    }

    /// Loads the hosts that an earlier process has left in a back-off, so that `status` lists them.
    /// Any other pace is loaded by the first request that needs it.
    pub async fn restore(&self) -> Result<(), store::Error> {
        if let Some(directory) = self.ledger.directory() {
            directory.take_over().await;
        }
        self.ledger.load_backoffs(|name| self.groups.named(name)).await
    }

    /// Leaves all that the pacer knows with the other gates and in the store, before a stop.
    pub async fn save(&self) -> Result<(), store::Error> {
        self.accounts.settle().await;
        self.ledger.save_all(self.groups.all()).await
    }

    /// Tells the gates on the state directory that this one has saved everything and sends no more.
    /// Without this, they allow for unsaved sends.
    pub async fn leave(&self) {
        if let Some(directory) = self.ledger.directory() {
            directory.leave().await;
        }
    }

    /// Moves idle paces from the state directory's journal to the store, and goes back to deciding
    /// in memory once the other gates have gone. This is due every few seconds.
    pub async fn tidy(&self) {
        if let Some(directory) = self.ledger.directory() {
            directory.tidy().await;
        }
    }

    /// Returns once the paces that this gate has put into the journal would outlast a power cut.
    pub async fn sync(&self) {
        if let Some(directory) = self.ledger.directory() {
            directory.sync().await;
        }
    }

    /// Sends every waiting request back to be evaluated again. Each keeps its place.
    pub fn interrupt(&self) {
        self.waiting_room.interrupt();
    }

    /// From now on, a request is refused if it cannot leave within `time`.
    pub fn close_after(&self, time: Duration) {
        self.waiting_room.close_at(Instant::now() + time);
    }

    /// Waits for [`Self::close_after`], and gives the last moment at which a request may leave.
    pub async fn closing(&self) -> Instant {
        self.waiting_room.closing().await
    }

    pub fn page_loads(&self) -> &PageLoads {
        &self.page_loads
    }

    /// What the client has used of its quota, with the limits and the end of the period. This reads
    /// only memory. `None` if the client has no quota, or its count has yet to be read.
    pub fn quota_use(&self, client: &Client) -> Option<BudgetUse> {
        self.accounts.quota_use(client)
    }

    pub fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    pub fn queued(&self) -> usize {
        self.waiting_room.len()
    }

    /// Drops the groups that can no longer delay a request, starts to move the excess to the store,
    /// and tells other gates what they have missed in an outage. This visits every group, so call it
    /// from a blocking task.
    pub fn sweep(self: &Arc<Self>) {
        self.groups.all().iter().for_each(|group| self.ledger.share_soon(group));
        self.domains.sweep(Instant::now());
        let excess = self.groups.sweep(MAX_IN_MEMORY, Instant::now());
        if let (false, Ok(runtime)) = (excess.is_empty(), Handle::try_current()) {
            let pacer = self.clone();
            runtime.spawn(async move { pacer.move_to_store(excess).await });
        }
    }

    /// Sends the request's host nothing for `wait`, or else for the next of the doubling pauses, as
    /// after a 429 to a page. The back-off applies to the group that the host is in, or else to the
    /// one that the request names.
    pub async fn back_off(
        &self,
        request: PacingRequest<'_>,
        wait: Option<Duration>,
        cause: BackoffCause,
    ) {
        if Some(cause.time) <= request.resumed {
            return;
        }
        let host = &request.host;
        let at = Instant::now();
        let group = loop {
            let joined = self.groups.joined_by(host);
            let group = joined.unwrap_or_else(|| self.groups.find(host, &request.group));
            if group.keep(at) {
                break group;
            }
        };
        // The back-off starts even if the store fails, and a later load merges the two paces.
        let _ = self.ledger.load(&group).await;
        self.ledger.resume(&group, &request);
        let cause = Arc::new(cause);
        let event = Event::SlowDown { retry_after: wait, cause: cause.clone(), too_fast: None };
        self.ledger.observe(&group, Observation { event, params: request.params.into(), at });
        let wait = wait.unwrap_or_else(|| group.lock().schedule.pace.backoff.pause);
        self.domains.on_too_fast(host, wait, &cause, at);
        self.ledger.publish(&group).await;
    }

    /// Ends the host's back-off and learned gap now, as its next request would.
    pub fn resume(&self, request: &PacingRequest<'_>) {
        if let Some(group) = self.groups.peek(&request.host, &request.group) {
            self.ledger.resume(&group, request);
        }
    }

    /// The hosts that have requests waiting, or are in a back-off or a pause, or keep a learned gap.
    pub fn busy(&self) -> Vec<HostState> {
        let mut awaiting = self.fetches.awaiting_by_host();
        let now = Instant::now();
        let mut busy = Vec::new();
        for group in self.groups.of_hosts() {
            let mut state = group.describe(now);
            if let GroupName::Host(host) = group.name() {
                state.awaiting_robots = awaiting.remove(host).unwrap_or(0);
            }
            let is_stopped = state.backoff.is_some() || state.pause.is_some();
            if state.waiting() > 0 || is_stopped || state.learned.is_some() {
                busy.push(state);
            }
        }
        busy.extend(awaiting.into_iter().map(|(host, awaiting_robots)| HostState {
            awaiting_robots,
            ..HostGroup::new(GroupName::Host(host)).describe(now)
        }));
        busy
    }

    /// The request's host, busy or not, with what the store and other gates know of it.
    pub async fn inspect(&self, request: &PacingRequest<'_>) -> Result<HostState, PacingError> {
        let group = self.peek(request).await?;
        let params = &request.params;
        let mut state = HostState {
            awaiting_robots: self.fetches.awaiting(&request.host),
            pause: None,
            paused_for: None,
            ..group.describe(Instant::now())
        };
        if params.has_counters() {
            let (counters, now) = self.ledger.counters(&group).await;
            state.pause = counters.check_any_crawler(params, now).err();
            state.budget = counters.used_of(params, now);
        }
        Ok(state)
    }

    /// The least that the request would wait if it came now, and for what. `None` if it could
    /// leave. Asking takes no slot and no place in a queue.
    pub async fn preview(
        &self,
        request: &PacingRequest<'_>,
    ) -> Result<Option<(Duration, WaitCause)>, PacingError> {
        if self.waiting_room.closes().is_some() {
            return Err(PacingError::Closed);
        }
        self.ledger.check_home(&request.group).map_err(PacingError::Fleet)?;
        let group = self.peek(request).await?;
        if request.params.has_counters() {
            let (counters, now) = self.ledger.counters(&group).await;
            counters.check(&request.params, now).map_err(PacingError::Stopped)?;
        }
        group.preview(request, &self.waiting_room)
    }

    /// The groups that [`Self::busy`] lists as paused, with their counters.
    pub fn paused(&self) -> Vec<(GroupName, Counters)> {
        let groups = self.groups.of_hosts();
        let now = Instant::now();
        let paused = groups.iter().filter_map(|group| {
            let state = group.lock();
            let counters = state.schedule.pace.counters.as_deref().filter(|_| state.is_paused(now));
            Some((group.name().clone(), counters?.clone()))
        });
        paused.collect()
    }

    /// Has [`Self::busy`] list the group as paused only if its counters stop `request`.
    pub async fn review_pause(&self, name: &GroupName, request: Option<&PacingRequest<'_>>) {
        let group = self.groups.named(name);
        let Some(PacingRequest { params, .. }) = request else { return group.lock().hide_pause() };
        if self.ledger.load(&group).await.is_ok() {
            let (counters, now) = self.ledger.counters(&group).await;
            let stop = counters.check_any_crawler(params, now).err();
            group.lock().show_pause(params, stop, counters.used_of(params, now));
        }
    }

    /// The request's group, with its pace up to date.
    pub(super) async fn group_for(
        &self,
        request: &PacingRequest<'_>,
    ) -> Result<Arc<HostGroup>, PacingError> {
        let host = &request.host;
        if let GroupName::Fetches(_) = request.group {
            let group = self.groups.named(&request.group);
            return self.ledger.load(&group).await.map(|()| group);
        }
        // A host that joins a group takes its own gaps along, and those may be in the store.
        let mut former = None::<Arc<HostGroup>>;
        if !request.group.is_host(host) && self.groups.joined_by(host).is_none() {
            // A sweep can drop the former group while it loads, since it has no pace until then.
            while former.as_ref().is_none_or(|group| group.is_dropped()) {
                let own = former.insert(self.groups.named(&GroupName::Host(host.clone())));
                self.ledger.load(own).await?;
            }
        }
        let group = self.groups.find(host, &request.group);
        self.bring_up_to_date(&group, request).await?;
        Ok(group)
    }

    /// Saves idle groups, and drops from memory those that no request has touched meanwhile. While
    /// the store fails, the groups stay.
    pub(super) async fn move_to_store(&self, mut groups: Vec<Arc<HostGroup>>) {
        while !groups.is_empty() && self.ledger.has_store() {
            let batch = groups.split_off(groups.len().saturating_sub(SAVE_BATCH));
            let paces = Vec::from_iter(batch.iter().map(|it| it.lock().schedule.pace.clone()));
            if self.ledger.save(batch.clone()).await.is_err() {
                return;
            }
            for (group, saved) in batch.into_iter().zip(paces) {
                self.groups.forget(group, &saved);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn groups(&self) -> &Groups {
        &self.groups
    }

    pub(super) fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub fn domains(&self) -> &Domains {
        &self.domains
    }

    pub(super) fn fetches(&self) -> &Arc<Fetches> {
        &self.fetches
    }

    pub(super) fn waiting_room(&self) -> &WaitingRoom {
        &self.waiting_room
    }

    fn with_ledger(max_fetches: usize, groups: Arc<Groups>, ledger: Arc<Ledger>) -> Arc<Self> {
        let fetches = Fetches::new(max_fetches);
        let waiting_room = Arc::<WaitingRoom>::default();
        let accounts = Accounts::new(groups.clone(), ledger.clone(), waiting_room.clone());
        Arc::new(Self {
            groups,
            ledger,
            fetches,
            waiting_room,
            accounts,
            domains: Domains::default(),
            page_loads: PageLoads::default(),
        })
    }

    /// Loads the group's pace, and applies the operator's last resume and any back-off of the
    /// request's domain.
    async fn bring_up_to_date(
        &self,
        group: &Arc<HostGroup>,
        request: &PacingRequest<'_>,
    ) -> Result<(), PacingError> {
        self.ledger.load(group).await?;
        if request.host != request.origin.host {
            self.ledger.load_www(group, &request.origin.host).await;
        }
        self.ledger.resume(group, request);
        if let Some((until, cause)) = self.domains.backoff(&request.host)
            && Some(cause.time) > request.resumed
            && group.lock().schedule.pace.backoff.until < Some(until)
        {
            let params = request.params.clone().into();
            let at = Instant::now();
            let event = Event::SlowDown { retry_after: Some(until - at), cause, too_fast: None };
            self.ledger.note(group, Observation { event, params, at });
        }
        Ok(())
    }

    /// The request's group as the store and other gates have it. A group that was not in memory is
    /// forgotten again.
    async fn peek(&self, request: &PacingRequest<'_>) -> Result<Arc<HostGroup>, PacingError> {
        let known = self.groups.peek(&request.host, &request.group);
        let group = known.unwrap_or_else(|| HostGroup::new(request.group.clone()));
        self.bring_up_to_date(&group, request).await?;
        self.ledger.refresh(&group).await;
        Ok(group)
    }
}
