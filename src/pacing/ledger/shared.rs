//! A pace that several gates share, whether on the fleet's server or in the state directory.
//!
//! A gate reads the pace, runs the same rules on it as on its own, and writes it back unless another
//! gate has come first. `fleet.rs` and `directory.rs` do the reading and writing, and there is no I/O
//! here. Sharing adds three rules: one gate sends at a time, the oldest request goes first, and a
//! send that may have gone unrecorded counts as made. Gates on a state directory also share
//! `concurrency`. These fields are kept beside the pace's own:
//!
//! | Field | Holds |
//! |---|---|
//! | `hold`, `holder` | until when a gate that is about to send keeps the others away, and its token |
//! | `next:AGENT` | `GATE ARRIVED DUE READY` of the agent's oldest waiting request, where `READY` is the end of its Crawl-delay. Clients with a pace of their own have a field apart |
//! | `next:GATE` | in a client's pace, `GATE ARRIVED DUE` of the gate's oldest request that waits for the `rate` |
//! | `emptied` | the latest time at which a request may have left without being recorded |
//! | `flight:GATE` | how many of a gate's requests count towards `concurrency`; not in a fleet |

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::fields::{self, Clocks, Reading};
use crate::fleet::{FAILOVER_OVERLAP, PaceSnapshot, PaceWrite};
use crate::pacing::group::GroupState;
use crate::pacing::rules::{
    Backoff, Counters, Due, Health, Observation, Order, Pace, PacingParams, Receipt, Stop,
};
use crate::policy::pacing::WaitCause;
use crate::store::PaceFields;

/// How long the server keeps a key after it has stopped mattering.
pub const KEY_LINGER: Duration = Duration::from_secs(60);
/// How often an update is tried. Each conflict is another gate's success, so the gates move on.
pub const MAX_CONFLICTS: usize = 16;
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// The longest that a request sleeps before it asks whether other gates still stand in its way.
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How long after it was due another gate's request is still waited for.
const WAITER_TIMEOUT: Duration = Duration::from_millis(250);
/// A site chooses how many agents it names, so a state directory shares only those that sent last.
const MAX_AGENTS: usize = 256;

/// One reading of a shared pace.
pub struct SharedPace {
    /// The moment of the reading, on this gate's clock and the server's.
    now: Clocks,
    pace: Pace,
    /// Whether the server has nothing on the host.
    is_new: bool,
    /// Whether the hash was written before the server's clock was set back.
    is_from_future: bool,
    hold: Option<(Instant, String)>,
    /// The `emptied` field.
    unrecorded: Option<Instant>,
    /// Like `unrecorded`, but for every host of a server that has lost data.
    server_emptied: Option<Instant>,
    /// The oldest waiting request of each matched agent.
    waiting: BTreeMap<String, WaitingRequest>,
    local: Option<LocalGates>,
}

/// What only the gates on a state directory know of each other.
struct LocalGates {
    /// The requests that each living gate has in flight. No count is zero.
    in_flight: BTreeMap<String, u32>,
    /// When a gate that was alone may last have sent a request and not saved it.
    unsaved: Option<Instant>,
}

struct WaitingRequest {
    gate: String,
    arrived: Instant,
    due: Instant,
    /// From this time on, nothing but the gaps of the whole host holds the request back.
    ready: Option<Instant>,
}

/// A request that asks the other gates whether it may leave now.
pub struct Claim<'a> {
    pub params: &'a PacingParams,
    pub arrived: Instant,
    pub gate: &'a str,
    pub token: &'a str,
    pub hold_time: Duration,
    /// This gate's last request to the host.
    pub own_send: Option<Instant>,
}

pub enum ClaimResult {
    /// A request with a gap now has the hold, so a slow round trip cannot bring two sends closer.
    Granted,
    /// Gives the time to ask again, and the pace, which shows why unless another gate is the cause.
    Wait(Due, Box<Pace>),
    Stopped(Stop),
}

impl SharedPace {
    /// Reads the fleet's hash. `received` is when the server's reply came.
    pub fn decode(snapshot: &PaceSnapshot, received: Instant) -> Self {
        let now = Clocks { monotonic: received, wall: snapshot.now };
        let reading = Reading::new(&snapshot.fields, now);
        Self {
            is_new: snapshot.fields.is_empty(),
            server_emptied: snapshot.emptied.map(|at| now.monotonic(at)),
            ..Self::new(&reading, reading.pace())
        }
    }

    /// Reads a pace of the state directory, without what the gates that have gone had under way.
    pub fn decode_local(
        reading: &Reading<'_>,
        is_living: impl Fn(&str) -> bool,
        unsaved: Option<Instant>,
    ) -> Self {
        let counts = reading.prefixed("flight:").filter(|(gate, _)| is_living(gate));
        let in_flight = counts.filter_map(|(gate, count)| Some((gate.into(), count.parse().ok()?)));
        let local = Some(LocalGates { in_flight: in_flight.collect(), unsaved });
        let mut shared = Self { local, ..Self::new(reading, reading.current_pace()) };
        let now = reading.now().monotonic;
        shared.waiting.retain(|_, it| is_living(&it.gate) && now < it.due + WAITER_TIMEOUT);
        shared
    }

    /// The pace of a gate that has been alone, as it hands that over.
    pub fn of_own(state: &GroupState, gate: &str, now: Clocks) -> Self {
        let mut shared = Self::decode_local(&Reading::new(&PaceFields::new(), now), |_| true, None);
        shared.pace = state.schedule.pace.clone();
        shared.set_in_flight(gate, state.schedule.sent());
        shared
    }

    pub fn encode(&self) -> PaceFields {
        let time = |at| self.now.encode(at);
        let mut fields = fields::encode(&self.pace, self.now);
        if let Some((until, token)) = &self.hold {
            fields.extend([("hold".into(), time(*until)), ("holder".into(), token.clone())]);
        }
        fields.extend(self.unrecorded.map(|at| ("emptied".into(), time(at))));
        for (agent, WaitingRequest { gate, arrived, due, ready }) in &self.waiting {
            let times = [*arrived, *due].into_iter().chain(*ready).map(time);
            fields.insert(format!("next:{agent}"), times.fold(gate.clone(), |a, b| a + " " + &b));
        }
        let counts = self.local.iter().flat_map(|local| &local.in_flight);
        fields.extend(counts.map(|(gate, count)| (format!("flight:{gate}"), count.to_string())));
        fields
    }

    /// The writes that turn the fleet's `snapshot` into this.
    pub fn changes(&self, snapshot: &PaceSnapshot) -> Vec<PaceWrite> {
        let old = &snapshot.fields;
        let mut new = self.encode();
        let written_at = new.remove_entry("at");
        new.retain(|name, _| !matches!(name.as_str(), "expires" | "resumed"));

        let can_end = |name: &str| {
            matches!(name, "rest" | "pause" | "cause" | "began") || name.starts_with("next:")
        };
        let ended = old.keys().filter(|name| can_end(name) && !new.contains_key(*name));
        let mut writes = Vec::from_iter(ended.map(|name| (name.clone(), String::new())));
        writes.extend(new.into_iter().filter(|(name, value)| old.get(name) != Some(value)));
        writes.extend(written_at.filter(|_| !writes.is_empty()));
        let write = |(field, value): (String, String)| {
            // No claim depends on these fields, and requests without a gap change `last` all the time.
            let is_guarded = !matches!(&*field, "at" | "last") && !field.starts_with("next:");
            let expected = is_guarded.then(|| old.get(&field).cloned().unwrap_or_default());
            PaceWrite { field, expected, value }
        };
        writes.into_iter().map(write).collect()
    }

    /// Lets the request leave if nothing stands in its way.
    pub fn claim(&mut self, claim: &Claim<'_>) -> ClaimResult {
        let params = claim.params;
        let now = self.now.monotonic;
        let mut pace = match self.check(claim) {
            Ok(pace) => pace,
            Err(refused) => return refused,
        };
        let has_gap = self.has_gap(params);
        if has_gap || self.local.is_some() {
            pace.commit(params, now);
            if self.is_oldest(claim) {
                self.waiting.remove(&*params.line());
            }
            if has_gap && !pace.is_apart(params, now) {
                pace.keep_until(now + claim.hold_time + params.gap());
                self.hold = Some((now + claim.hold_time, claim.token.into()));
            }
            self.pace = pace;
        }
        if let Some(local) = &mut self.local {
            *local.in_flight.entry(claim.gate.into()).or_default() += 1;
            self.pace.keep_latest_agents(MAX_AGENTS);
        }
        if params.has_counters() {
            self.pace.counters.get_or_insert_default().count_request(params, self.now.wall);
        }
        ClaimResult::Granted
    }

    /// The first half of [`Self::claim`]. If the request could leave, this gives the pace with any
    /// unrecorded sends. If it must wait, it is listed for the other gates to yield to.
    pub fn check(&mut self, claim: &Claim<'_>) -> Result<Pace, ClaimResult> {
        let params = claim.params;
        let now = self.now.monotonic;
        if let Some(counters) = &self.pace.counters {
            counters.check(params, self.now.wall).map_err(ClaimResult::Stopped)?;
        }
        let mut pace = self.pace.clone();
        let has_gap = self.has_gap(params);
        let mut retry = None;
        if has_gap {
            self.unrecorded = self.latest_unrecorded(claim);
            self.unrecorded.into_iter().for_each(|at| pace.assume_sends(params, at));
            retry = self.held_until(claim).map(|at| (at, WaitCause::Connect));
        }
        if has_gap || self.local.is_some() || params.own_pace.is_some() {
            retry = retry.or_else(|| self.yield_until(claim));
        }
        let unsaved = self.local.as_ref().and_then(|local| local.unsaved);
        let after_unsaved = unsaved.and_then(|at| pace.allow_for_unsaved(params, at, now));
        let own_due = pace.due(params, now).max(after_unsaved).filter(|&(due, _)| due > now);
        let crowded = (self.in_flight() >= params.concurrency.get())
            .then(|| (self.retry_time(), WaitCause::Concurrency));
        let Some((due, cause)) = own_due.max(retry).max(crowded) else { return Ok(pace) };

        // A request with no gap that only yields is not listed, or the gates would take turns forever.
        let has_cause = has_gap || (self.local.is_some() && own_due.or(crowded).is_some());
        if has_cause && self.is_oldest(claim) && (own_due.is_some() || !self.is_listed(claim)) {
            let gate = claim.gate.into();
            let arrived = claim.arrived;
            let ready = Some(pace.agent_due(params).map_or(arrived, |(at, _)| at));
            let due = if self.local.is_some() { own_due.map_or(now, |(at, _)| at) } else { due };
            let request = WaitingRequest { gate, arrived, due, ready };
            self.waiting.insert(params.line().into_owned(), request);
        }
        self.pace.keep_until(due);
        pace.keep_until(due);
        Err(ClaimResult::Wait((due, cause), pace.into()))
    }

    /// Applies a gate's order to a client's pace, and lists the oldest request that is left waiting.
    /// `None` means that another gate keeps the others away for the moment.
    pub fn settle(&mut self, order: &Order, gate: &str) -> Option<Receipt> {
        let now = self.now.monotonic;
        match &mut self.hold {
            Some((until, holder)) if *until > now && holder == gate => *until = now,
            Some((until, _)) if *until > now => return None,
            _ => {}
        }
        self.waiting.retain(|_, it| it.gate != gate && now < it.due + WAITER_TIMEOUT);
        let rival = self.waiting.values().map(|it| it.arrived).min();
        let receipt = order.apply(&mut self.pace, now, self.now.wall, rival);
        if let Some(&arrived) = order.waiting.get(receipt.tokens.len()) {
            let due = receipt.next_token;
            let request = WaitingRequest { gate: gate.into(), arrived, due, ready: None };
            self.waiting.insert(gate.into(), request);
        }
        Some(receipt)
    }

    /// Says whether a request that was granted may still leave, and if so extends any hold of its own.
    pub fn renew(&mut self, token: Option<&str>, hold_time: Duration) -> bool {
        let now = self.now.monotonic;
        match (&mut self.hold, token) {
            _ if self.pace.backoff.is_active(now) => false,
            (_, None) => true,
            (Some((until, holder)), Some(token)) if holder == token => {
                *until = now + hold_time;
                true
            }
            _ => false,
        }
    }

    /// Ends the hold that has this token, and moves its send to the time at which the request left.
    pub fn release(&mut self, token: &str, agent: &str, sent: Instant) {
        if self.hold.take_if(|(_, holder)| holder == token).is_some() {
            let sent = sent.min(self.now.monotonic);
            self.pace.postpone_last_send(sent);
            self.pace.note_send(agent, sent, sent);
        }
    }

    /// Takes a gate's request off the list of those that wait.
    pub fn withdraw(&mut self, gate: &str, line: &str) {
        self.waiting.retain(|listed, it| listed != line || it.gate != gate);
    }

    pub fn set_in_flight(&mut self, gate: &str, count: u32) {
        if let Some(LocalGates { in_flight, .. }) = &mut self.local {
            in_flight.insert(gate.into(), count);
            in_flight.retain(|_, count| *count > 0);
        }
    }

    pub fn in_flight_of(&self, gate: &str) -> u32 {
        self.local.as_ref().and_then(|local| local.in_flight.get(gate)).copied().unwrap_or(0)
    }

    /// Takes over what a gate has measured for itself. The latency gap counts from any gate's send.
    pub fn take_measures(&mut self, own: &Pace) {
        let latency = own.health.latency().or(self.pace.health.latency());
        self.pace.health = Health::restored(latency, self.pace.last_send, own.health.failures());
        self.pace.crawl_delays.clone_from(&own.crawl_delays);
    }

    pub fn is_held_by(&self, token: &str) -> bool {
        self.hold.as_ref().is_some_and(|(_, holder)| holder == token)
    }

    /// Whether any request is in flight, is about to leave, or waits.
    pub fn is_in_use(&self) -> bool {
        let is_held = self.hold.as_ref().is_some_and(|(until, _)| *until > self.now.monotonic);
        is_held || self.in_flight() > 0 || !self.waiting.is_empty()
    }

    pub fn read_at(&self) -> Instant {
        self.now.monotonic
    }

    pub fn is_from_future(&self) -> bool {
        self.is_from_future
    }

    pub fn pace_mut(&mut self) -> &mut Pace {
        &mut self.pace
    }

    /// The pace, and the time on its clock.
    pub fn into_pace(self) -> (Pace, Timestamp) {
        (self.pace, self.now.wall)
    }

    /// The pace for a place that has no holds. A send that is in doubt counts as made as late as it can be.
    pub fn into_settled_pace(mut self) -> Pace {
        let held = self.hold.map(|(until, _)| until.min(self.now.monotonic));
        held.max(self.unrecorded).inspect(|&at| self.pace.postpone_last_send(at));
        self.pace
    }

    /// Applies observations whose ages count up to `asked`, when the read began, so that a slow
    /// reply shortens no pause.
    pub fn observe(&mut self, observations: &[Observation], asked: Instant) {
        let server = Clocks { monotonic: asked, wall: self.now.wall };
        for observation in observations {
            let at = server.wall(observation.at);
            observation.apply_to_times(&mut self.pace, self.now.monotonic(at));
            observation.apply_to_counters(&mut self.pace, at);
        }
    }

    /// Updates the gate's own pace from this one, which includes its first `shared` observations.
    pub fn copy_to(self, state: &mut GroupState, shared: usize) {
        let (own, sync) = (&mut state.schedule.pace, &mut state.sync);
        sync.unshared.drain(..shared);
        own.merge_pauses(&self.pace);
        if own.counters.is_some() && self.pace.counters.is_some() {
            own.counters = self.pace.counters;
            sync.fleet_has_all_counts = true;
            for observation in &sync.unshared {
                observation.apply_to_counters(own, self.now.wall(observation.at));
            }
        }
        state.wake_next();
    }

    /// Gives the gate's own pace any back-off, learned gap and `bandwidth` pause of this one.
    pub fn copy_pauses_to(&mut self, state: &mut GroupState) {
        // The update by which this gate ends a resumed back-off may still be on its way.
        if self.pace.backoff.began_before(state.schedule.pace.backoff.resumed) {
            self.pace.backoff = Backoff::default();
        }
        state.schedule.pace.merge_pauses(&self.pace);
        state.wake_next();
    }

    /// How long the fleet's server must keep the hash.
    pub fn lifetime(&self) -> Duration {
        let counters = self.pace.counters.as_deref().and_then(Counters::expires);
        let expires = self.pace.matters_until().max(counters.map(|at| self.now.monotonic(at)));
        expires.map_or(Duration::ZERO, |at| at - self.now.monotonic) + KEY_LINGER
    }

    fn new(reading: &Reading<'_>, pace: Pace) -> Self {
        let waiting = reading.prefixed("next:").filter_map(|(agent, value)| {
            let mut words = value.split(' ');
            let gate = words.next()?.into();
            let mut time = || reading.instant(words.next()?);
            let request = WaitingRequest { gate, arrived: time()?, due: time()?, ready: time() };
            Some((agent.to_owned(), request))
        });
        Self {
            now: reading.now(),
            pace,
            is_new: false,
            is_from_future: reading.is_from_future(),
            hold: reading.time("hold").zip(reading.text("holder").map(String::from)),
            unrecorded: reading.time("emptied"),
            server_emptied: None,
            waiting: waiting.collect(),
            local: None,
        }
    }

    fn has_gap(&self, params: &PacingParams) -> bool {
        !self.pace.gap(params, self.now.monotonic).is_zero()
    }

    fn in_flight(&self) -> u32 {
        let counts = self.local.iter().flat_map(|local| local.in_flight.values());
        counts.fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Whether a state directory has lately listed the request as due, so that it need not be written again.
    fn is_listed(&self, claim: &Claim<'_>) -> bool {
        let now = self.now.monotonic;
        let listed = self.waiting.get(&*claim.params.line());
        listed.filter(|it| self.local.is_some() && it.gate == claim.gate).is_some_and(|it| {
            let is_same =
                it.arrived.max(claim.arrived) - it.arrived.min(claim.arrived) < RETRY_INTERVAL;
            is_same && it.due <= now && now < it.due + WAITER_TIMEOUT / 2
        })
    }

    fn is_oldest(&self, claim: &Claim<'_>) -> bool {
        let listed = self.waiting.get(&*claim.params.line());
        !listed.is_some_and(|it| it.goes_first(claim, self.now.monotonic))
    }

    /// When the server last lost data, or a hold ran out. A hash that should be there and is not
    /// shows a loss before the next heartbeat does.
    fn latest_unrecorded(&self, claim: &Claim<'_>) -> Option<Instant> {
        let now = self.now.monotonic;
        let recent = claim.params.gap() + KEY_LINGER / 2;
        let is_lost = self.is_new && claim.own_send.is_some_and(|sent| now - sent < recent);
        let times = [
            is_lost.then_some(now),
            self.unrecorded,
            self.server_emptied,
            self.hold.as_ref().map(|(until, _)| *until),
        ];
        times.into_iter().flatten().filter(|&at| at <= now).max()
    }

    /// When to ask again, if another gate is sending or may still be using a replaced server.
    fn held_until(&self, claim: &Claim<'_>) -> Option<Instant> {
        let now = self.now.monotonic;
        let failover = self.server_emptied.filter(|&at| now < at && at <= now + FAILOVER_OVERLAP);
        if failover.is_some() {
            return failover;
        }
        self.hold.as_ref().filter(|(until, _)| *until > now)?;
        let held_for = self.pace.last_send.map_or(Duration::ZERO, |sent| now - sent);
        Some(now + RETRY_INTERVAL.max(held_for.min(claim.hold_time) / 4))
    }

    /// When to ask again, if another gate has an older request that is due. A page also yields to one
    /// that only the host's gaps hold back, or a gate with a shorter `delay` would starve the others.
    fn yield_until(&self, claim: &Claim<'_>) -> Option<Due> {
        let now = self.now.monotonic;
        let causes_gap = !claim.params.subresource && !self.pace.is_apart(claim.params, now);
        let is_ready = |it: &WaitingRequest| {
            it.due <= now || (causes_gap && it.ready.is_some_and(|at| at <= now))
        };
        let older = self.waiting.values().find(|it| is_ready(it) && it.goes_first(claim, now))?;
        Some(match self.local {
            _ if older.due > now => (older.due.min(now + MAX_RETRY_INTERVAL), WaitCause::Delay),
            None => (now + RETRY_INTERVAL, WaitCause::Connect),
            Some(_) => (self.retry_time(), WaitCause::Connect),
        })
    }

    /// When to ask about something whose end is unknown. A busy host is asked about more often.
    fn retry_time(&self) -> Instant {
        let now = self.now.monotonic;
        let quiet_for = self.pace.last_send.map_or(Duration::MAX, |sent| now - sent);
        now + (quiet_for / 16).clamp(RETRY_INTERVAL, MAX_RETRY_INTERVAL)
    }
}

impl WaitingRequest {
    fn goes_first(&self, claim: &Claim<'_>, now: Instant) -> bool {
        self.gate != claim.gate && self.arrived < claim.arrived && now < self.due + WAITER_TIMEOUT
    }
}
