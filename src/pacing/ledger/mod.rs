//! The one interface to where a group's [`Pace`] lives.
//!
//! A gate always keeps its own copy of a pace up to date, and [`Home`] says which copy decides
//! whether a request may leave. Where several gates share one, `shared.rs` runs the same rules on it
//! as the gate runs on its own.
//!
//! - With [`Home::Directory`], the gate's own copy decides while the gate is alone on its state
//!   directory, and otherwise the copy in the journal there does (`directory.rs`).
//! - With [`Home::Fleet`], the server's copy decides, and the gate's own serves in an outage
//!   (`fleet.rs`).
//! - With [`Home::Memory`], as in `crawlgate check`, the gate's own copy always decides.
//!
//! A pace is read from the store before its first use, and written back as it changes (`stored.rs`),
//! so that a restart is no way round a gap, a back-off or a budget. The store, the journal and the
//! server hold a pace in the same form, which `fields.rs` defines.

mod directory;
pub mod fields;
mod fleet;
mod reports;
pub mod shared;
mod stored;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

pub use self::directory::{Clearance, Directory};
use self::directory::{HOLD_MARGIN, LocalSlot};
use self::fields::Clocks;
use self::fleet::FleetSlot;
pub use self::reports::Listing;
use self::reports::Reports;
pub use self::stored::{fits_store, stored_counters};
use super::error::PacingError;
use super::group::HostGroup;
use super::request::{GroupName, PacingRequest};
use super::rules::{
    Counters, Event, MAX_UNSAVED_DELAY, Observation, Order, Pace, PacingParams, Receipt,
};
use crate::fleet::{Fleet, Hold, Outage};
use crate::store::{self, Store};
use crate::target::Host;
use crate::throttle::Throttle;

/// How many observations of one group can wait to be shared.
const MAX_UNSHARED: usize = 1024;
/// How long a request waits for its send to be saved. A slow store must not stop the crawl.
const SAVE_TIMEOUT: Duration = Duration::from_millis(250);
/// How often, and for how long, an order is tried again while other gates come first.
const SETTLE_RETRY: Duration = Duration::from_millis(5);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Ledger {
    home: Home,
    store: Option<Store>,
}

/// Which copy of a pace decides whether a request may leave.
pub enum Home {
    Memory,
    Directory(Arc<Directory>),
    Fleet(Arc<Fleet>),
}

/// How the gate's own copy of a pace differs from the store's and a shared one.
#[derive(Default)]
pub struct SyncState {
    /// The counters as this process last saw them in the store, which shows what other processes
    /// have added since. A fleet has none, because its server does the adding.
    stored_counters: Option<Box<Counters>>,
    /// What the other gates have yet to be told, oldest first.
    unshared: Vec<Observation>,
    /// Whether every count of the gate's own is either in the fleet or in `unshared`. Counts from
    /// the store, or from a long outage, may be in neither.
    fleet_has_all_counts: bool,
    /// Whether the fleet's key for the host's `www.` name has been read.
    has_www_pace: bool,
    /// Present once the gate has shared the pace through the state directory.
    reports: Option<Box<Reports>>,
}

/// A send that has been entered in a group's pace. Dropping it takes the request out of the budget
/// again.
pub struct Booking {
    is_without_fleet: bool,
    _hold: Option<Hold>,
    clearance: Option<Clearance>,
    refund: Option<(Arc<Ledger>, Arc<HostGroup>, Observation)>,
}

/// What is left of a [`Booking`] on a state directory once its request is about to be written.
pub struct Departure {
    clearance: Clearance,
    refund: Option<Box<Observation>>,
    /// When the send was entered in a pace that decides. Any later hand-over includes the send.
    recorded: Option<Instant>,
}

impl Ledger {
    pub fn new(home: Home, store: Option<Store>) -> Arc<Self> {
        Arc::new(Self { home, store })
    }

    pub fn directory(&self) -> Option<&Arc<Directory>> {
        match &self.home {
            Home::Directory(directory) => Some(directory),
            Home::Memory | Home::Fleet(_) => None,
        }
    }

    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    /// Reads the group's pace from the store, unless that has been done.
    pub async fn load(&self, group: &Arc<HostGroup>) -> Result<(), PacingError> {
        if let Some(directory) = self.directory() {
            return match directory.must_load(group) {
                true => Box::pin(directory.load(group)).await,
                false => Ok(()),
            };
        }
        let Some(store) = self.store.as_ref().filter(|_| !group.is_loaded()) else { return Ok(()) };
        let loading = async {
            let _syncing = group.lock_for_sync().await;
            if !group.is_loaded() {
                let fields = store.pace(group.name().to_string()).await?;
                stored::adopt(store, &self.home, group, &fields);
            }
            Ok(())
        };
        Box::pin(loading).await.map_err(|error: store::Error| unreadable(group, &error))
    }

    /// Adds any pace that the fleet has under the `www.` name of the group's host. In an outage, a
    /// later request does so. The store gives such a pace together with the host's own.
    pub async fn load_www(&self, group: &HostGroup, www: &Host) {
        if let Home::Fleet(fleet) = &self.home
            && fleet.check(www).is_ok()
        {
            let _ = Box::pin(fleet::adopt_www(fleet, group, www)).await;
        }
    }

    /// Loads some of the groups that the store has in a back-off. `group_named` makes each.
    pub async fn load_backoffs(
        &self,
        group_named: impl Fn(&GroupName) -> Arc<HostGroup>,
    ) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        let term = self.directory().and_then(|directory| directory.term());
        for (name, fields) in store.backoffs().await? {
            let Ok(group) = name.parse().map(|name| group_named(&name)) else { continue };
            match self.directory() {
                Some(directory) => directory.adopt(&group, &fields, term),
                None => stored::adopt(store, &self.home, &group, &fields),
            }
        }
        Ok(())
    }

    /// Returns once the groups' paces are in the store.
    pub async fn save(&self, groups: Vec<Arc<HostGroup>>) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        store.save_paces(groups).await
    }

    /// Leaves all that the gate knows of the groups with the other gates and in the store.
    pub async fn save_all(
        self: &Arc<Self>,
        mut groups: Vec<Arc<HostGroup>>,
    ) -> Result<(), store::Error> {
        for group in &groups {
            self.share(group).await;
        }
        if let Some(directory) = self.directory() {
            directory.empty_journal().await;
            groups.retain(|group| directory.decides(group));
            if groups.is_empty() {
                return Ok(());
            }
        }
        self.save(groups).await
    }

    /// Fails if the gate must not send to `group` because the pace's home cannot be reached.
    pub fn check_home(&self, group: &GroupName) -> Result<(), Outage> {
        match &self.home {
            Home::Fleet(fleet) if !fleet.may_act_alone() => fleet.check(group),
            Home::Fleet(_) | Home::Directory(_) | Home::Memory => Ok(()),
        }
    }

    /// Whether the gate is going on without any of its fleet's servers.
    pub fn is_without_fleet(&self) -> bool {
        matches!(&self.home, Home::Fleet(fleet) if fleet.may_act_alone() && !fleet.is_up())
    }

    /// Fails if the budget is spent or the site is being left alone.
    pub async fn check(&self, group: &HostGroup, params: &PacingParams) -> Result<(), PacingError> {
        let (counters, now) = self.counters(group).await;
        let checked = counters.check(params, now);
        group.lock().show_pause(params, checked.clone().err(), counters.used_of(params, now));
        checked.map_err(PacingError::Stopped)
    }

    /// The counters that decide, and the time on their clock.
    pub async fn counters(&self, group: &HostGroup) -> (Counters, Timestamp) {
        // Once the gate has counters of its own, they follow the fleet's for use in an outage.
        let own = Counters::clone(group.lock().schedule.pace.counters.get_or_insert_default());
        if let Some((pace, now)) = self.read_shared(group).await
            && let Some(counters) = pace.counters
        {
            return (*counters, now);
        }
        (own, Timestamp::now())
    }

    /// Takes over what other gates have sent. In an outage, the gate's own pace stands.
    pub async fn refresh(&self, group: &HostGroup) {
        if let Some((pace, _)) = self.read_shared(group).await {
            group.lock().schedule.pace.merge(&pace);
        }
    }

    /// Ends the group's back-off and learned gap, if the operator has resumed the request's host
    /// since they began.
    pub fn resume(self: &Arc<Self>, group: &Arc<HostGroup>, request: &PacingRequest<'_>) {
        if let Some(time) = request.resumed
            && group.lock().resume(time)
        {
            let event = Event::Resumed(time);
            let params = request.params.clone().into();
            self.note(group, Observation { event, params, at: Instant::now() });
        }
    }

    /// Whether a request that is due at this gate should connect. If other gates on the state
    /// directory stand in its way, the group's schedule has been told until when.
    pub async fn is_clear(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
        arrived: Instant,
        listing: &mut Option<Arc<Listing>>,
    ) -> Result<bool, PacingError> {
        let Some(directory) = self.directory() else { return Ok(true) };
        if !directory.is_past_unsaved(group, params) {
            return Ok(false);
        }
        if directory.decides(group) {
            return Ok(true);
        }
        let listing = Listing::renew(listing, self, group, params);
        let checking = directory.clone().is_clear(listing, params.clone(), arrived);
        tokio::spawn(checking).await.unwrap_or(Err(PacingError::Closed))
    }

    /// Books a send for a request that is due at this gate. `None` means that other gates leave no
    /// slot for it yet, and the group's schedule has been told until when. The caller must not have
    /// waited since `now`.
    pub async fn book(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
        arrived: Instant,
        listing: &mut Option<Arc<Listing>>,
        now: Instant,
    ) -> Result<Option<Booking>, PacingError> {
        let booking = match &self.home {
            Home::Memory => self.book_in_memory(group, params, None),
            Home::Directory(directory) => match directory.clearance_alone(group, now) {
                Some(clearance) => self.book_in_memory(group, params, Some(clearance)),
                None => {
                    let listing = Listing::renew(listing, self, group, params);
                    let (directory, params) = (directory.clone(), params.clone());
                    // A task does this, so that a booking whose client hangs up meanwhile is refunded.
                    let booking = self.clone().book_locally(directory, listing, params, arrived);
                    tokio::spawn(booking).await.unwrap_or(Err(PacingError::Closed))
                }
            },
            Home::Fleet(fleet) => {
                // A task does this, so that a booking whose client hangs up meanwhile is refunded.
                let booking = (self.clone()).book_in_fleet(
                    fleet.clone(),
                    group.clone(),
                    params.clone(),
                    arrived,
                );
                match tokio::spawn(booking).await.unwrap_or(Err(PacingError::Closed)) {
                    Err(PacingError::Fleet(_)) if fleet.may_act_alone() => {
                        self.book_in_memory(group, params, None)
                    }
                    booked => booked,
                }
            }
        }?;
        // The send is saved before it happens, so that not even a crash loses its gap or its count.
        if let (Some(_), Some(store)) = (&booking, &self.store)
            && must_save_send(group, params, now)
            && !group.is_copy()
        {
            self.save_briefly(store, group).await;
        }
        Ok(booking)
    }

    /// Applies an order to the pace of a client, along with all that the gate has observed of it.
    /// This must not be cancelled, or the order may be applied twice.
    pub async fn settle(
        &self,
        group: &Arc<HostGroup>,
        order: &Order,
    ) -> Result<Receipt, PacingError> {
        let began = Instant::now();
        while began.elapsed() < SETTLE_TIMEOUT {
            let receipt = match &self.home {
                Home::Memory => self.settle_in_memory(group, order).await,
                Home::Directory(directory)
                    if directory.clearance_alone(group, Instant::now()).is_some() =>
                {
                    self.settle_in_memory(group, order).await
                }
                Home::Directory(directory) => directory.settle(group, order).await?,
                Home::Fleet(fleet) => match fleet::settle(fleet, group, order).await {
                    Err(_) if fleet.may_act_alone() => self.settle_in_memory(group, order).await,
                    settled => {
                        // The gate's own copy restores the counts if the server loses them.
                        let store = self.store.as_ref().filter(|_| order.requests > 0);
                        store.inspect(|store| store.note_pace(group.clone()));
                        settled.map_err(PacingError::Fleet)?
                    }
                },
            };
            match receipt {
                Some(receipt) => return Ok(receipt),
                None => sleep(SETTLE_RETRY).await,
            }
        }
        let limit = humantime::format_duration(SETTLE_TIMEOUT);
        let cause =
            format!("other gates have kept it busy for {limit}; check for a gate that hangs");
        Err(unreadable(group, &cause))
    }

    /// Whether a request whose booking was committed may be written at `now` without [`Self::renew`].
    pub fn is_cleared(&self, departure: &Departure, now: Instant) -> bool {
        departure.recorded.is_some_and(|at| now - at < HOLD_MARGIN)
            || self.directory().is_none_or(|it| it.is_valid(&departure.clearance, now))
    }

    /// Clears a request again, unless other gates have gone on without it, as they do if this gate is
    /// suspended. In that case the request is taken out of the budget.
    pub async fn renew(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        departure: &mut Departure,
    ) -> bool {
        let Departure { clearance, refund, .. } = departure;
        let Some(directory) = self.directory() else { return true };
        if directory.renew(clearance).await {
            return true;
        }
        if let Some(not_sent) = refund.take().filter(|_| directory.has_counted(clearance)) {
            self.observe(group, *not_sent);
            // The request's next attempt may need the very count that this one gives back.
            self.share(group).await;
        }
        false
    }

    /// Tells any other gates on the state directory how many requests count towards `concurrency`.
    pub fn on_in_flight_changed(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if group.is_copy() {
            self.share_soon(group);
        }
    }

    /// Applies an observation at this gate. True if other gates must be told, by [`Self::publish`].
    pub fn observe(&self, group: &Arc<HostGroup>, observation: Observation) -> bool {
        let state = &mut *group.lock();
        let now = Clocks::now();
        let pace = &mut state.schedule.pace;
        let has_new_times = observation.apply_to_times(pace, observation.at);
        let has_new_counts = observation.apply_to_counters(pace, now.wall(observation.at));
        if has_new_counts {
            state.on_counted(&observation.params);
        }
        if !has_new_times && !has_new_counts {
            return false;
        }
        let is_backoff = matches!(observation.event, Event::SlowDown { .. });
        if is_backoff {
            state.show_backoff(&observation.params);
        }
        // The group must stay in memory until the store has this change, or it would be read stale.
        state.schedule.pace.keep_until(now.monotonic);
        state.wake_next();
        let (is_shared, is_stored) = match &self.home {
            Home::Directory(directory) if !directory.decides(group) => (true, false),
            Home::Directory(_) | Home::Memory => (false, true),
            Home::Fleet(_) => (true, true),
        };
        if let Some(store) = self.store.as_ref().filter(|_| is_stored) {
            store.note_pace(group.clone());
        }
        if is_shared {
            state.sync.keep_unshared(observation);
        }
        is_shared || (is_backoff && self.directory().is_some())
    }

    /// Applies an observation at this gate, and tells the others in the background.
    pub fn note(self: &Arc<Self>, group: &Arc<HostGroup>, observation: Observation) {
        if self.observe(group, observation) {
            self.share_soon(group);
        }
    }

    /// Returns once what this gate has observed binds the others. For a gate that is alone on its state
    /// directory, those are the gates that go on from the store if this one is killed or suspended.
    pub async fn publish(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if let Some((directory, store)) = self.directory().zip(self.store.as_ref())
            && directory.decides(group)
        {
            self.save_briefly(store, group).await;
        }
        self.share(group).await;
    }

    pub fn share_soon(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if let Ok(runtime) = Handle::try_current()
            && self.has_news(group)
            && !matches!(&self.home, Home::Fleet(fleet) if fleet.check(group.name()).is_err())
        {
            runtime.spawn(self.clone().send_news(group.clone()));
        }
    }

    /// Tells the other gates what this one has observed. In an outage, the observations are kept.
    async fn share(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if self.has_news(group) {
            // A task does this, because an update that is cancelled halfway would be made twice.
            let _ = tokio::spawn(self.clone().send_news(group.clone())).await;
        }
    }

    fn has_news(&self, group: &HostGroup) -> bool {
        match &self.home {
            Home::Memory => false,
            Home::Directory(directory) => directory.has_news(group),
            Home::Fleet(_) => !group.lock().sync.unshared.is_empty(),
        }
    }

    async fn send_news(self: Arc<Self>, group: Arc<HostGroup>) {
        match &self.home {
            Home::Directory(directory) => directory.send_news(&group).await,
            Home::Fleet(fleet) if self.has_news(&group) => {
                let _ = fleet::update(fleet, &group, |_| ()).await;
            }
            Home::Fleet(_) | Home::Memory => {}
        }
    }

    /// The shared pace and the time on its clock, if there is one and it can be reached.
    async fn read_shared(&self, group: &HostGroup) -> Option<(Pace, Timestamp)> {
        match &self.home {
            Home::Directory(directory) if !directory.decides(group) => {
                Box::pin(directory.read_pace(group)).await
            }
            Home::Fleet(fleet) => fleet::read(fleet, group).await.ok(),
            Home::Directory(_) | Home::Memory => None,
        }
    }

    async fn save_briefly(&self, store: &Store, group: &Arc<HostGroup>) {
        match store.write_error() {
            None => _ = Box::pin(timeout(SAVE_TIMEOUT, self.save(vec![group.clone()]))).await,
            Some(_) => store.note_pace(group.clone()),
        }
    }

    fn book_in_memory(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
        clearance: Option<Clearance>,
    ) -> Result<Option<Booking>, PacingError> {
        let is_without_fleet = matches!(self.home, Home::Fleet(_));
        if params.has_counters() {
            let state = &mut *group.lock();
            let now = Clocks::now();
            // The pace has just been handed over, so a count here would be lost.
            if group.is_copy() {
                return Ok(None);
            }
            let counters = state.schedule.pace.counters.get_or_insert_default();
            counters.check(params, now.wall).map_err(PacingError::Stopped)?;
            counters.count_request(params, now.wall);
            if is_without_fleet {
                let params = params.clone();
                let at = now.monotonic;
                state.sync.keep_unshared(Observation { event: Event::Counted, params, at });
            }
        }
        let refund = self.refund(group, params);
        Ok(Some(Booking { is_without_fleet, _hold: None, clearance, refund }))
    }

    /// `None` means that the pace has just been handed over to other gates.
    async fn settle_in_memory(&self, group: &Arc<HostGroup>, order: &Order) -> Option<Receipt> {
        let receipt = {
            let state = &mut *group.lock();
            let now = Clocks::now();
            if group.is_copy() {
                return None;
            }
            let receipt = order.apply(&mut state.schedule.pace, now.monotonic, now.wall, None);
            if let Home::Fleet(_) = self.home {
                let params = order.params.clone();
                let at = now.monotonic;
                let counted = Observation { event: Event::Counted, params, at };
                (0..receipt.counted).for_each(|_| state.sync.keep_unshared(counted.clone()));
            }
            receipt
        };
        let has_tokens = !receipt.tokens.is_empty();
        match &self.store {
            Some(store)
                if receipt.counted > 0
                    || (has_tokens && order.params.delay > MAX_UNSAVED_DELAY) =>
            {
                self.save_briefly(store, group).await;
            }
            Some(store) if has_tokens => store.note_pace(group.clone()),
            _ => {}
        }
        Some(receipt)
    }

    async fn book_locally(
        self: Arc<Self>,
        directory: Arc<Directory>,
        listing: Arc<Listing>,
        params: Arc<PacingParams>,
        arrived: Instant,
    ) -> Result<Option<Booking>, PacingError> {
        let group = listing.group();
        match directory.book(&listing, &params, arrived).await? {
            LocalSlot::Alone(clearance) => self.book_in_memory(group, &params, Some(clearance)),
            LocalSlot::Taken(clearance) => {
                let clearance = Some(clearance);
                let refund = self.refund(group, &params);
                Ok(Some(Booking { is_without_fleet: false, _hold: None, clearance, refund }))
            }
            LocalSlot::Later => Ok(None),
        }
    }

    async fn book_in_fleet(
        self: Arc<Self>,
        fleet: Arc<Fleet>,
        group: Arc<HostGroup>,
        params: Arc<PacingParams>,
        arrived: Instant,
    ) -> Result<Option<Booking>, PacingError> {
        let FleetSlot::Taken(_hold) = fleet::book(&fleet, &group, &params, arrived).await? else {
            return Ok(None);
        };
        let refund = self.refund(&group, &params);
        Ok(Some(Booking { is_without_fleet: false, _hold, clearance: None, refund }))
    }

    /// What takes a counted request out of the budget again, should it not leave.
    fn refund(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
    ) -> Option<(Arc<Self>, Arc<HostGroup>, Observation)> {
        params.has_counters().then(|| {
            let params = params.clone();
            let at = Instant::now();
            group.lock().schedule.pace.keep_until(at);
            (self.clone(), group.clone(), Observation { event: Event::NotSent, params, at })
        })
    }
}

impl SyncState {
    /// Whether the state directory's journal must still be told something about requests that have ended.
    pub fn has_reports(&self) -> bool {
        self.reports.as_ref().is_some_and(|reports| reports.has_news(0))
    }

    fn keep_unshared(&mut self, observation: Observation) {
        if self.unshared.len() < MAX_UNSHARED {
            self.unshared.push(observation);
        } else {
            self.fleet_has_all_counts = false;
        }
    }
}

impl Booking {
    pub fn is_without_fleet(&self) -> bool {
        self.is_without_fleet
    }

    /// The request has left, so in a fleet the gaps count from here. If it was the last that the
    /// budget allows, the waiting requests are told.
    pub fn commit(mut self) -> Option<Departure> {
        let refund = self.refund.take().map(|(_, group, not_sent)| {
            group.lock().on_counted(&not_sent.params);
            not_sent
        });
        let clearance = self.clearance.take()?;
        Some(Departure { clearance, refund: refund.map(Box::new), recorded: None })
    }
}

impl Departure {
    /// The group's schedule has entered the send, as made `at` this time.
    pub fn on_sent(&mut self, group: &HostGroup, at: Instant) {
        match &mut self.clearance {
            Clearance::Alone(_) => self.recorded = Some(at).filter(|_| !group.is_copy()),
            Clearance::Shared { grant, .. } => grant.on_sent(),
        }
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        if let Some((ledger, group, not_sent)) = self.refund.take() {
            ledger.note(&group, not_sent);
        }
    }
}

/// Logs why a group's pace cannot be had, unless that was done moments ago.
fn unreadable(group: &HostGroup, cause: &dyn Display) -> PacingError {
    static FAILURES: Throttle = Throttle::new(Duration::from_secs(10));
    if FAILURES.allows() {
        tracing::error!("cannot read the pace of {}: {cause}", group.name());
    }
    PacingError::StoreUnreadable
}

/// Whether a crash right after this send could lose a gap or a count that matters.
fn must_save_send(group: &HostGroup, params: &PacingParams, now: Instant) -> bool {
    // The one request that is let through after a pause for refusals starts the next pause.
    let stops_next = || {
        let counters = &group.lock().schedule.pace.counters;
        counters.as_ref().is_some_and(|it| it.check(params, Timestamp::now()).is_err())
    };
    !params.crawl_delay.is_zero()
        || params.gap() > MAX_UNSAVED_DELAY
        || group.lock().schedule.pace.learned_gap(params, now) > MAX_UNSAVED_DELAY
        || params.budget.is_some()
        || (params.refusal_limit.is_some() && stops_next())
}
