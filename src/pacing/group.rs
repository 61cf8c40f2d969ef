//! The hosts that share one schedule, and a request's place among theirs.
//!
//! Only the request that is next in the schedule sleeps until its due time. The others sleep until
//! they are woken or reach `max_wait`, so every change to the schedule ends with
//! [`GroupState::wake_next`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::domains::Domains;
use super::error::{LongWait, PacingError};
use super::ledger::{Ledger, SyncState};
use super::pacer::Pacer;
use super::queue::{QueuedRequest, Ticket};
use super::request::{GroupName, PacingRequest};
use super::rules::{BackoffCause, BudgetUse, PacingParams, Stop};
use super::schedule::{Forfeit, Schedule};
use super::waiters::{QueueLimit, Waiter, Waiters, WaitingRoom};
use super::waits::Waits;
use crate::policy::pacing::WaitCause;
use crate::target::Origin;

/// How many of a group's origins are remembered as unreachable.
const MAX_UNREACHABLE: usize = 64;
/// How many long polls can be open beyond a group's `concurrency`.
const MAX_LONG_POLLS: u32 = 16;

pub struct HostGroup {
    name: GroupName,
    state: Mutex<GroupState>,
    /// Whether the pace has been read from the store.
    is_loaded: AtomicBool,
    /// Whether the pace only follows the one that the gates on the state directory share. This
    /// changes only while `state` is locked.
    is_copy: AtomicBool,
    /// Whether the pacer has dropped the group. Whoever still holds it must look it up again. This
    /// changes only while `state` is locked.
    is_dropped: AtomicBool,
    /// Held while the pace is loaded, or a shared one updated, so that the gate never races itself.
    syncing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct GroupState {
    pub schedule: Schedule,
    pub sync: SyncState,
    waiters: Waiters,
    /// How many requests have a [`Place`] in the group.
    places: u32,
    /// How many of them are at [`Stage::LongPoll`].
    long_polls: u32,
    /// How often the waiting requests have been sent back to be evaluated again.
    interruptions: u64,
    /// Why the last request was refused, or the next one will be. Only `status` reads this.
    pause: Option<Box<Pause>>,
    /// The params of the page that started the back-off. Only `status` reads these.
    backoff_params: Option<Arc<PacingParams>>,
    /// The origins whose last dial failed.
    unreachable: Vec<Origin>,
}

/// A spent budget, or a site that is being left alone.
struct Pause {
    stop: Stop,
    since: Instant,
    params: PacingParams,
    budget: Option<BudgetUse>,
}

/// A group as an operator sees it.
pub struct HostState {
    pub host: GroupName,
    /// How many requests are in the queue, and what the oldest waits for.
    pub queue: Option<(usize, WaitCause)>,
    pub awaiting_robots: usize,
    pub in_flight: u32,
    /// What is left of the back-off, and the answer that started it.
    pub backoff: Option<(Duration, Option<Arc<BackoffCause>>)>,
    /// Why the host is paused, and for how much longer.
    pub pause: Option<Stop>,
    /// The owner of the budget that has caused the pause, if it is not that of all clients.
    pub paused_for: Option<Arc<str>>,
    /// The longest of the gaps that the host's pages keep, if a page has shown them.
    pub gap: Option<Duration>,
    /// The gap that the host's answers of "too fast" have taught the gate.
    pub learned: Option<Duration>,
    pub latency: Option<Duration>,
    pub budget: Option<BudgetUse>,
}

/// One request's share of a group, from joining its queue until the response has ended. Dropping
/// it frees whatever the request holds at its stage.
pub struct Place {
    pacer: Arc<Pacer>,
    group: Arc<HostGroup>,
    request: QueuedRequest,
    stage: Stage,
    /// Present while the request counts towards the limits on queued requests.
    waiter: Option<Arc<Waiter>>,
}

enum Stage {
    /// Holds the lane's totals of waiting at the time of joining. Subtracting them later gives the
    /// request's own.
    Waiting(Box<Waits>),
    Connecting,
    Sent,
    /// Sent, and no longer counting towards `concurrency`.
    Streaming,
    /// Like `Streaming`, for a request of a page that the site is taking its time over.
    LongPoll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dial {
    Connected,
    Failed,
}

pub enum Polled {
    HasTurn,
    /// The request must sleep, and then poll again.
    Sleep(Sleep),
}

/// What a waiting request sleeps on, and until when.
pub struct Sleep {
    pub waiter: Arc<Waiter>,
    pub until: Instant,
    pub expected: LongWait,
    /// The gate's and the group's interruptions so far. A rise means "evaluate the request again".
    pub interruptions: u64,
}

impl HostGroup {
    pub fn new(name: GroupName) -> Arc<Self> {
        Arc::new(Self {
            name,
            state: Mutex::default(),
            is_loaded: AtomicBool::new(false),
            is_copy: AtomicBool::new(false),
            is_dropped: AtomicBool::new(false),
            syncing: tokio::sync::Mutex::default(),
        })
    }

    pub fn name(&self) -> &GroupName {
        &self.name
    }

    pub fn lock(&self) -> MutexGuard<'_, GroupState> {
        self.state.lock()
    }

    pub async fn lock_for_sync(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.syncing.lock().await
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(Ordering::Acquire)
    }

    pub fn set_loaded(&self) {
        self.is_loaded.store(true, Ordering::Release);
    }

    pub fn is_copy(&self) -> bool {
        self.is_copy.load(Ordering::Acquire)
    }

    pub fn set_copy(&self, is_copy: bool) {
        self.is_copy.store(is_copy, Ordering::Release);
    }

    pub fn is_dropped(&self) -> bool {
        self.is_dropped.load(Ordering::Acquire)
    }

    /// The caller must hold the group's lock, so that no request joins the group meanwhile.
    pub fn set_dropped(&self) {
        self.is_dropped.store(true, Ordering::Release);
    }

    /// Keeps the group from the next sweeps. False if a sweep has dropped it already.
    pub fn keep(&self, now: Instant) -> bool {
        // The lock is held to the end, so a sweep either has dropped the group or sees it kept.
        let mut state = self.lock();
        state.schedule.pace.keep_until(now);
        !self.is_dropped()
    }

    /// How long the request would wait if it came now, and for what. `None` if it could leave.
    /// This fails wherever [`Place::join`] or the first [`Place::poll`] would.
    pub fn preview(
        &self,
        request: &PacingRequest<'_>,
        room: &WaitingRoom,
    ) -> Result<Option<(Duration, WaitCause)>, PacingError> {
        let state = self.lock();
        let now = Instant::now();
        let mut params = request.params.clone();
        let on_host = state.schedule.pace.crawl_delays.on_host(&request.origin.host, &params.agent);
        params.crawl_delay =
            params.crawl_delay.max(on_host).min(request.crawl_delay_cap.unwrap_or_default());
        let queued = state.queued(Ticket::new(now), request.origin, params);
        if !state.schedule.has_room(&queued, now) {
            return Err(PacingError::HostFull(state.long_wait(&queued, now)));
        }
        let Some((wait, cause)) = state.schedule.preview(&queued, now) else { return Ok(None) };
        if request.max_wait.is_zero() || wait > request.max_wait {
            return Err(PacingError::TooLong(state.long_wait(&queued, now)));
        }
        match room.limit_for(&state.waiters, request) {
            Some(QueueLimit::Host) => Err(PacingError::HostFull(state.long_wait(&queued, now))),
            Some(QueueLimit::Gate) => Err(PacingError::GateFull),
            None => Ok(Some((wait, cause))),
        }
    }

    pub fn describe(&self, now: Instant) -> HostState {
        let state = self.lock();
        let (schedule, pace) = (&state.schedule, &state.schedule.pace);
        let oldest = schedule.oldest(now);
        let pause = state.pause.as_deref().and_then(|pause| Some((pause.remaining(now)?, pause)));
        let backoff = pace.backoff.remaining(now);
        let params: Option<&PacingParams> = (oldest.map(|(request, _)| &*request.params))
            .or(pause.as_ref().map(|(_, pause)| &pause.params))
            .or(backoff.as_ref().and(state.backoff_params.as_deref()));
        let learned =
            pace.learned.iter().flatten().map(|it| it.at(now)).max().filter(|gap| !gap.is_zero());
        HostState {
            host: self.name.clone(),
            queue: oldest.map(|(_, cause)| (schedule.unparked(), cause)).filter(|it| it.0 > 0),
            awaiting_robots: 0,
            in_flight: schedule.in_flight(),
            backoff,
            gap: params.map(|params| pace.gap(params, now)).max(learned),
            learned,
            latency: pace.health.latency(),
            budget: (pause.as_ref().and_then(|(_, pause)| pause.budget))
                .or_else(|| pace.counters.as_ref()?.used_of(params?, Timestamp::now())),
            paused_for: (pause.as_ref().filter(|(_, pause)| !pause.is_refusal()))
                .and_then(|(_, pause)| pause.params.budget.as_ref()?.owner.clone()),
            pause: pause.map(|(stop, _)| stop),
        }
    }
}

impl GroupState {
    pub fn wake_next(&mut self) {
        if self.schedule.waiting() > 0
            && let Some(next) = self.schedule.next(Instant::now())
        {
            self.waiters.wake(&next.request.params.client, next.request.ticket);
        }
    }

    pub fn interruptions(&self) -> u64 {
        self.interruptions
    }

    /// Follows a change to the counters. If they now refuse requests with these params, every
    /// waiting request is sent back to be evaluated again, and keeps its place.
    pub fn on_counted(&mut self, params: &PacingParams) {
        let Some(counters) = &self.schedule.pace.counters else { return };
        let now = Timestamp::now();
        let stop = counters.check(params, now).err();
        let budget = counters.used_of(params, now);
        if stop.is_some() {
            self.interruptions += 1;
            self.waiters.wake_all();
        }
        self.show_pause(params, stop, budget);
    }

    /// Remembers for `status` whether the counters stop requests with these params. A crawler that
    /// is let through does not end the pause of another that the site turns away, or that has
    /// spent another budget.
    pub fn show_pause(
        &mut self,
        params: &PacingParams,
        stop: Option<Stop>,
        budget: Option<BudgetUse>,
    ) {
        // A host at which one client has spent its share is still open to the others.
        if let Some(stop) = stop.filter(|stop| !matches!(stop, Stop::ShareSpent(_))) {
            let pause = Pause { stop, since: Instant::now(), params: params.clone(), budget };
            self.pause = Some(pause.into());
        } else {
            self.pause.take_if(|pause| match pause.is_refusal() {
                true => pause.params.refusal_limit == params.refusal_limit,
                false => pause.params.budget_owner() == params.budget_owner(),
            });
        }
    }

    pub fn hide_pause(&mut self) {
        self.pause = None;
    }

    /// Remembers for `status` the gaps of the page that has started a back-off.
    pub fn show_backoff(&mut self, params: &Arc<PacingParams>) {
        if !params.subresource {
            self.backoff_params = Some(params.clone());
        }
    }

    /// Says whether a resume at `time` is news, and if so forgets the pause that it ends.
    pub fn resume(&mut self, time: Timestamp) -> bool {
        let is_news = self.schedule.pace.backoff.resumed < Some(time);
        self.pause.take_if(|pause| is_news && pause.is_refusal());
        is_news
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.remaining(now).is_some())
    }

    /// Whether the group can be forgotten without letting any request go early.
    pub fn is_expired(&self, now: Instant) -> bool {
        self.places == 0 && self.schedule.pace.expires() <= Some(now) && !self.sync.has_reports()
    }

    /// The request's params, with the slowest Crawl-delay of any origin of its host.
    fn params_for(&mut self, request: &PacingRequest<'_>, now: Instant) -> PacingParams {
        let mut params = request.params.clone();
        if let Some(cap) = request.crawl_delay_cap {
            let delays = &mut self.schedule.pace.crawl_delays;
            let slowest = delays.slowest(request.origin, &params.agent, params.crawl_delay, now);
            params.crawl_delay = slowest.min(cap);
        }
        params
    }

    fn queued(&self, ticket: Ticket, origin: &Origin, params: PacingParams) -> QueuedRequest {
        let is_unreachable = self.unreachable.contains(origin);
        QueuedRequest { ticket, params: params.into(), is_unreachable, awaits_rate: false }
    }

    fn long_wait(&self, request: &QueuedRequest, now: Instant) -> LongWait {
        let (wait, cause) = self.schedule.expected_wait(request, now);
        LongWait { wait, cause, backoff: self.schedule.pace.backoff.remaining(now) }
    }
}

impl Pause {
    fn remaining(&self, now: Instant) -> Option<Stop> {
        self.stop.clone().after(now - self.since)
    }

    fn is_refusal(&self) -> bool {
        matches!(self.stop, Stop::SiteRefusing { .. })
    }
}

impl HostState {
    pub fn waiting(&self) -> usize {
        self.queue.map_or(0, |(length, _)| length) + self.awaiting_robots
    }
}

impl Place {
    /// Joins the group, with a turn at once if nothing stands in the way. `None` means that a sweep
    /// has just dropped the group, which must be looked up again.
    pub fn join(
        pacer: &Arc<Pacer>,
        group: Arc<HostGroup>,
        ticket: Ticket,
        request: &PacingRequest<'_>,
        now: Instant,
    ) -> Result<Option<Self>, PacingError> {
        let mut state = group.lock();
        if group.is_dropped() {
            return Ok(None);
        }
        let params = state.params_for(request, now);
        let request = state.queued(ticket, request.origin, params);
        if !state.schedule.has_room(&request, now) {
            return Err(PacingError::HostFull(state.long_wait(&request, now)));
        }
        let stage = match state.schedule.try_start(&request.params, now) {
            true => Stage::Connecting,
            false => Stage::Waiting(state.schedule.enqueue(&request, now).into()),
        };
        state.places += 1;
        drop(state);
        Ok(Some(Self { pacer: pacer.clone(), group, request, stage, waiter: None }))
    }

    pub fn group(&self) -> &Arc<HostGroup> {
        &self.group
    }

    pub fn params(&self) -> &Arc<PacingParams> {
        &self.request.params
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        self.pacer.ledger()
    }

    /// Whether a request that has been evaluated again still belongs in this place.
    pub fn is_for(
        &self,
        group: &Arc<HostGroup>,
        request: &PacingRequest<'_>,
        now: Instant,
    ) -> bool {
        Arc::ptr_eq(&self.group, group)
            && *self.request.params == group.lock().params_for(request, now)
    }

    pub fn has_turn(&self) -> bool {
        matches!(self.stage, Stage::Connecting)
    }

    pub fn has_slept(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn is_backing_off(&self) -> bool {
        self.group.lock().schedule.pace.backoff.is_active(Instant::now())
    }

    /// What the request has waited for since it joined the queue, if it is still there.
    pub fn waits(&self, now: Instant) -> Waits {
        let Stage::Waiting(before) = &self.stage else { return Waits::default() };
        self.group.lock().schedule.waits(&self.request, now).since(before)
    }

    /// Takes the request's turn and adds its time in the queue to `waits`, or else says how to sleep.
    /// `deadline` gives the end of `max_wait`, and is called only if the request must wait.
    pub fn poll(
        &mut self,
        request: &PacingRequest<'_>,
        waits: &mut Waits,
        deadline: impl FnOnce(Instant) -> Instant,
    ) -> Result<Polled, PacingError> {
        let Stage::Waiting(before) = &mut self.stage else { return Ok(Polled::HasTurn) };
        let state = &mut *self.group.lock();
        let now = Instant::now();
        let own = &mut self.request;
        let room = self.pacer.waiting_room();
        // Requests for an origin that cannot be reached wait in a lane of their own.
        if own.is_unreachable != state.unreachable.contains(request.origin) {
            waits.add(&state.schedule.dequeue(own, now).since(before));
            own.is_unreachable = !own.is_unreachable;
            **before = state.schedule.enqueue(own, now);
        }
        let due = match state.schedule.next(now) {
            Some(next) if next.request.ticket != own.ticket => {
                state.waiters.wake(&next.request.params.client, next.request.ticket);
                None
            }
            Some(next) if next.at.is_none() => {
                waits.add(&state.schedule.dequeue(own, now).since(before));
                if self.waiter.take().is_some() {
                    room.leave(&mut state.waiters, &own.params.client, own.ticket);
                }
                self.stage = Stage::Connecting;
                state.schedule.start(&own.params);
                state.wake_next();
                return Ok(Polled::HasTurn);
            }
            next => next.and_then(|next| next.at),
        };

        let deadline = deadline(now);
        let mut expected = state.long_wait(own, now);
        if now >= deadline {
            let waited_for = state.schedule.waits(own, now).since(before).largest();
            expected.cause = waited_for.unwrap_or(expected.cause);
        }
        if now >= deadline || expected.wait > deadline - now {
            tracing::debug!("the wait for {} would pass max_wait", expected.cause.as_str());
            return Err(PacingError::TooLong(expected));
        }
        let closes = room.closes();
        if closes.is_some_and(|closes| now >= closes || expected.wait > closes - now) {
            return Err(PacingError::Closed);
        }
        let admitted = match &self.waiter {
            Some(waiter) => waiter.displaced_by().map_or(Ok(waiter.clone()), Err),
            None => {
                room.admit(&mut state.waiters, request.max_queued_per_host, request, own.ticket)
            }
        };
        let waiter = match admitted {
            Ok(waiter) => self.waiter.insert(waiter).clone(),
            Err(QueueLimit::Host) => return Err(PacingError::HostFull(expected)),
            Err(QueueLimit::Gate) => return Err(PacingError::GateFull),
        };
        // A stop or a reload is checked for only now that the request is listed, or its wake-up could
        // be missed. Both count as an interruption.
        let interruptions = room.interruptions() + state.interruptions;
        let until = due.into_iter().chain(closes).fold(deadline, Ord::min);
        Ok(Polled::Sleep(Sleep { waiter, until, expected, interruptions }))
    }

    /// Notes how the dial of a request with a turn has ended. Says whether the request is still
    /// due, since a back-off may have begun meanwhile.
    pub fn on_dial(&mut self, origin: &Origin, dial: Dial, now: Instant) -> bool {
        let mut state = self.group.lock();
        self.request.is_unreachable = dial == Dial::Failed;
        state.unreachable.retain(|other| other != origin);
        if dial == Dial::Failed {
            state.unreachable.truncate(MAX_UNREACHABLE - 1);
            state.unreachable.insert(0, origin.clone());
        }
        state.schedule.is_due(&self.request.params, now)
    }

    /// Gives up the turn, and goes back into the queue at the place that the ticket gives.
    pub fn requeue(&mut self) {
        let mut state = self.group.lock();
        state.schedule.cancel(&self.request.params);
        self.stage = Stage::Waiting(state.schedule.enqueue(&self.request, Instant::now()).into());
        state.wake_next();
    }

    /// Like [`Self::requeue`], but the queue passes over the request's client until [`Self::unpark`].
    pub fn park(&mut self) {
        self.request.awaits_rate = true;
        self.requeue();
    }

    /// Lets a parked request have a turn again, and says whether the host's gaps allow one now.
    pub fn unpark(&mut self) -> bool {
        let mut state = self.group.lock();
        let now = Instant::now();
        state.schedule.dequeue(&self.request, now);
        self.request.awaits_rate = false;
        self.stage = Stage::Waiting(state.schedule.enqueue(&self.request, now).into());
        state.wake_next();
        state.schedule.is_due(&self.request.params, now)
    }

    pub fn is_parked(&self) -> bool {
        self.request.awaits_rate
    }

    /// Gives up the turn in an outage, as [`Schedule::forfeit`] describes.
    pub fn forfeit(self, when: Forfeit) {
        self.group.lock().schedule.forfeit(&self.request, when, Instant::now());
    }

    /// Ends the turn with a send.
    pub fn send(&mut self, now: Instant) {
        let mut state = self.group.lock();
        self.stage = Stage::Sent;
        state.schedule.send(&self.request, now);
        state.wake_next();
    }

    /// Stops counting a sent request towards `concurrency`.
    pub fn stream(&mut self) {
        self.stop_counting(Stage::Streaming);
    }

    /// Like [`Self::stream`], unless the group has too many long polls already. The site may just be
    /// slow, and must not get ever more requests at once.
    pub fn long_poll(&mut self) {
        self.stop_counting(Stage::LongPoll);
    }

    pub fn domains(&self) -> &Domains {
        self.pacer.domains()
    }

    fn stop_counting(&mut self, stage: Stage) {
        let mut state = self.group.lock();
        let is_poll = matches!(stage, Stage::LongPoll);
        if !matches!(self.stage, Stage::Sent) || (is_poll && state.long_polls >= MAX_LONG_POLLS) {
            return;
        }
        self.stage = stage;
        state.long_polls += u32::from(is_poll);
        state.schedule.finish(&self.request.params);
        state.wake_next();
        drop(state);
        self.ledger().on_in_flight_changed(&self.group);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.group.lock();
        let request = &self.request;
        match self.stage {
            Stage::Waiting(_) => _ = state.schedule.dequeue(request, Instant::now()),
            Stage::Connecting => state.schedule.cancel(&request.params),
            Stage::Sent => state.schedule.finish(&request.params),
            Stage::Streaming => {}
            Stage::LongPoll => state.long_polls -= 1,
        }
        if self.waiter.is_some() {
            let room = self.pacer.waiting_room();
            room.leave(&mut state.waiters, &request.params.client, request.ticket);
        }
        state.places -= 1;
        state.wake_next();
        drop(state);
        self.ledger().on_in_flight_changed(&self.group);
    }
}
