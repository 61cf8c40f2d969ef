//! A pace on the fleet's server, in the hash `PREFIX:v1:{HOST}:pace`.
//!
//! A gate reads the hash, runs the same rules on it as on its own pace, and writes back what has
//! changed, unless another gate has come first. A fleet adds three rules: one gate sends at a time,
//! the oldest request goes first, and a send that may have gone unrecorded counts as made. For
//! those, the hash has these fields beside the pace's own:
//!
//! | Field | Holds |
//! |---|---|
//! | `hold`, `holder` | until when a gate that is about to send keeps the others away, and its token |
//! | `next:AGENT` | `GATE ARRIVED DUE` of the agent's oldest waiting request |
//! | `emptied` | the latest time at which a request may have left without being recorded |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::fields::{self, Clocks, Reading};
use crate::fleet::{FAILOVER_OVERLAP, Fleet, Hold, Outage, PaceSnapshot, PaceWrite};
use crate::pacing::error::PacingError;
use crate::pacing::group::HostGroup;
use crate::pacing::rules::{Backoff, Counters, Due, Observation, Pace, PacingParams, Stop};
use crate::policy::pacing::WaitCause;

/// How long the server keeps a key after it has stopped mattering.
const KEY_LINGER: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// How long after it was due another gate's request is still waited for.
const WAITER_TIMEOUT: Duration = Duration::from_millis(250);
/// How often an update is tried. Each conflict is another gate's success, so the fleet moves on.
const MAX_CONFLICTS: usize = 16;

/// One reading of the hash.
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
}

struct WaitingRequest {
    gate: String,
    arrived: Instant,
    due: Instant,
}

/// A request that asks the fleet whether it may leave now.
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

pub enum FleetSlot {
    /// Dropping the hold records the send. A request that causes no gap needs none.
    Taken(Option<Hold>),
    /// The request must wait, and the group's schedule has been told until when.
    Later,
}

/// The group's pace in the fleet, and the time on the server. The gate's own pace takes over any
/// back-off.
pub async fn read(fleet: &Fleet, group: &HostGroup) -> Result<(Pace, Timestamp), Outage> {
    read_hash(fleet, group).await.map(|shared| (shared.pace, shared.now.wall))
}

/// Claims a send for a request that is due at this gate.
pub async fn book(
    fleet: &Arc<Fleet>,
    group: &HostGroup,
    params: &PacingParams,
    arrived: Instant,
) -> Result<FleetSlot, PacingError> {
    let (token, own_send) = (fleet.token(), group.lock().schedule.pace.last_send);
    let (gate, hold_time) = (fleet.gate_id(), fleet.hold_time());
    let claim = Claim { params, arrived, gate, token: &token, hold_time, own_send };
    let has_gap = !params.gap().is_zero();
    let result = match has_gap || params.has_counters() || params.bandwidth.is_some() {
        true => update(fleet, group, |shared| shared.claim(&claim)).await,
        false => read_hash(fleet, group).await.map(|mut shared| Some(shared.claim(&claim))),
    };
    match result.map_err(PacingError::Fleet)? {
        Some(ClaimResult::Granted) => {
            let token = has_gap.then_some(token.as_str());
            let hold = || fleet.hold(group.name(), token, &params.agent, KEY_LINGER);
            Ok(FleetSlot::Taken((!params.is_unpaced()).then(hold)))
        }
        Some(ClaimResult::Wait(due, pace)) => {
            let schedule = &mut group.lock().schedule;
            schedule.pace.merge(&pace);
            if schedule.is_due(params, Instant::now()) {
                schedule.defer(due);
            }
            Ok(FleetSlot::Later)
        }
        Some(ClaimResult::Stopped(stop)) => Err(PacingError::Stopped(stop)),
        None => Ok(FleetSlot::Later),
    }
}

/// Applies what the gate has observed and then `change`, and takes over the result. `None` means
/// that other gates came first too often, and nothing was written.
pub async fn update<T>(
    fleet: &Fleet,
    group: &HostGroup,
    change: impl Fn(&mut SharedPace) -> T,
) -> Result<Option<T>, Outage> {
    let _syncing = group.lock_for_sync().await;
    let (unshared, own_counters, fleet_has_all_counts) = {
        let state = group.lock();
        let sync = &state.sync;
        (sync.unshared.clone(), state.schedule.pace.counters.clone(), sync.fleet_has_all_counts)
    };
    let asked = Instant::now();
    let mut snapshot = fleet.read_pace(group.name()).await?;
    for _ in 0..MAX_CONFLICTS {
        let mut shared = SharedPace::decode(&snapshot, Instant::now());
        shared.observe(&unshared, asked);
        // The gate's own counters include all that is unshared, and restore a server's lost data.
        match (&mut shared.pace.counters, &own_counters) {
            (None, Some(own)) => shared.pace.counters = own.expires().map(|_| own.clone()),
            (Some(counters), Some(own)) if !fleet_has_all_counts => counters.raise_to(own),
            _ => {}
        }
        let outcome = change(&mut shared);
        let writes = shared.changes(&snapshot);
        if !writes.is_empty()
            && let Some(current) =
                fleet.write_pace(group.name(), &writes, shared.lifetime()).await?
        {
            snapshot = current;
            continue;
        }
        shared.copy_to(group, unshared.len());
        return Ok(Some(outcome));
    }
    Ok(None)
}

async fn read_hash(fleet: &Fleet, group: &HostGroup) -> Result<SharedPace, Outage> {
    let mut shared = SharedPace::decode(&fleet.read_pace(group.name()).await?, Instant::now());
    // Rewrite a hash from before the clock was set back, or each read would begin its pauses anew.
    if shared.is_from_future {
        update(fleet, group, |_| ()).await?;
    }
    let mut state = group.lock();
    // The update by which this gate ends a resumed back-off may still be on its way to the server.
    if shared.pace.backoff.began_before(state.schedule.pace.backoff.resumed) {
        shared.pace.backoff = Backoff::default();
    }
    state.schedule.pace.merge_pauses(&shared.pace);
    state.wake_next();
    Ok(shared)
}

impl SharedPace {
    /// `received` is when the server's reply came.
    pub fn decode(snapshot: &PaceSnapshot, received: Instant) -> Self {
        let now = Clocks { monotonic: received, wall: snapshot.now };
        let reading = Reading::new(&snapshot.fields, now);
        let waiting = reading.prefixed("next:").filter_map(|(agent, value)| {
            let mut words = value.split(' ');
            let gate = words.next()?.into();
            let arrived = reading.instant(words.next()?)?;
            let due = reading.instant(words.next()?)?;
            Some((agent.to_owned(), WaitingRequest { gate, arrived, due }))
        });
        Self {
            now,
            pace: reading.pace(),
            is_new: snapshot.fields.is_empty(),
            is_from_future: reading.is_from_future(),
            hold: reading.time("hold").zip(reading.text("holder").map(String::from)),
            unrecorded: reading.time("emptied"),
            server_emptied: snapshot.emptied.map(|at| now.monotonic(at)),
            waiting: waiting.collect(),
        }
    }

    /// The writes that turn `snapshot` into this.
    pub fn changes(&self, snapshot: &PaceSnapshot) -> Vec<PaceWrite> {
        let (old, time) = (&snapshot.fields, |at| self.now.encode(at));
        let mut new = fields::encode(&self.pace, self.now);
        let written_at = new.remove_entry("at");
        new.retain(|name, _| !matches!(name.as_str(), "expires" | "resumed"));
        if let Some((until, token)) = &self.hold {
            new.extend([("hold".into(), time(*until)), ("holder".into(), token.clone())]);
        }
        new.extend(self.unrecorded.map(|at| ("emptied".into(), time(at))));
        new.extend(self.waiting.iter().map(|(agent, it)| {
            (format!("next:{agent}"), format!("{} {} {}", it.gate, time(it.arrived), time(it.due)))
        }));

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

    pub fn claim(&mut self, claim: &Claim<'_>) -> ClaimResult {
        let (params, now) = (claim.params, self.now.monotonic);
        if let Some(counters) = &self.pace.counters
            && let Err(stop) = counters.check(params, self.now.wall)
        {
            return ClaimResult::Stopped(stop);
        }
        let (mut pace, has_gap) = (self.pace.clone(), !params.gap().is_zero());
        let mut retry = None;
        if has_gap {
            self.unrecorded = self.latest_unrecorded(claim);
            self.unrecorded.into_iter().for_each(|at| pace.assume_sends(params, at));
            retry = self.other_gates_until(claim).map(|at| (at, WaitCause::Connect));
        }
        let is_oldest =
            !self.waiting.get(&*params.agent).is_some_and(|it| it.goes_first(claim, now));
        if let Some((due, cause)) = pace.due(params, now).max(retry).filter(|&(due, _)| due > now) {
            if has_gap && is_oldest {
                let request =
                    WaitingRequest { gate: claim.gate.into(), arrived: claim.arrived, due };
                self.waiting.insert(params.agent.to_string(), request);
            }
            self.pace.keep_until(due);
            pace.keep_until(due);
            return ClaimResult::Wait((due, cause), pace.into());
        }

        if has_gap {
            pace.commit(params, now);
            pace.keep_until(now + claim.hold_time + params.gap());
            self.pace = pace;
            self.hold = Some((now + claim.hold_time, claim.token.into()));
            self.waiting.retain(|agent, _| !is_oldest || *agent != params.agent);
        }
        if params.has_counters() {
            self.pace.counters.get_or_insert_default().count_request(params, self.now.wall);
        }
        ClaimResult::Granted
    }

    /// Applies observations whose ages count up to `asked`, when the read began, so that a slow
    /// reply shortens no pause.
    fn observe(&mut self, observations: &[Observation], asked: Instant) {
        let server = Clocks { monotonic: asked, wall: self.now.wall };
        for observation in observations {
            let at = server.wall(observation.at);
            observation.apply_to_times(&mut self.pace, self.now.monotonic(at));
            observation.apply_to_counters(&mut self.pace, at);
        }
    }

    /// Updates the gate's own pace from this one, which includes its first `shared` observations.
    fn copy_to(self, group: &HostGroup, shared: usize) {
        let state = &mut *group.lock();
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

    fn lifetime(&self) -> Duration {
        let counters = self.pace.counters.as_deref().and_then(Counters::expires);
        let expires = self.pace.expires().max(counters.map(|at| self.now.monotonic(at)));
        expires.map_or(Duration::ZERO, |at| at - self.now.monotonic) + KEY_LINGER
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

    /// When to ask again, if another gate is sending, may still be using a replaced server, or has
    /// an older request that is due.
    fn other_gates_until(&self, claim: &Claim<'_>) -> Option<Instant> {
        let now = self.now.monotonic;
        let failover = self.server_emptied.filter(|&at| now < at && at <= now + FAILOVER_OVERLAP);
        if failover.is_some() {
            return failover;
        }
        if self.hold.as_ref().is_some_and(|(until, _)| *until > now) {
            let held_for = self.pace.last_send.map_or(Duration::ZERO, |sent| now - sent);
            return Some(now + RETRY_INTERVAL.max(held_for.min(claim.hold_time) / 4));
        }
        let must_yield = self.waiting.values().any(|it| it.due <= now && it.goes_first(claim, now));
        must_yield.then(|| now + RETRY_INTERVAL)
    }
}

impl WaitingRequest {
    fn goes_first(&self, claim: &Claim<'_>, now: Instant) -> bool {
        self.gate != claim.gate && self.arrived < claim.arrived && now < self.due + WAITER_TIMEOUT
    }
}
