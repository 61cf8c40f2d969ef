//! What a fleet adds to the rules: one gate sends at a time, the oldest request goes first, and a
//! send that may have gone unrecorded counts as made.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::state::{SharedPace, WaitingRequest};
use crate::fleet::FAILOVER_OVERLAP;
use crate::pacing::rules::{Due, Pace, PacingParams, Stop};
use crate::policy::pacing::WaitCause;

/// How long the server keeps a key after it has stopped mattering.
pub const KEY_LINGER: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// How long after it was due another gate's request is still waited for.
const WAITER_TIMEOUT: Duration = Duration::from_millis(250);

pub struct SlotRequest {
    pub params: Arc<PacingParams>,
    pub arrived: Instant,
    pub gate: String,
    pub token: String,
    pub hold_time: Duration,
    /// This gate's last request to the host.
    pub own_send: Option<Instant>,
}

pub enum SharedSlot {
    /// A request with a gap now has a hold, so a slow round trip cannot bring two closer.
    Granted,
    /// With the time to ask again, and the pace, which shows why unless it is for another gate.
    Wait(Due, Box<Pace>),
    Stopped(Stop),
}

impl SharedPace {
    pub fn reserve(&mut self, request: &SlotRequest) -> SharedSlot {
        let (params, now) = (&*request.params, self.now.monotonic);
        if let Some(Err(stop)) = self.counters.as_ref().map(|it| it.check(params, self.now.wall)) {
            return SharedSlot::Stopped(stop);
        }
        let (mut pace, has_gap) = (self.pace.clone(), !params.gap().is_zero());
        let mut retry = None;
        if has_gap {
            self.unrecorded = self.latest_unrecorded(request);
            self.unrecorded.into_iter().for_each(|at| pace.assume_sends(params, at));
            retry = self.other_gates_until(request).map(|at| (at, WaitCause::Connect));
        }
        let is_oldest =
            !self.waiting.get(&*params.agent).is_some_and(|it| it.goes_first(request, now));
        if let Some((due, cause)) = pace.due(params, now).max(retry).filter(|&(due, _)| due > now) {
            if has_gap && is_oldest {
                let (gate, arrived) = (request.gate.clone(), request.arrived);
                self.waiting
                    .insert(params.agent.to_string(), WaitingRequest { gate, arrived, due });
            }
            self.pace.keep_until(due);
            pace.keep_until(due);
            return SharedSlot::Wait((due, cause), pace.into());
        }

        if params.has_counters() {
            self.counters.get_or_insert_default().count_request(params, self.now.wall);
        }
        if has_gap {
            pace.commit(params, now);
            pace.keep_until(now + request.hold_time + params.gap());
            self.pace = pace;
            self.hold = Some((now + request.hold_time, request.token.clone()));
            self.waiting.retain(|agent, _| !is_oldest || *agent != params.agent);
        }
        SharedSlot::Granted
    }

    /// When the data was lost, or a hold ran out. A key that should be there and is not shows a
    /// loss before the next heartbeat does.
    fn latest_unrecorded(&self, request: &SlotRequest) -> Option<Instant> {
        let now = self.now.monotonic;
        let recent = request.params.gap() + KEY_LINGER / 2;
        let is_lost = self.is_new && request.own_send.is_some_and(|sent| now - sent < recent);
        let times = [
            is_lost.then_some(now),
            self.unrecorded,
            self.emptied,
            self.hold.as_ref().map(|(until, _)| *until),
        ];
        times.into_iter().flatten().filter(|&at| at <= now).max()
    }

    /// When to ask again, if another gate is sending, may still be using a replaced server, or has
    /// an older request that is due.
    fn other_gates_until(&self, request: &SlotRequest) -> Option<Instant> {
        let now = self.now.monotonic;
        if let Some(until) = self.emptied.filter(|&at| now < at && at <= now + FAILOVER_OVERLAP) {
            return Some(until);
        }
        if self.hold.as_ref().is_some_and(|(until, _)| *until > now) {
            let held_for = self.pace.last_send.map_or(Duration::ZERO, |sent| now - sent);
            return Some(now + RETRY_INTERVAL.max(held_for.min(request.hold_time) / 4));
        }
        let must_yield =
            self.waiting.values().any(|it| it.due <= now && it.goes_first(request, now));
        must_yield.then(|| now + RETRY_INTERVAL)
    }
}

impl WaitingRequest {
    fn goes_first(&self, request: &SlotRequest, now: Instant) -> bool {
        self.gate != request.gate
            && self.arrived < request.arrived
            && now < self.due + WAITER_TIMEOUT
    }
}
