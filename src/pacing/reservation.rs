//! One request's steps through a schedule: [`Reservation::turn`], [`Reservation::slot`] and
//! [`Reservation::commit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::backoff::{Feedback, MAX_PAUSE, MIN_PAUSE};
use super::group::HostGroup;
use super::pacer::Pacer;
use super::schedule::{PacingParams, Readiness, Stage, Ticket};
use crate::config::GroupBy;
use crate::fleet::{self, Fleet, Grant, Outage, SlotRequest};
use crate::target::{Host, Origin};

/// A `delay` up to this has passed by the time a crashed gate is back, so it is not saved.
const MAX_UNSAVED_DELAY: Duration = Duration::from_secs(1);

/// What a request asks of the pacer.
pub struct PacingRequest<'a> {
    pub origin: &'a Origin,
    pub group_by: GroupBy,
    /// The host itself, its registrable domain or its address.
    pub group: Host,
    /// With the Crawl-delay that the origin itself asks for.
    pub params: PacingParams,
    pub crawl_delay_cap: Duration,
    pub max_wait: Duration,
    pub max_queued: usize,
    pub max_queued_per_host: usize,
}

/// A request's place in its host's queue. Dropping it frees whatever it holds, and uses no slot.
pub struct Reservation {
    pacer: Arc<Pacer>,
    ticket: Ticket,
    /// When the request first had to wait.
    waiting_since: Option<Instant>,
    entry: Option<QueueEntry>,
    /// The fleet's permission for this gate to send next.
    grant: Option<Grant>,
    /// The last slot was taken without the fleet's server.
    paced_locally: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Now,
    /// Time has passed, and with it perhaps the rules. Judge the request again and come back.
    AfterWait,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PacingError {
    /// The expected wait passes `max_wait`.
    TooLong(Duration),
    /// The host's queue is full; with the expected wait.
    HostFull(Duration),
    GateFull,
    Closed,
    Fleet(Outage),
}

struct QueueEntry {
    group: Arc<HostGroup>,
    params: PacingParams,
    stage: Stage,
    /// Present while the request counts as queued.
    waker: Option<Arc<Notify>>,
}

impl Reservation {
    pub fn new(pacer: Arc<Pacer>, ticket: Ticket) -> Self {
        Self { pacer, ticket, waiting_since: None, entry: None, grant: None, paced_locally: false }
    }

    /// Waits for the request's turn to connect.
    pub async fn turn(&mut self, request: PacingRequest<'_>) -> Result<Turn, PacingError> {
        let reloads = self.pacer.reloads.load(Relaxed);
        self.enqueue(&request)?;
        let Some((mut waker, mut until)) = self.poll(&request)? else { return Ok(Turn::Now) };
        loop {
            let _ = timeout_at(until, waker.notified()).await;
            match self.poll(&request)? {
                Some(sleep) if self.pacer.reloads.load(Relaxed) == reloads => {
                    (waker, until) = sleep;
                }
                _ => return Ok(Turn::AfterWait),
            }
        }
    }

    /// With the connection ready, asks whether the request may leave now. If not, it is back in
    /// the queue at its old position.
    pub async fn slot(&mut self) -> Result<bool, PacingError> {
        let Some(entry) = &mut self.entry else { return Ok(false) };
        let mut deferred = None;
        if let Some(fleet) = &self.pacer.fleet {
            let slot_request = entry.slot_request(self.ticket);
            self.paced_locally = false;
            match Box::pin(fleet.slot(slot_request)).await {
                Ok(fleet::Slot::Granted(grant)) => self.grant = Some(grant),
                Ok(fleet::Slot::Wait(wait)) => deferred = Some(Instant::now() + wait),
                Err(_) if fleet.may_act_alone() => self.paced_locally = true,
                Err(outage) => return Err(PacingError::Fleet(outage)),
            }
        }
        let PacingParams { crawl_delay, delay, .. } = entry.params;
        if deferred.is_none() && (!crawl_delay.is_zero() || delay > MAX_UNSAVED_DELAY) {
            Box::pin(self.pacer.save_send(&entry.group.name, &entry.params)).await;
        }
        let mut state = entry.group.state.lock();
        if let Some(until) = deferred {
            state.schedule.defer(&entry.params, until);
        } else if state.schedule.may_send(&entry.params, Instant::now()) {
            return Ok(true);
        }
        self.grant = None;
        state.schedule.leave(self.ticket, &entry.params, entry.stage);
        state.schedule.join(self.ticket, &entry.params);
        entry.stage = Stage::Waiting;
        state.wake_heads();
        Ok(false)
    }

    /// Uses the slot: the request leaves now, and gaps count from here.
    pub fn commit(&mut self) {
        let Some(entry) = self.entry.as_mut().filter(|entry| entry.stage == Stage::Connecting)
        else {
            return;
        };
        entry.stage = Stage::Sent;
        let QueueEntry { group, params, .. } = entry;
        let mut state = group.state.lock();
        state.schedule.send(params, Instant::now());
        state.wake_heads();
        if let Some(grant) = &mut self.grant {
            grant.confirm();
        }
    }

    /// Tells the schedule how the site answered. A back-off is in force once this returns.
    pub async fn on_response(&mut self, feedback: Feedback) {
        let Some(QueueEntry { group, .. }) = &self.entry else { return };
        {
            let mut state = group.state.lock();
            state.schedule.on_response(feedback, Instant::now());
            if let Feedback::SlowDown(_) = feedback {
                state.wake_heads();
                self.pacer.save_soon(&group.name, state.schedule.history());
            }
        }
        match (feedback, &self.pacer.fleet, self.grant.take()) {
            (Feedback::SlowDown(retry_after), Some(fleet), _) => {
                // In an outage this gate still backs off, and the others get a 429 of their own.
                let pauses = MIN_PAUSE..=MAX_PAUSE;
                let _ = Box::pin(fleet.back_off(&group.name, retry_after, pauses)).await;
            }
            (Feedback::Success, _, Some(grant)) => grant.succeeded(),
            _ => {}
        }
    }

    /// Stops counting towards `concurrency`, or gives up waiting. The ticket stays valid.
    pub fn release(&mut self) {
        let Some(entry) = self.entry.take() else { return };
        let mut state = entry.group.state.lock();
        state.schedule.leave(self.ticket, &entry.params, entry.stage);
        if entry.waker.is_some() {
            state.wakers.remove(&self.ticket);
            self.pacer.queued.fetch_sub(1, Relaxed);
        }
        state.wake_heads();
    }

    /// Whether the gate is going on without its fleet's server.
    pub fn in_fleet_outage(&self) -> bool {
        let is_down = |fleet: &Arc<Fleet>| fleet.may_act_alone() && !fleet.is_up();
        self.paced_locally || self.pacer.fleet.as_ref().is_some_and(is_down)
    }

    /// Joins the schedule, unless the request is already in it with the same params.
    fn enqueue(&mut self, request: &PacingRequest<'_>) -> Result<(), PacingError> {
        loop {
            let group = self.pacer.group(&request.origin.host, request.group_by, &request.group);
            let (mut params, now) = (request.params.clone(), Instant::now());
            let slowest = group.state.lock().crawl_delays.slowest(
                request.origin,
                &params.agent,
                params.crawl_delay,
                now,
            );
            params.crawl_delay = slowest.min(request.crawl_delay_cap);
            if params.unpaced {
                (params.delay, params.crawl_delay) = Default::default();
            }
            if self.entry.as_ref().is_some_and(|entry| {
                Arc::ptr_eq(&entry.group, &group)
                    && entry.params == params
                    && entry.stage != Stage::Sent
            }) {
                return Ok(());
            }
            self.release();
            let mut state = group.state.lock();
            if state.evicted {
                continue;
            }
            if !state.schedule.has_room(&params, request.max_queued_per_host) {
                let wait = state.schedule.expected_wait(self.ticket, &params, now);
                return Err(PacingError::HostFull(wait));
            }
            state.schedule.join(self.ticket, &params);
            drop(state);
            self.entry = Some(QueueEntry { group, params, stage: Stage::Waiting, waker: None });
            return Ok(());
        }
    }

    /// None once it is the request's turn; else what to sleep on, and until when.
    fn poll(
        &mut self,
        request: &PacingRequest<'_>,
    ) -> Result<Option<(Arc<Notify>, Instant)>, PacingError> {
        let Some(entry) = self.entry.as_mut().filter(|entry| entry.stage == Stage::Waiting) else {
            return Ok(None);
        };
        let mut state = entry.group.state.lock();
        let now = Instant::now();
        let readiness = state.schedule.poll(self.ticket, &entry.params, now);
        if readiness == Readiness::Ready {
            entry.stage = Stage::Connecting;
            if entry.waker.take().is_some() {
                state.wakers.remove(&self.ticket);
                self.pacer.queued.fetch_sub(1, Relaxed);
            }
            state.wake_heads();
            return Ok(None);
        }

        if self.pacer.closed.load(Relaxed) {
            return Err(PacingError::Closed);
        }
        let deadline = *self.waiting_since.get_or_insert(now) + request.max_wait;
        let wait = state.schedule.expected_wait(self.ticket, &entry.params, now);
        if now >= deadline || wait > deadline - now {
            return Err(PacingError::TooLong(wait));
        }
        if entry.waker.is_none() && self.pacer.queued() >= request.max_queued {
            return Err(PacingError::GateFull);
        }
        let waker = entry.waker.get_or_insert_with(|| {
            self.pacer.queued.fetch_add(1, Relaxed);
            state.wakers.entry(self.ticket).or_default().clone()
        });
        let until = match readiness {
            Readiness::At(at) => at.min(deadline),
            Readiness::Ready | Readiness::Blocked => deadline,
        };
        Ok(Some((waker.clone(), until)))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

impl QueueEntry {
    fn slot_request(&self, Ticket(arrived, _): Ticket) -> SlotRequest<'_> {
        let history = self.group.state.lock().schedule.history();
        let agent_send = history.agents.iter().find(|(agent, _)| *agent == self.params.agent);
        SlotRequest {
            group: &self.group.name,
            agent: &self.params.agent,
            crawl_delay: self.params.crawl_delay,
            delay: self.params.delay,
            burst: self.params.burst,
            unpaced: self.params.unpaced,
            waited: arrived.elapsed(),
            since_host_send: history.last_send.map(|sent| sent.elapsed()),
            since_agent_send: agent_send.map(|(_, sent)| sent.elapsed()),
        }
    }
}
