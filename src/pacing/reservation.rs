//! The steps of one request, from joining a queue to leaving.
//!
//! ```text
//! Reservation ─ wait_for_turn → Turn ─ take_slot → Slot ─ commit → InFlight ─ may_leave
//!                                │                  └ forfeit
//!                                └ keep_turn
//! ```
//!
//! Each step consumes the value that the step before it gave. Dropping any of these values frees
//! what it holds and costs the host no gap, so a client may hang up at any point.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::error::{LongWait, PacingError};
use super::fetches::{FetchPermit, Leader, RobotsWait};
use super::group::{Dial, Place, Polled};
use super::in_flight::InFlight;
use super::ledger::{Booking, Listing};
use super::pacer::Pacer;
use super::queue::Ticket;
use super::request::PacingRequest;
use super::schedule::Forfeit;
use super::waits::Waits;
use crate::policy::pacing::WaitCause;
use crate::target::{Host, Origin};

/// A request's seniority and its waits, which last over all of its attempts.
pub struct Reservation {
    pacer: Arc<Pacer>,
    ticket: Ticket,
    /// The request's place in the queue, or a turn that it keeps while it is evaluated again.
    place: Option<Place>,
    /// Present while other gates on the state directory may be yielding to the request.
    listing: Option<Arc<Listing>>,
    waits: Waits,
    /// When the request first had to wait in a queue. `max_wait` counts from here.
    waiting_since: Option<Instant>,
    /// How long the request had waited for fetches to start before `waiting_since`.
    waited_before: Duration,
    /// When the wait for a retry must end, if that is sooner than `max_wait` allows.
    latest: Option<Instant>,
    awaits_fetch: bool,
    awaits_rate: bool,
    /// How often the request has had its turn and could not leave.
    restarts: u32,
    /// Whether the last slot was taken without the fleet's server.
    paced_alone: bool,
}

/// Permission to connect. No request that must keep a gap to this one gets a turn meanwhile.
pub struct Turn(Place);

/// Permission to send now. The request has been counted against its host's budget.
pub struct Slot {
    booking: Booking,
    place: Place,
}

impl Reservation {
    pub fn new(pacer: Arc<Pacer>, arrived: Instant) -> Self {
        Self::with_ticket(pacer, Ticket::new(arrived))
    }

    /// Waits for the request's turn. `None` means that the request has slept, so the rules may have
    /// changed. The caller evaluates it again and calls again, and it keeps its place or its turn.
    pub async fn wait_for_turn(
        &mut self,
        request: &PacingRequest<'_>,
    ) -> Result<Option<Turn>, PacingError> {
        let Some(place) = self.queue(request).await? else { return Ok(None) };
        let Some(place) = self.unless_others_first(place).await? else { return Ok(None) };
        // Refuse before the dial if the request keeps losing its slot and is past `max_wait`, or if
        // the fleet is down. The site is then spared a connection that would not be used.
        if self.restarts > 1 && self.ticket.arrived().elapsed() > request.max_wait {
            let cause = self.waited_for(Instant::now()).unwrap_or(WaitCause::Connect);
            let wait = LongWait { wait: Duration::ZERO, cause, backoff: None };
            return Err(PacingError::TooLong(wait));
        }
        if let Err(outage) = self.pacer.ledger().check_home(place.group().name()) {
            place.forfeit(Forfeit::BeforeDial);
            return Err(PacingError::Fleet(outage));
        }
        Ok(Some(Turn(place)))
    }

    /// Holds on to a turn while the request is evaluated and connected again.
    pub fn keep_turn(&mut self, turn: Turn) {
        self.place = Some(turn.0);
        self.restarts += 1;
    }

    /// Asks whether the request may leave now that its dial has ended. `None` means that a back-off
    /// or another gate has come between, and the request is back in the queue at its old place.
    ///
    /// A dial that has failed keeps the host's gaps like any request, but spends no budget.
    pub async fn take_slot(
        &mut self,
        Turn(mut place): Turn,
        origin: &Origin,
        dial: Dial,
    ) -> Result<Option<Slot>, PacingError> {
        let now = Instant::now();
        if place.on_dial(origin, dial, now) {
            let uncounted = (dial == Dial::Failed).then(|| place.params().uncounted().into());
            let params = uncounted.as_ref().unwrap_or(place.params());
            let ledger = self.pacer.ledger();
            let arrived = self.ticket.arrived();
            match ledger.book(place.group(), params, arrived, &mut self.listing, now).await {
                Ok(Some(booking)) if !place.is_backing_off() => {
                    self.listing = None;
                    self.paced_alone = booking.is_without_fleet();
                    return Ok(Some(Slot { booking, place }));
                }
                Ok(_) => {}
                Err(outage @ PacingError::Fleet(_)) => {
                    place.forfeit(Forfeit::AfterDial);
                    return Err(outage);
                }
                Err(error) => return Err(error),
            }
        }
        tracing::debug!("the host is no longer free; back in the queue");
        place.requeue();
        self.place = Some(place);
        self.restarts += 1;
        Ok(None)
    }

    /// The request is about to queue for a retry, and gives up unless it can leave within `limit`.
    /// With no limit, only `max_wait` applies.
    pub fn limit_wait(&mut self, limit: Option<Duration>) {
        self.restarts = 0;
        self.latest = limit.map(|limit| Instant::now() + limit);
    }

    /// Gives up the request's place, and any turn that it keeps, because it will not be sent again.
    pub fn give_up(&mut self) {
        self.leave_queue();
        self.listing = None;
    }

    /// Gives a permit to fetch a policy file, if one is free and the fetch need not queue.
    pub fn try_fetch(&self, request: &PacingRequest<'_>) -> Option<FetchPermit> {
        if self.must_queue_fetch(request) {
            return None;
        }
        self.pacer.fetches().try_start(&request.params.client, self.ticket)
    }

    /// Waits for a permit to fetch a policy file. `None` means that another request has had one
    /// meanwhile. The request first gives up any turn that it has, because the fetch might be
    /// waiting for that very turn.
    pub async fn fetch(
        &mut self,
        request: &PacingRequest<'_>,
    ) -> Result<Option<FetchPermit>, PacingError> {
        self.leave_queue();
        self.awaits_fetch = true;
        let start = Instant::now();
        let since = self.waiting_since.unwrap_or(start) - self.waited_before;
        let leading = request.fetch_gap.map(|_| self.pacer.fetches().lead(request.origin));
        let permit = match leading.transpose() {
            Ok(leader) => Some(self.permit(request, since, leader).await?),
            Err(mut leader) => {
                let _waiting = self.await_robots(&request.host);
                let followed = timeout_at(since + request.max_wait, leader.changed()).await;
                followed.map(|_| None).map_err(|_| PacingError::FetchesFull)?
            }
        };
        // `max_wait` limits the wait for the permit, but not the fetch that follows.
        if self.waiting_since.is_none() {
            self.waited_before += start.elapsed();
        }
        self.awaits_fetch = false;
        Ok(permit)
    }

    pub fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    /// Shows the request as waiting for the host's robots.txt, until the result is dropped.
    pub fn await_robots(&self, host: &Host) -> RobotsWait {
        self.pacer.fetches().await_robots(host)
    }

    /// Charges the time from now on to `cause`, for a wait outside the queue.
    pub fn start_wait(&mut self, cause: WaitCause) {
        self.waits.switch(Some(cause), Instant::now());
    }

    /// What the request has waited for the most so far, if it has waited.
    pub fn waited_for(&self, now: Instant) -> Option<WaitCause> {
        let mut waits = self.waits.stopped_at(now);
        if let Some(place) = &self.place {
            waits.add(&place.waits(now));
        }
        waits.largest()
    }

    /// Whether the request is waiting for its client's rate, or for a turn to be sent or to fetch a
    /// policy file.
    pub fn is_queued(&self) -> bool {
        self.awaits_fetch || self.awaits_rate || self.place.as_ref().is_some_and(Place::has_slept)
    }

    /// Whether the gate is going on without its fleet's server.
    pub fn in_fleet_outage(&self) -> bool {
        self.paced_alone || self.pacer.ledger().is_without_fleet()
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Begins a wait for the client's rate.
    pub(super) fn start_rate_wait(&mut self) {
        self.awaits_rate = true;
        self.start_wait(WaitCause::Rate);
    }

    pub(super) fn end_rate_wait(&mut self) {
        self.awaits_rate = false;
        self.start_wait(WaitCause::Connect);
    }

    /// Gives a turn up for a wait for the client's rate, but keeps the request's place. The client's
    /// later requests for the host stay behind it, and those of other clients pass.
    pub(super) fn park(&mut self, Turn(mut place): Turn) {
        place.park();
        self.place = Some(place);
    }

    /// Ends what [`Self::park`] began, if anything. True if the request was parked and its host is due.
    pub(super) fn unpark(&mut self) -> bool {
        self.place.as_mut().is_some_and(|place| place.is_parked() && place.unpark())
    }

    /// When the request's waits must end. `max_wait` counts from `now`, unless it has waited before.
    pub(super) fn deadline(&mut self, max_wait: Duration, now: Instant) -> Instant {
        let patience = max_wait.saturating_sub(self.waited_before);
        deadline(&mut self.waiting_since, self.latest, patience, now)
    }

    fn with_ticket(pacer: Arc<Pacer>, ticket: Ticket) -> Self {
        Self {
            pacer,
            ticket,
            place: None,
            listing: None,
            waits: Waits::default(),
            waiting_since: None,
            waited_before: Duration::ZERO,
            latest: None,
            awaits_fetch: false,
            awaits_rate: false,
            restarts: 0,
            paced_alone: false,
        }
    }

    pub fn must_queue_fetch(&self, request: &PacingRequest<'_>) -> bool {
        request.is_grouped || self.pacer.domains().backoff(&request.host).is_some()
    }

    /// Waits for all that a fetch needs. Its turn among the group's fetches comes first and is used
    /// last, so that no other wait can bring two fetches closer.
    async fn permit(
        &self,
        request: &PacingRequest<'_>,
        since: Instant,
        leader: Option<Leader>,
    ) -> Result<FetchPermit, PacingError> {
        let [mut for_gap, mut for_group] = [(); 2].map(|()| Self {
            waiting_since: Some(since),
            ..Self::with_ticket(self.pacer.clone(), self.ticket)
        });
        let fetches = self.pacer.fetches();
        let room = self.pacer.waiting_room();
        let among_fetches = request.among_fetches();
        loop {
            let (mut turn, mut in_group) = (None, None);
            if let Some(among_fetches) = &among_fetches {
                turn = Some(Turn(for_gap.turn(among_fetches).await?));
            }
            if self.must_queue_fetch(request) {
                let place = for_group.turn(request).await?;
                let group = place.group().clone();
                in_group = Some(InFlight::new(place, None));
                self.pacer.ledger().on_in_flight_changed(&group);
            }
            let permit = fetches.wait(room, request, self.ticket, since + request.max_wait).await?;
            if let Some(turn) = turn {
                let slot = for_gap.take_slot(turn, request.origin, Dial::Connected).await?;
                let Some(mut fetch) = slot.map(Slot::commit) else { continue };
                if !fetch.may_leave().await {
                    continue;
                }
            }
            return Ok(permit.holding(in_group, leader));
        }
    }

    /// Waits for a turn, for a fetch that is not evaluated again meanwhile.
    async fn turn(&mut self, request: &PacingRequest<'_>) -> Result<Place, PacingError> {
        loop {
            let Some(place) = self.queue(request).await? else { continue };
            if let Some(place) = self.unless_others_first(place).await? {
                return Ok(place);
            }
        }
    }

    /// Returns the request's place, with its turn, if no sleep was needed. Otherwise this sleeps until
    /// the turn comes or the queue is interrupted, keeps the place in `self`, and returns `None`.
    async fn queue(&mut self, request: &PacingRequest<'_>) -> Result<Option<Place>, PacingError> {
        let reloads = self.pacer.waiting_room().interruptions();
        let place = loop {
            let group = self.pacer.group_for(request).await?;
            let now = Instant::now();
            self.waits.switch(None, now);
            if let Some(place) = self.place.take_if(|place| place.is_for(&group, request, now)) {
                break place;
            }
            self.leave_queue();
            if let Some(place) = Place::join(&self.pacer, group, self.ticket, request, now)? {
                break place;
            }
        };
        if place.has_turn() && !request.params.has_counters() {
            return Ok(Some(place));
        }
        let place = self.place.insert(place);
        let interruptions = reloads + place.group().lock().interruptions();
        if request.params.has_counters() {
            Box::pin(self.pacer.ledger().check(place.group(), &request.params)).await?;
        }
        let mut has_slept = false;
        let patience = request.max_wait.saturating_sub(self.waited_before);
        let mut deadline = |now| deadline(&mut self.waiting_since, self.latest, patience, now);
        while let Polled::Sleep(sleep) = place.poll(request, &mut self.waits, &mut deadline)? {
            if sleep.interruptions != interruptions {
                return Ok(None);
            }
            if !has_slept {
                let LongWait { wait, cause, .. } = sleep.expected;
                tracing::debug!("waiting at least {wait:.3?} for {}", cause.as_str());
            }
            let _ = timeout_at(sleep.until, sleep.waiter.woken()).await;
            has_slept = true;
        }
        if has_slept {
            tracing::debug!("the wait is over");
        }
        // A request that has slept has its turn too, but must be evaluated again before using it.
        Ok(self.place.take_if(|_| !has_slept))
    }

    /// Gives a turn back, and keeps its place in `self`, if other gates leave no slot for it yet.
    /// Asking before the dial spares the site a connection that would not be used.
    async fn unless_others_first(
        &mut self,
        mut place: Place,
    ) -> Result<Option<Place>, PacingError> {
        let ledger = self.pacer.ledger();
        let arrived = self.ticket.arrived();
        if ledger.is_clear(place.group(), place.params(), arrived, &mut self.listing).await? {
            return Ok(Some(place));
        }
        place.requeue();
        self.place = Some(place);
        Ok(None)
    }

    fn leave_queue(&mut self) {
        if let Some(place) = self.place.take() {
            self.waits.add(&place.waits(Instant::now()));
        }
    }
}

impl Slot {
    /// The request leaves now, and the host's gaps count from here.
    pub fn commit(self) -> InFlight {
        InFlight::new(self.place, self.booking.commit())
    }

    /// Gives the slot up because a fault of the gate's own refuses the request. The requests behind
    /// it wait as if it had left.
    pub fn forfeit(self) {
        drop(self.booking);
        self.place.forfeit(Forfeit::AfterDial);
    }
}

fn deadline(
    waiting_since: &mut Option<Instant>,
    latest: Option<Instant>,
    patience: Duration,
    now: Instant,
) -> Instant {
    let by_max_wait = *waiting_since.get_or_insert(now) + patience;
    latest.map_or(by_max_wait, |latest| latest.min(by_max_wait))
}
