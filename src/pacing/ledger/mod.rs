//! The one interface to where a group's [`Pace`] lives.
//!
//! A gate always keeps its own copy of a pace up to date. With [`Home::Memory`] that copy decides
//! whether a request may leave. With [`Home::Fleet`] the server's copy decides: `shared.rs` reads
//! it, runs the same rules on it and writes it back, and the gate's own copy serves in an outage.
//!
//! In either case `stored.rs` reads the pace from the store before its first use, and writes it
//! back as it changes, so that a restart is no way round a gap, a back-off or a budget. The store
//! and the server hold a pace in the same form, which `fields.rs` defines.

mod fields;
mod shared;
mod stored;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use self::fields::Clocks;
use self::shared::FleetSlot;
pub use self::stored::fits_store;
use super::error::PacingError;
use super::group::HostGroup;
use super::request::{GroupName, PacingRequest};
use super::rules::{Counters, Event, Observation, PacingParams};
use crate::fleet::{Fleet, Hold, Outage};
use crate::store::{self, Store};
use crate::throttle::Throttle;

/// How many observations of one group can wait for the fleet's server.
const MAX_UNSHARED: usize = 1024;
/// How long a request waits for its send to be saved. A slow store must not stop the crawl.
const SAVE_TIMEOUT: Duration = Duration::from_millis(250);
/// A `delay` up to this has passed by the time a crashed gate is back, so its sends are not saved.
const MAX_UNSAVED_DELAY: Duration = Duration::from_secs(1);

pub struct Ledger {
    home: Home,
    store: Option<Store>,
}

/// Which copy of a pace decides whether a request may leave.
enum Home {
    Memory,
    Fleet(Arc<Fleet>),
}

/// How the gate's own copy of a pace differs from the store's and the fleet's.
#[derive(Default)]
pub struct SyncState {
    /// The counters as this process last saw them in the store, which shows what other processes
    /// have added since. A fleet has none, because its server does the adding.
    stored_counters: Option<Box<Counters>>,
    /// What the fleet has yet to be told, oldest first.
    unshared: Vec<Observation>,
    /// Whether every count of the gate's own is either in the fleet or in `unshared`. Counts from
    /// the store, or from a long outage, may be in neither.
    fleet_has_all_counts: bool,
}

/// A send that has been entered in a group's pace. Dropping it takes the request out of the budget
/// again.
pub struct Booking {
    is_without_fleet: bool,
    _hold: Option<Hold>,
    refund: Option<(Arc<Ledger>, Arc<HostGroup>, Observation)>,
}

impl Ledger {
    pub fn new(store: Option<Store>, fleet: Option<Arc<Fleet>>) -> Arc<Self> {
        Arc::new(Self { home: fleet.map_or(Home::Memory, Home::Fleet), store })
    }

    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    /// Reads the group's pace from the store, unless that has been done.
    pub async fn load(&self, group: &Arc<HostGroup>) -> Result<(), PacingError> {
        static FAILURES: Throttle = Throttle::new(Duration::from_secs(10));
        let Some(store) = self.store.as_ref().filter(|_| !group.is_loaded()) else { return Ok(()) };
        let loading = async {
            let _syncing = group.lock_for_sync().await;
            if !group.is_loaded() {
                let fields = store.pace(group.name().to_string()).await?;
                stored::adopt(store, &self.home, group, &fields);
            }
            Ok(())
        };
        Box::pin(loading).await.map_err(|error: store::Error| {
            if FAILURES.allows() {
                tracing::error!("cannot read the pace of {}: {error}", group.name());
            }
            PacingError::StoreUnreadable
        })
    }

    /// Loads some of the groups that the store has in a back-off. `group_named` makes each.
    pub async fn load_backoffs(
        &self,
        group_named: impl Fn(&GroupName) -> Arc<HostGroup>,
    ) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        for (name, fields) in store.backoffs().await? {
            if let Ok(name) = name.parse() {
                stored::adopt(store, &self.home, &group_named(&name), &fields);
            }
        }
        Ok(())
    }

    /// Returns once the groups' paces are in the store.
    pub async fn save(&self, groups: Vec<Arc<HostGroup>>) -> Result<(), store::Error> {
        let Some(store) = &self.store else { return Ok(()) };
        store.save_paces(groups).await
    }

    /// Fails if the gate must not send to `group` because the pace's home cannot be reached.
    pub fn check_home(&self, group: &GroupName) -> Result<(), Outage> {
        match &self.home {
            Home::Fleet(fleet) if !fleet.may_act_alone() => fleet.check(group),
            Home::Fleet(_) | Home::Memory => Ok(()),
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
        if let Home::Fleet(fleet) = &self.home
            && let Ok((pace, now)) = shared::read(fleet, group).await
            && let Some(counters) = pace.counters
        {
            return (*counters, now);
        }
        (own, Timestamp::now())
    }

    /// Takes over what the fleet's other gates have sent. In an outage, the gate's own pace stands.
    pub async fn refresh(&self, group: &HostGroup) {
        if let Home::Fleet(fleet) = &self.home
            && let Ok((pace, _)) = shared::read(fleet, group).await
        {
            group.lock().schedule.pace.merge(&pace);
        }
    }

    /// Ends the group's back-off, if the operator has resumed the request's host since it began.
    pub fn resume(self: &Arc<Self>, group: &Arc<HostGroup>, request: &PacingRequest<'_>) {
        if let Some(time) = request.resumed
            && group.lock().resume(time)
        {
            let (event, params) = (Event::Resumed(time), request.params.clone().into());
            self.note(group, Observation { event, params, at: Instant::now() });
        }
    }

    /// Books a send for a request that is due at this gate. `None` means that the fleet has no slot
    /// for it yet, and the group's schedule has been told until when.
    pub async fn book(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
        arrived: Instant,
    ) -> Result<Option<Booking>, PacingError> {
        let booking = match &self.home {
            Home::Memory => self.book_in_memory(group, params),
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
                        self.book_in_memory(group, params)
                    }
                    booked => booked,
                }
            }
        }?;
        // The send is saved before it happens, so that not even a crash loses its gap or its count.
        if let (Some(_), Some(store)) = (&booking, &self.store)
            && must_save_send(group, params)
        {
            match store.write_error() {
                None => _ = Box::pin(timeout(SAVE_TIMEOUT, self.save(vec![group.clone()]))).await,
                Some(_) => store.note_pace(group.clone()),
            }
        }
        Ok(booking)
    }

    /// Applies an observation at this gate. True if the fleet must be told, by [`Self::share`].
    pub fn observe(&self, group: &Arc<HostGroup>, observation: Observation) -> bool {
        let (state, now) = (&mut *group.lock(), Clocks::now());
        let pace = &mut state.schedule.pace;
        let has_new_times = observation.apply_to_times(pace, observation.at);
        let has_new_counts = observation.apply_to_counters(pace, now.wall(observation.at));
        if has_new_counts {
            state.on_counted(&observation.params);
        }
        if !has_new_times && !has_new_counts {
            return false;
        }
        if matches!(observation.event, Event::SlowDown { .. }) {
            state.show_backoff(&observation.params);
        }
        // The group must stay in memory until the store has this change, or it would be read stale.
        state.schedule.pace.keep_until(now.monotonic);
        state.wake_next();
        if let Some(store) = &self.store {
            store.note_pace(group.clone());
        }
        let is_shared = matches!(self.home, Home::Fleet(_));
        if is_shared {
            state.sync.keep_for_fleet(observation);
        }
        is_shared
    }

    /// Applies an observation at this gate, and tells the fleet in the background.
    pub fn note(self: &Arc<Self>, group: &Arc<HostGroup>, observation: Observation) {
        if self.observe(group, observation) {
            self.share_soon(group);
        }
    }

    /// Tells the fleet what this gate has observed. In an outage, the observations are kept.
    pub async fn share(&self, group: &Arc<HostGroup>) {
        if let Home::Fleet(fleet) = &self.home
            && !group.lock().sync.unshared.is_empty()
        {
            let (fleet, group) = (fleet.clone(), group.clone());
            // A task does this, because an update that is cancelled halfway would be made twice.
            let _ = tokio::spawn(async move { shared::update(&fleet, &group, |_| ()).await }).await;
        }
    }

    pub fn share_soon(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if let Home::Fleet(fleet) = &self.home
            && !group.lock().sync.unshared.is_empty()
            && fleet.check(group.name()).is_ok()
            && let Ok(runtime) = Handle::try_current()
        {
            let (ledger, group) = (self.clone(), group.clone());
            runtime.spawn(async move { ledger.share(&group).await });
        }
    }

    fn book_in_memory(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
    ) -> Result<Option<Booking>, PacingError> {
        let is_without_fleet = matches!(self.home, Home::Fleet(_));
        if params.has_counters() {
            let (state, now) = (&mut *group.lock(), Clocks::now());
            let counters = state.schedule.pace.counters.get_or_insert_default();
            counters.check(params, now.wall).map_err(PacingError::Stopped)?;
            counters.count_request(params, now.wall);
            if is_without_fleet {
                let (params, at) = (params.clone(), now.monotonic);
                state.sync.keep_for_fleet(Observation { event: Event::Counted, params, at });
            }
        }
        Ok(Some(Booking { is_without_fleet, _hold: None, refund: self.refund(group, params) }))
    }

    async fn book_in_fleet(
        self: Arc<Self>,
        fleet: Arc<Fleet>,
        group: Arc<HostGroup>,
        params: Arc<PacingParams>,
        arrived: Instant,
    ) -> Result<Option<Booking>, PacingError> {
        let FleetSlot::Taken(_hold) = shared::book(&fleet, &group, &params, arrived).await? else {
            return Ok(None);
        };
        Ok(Some(Booking { is_without_fleet: false, _hold, refund: self.refund(&group, &params) }))
    }

    /// What takes a counted request out of the budget again, should it not leave.
    fn refund(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
    ) -> Option<(Arc<Self>, Arc<HostGroup>, Observation)> {
        params.has_counters().then(|| {
            let (params, at) = (params.clone(), Instant::now());
            group.lock().schedule.pace.keep_until(at);
            (self.clone(), group.clone(), Observation { event: Event::NotSent, params, at })
        })
    }
}

impl SyncState {
    fn keep_for_fleet(&mut self, observation: Observation) {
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
    pub fn commit(mut self) {
        if let Some((_, group, Observation { params, .. })) = self.refund.take() {
            group.lock().on_counted(&params);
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

/// Whether a crash right after this send could lose a gap or a count that matters.
fn must_save_send(group: &HostGroup, params: &PacingParams) -> bool {
    // The one request that is let through after a pause for refusals starts the next pause.
    let stops_next = || {
        let counters = &group.lock().schedule.pace.counters;
        counters.as_ref().is_some_and(|it| it.check(params, Timestamp::now()).is_err())
    };
    !params.crawl_delay.is_zero()
        || params.delay > MAX_UNSAVED_DELAY
        || params.budget.is_some()
        || (params.refusal_limit.is_some() && stops_next())
}
