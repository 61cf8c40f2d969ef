//! What the pacer can tell an operator or a scheduler. Asking takes no slot and no place in a queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::error::PacingError;
use super::group::{GroupName, GroupState, HostGroup};
use super::pacer::Pacer;
use super::queue::{QueuedRequest, Ticket};
use super::request::PacingRequest;
use super::rules::{BackoffCause, BudgetUse, PacingParams, Stop};
use crate::policy::pacing::WaitCause;

/// One host, or the hosts that are paced as one.
pub struct HostState {
    pub host: GroupName,
    /// Requests in its queue, and what the oldest waits for.
    pub queue: Option<(usize, WaitCause)>,
    pub awaiting_robots: usize,
    pub in_flight: u32,
    /// What is left of its back-off, and what started that.
    pub backoff: Option<(Duration, Option<Arc<BackoffCause>>)>,
    /// Why it is paused, and for how much longer.
    pub pause: Option<Stop>,
    /// The longest of the gaps that its pages keep, if a page has shown them.
    pub gap: Option<Duration>,
    pub latency: Option<Duration>,
    pub budget: Option<BudgetUse>,
}

impl Pacer {
    /// The hosts that have requests waiting, or are in a back-off or a pause.
    pub fn busy(&self) -> Vec<HostState> {
        let (mut busy, mut robots, now) = (Vec::new(), self.robots_waits.all(), Instant::now());
        self.groups.for_each(|group| {
            let mut state = HostState::of(&group.name, &group.state.lock(), now);
            if let GroupName::Host(host) = &group.name {
                state.awaiting_robots = robots.remove(host).unwrap_or(0);
            }
            if state.waiting() > 0 || state.backoff.is_some() || state.pause.is_some() {
                busy.push(state);
            }
        });
        busy.extend(robots.into_iter().map(|(host, awaiting_robots)| HostState {
            awaiting_robots,
            ..HostState::of(&GroupName::Host(host), &GroupState::default(), now)
        }));
        busy
    }

    /// The request's host, busy or not, with what the store and the fleet know of it.
    pub async fn inspect(&self, request: &PacingRequest<'_>) -> Result<HostState, PacingError> {
        let (group, params) = (self.refreshed(request).await, &request.params);
        let mut state = HostState::of(&group.name, &group.state.lock(), Instant::now());
        (state.awaiting_robots, state.pause) = (self.robots_waits.of(&request.origin.host), None);
        if params.has_counters() {
            let (counters, now) = self.ledger.counters(&group).await?;
            state.pause = counters.check_any_crawler(params, now).err();
            state.budget = counters.used_of(params, now);
        }
        Ok(state)
    }

    /// The least that the request would wait if it came now, and for what. None if it could leave.
    pub async fn preview(
        &self,
        request: &PacingRequest<'_>,
    ) -> Result<Option<(Duration, WaitCause)>, PacingError> {
        self.ledger.check_fleet(&request.group).map_err(PacingError::Fleet)?;
        let (group, mut params) = (self.refreshed(request).await, request.params.clone());
        if params.has_counters() {
            let (counters, now) = self.ledger.counters(&group).await?;
            counters.check(&params, now).map_err(PacingError::Stopped)?;
        }
        let (state, now) = (group.state.lock(), Instant::now());
        let on_host = state.crawl_delays.on_host(&request.origin.host, &params.agent);
        params.crawl_delay =
            params.crawl_delay.max(on_host).min(request.crawl_delay_cap.unwrap_or_default());
        let (ticket, is_unreachable) = (Ticket::new(now), state.is_unreachable(request.origin));
        Ok(state
            .schedule
            .preview(&QueuedRequest { ticket, params: params.into(), is_unreachable }, now))
    }

    /// The request's group, or one that is forgotten again.
    async fn refreshed(&self, request: &PacingRequest<'_>) -> Arc<HostGroup> {
        let group = self.groups.peek(&request.origin.host, &request.group);
        let group = group.unwrap_or_else(|| HostGroup::new(request.group.clone()));
        self.ledger.resume(&group, request);
        self.ledger.refresh(&group).await;
        group
    }
}

impl HostState {
    pub fn waiting(&self) -> usize {
        self.queue.map_or(0, |(length, _)| length) + self.awaiting_robots
    }

    fn of(name: &GroupName, state: &GroupState, now: Instant) -> Self {
        let (schedule, backoff) = (&state.schedule, &state.schedule.pace.backoff);
        let oldest = schedule.oldest(now);
        let pause = state.pause.as_deref().and_then(|pause| Some((pause.remaining(now)?, pause)));
        let until = backoff.until.filter(|_| backoff.is_active(now));
        let params: Option<&PacingParams> = (oldest.map(|(request, _)| &*request.params))
            .or(pause.as_ref().map(|(_, pause)| &pause.params))
            .or(until.and(state.held_params.as_deref()));
        Self {
            host: name.clone(),
            queue: oldest.map(|(_, cause)| (schedule.queue.len(), cause)),
            awaiting_robots: 0,
            in_flight: schedule.in_flight(),
            backoff: until.map(|until| (until - now, backoff.cause.clone())),
            gap: params.map(|params| params.gap().max(schedule.health.gap(params))),
            latency: schedule.health.latency(),
            budget: (pause.as_ref().and_then(|(_, pause)| pause.budget))
                .or_else(|| state.budget(params?)),
            pause: pause.map(|(stop, _)| stop),
        }
    }
}
