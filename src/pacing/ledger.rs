//! A host's state, wherever it is kept: checking it, reserving a slot in it, and adding to it what
//! has been observed. The gate's own state is always kept up, and decides unless a fleet's does.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::clocks::Clocks;
use super::error::PacingError;
use super::group::{GroupName, HostGroup, StoredCounters};
use super::persist;
use super::queue::QueuedRequest;
use super::request::PacingRequest;
use super::rules::{Counters, Event, Observation, PacingParams};
use super::shared::{self, KEY_LINGER, SharedSlot, SlotRequest};
use crate::fleet::{Fleet, Hold, Outage};
use crate::store::Store;

pub struct Ledger {
    pub store: Option<Store>,
    pub fleet: Option<Arc<Fleet>>,
}

/// Permission to send now. Unless it is committed, its request is taken out of the budget again.
pub struct Slot {
    /// It was taken without the fleet's server.
    pub is_alone: bool,
    _hold: Option<Hold>,
    refund: Option<(Arc<Ledger>, Arc<HostGroup>, Observation)>,
}

impl Ledger {
    /// Fails if the budget is spent or the site is being left alone.
    pub async fn check(&self, group: &HostGroup, params: &PacingParams) -> Result<(), PacingError> {
        let (counters, now) = self.counters(group).await?;
        let checked = counters.check(params, now);
        group.state.lock().note_check(params, &checked, || counters.used_of(params, now));
        checked.map_err(PacingError::Stopped)
    }

    /// The counters that decide, and the time on their clock.
    pub async fn counters(&self, group: &HostGroup) -> Result<(Counters, Timestamp), PacingError> {
        if group.state.lock().counters.is_none() {
            let stored = match &self.store {
                Some(store) => persist::load_counters(store, group).await,
                None => Ok(Counters::default()),
            };
            let stored = stored.map_err(|error| PacingError::Store(error.to_string()))?;
            let counters = StoredCounters {
                stored: self.fleet.is_none().then(|| stored.clone()),
                current: stored,
                may_be_ahead: true,
            };
            group.state.lock().counters.get_or_insert(counters.into());
        }
        if let Some(fleet) = &self.fleet
            && let Ok(shared) = shared::read(fleet, group).await
            && let Some(counters) = shared.counters
        {
            return Ok((counters, shared.now.wall));
        }
        let own = group.state.lock().counters.as_ref().map(|it| it.current.clone());
        Ok((own.unwrap_or_default(), Timestamp::now()))
    }

    /// Takes over what the fleet's other gates have sent. In an outage, the gate's own state stands.
    pub async fn refresh(&self, group: &HostGroup) {
        if let Some(fleet) = &self.fleet
            && let Ok(shared) = shared::read(fleet, group).await
        {
            group.state.lock().schedule.pace.merge(&shared.pace);
        }
    }

    /// Ends the group's back-off, if the request's host has been resumed since that began.
    pub fn resume(self: &Arc<Self>, group: &Arc<HostGroup>, request: &PacingRequest<'_>) {
        if let Some(time) = request.resumed
            && group.state.lock().resume(time)
        {
            let (event, params) = (Event::Resumed(time), request.params.clone().into());
            self.note(group, Observation { event, params, at: Instant::now() });
        }
    }

    /// For a request that is due at this gate. None if the fleet has no slot for it yet; the
    /// schedule then knows why.
    pub async fn reserve(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        request: &QueuedRequest,
    ) -> Result<Option<Slot>, PacingError> {
        let params = &request.params;
        let slot = match &self.fleet {
            Some(fleet) => match Box::pin(self.reserve_in_fleet(fleet, group, request)).await {
                Err(PacingError::Fleet(_)) if fleet.may_act_alone() => {
                    self.reserve_alone(group, params).map(Some)
                }
                slot => slot,
            },
            None => self.reserve_alone(group, params).map(Some),
        }?;
        if let (Some(_), Some(store)) = (&slot, &self.store) {
            if persist::must_save_send(params) {
                Box::pin(persist::save_send(store, group, params)).await;
            }
            // Without a budget, only the request that is let through after a pause counts.
            if params.budget.is_some()
                || (params.has_counters() && group.state.lock().check_counters(params).is_err())
            {
                Box::pin(persist::save_counters(store, group)).await;
            }
        }
        Ok(slot)
    }

    /// Applies an observation at this gate. True if the fleet must be told, by [`Self::share`].
    pub fn observe(&self, group: &Arc<HostGroup>, observation: Observation) -> bool {
        let state = &mut *group.state.lock();
        let has_new_pace = observation.apply_to_pace(&mut state.schedule.pace, observation.at);
        let mut has_new_counts = false;
        if let Some(counters) = &mut state.counters {
            let now = Clocks::now();
            has_new_counts =
                observation.apply_to_counters(&mut counters.current, now.wall(observation.at));
        }
        if has_new_counts {
            state.on_counted(&observation.params);
        }
        if matches!(observation.event, Event::SlowDown { .. }) && !observation.params.subresource {
            state.held_params = Some(observation.params.clone());
        }
        if !has_new_pace && !has_new_counts {
            return false;
        }
        // They must not be read from the store again before they have been written to it.
        state.schedule.pace.keep_until(Instant::now());
        state.wake_next();
        if let Some(store) = &self.store {
            has_new_pace.then(|| persist::note_pace(store, group, state));
            has_new_counts.then(|| persist::note_counters(store, group));
        }
        if self.fleet.is_some() {
            state.keep_for_fleet(observation);
        }
        self.fleet.is_some()
    }

    /// Tells the fleet what has been observed. In an outage, that waits for the server.
    pub async fn share(&self, group: &Arc<HostGroup>) {
        if let Some(fleet) = &self.fleet
            && !group.state.lock().unshared.is_empty()
        {
            let (fleet, group) = (fleet.clone(), group.clone());
            // In a task, as an update that is cancelled halfway would be made twice.
            let _ = tokio::spawn(async move { shared::update(&fleet, &group, |_| ()).await }).await;
        }
    }

    /// Observes, and tells the fleet in the background.
    pub fn note(self: &Arc<Self>, group: &Arc<HostGroup>, observation: Observation) {
        if self.observe(group, observation) {
            self.share_soon(group);
        }
    }

    pub fn share_soon(self: &Arc<Self>, group: &Arc<HostGroup>) {
        if self.fleet.as_ref().is_some_and(|fleet| fleet.check(&group.name).is_ok())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (ledger, group) = (self.clone(), group.clone());
            runtime.spawn(async move { ledger.share(&group).await });
        }
    }

    /// Fails if the gate must not send to `group` for want of its fleet.
    pub fn check_fleet(&self, group: &GroupName) -> Result<(), Outage> {
        let fleet = self.fleet.as_ref().filter(|fleet| !fleet.may_act_alone());
        fleet.map_or(Ok(()), |fleet| fleet.check(group))
    }

    /// Whether the gate is going on without any of its fleet's servers.
    pub fn is_alone(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.may_act_alone() && !fleet.is_up())
    }

    fn reserve_alone(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
    ) -> Result<Slot, PacingError> {
        if params.has_counters() {
            let (state, now) = (&mut *group.state.lock(), Clocks::now());
            if let Some(counters) = &mut state.counters {
                counters.current.check(params, now.wall).map_err(PacingError::Stopped)?;
                counters.current.count_request(params, now.wall);
            }
            if self.fleet.is_some() {
                let (params, at) = (params.clone(), now.monotonic);
                state.keep_for_fleet(Observation { event: Event::Counted, params, at });
            }
        }
        let mut slot = self.slot(group, params, None);
        slot.is_alone = self.fleet.is_some();
        Ok(slot)
    }

    async fn reserve_in_fleet(
        self: &Arc<Self>,
        fleet: &Arc<Fleet>,
        group: &Arc<HostGroup>,
        request: &QueuedRequest,
    ) -> Result<Option<Slot>, PacingError> {
        let request = SlotRequest {
            params: request.params.clone(),
            arrived: request.ticket.0,
            gate: fleet.gate_id().into(),
            token: fleet.token(),
            hold_time: fleet.hold_time(),
            own_send: group.state.lock().schedule.pace.last_send,
        };
        let (ledger, fleet, group) = (self.clone(), fleet.clone(), group.clone());
        // In a task, so that a slot whose client has hung up meanwhile is dropped like any other.
        let reserving = tokio::spawn(async move {
            let SlotRequest { params, token, .. } = &request;
            let has_gap = !params.gap().is_zero();
            let reserved = match has_gap || params.has_counters() || params.bandwidth.is_some() {
                true => shared::update(&fleet, &group, |shared| shared.reserve(&request)).await,
                false => {
                    shared::read(&fleet, &group).await.map(|mut it| Some(it.reserve(&request)))
                }
            };
            match reserved.map_err(PacingError::Fleet)? {
                Some(SharedSlot::Granted) => {
                    let token = has_gap.then_some(token.as_str());
                    let hold = (!params.is_unpaced())
                        .then(|| fleet.hold(&group.name, token, &params.agent, KEY_LINGER));
                    Ok(Some(ledger.slot(&group, params, hold)))
                }
                Some(SharedSlot::Wait(due, pace)) => {
                    let schedule = &mut group.state.lock().schedule;
                    schedule.pace.merge(&pace);
                    if schedule.is_due(params, Instant::now()) {
                        schedule.defer(due);
                    }
                    Ok(None)
                }
                Some(SharedSlot::Stopped(stop)) => Err(PacingError::Stopped(stop)),
                None => Ok(None),
            }
        });
        reserving.await.unwrap_or(Err(PacingError::Closed))
    }

    /// For a request that has been counted.
    fn slot(
        self: &Arc<Self>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
        hold: Option<Hold>,
    ) -> Slot {
        let refund = params.has_counters().then(|| {
            let (params, at) = (params.clone(), Instant::now());
            group.state.lock().schedule.pace.keep_until(at);
            (self.clone(), group.clone(), Observation { event: Event::NotSent, params, at })
        });
        Slot { is_alone: false, _hold: hold, refund }
    }
}

impl Slot {
    /// The request has left. In a fleet, gaps count from here. If it was the last that may
    /// leave, the queue is told.
    pub fn commit(mut self) {
        if let Some((_, group, Observation { params, .. })) = self.refund.take() {
            group.state.lock().on_counted(&params);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some((ledger, group, not_sent)) = self.refund.take() {
            ledger.note(&group, not_sent);
        }
    }
}
