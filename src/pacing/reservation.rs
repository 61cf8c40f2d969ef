//! One request's steps through a schedule: [`Reservation::turn`], [`Reservation::slot`] and
//! [`Reservation::commit`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::entry::{QueueEntry, Stage};
use super::error::{LongWait, PacingError};
use super::group::GroupState;
use super::ledger::Slot;
use super::pacer::Pacer;
use super::queue::{QueuedRequest, Ticket};
use super::request::PacingRequest;
use super::waiters::{QueueLimit, Waiter};
use super::waits::Waits;
use crate::policy::pacing::WaitCause;
use crate::target::Origin;

/// A request's place in its host's queue. Dropping it frees whatever it holds, and uses no slot.
pub struct Reservation {
    /// What the request has waited for, outside the queue too.
    pub waits: Waits,
    pub(super) pacer: Arc<Pacer>,
    pub(super) ticket: Ticket,
    /// When the request first had to wait.
    pub(super) waiting_since: Option<Instant>,
    /// What it had waited for fetches to start before that.
    pub(super) waited_before: Duration,
    pub(super) entry: Option<QueueEntry>,
    /// The request is waiting for its turn to fetch robots.txt.
    pub(super) awaits_fetch: bool,
    slot: Option<Slot>,
    /// How often it has had its turn and could not leave.
    restarts: u32,
    /// The last slot was taken without the fleet's server.
    paced_alone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Now,
    /// Time has passed, and with it perhaps the rules. Judge the request again and come back.
    AfterWait,
}

/// What to sleep on, and until when.
struct Sleep {
    waiter: Arc<Waiter>,
    until: Instant,
    /// It changes when the request must be judged again.
    generation: u64,
}

impl Reservation {
    pub fn new(pacer: Arc<Pacer>, ticket: Ticket) -> Self {
        Self {
            waits: Waits::default(),
            pacer,
            ticket,
            waiting_since: None,
            waited_before: Duration::ZERO,
            entry: None,
            awaits_fetch: false,
            slot: None,
            restarts: 0,
            paced_alone: false,
        }
    }

    /// Waits for the request's turn to connect.
    pub async fn turn(&mut self, request: &PacingRequest<'_>) -> Result<Turn, PacingError> {
        let reloads = self.pacer.reloads.load(Relaxed);
        let entry = self.enqueue(request)?;
        if matches!(entry.stage, Stage::Connecting) && !request.params.has_counters() {
            return Ok(Turn::Now);
        }
        let group = entry.group.clone();
        let generation = reloads + group.state.lock().interruptions;
        if request.params.has_counters() {
            Box::pin(self.pacer.ledger.check(&group, &request.params)).await?;
        }
        let mut turn = Turn::Now;
        loop {
            let Some(sleep) = self.poll(request, &mut group.state.lock())? else { return Ok(turn) };
            if sleep.generation != generation {
                return Ok(Turn::AfterWait);
            }
            let _ = timeout_at(sleep.until, sleep.waiter.wake.notified()).await;
            turn = Turn::AfterWait;
        }
    }

    /// Spares the site a dial for a request that has its turn and cannot leave.
    pub fn check_before_dial(&mut self, max_wait: Duration) -> Result<(), PacingError> {
        if self.restarts > 1 && self.ticket.0.elapsed() > max_wait {
            let cause = self.waited_for().unwrap_or(WaitCause::Connect);
            return Err(PacingError::TooLong(LongWait {
                wait: Duration::ZERO,
                cause,
                backoff: None,
            }));
        }
        let Some(entry) = &self.entry else { return Ok(()) };
        self.pacer.ledger.check_fleet(&entry.group.name).map_err(|outage| {
            self.forfeit(false);
            PacingError::Fleet(outage)
        })
    }

    /// The requests of an origin that cannot be reached take turns with the host's others.
    pub fn on_dial(&mut self, origin: &Origin, has_failed: bool) {
        if let Some(entry) = &mut self.entry {
            entry.group.state.lock().on_dial(origin, has_failed);
            entry.request.is_unreachable = has_failed;
        }
    }

    /// The request keeps its turn, and must be judged and connected again.
    pub fn restart(&mut self) {
        self.restarts += 1;
    }

    /// With the connection ready, asks whether the request may leave now. If not, it is back in
    /// the queue at its old position. A dial that has failed keeps the gaps too, but is not counted.
    pub async fn slot(&mut self, is_connected: bool) -> Result<bool, PacingError> {
        let Some(QueueEntry { group, request, .. }) = &self.entry else { return Ok(false) };
        if group.state.lock().schedule.is_due(&request.params, Instant::now()) {
            let uncounted = (!is_connected).then(|| request.uncounted());
            match self.pacer.ledger.reserve(group, uncounted.as_ref().unwrap_or(request)).await {
                Ok(slot) => self.slot = slot,
                Err(error) => {
                    if matches!(error, PacingError::Fleet(_)) {
                        self.forfeit(true);
                    }
                    return Err(error);
                }
            }
        }
        let Some(entry) = &mut self.entry else { return Ok(false) };
        let mut state = entry.group.state.lock();
        if let Some(slot) = &self.slot
            && state.schedule.pace.backoff.until.is_none_or(|until| until <= Instant::now())
        {
            self.paced_alone = slot.is_alone;
            return Ok(true);
        }
        entry.vacate(&mut state, &mut self.waits);
        entry.stage = Stage::waiting(&entry.request, &mut state, Instant::now());
        state.wake_next();
        drop(state);
        (self.slot, self.restarts) = (None, self.restarts + 1);
        Ok(false)
    }

    /// Uses the slot: the request leaves now, and gaps count from here.
    pub fn commit(&mut self) {
        let Some(slot) = self.slot.take() else { return };
        self.use_turn();
        slot.commit();
    }

    /// Ends the turn with a send. What keeps no gap and has no budget needs no slot for that.
    pub(super) fn use_turn(&mut self) {
        if let Some(entry) = &mut self.entry {
            let (mut state, now) = (entry.group.state.lock(), Instant::now());
            entry.stage = Stage::Sent(now);
            state.schedule.send(&entry.request, now);
            state.wake_next();
        }
    }

    /// The request has its turn, and an outage refuses it. Those behind it wait as if it had left,
    /// so that a short outage costs only the requests that fall due in it.
    pub fn forfeit(&mut self, has_dialled: bool) {
        if let Some(QueueEntry { group, request, stage: Stage::Connecting, .. }) = &self.entry {
            let (schedule, now) = (&mut group.state.lock().schedule, Instant::now());
            if !schedule.queue.is_empty() {
                schedule.pace.commit(&request.params, now);
                schedule.queue.count_turn(request);
            } else if has_dialled {
                schedule.defer((now + request.params.delay, WaitCause::Delay));
            }
        }
        self.release();
    }

    /// Gives up the place or the turn. The ticket stays valid.
    pub fn release(&mut self) {
        self.slot = None;
        if let Some(entry) = self.entry.take() {
            entry.leave(&self.pacer, &mut self.waits);
        }
    }

    /// What the request has waited for the most so far, if it has waited.
    pub fn waited_for(&self) -> Option<WaitCause> {
        let mut waits = self.waits.clone();
        waits.stop();
        if let Some(entry @ QueueEntry { stage: Stage::Waiting(_), .. }) = &self.entry {
            waits.add(&entry.waits(&entry.group.state.lock(), Instant::now()));
        }
        waits.largest()
    }

    /// Whether it is waiting for a turn, to be sent or to fetch robots.txt.
    pub fn is_queued(&self) -> bool {
        self.awaits_fetch || self.entry.as_ref().is_some_and(|entry| entry.waiter.is_some())
    }

    /// Whether the gate is going on without its fleet's server.
    pub fn in_fleet_outage(&self) -> bool {
        self.paced_alone || self.pacer.ledger.is_alone()
    }

    /// Joins the schedule, unless the request is already in it with the same params.
    fn enqueue(&mut self, request: &PacingRequest<'_>) -> Result<&QueueEntry, PacingError> {
        loop {
            let group = self.pacer.groups.find(&request.origin.host, &request.group);
            self.pacer.ledger.resume(&group, request);
            let (mut params, now) = (request.params.clone(), Instant::now());
            if let Some(cap) = request.crawl_delay_cap {
                let delays = &mut group.state.lock().crawl_delays;
                params.crawl_delay =
                    delays.slowest(request.origin, &params.agent, params.crawl_delay, now).min(cap);
            }
            let is_current = |it: &mut QueueEntry| {
                Arc::ptr_eq(&it.group, &group)
                    && *it.request.params == params
                    && it.sent().is_none()
            };
            if let Some(entry) = self.entry.take_if(is_current) {
                return Ok(self.entry.insert(entry));
            }
            self.release();
            let mut state = group.state.lock();
            if state.evicted {
                continue;
            }
            let is_unreachable = state.is_unreachable(request.origin);
            let queued =
                QueuedRequest { ticket: self.ticket, params: params.into(), is_unreachable };
            if !state.schedule.queue.has_room(&queued)
                || !state.schedule.pace.has_room(&queued.params, now)
            {
                return Err(PacingError::HostFull(state.long_wait(&queued, now)));
            }
            let stage = match state.schedule.try_start(&queued.params, now) {
                true => Stage::Connecting,
                false => Stage::waiting(&queued, &mut state, now),
            };
            state.requests += 1;
            drop(state);
            return Ok(self.entry.insert(QueueEntry {
                group,
                request: queued,
                stage,
                waiter: None,
            }));
        }
    }

    /// None once it is the request's turn.
    fn poll(
        &mut self,
        request: &PacingRequest<'_>,
        state: &mut GroupState,
    ) -> Result<Option<Sleep>, PacingError> {
        let Some(entry @ QueueEntry { stage: Stage::Waiting(_), .. }) = &mut self.entry else {
            return Ok(None);
        };
        let now = Instant::now();
        if entry.request.is_unreachable != state.is_unreachable(request.origin) {
            entry.vacate(state, &mut self.waits);
            entry.request.is_unreachable ^= true;
            entry.stage = Stage::waiting(&entry.request, state, now);
        }
        let due = match state.schedule.next(now) {
            Some(next) if next.request.ticket != self.ticket => {
                state.waiters.wake(&next.request.params.client, next.request.ticket);
                None
            }
            Some(next) if next.at.is_none() => {
                entry.vacate(state, &mut self.waits);
                entry.unlist_waiter(state, &self.pacer);
                entry.waiter = None;
                entry.stage = Stage::Connecting;
                state.schedule.start(&entry.request.params);
                state.wake_next();
                return Ok(None);
            }
            next => next.and_then(|next| next.at),
        };

        let deadline = *self.waiting_since.get_or_insert(now)
            + request.max_wait.saturating_sub(self.waited_before);
        let mut long_wait = state.long_wait(&entry.request, now);
        if now >= deadline || long_wait.wait > deadline - now {
            if now >= deadline {
                long_wait.cause = entry.waits(state, now).largest().unwrap_or(long_wait.cause);
            }
            return Err(PacingError::TooLong(long_wait));
        }
        let waiter = match &entry.waiter {
            Some(waiter) => waiter.displaced.get().map_or(Ok(waiter.clone()), |&limit| Err(limit)),
            None => self.pacer.admit_waiter(&mut state.waiters, request, self.ticket),
        };
        let waiter = waiter.map_err(|limit| match limit {
            QueueLimit::Host => PacingError::HostFull(long_wait),
            QueueLimit::Gate => PacingError::GateFull,
        })?;
        entry.waiter = Some(waiter.clone());
        // Read only now that a reload or a stop would wake it.
        if self.pacer.closed.load(Relaxed) {
            return Err(PacingError::Closed);
        }
        let generation = self.pacer.reloads.load(Relaxed) + state.interruptions;
        Ok(Some(Sleep { waiter, until: due.map_or(deadline, |due| due.min(deadline)), generation }))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
