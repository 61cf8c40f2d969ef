//! The hosts that share one schedule, and the requests that sleep on it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::error::LongWait;
use super::queue::QueuedRequest;
use super::rules::{BudgetUse, Counters, CrawlDelays, Observation, PacingParams, Stop};
use super::schedule::Schedule;
use super::waiters::Waiters;
use crate::target::{Host, Origin, TargetError};

/// No host name holds a colon, so the store and the fleet cannot take one for the other.
const NAMED_PREFIX: &str = "group:";
const MAX_UNREACHABLE: usize = 64;
/// Observations that can wait for the fleet's server.
const MAX_UNSHARED: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GroupName {
    /// The host, registrable domain or address that `pacing.group_by` gives.
    Host(Host),
    /// The `group` of a `[[site]]`.
    Named(Arc<str>),
}

pub struct HostGroup {
    pub name: GroupName,
    pub state: Mutex<GroupState>,
    /// Held while the gate updates the fleet's state, so that it never conflicts with itself.
    pub updating: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct GroupState {
    pub schedule: Schedule,
    pub crawl_delays: CrawlDelays,
    /// Read from the store by the first request that has a use for them.
    pub counters: Option<Box<StoredCounters>>,
    /// What the fleet has yet to be told, oldest first.
    pub unshared: Vec<Observation>,
    pub waiters: Waiters,
    /// The requests that hold on to the group, whether waiting or sent.
    pub requests: u32,
    /// Counts the times that the waiting requests were sent back to be judged again.
    pub interruptions: u64,
    /// Set once the pacer has dropped the group. Whoever still holds it must look it up again.
    pub evicted: bool,
    /// Why the last request was refused, or the next one will be. It is only shown.
    pub pause: Option<Box<Pause>>,
    /// Those of the page that started a back-off. They are only shown.
    pub held_params: Option<Arc<PacingParams>>,
    /// The origins whose last dial failed.
    unreachable: Vec<Origin>,
}

/// A spent budget, or a site that is being left alone.
pub struct Pause {
    pub stop: Stop,
    pub since: Instant,
    pub params: PacingParams,
    pub budget: Option<BudgetUse>,
}

#[derive(Clone)]
pub struct StoredCounters {
    pub current: Counters,
    /// As this process last saw them in the store, to tell what others have added since. None in a
    /// fleet, whose server does the adding.
    pub stored: Option<Counters>,
    /// They may hold counts from an outage that are in neither the fleet nor `unshared`.
    pub may_be_ahead: bool,
}

impl HostGroup {
    pub fn new(name: GroupName) -> Arc<Self> {
        Arc::new(Self { name, state: Mutex::default(), updating: Default::default() })
    }
}

impl GroupState {
    /// To be called after every change to the schedule.
    pub fn wake_next(&mut self) {
        if !self.schedule.queue.is_empty()
            && let Some(next) = self.schedule.next(Instant::now())
        {
            self.waiters.wake(&next.request.params.client, next.request.ticket);
        }
    }

    /// Sends every waiting request back to be judged again. Each keeps its place.
    fn interrupt(&mut self) {
        self.interruptions += 1;
        self.waiters.wake_all();
    }

    /// Fails if this gate's own counters would refuse such a request.
    pub fn check_counters(&self, params: &PacingParams) -> Result<(), Stop> {
        self.counters.as_ref().map_or(Ok(()), |it| it.current.check(params, Timestamp::now()))
    }

    /// Interrupts the queue if its requests may now be refused.
    pub fn on_counted(&mut self, params: &PacingParams) {
        let checked = self.check_counters(params);
        if checked.is_err() {
            self.interrupt();
        }
        let budget = self.budget(params);
        self.note_check(params, &checked, || budget);
    }

    /// What this gate's own counters have of the budget.
    pub fn budget(&self, params: &PacingParams) -> Option<BudgetUse> {
        self.counters.as_ref()?.current.used_of(params, Timestamp::now())
    }

    /// Keeps `pause` up. One crawler's success does not end another's.
    pub fn note_check(
        &mut self,
        params: &PacingParams,
        checked: &Result<(), Stop>,
        budget: impl FnOnce() -> Option<BudgetUse>,
    ) {
        if let Err(stop) = checked {
            let (stop, params) = (stop.clone(), params.clone());
            self.pause =
                Some(Pause { stop, since: Instant::now(), params, budget: budget() }.into());
        } else {
            self.pause
                .take_if(|it| !it.is_refusal() || it.params.refusal_limit == params.refusal_limit);
        }
    }

    /// Says whether a resume at `time` is news, and if so forgets the pause that it ends.
    pub fn resume(&mut self, time: Timestamp) -> bool {
        let is_news = self.schedule.pace.backoff.resumed < Some(time);
        self.pause.take_if(|pause| is_news && pause.is_refusal());
        is_news
    }

    pub fn keep_for_fleet(&mut self, observation: Observation) {
        if self.unshared.len() < MAX_UNSHARED {
            self.unshared.push(observation);
        } else if let Some(counters) = &mut self.counters {
            counters.may_be_ahead = true;
        }
    }

    pub fn is_unreachable(&self, origin: &Origin) -> bool {
        self.unreachable.contains(origin)
    }

    pub fn on_dial(&mut self, origin: &Origin, has_failed: bool) {
        self.unreachable.retain(|other| other != origin);
        if has_failed {
            self.unreachable.truncate(MAX_UNREACHABLE - 1);
            self.unreachable.insert(0, origin.clone());
        }
    }

    pub fn long_wait(&self, request: &QueuedRequest, now: Instant) -> LongWait {
        let (wait, cause) = self.schedule.expected_wait(request, now);
        let backoff = &self.schedule.pace.backoff;
        let until = backoff.until.filter(|&until| until > now);
        LongWait { wait, cause, backoff: until.map(|until| (until - now, backoff.cause.clone())) }
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.remaining(now).is_some())
    }

    /// Whether it knows something that the store or the fleet has yet to be told.
    pub fn has_unsaved_counts(&self) -> bool {
        let is_ahead =
            |it: &StoredCounters| it.stored.as_ref().is_some_and(|stored| *stored != it.current);
        !self.unshared.is_empty() || self.counters.as_deref().is_some_and(is_ahead)
    }

    /// Whether the group can be dropped without letting any request go early.
    pub fn is_expired(&self, now: Instant) -> bool {
        self.requests == 0 && self.schedule.pace.expires() <= Some(now)
    }
}

impl Pause {
    /// What is left of it, if anything.
    pub fn remaining(&self, now: Instant) -> Option<Stop> {
        self.stop.clone().after(now - self.since)
    }

    fn is_refusal(&self) -> bool {
        matches!(self.stop, Stop::SiteRefusing { .. })
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(f),
            Self::Named(name) => write!(f, "{NAMED_PREFIX}{name}"),
        }
    }
}

impl FromStr for GroupName {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        match text.strip_prefix(NAMED_PREFIX) {
            Some(name) => Ok(Self::Named(name.into())),
            None => text.parse().map(Self::Host),
        }
    }
}
