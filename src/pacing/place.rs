//! One request's way through a schedule: [`Reservation::turn`], [`Reservation::slot`], [`Reservation::commit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::rest::{FIRST_PAUSE, LONGEST_PAUSE};
use super::schedule::{Answer, Stage};
use super::{Feedback, Group, Pacer, PacingParams, Ticket};
use crate::config::GroupBy;
use crate::fleet::{self, Fleet, Grant, Outage, SlotRequest};
use crate::target::{Host, Origin};

/// A `delay` up to this has passed by the time a crashed gate is back, so it is not saved.
const SHORTER_THAN_A_RESTART: Duration = Duration::from_secs(1);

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

/// A request's place. Dropping it frees whatever it holds, and uses no slot.
pub struct Reservation {
    pacer: Arc<Pacer>,
    ticket: Ticket,
    /// When the request first had to wait.
    since: Option<Instant>,
    seat: Option<QueueEntry>,
    /// The fleet's word that this gate may send next.
    grant: Option<Grant>,
    alone: bool,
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
    group: Arc<Group>,
    params: PacingParams,
    stage: Stage,
    /// Present while the request counts as queued.
    sleeper: Option<Arc<Notify>>,
}

impl Reservation {
    pub fn new(pacer: Arc<Pacer>, ticket: Ticket) -> Self {
        Self { pacer, ticket, since: None, seat: None, grant: None, alone: false }
    }

    /// Waits for the request's turn to connect.
    pub async fn turn(&mut self, claim: PacingRequest<'_>) -> Result<Turn, PacingError> {
        let reloads = self.pacer.reloads.load(Relaxed);
        self.take_seat(&claim)?;
        let Some((mut sleeper, mut until)) = self.poll(&claim)? else { return Ok(Turn::Now) };
        loop {
            let _ = timeout_at(until, sleeper.notified()).await;
            match self.poll(&claim)? {
                Some(sleep) if self.pacer.reloads.load(Relaxed) == reloads => {
                    (sleeper, until) = sleep;
                }
                _ => return Ok(Turn::AfterWait),
            }
        }
    }

    /// With the connection ready, asks whether the request may leave now. If not, it is back in
    /// the queue with its old seniority.
    pub async fn slot(&mut self) -> Result<bool, PacingError> {
        let Some(seat) = &mut self.seat else { return Ok(false) };
        let mut deferred = None;
        if let Some(fleet) = &self.pacer.fleet {
            let request = seat.slot_request(self.ticket);
            self.alone = false;
            match Box::pin(fleet.slot(request)).await {
                Ok(fleet::Slot::Granted(grant)) => self.grant = Some(grant),
                Ok(fleet::Slot::Wait(wait)) => deferred = Some(Instant::now() + wait),
                Err(_) if fleet.may_act_alone() => self.alone = true,
                Err(outage) => return Err(PacingError::Fleet(outage)),
            }
        }
        let PacingParams { crawl_delay, delay, .. } = seat.params;
        if deferred.is_none() && (!crawl_delay.is_zero() || delay > SHORTER_THAN_A_RESTART) {
            Box::pin(self.pacer.save_send(&seat.group.name, &seat.params)).await;
        }
        let mut state = seat.group.state.lock();
        if let Some(until) = deferred {
            state.schedule.defer(&seat.params, until);
        } else if state.schedule.may_send(&seat.params, Instant::now()) {
            return Ok(true);
        }
        self.grant = None;
        state.schedule.leave(self.ticket, &seat.params, seat.stage);
        state.schedule.join(self.ticket, &seat.params);
        seat.stage = Stage::Waiting;
        state.wake_heads();
        Ok(false)
    }

    /// Uses the slot: the request leaves now, and gaps count from here.
    pub fn commit(&mut self) {
        let Some(seat) = self.seat.as_mut().filter(|seat| seat.stage == Stage::Connecting) else {
            return;
        };
        seat.stage = Stage::Sent;
        let QueueEntry { group, params, .. } = seat;
        let mut state = group.state.lock();
        state.schedule.send(params, Instant::now());
        state.wake_heads();
        if let Some(grant) = &mut self.grant {
            grant.confirm();
        }
    }

    /// Tells the schedule how the site answered. A rest binds everybody once this returns.
    pub async fn on_response(&mut self, feedback: Feedback) {
        let Some(QueueEntry { group, .. }) = &self.seat else { return };
        {
            let mut state = group.state.lock();
            state.schedule.on_response(feedback, Instant::now());
            if let Feedback::SlowDown(_) = feedback {
                state.wake_heads();
                self.pacer.save_soon(&group.name, state.schedule.history());
            }
        }
        match (feedback, &self.pacer.fleet, self.grant.take()) {
            (Feedback::SlowDown(asked), Some(fleet), _) => {
                // In an outage the rest still binds this gate, and the others learn it first hand.
                let _ = Box::pin(fleet.rest(&group.name, asked, FIRST_PAUSE..=LONGEST_PAUSE)).await;
            }
            (Feedback::Success, _, Some(grant)) => grant.succeeded(),
            _ => {}
        }
    }

    /// Stops counting towards `concurrency`, or gives up waiting. The seniority stays.
    pub fn release(&mut self) {
        let Some(seat) = self.seat.take() else { return };
        let mut state = seat.group.state.lock();
        state.schedule.leave(self.ticket, &seat.params, seat.stage);
        if seat.sleeper.is_some() {
            state.sleepers.remove(&self.ticket);
            self.pacer.queued.fetch_sub(1, Relaxed);
        }
        state.wake_heads();
    }

    /// Whether the gate is going on without its fleet's server.
    pub fn in_fleet_outage(&self) -> bool {
        let cut_off = |fleet: &Arc<Fleet>| fleet.may_act_alone() && !fleet.is_up();
        self.alone || self.pacer.fleet.as_ref().is_some_and(cut_off)
    }

    /// Joins the schedule, unless the request is in it on these very params.
    fn take_seat(&mut self, claim: &PacingRequest<'_>) -> Result<(), PacingError> {
        loop {
            let group = self.pacer.group(&claim.origin.host, claim.group_by, &claim.group);
            let (mut params, now) = (claim.params.clone(), Instant::now());
            let asked = group.state.lock().asked.slowest(
                claim.origin,
                &params.agent,
                params.crawl_delay,
                now,
            );
            params.crawl_delay = asked.min(claim.crawl_delay_cap);
            if params.unpaced {
                (params.delay, params.crawl_delay) = Default::default();
            }
            if self.seat.as_ref().is_some_and(|seat| {
                Arc::ptr_eq(&seat.group, &group)
                    && seat.params == params
                    && seat.stage != Stage::Sent
            }) {
                return Ok(());
            }
            self.release();
            let mut state = group.state.lock();
            if state.retired {
                continue;
            }
            if !state.schedule.has_room(&params, claim.max_queued_per_host) {
                return Err(PacingError::HostFull(state.schedule.expected_wait(
                    self.ticket,
                    &params,
                    now,
                )));
            }
            state.schedule.join(self.ticket, &params);
            drop(state);
            self.seat = Some(QueueEntry { group, params, stage: Stage::Waiting, sleeper: None });
            return Ok(());
        }
    }

    /// None once it is the request's turn; else what to sleep on, and until when.
    fn poll(
        &mut self,
        claim: &PacingRequest<'_>,
    ) -> Result<Option<(Arc<Notify>, Instant)>, PacingError> {
        let Some(seat) = self.seat.as_mut().filter(|seat| seat.stage == Stage::Waiting) else {
            return Ok(None);
        };
        let mut state = seat.group.state.lock();
        let now = Instant::now();
        let answer = state.schedule.poll(self.ticket, &seat.params, now);
        if answer == Answer::Go {
            seat.stage = Stage::Connecting;
            if seat.sleeper.take().is_some() {
                state.sleepers.remove(&self.ticket);
                self.pacer.queued.fetch_sub(1, Relaxed);
            }
            state.wake_heads();
            return Ok(None);
        }

        if self.pacer.closed.load(Relaxed) {
            return Err(PacingError::Closed);
        }
        let deadline = *self.since.get_or_insert(now) + claim.max_wait;
        let wait = state.schedule.expected_wait(self.ticket, &seat.params, now);
        if now >= deadline || wait > deadline - now {
            return Err(PacingError::TooLong(wait));
        }
        if seat.sleeper.is_none() && self.pacer.queued() >= claim.max_queued {
            return Err(PacingError::GateFull);
        }
        let sleeper = seat.sleeper.get_or_insert_with(|| {
            self.pacer.queued.fetch_add(1, Relaxed);
            state.sleepers.entry(self.ticket).or_default().clone()
        });
        let until = match answer {
            Answer::At(at) => at.min(deadline),
            Answer::Go | Answer::Later => deadline,
        };
        Ok(Some((sleeper.clone(), until)))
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
        let own = history.agents.iter().find(|(agent, _)| *agent == self.params.agent);
        SlotRequest {
            group: &self.group.name,
            agent: &self.params.agent,
            crawl_delay: self.params.crawl_delay,
            delay: self.params.delay,
            burst: self.params.burst,
            unpaced: self.params.unpaced,
            waited: arrived.elapsed(),
            since_host_send: history.last_send.map(|sent| sent.elapsed()),
            since_agent_send: own.map(|(_, sent)| sent.elapsed()),
        }
    }
}
