//! One host's queue and its spacing. It is handed the time and answers when to ask again: no I/O,
//! no clock.
//!
//! A request waits, then has its turn, in which it connects, then is sent. Gaps count from the
//! send, and nobody who must keep a gap to a request gets a turn while that one connects. So a slow
//! handshake cannot bring two requests closer.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::{Backoff, Feedback, MAX_PAUSE};
use super::rate_limit::RateLimit;

/// Longer gaps are clamped to this, so that no sum of times can overflow.
pub const MAX_GAP: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long the history is kept once no gap needs it, in case a gap is about to grow.
pub const LINGER: Duration = Duration::from_secs(15);
/// Distinct matched agents on one host. Every step scans them.
const MAX_LANES: usize = 256;

/// The pace that one request must keep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PacingParams {
    /// The matched agent in lower case, or `*`.
    pub agent: Cow<'static, str>,
    /// The gap to the last request of the same agent. At most [`MAX_GAP`], like `delay`.
    pub crawl_delay: Duration,
    /// The gap to the last request of any agent.
    pub delay: Duration,
    pub burst: NonZeroU32,
    pub concurrency: NonZeroU32,
    /// A subresource: it keeps no gap and causes none, but obeys back-offs and `concurrency`.
    pub unpaced: bool,
}

/// A request's position in a queue: when it reached the gate, and a number to break ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub Instant, pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    Connecting,
    Sent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// The request is now [`Stage::Connecting`].
    Ready,
    At(Instant),
    /// Others come first. Ask again when the schedule has changed.
    Blocked,
}

/// What must outlive a schedule for its gaps to hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PaceHistory {
    pub last_send: Option<Instant>,
    pub agents: Vec<(String, Instant)>,
    pub backoff_until: Option<Instant>,
    pub expires: Option<Instant>,
}

#[derive(Default)]
pub struct Schedule {
    lanes: Vec<Lane>,
    /// Requests that are connecting or sent.
    in_flight: u32,
    last_send: Option<Instant>,
    rate_limit: Option<Box<RateLimit>>,
    backoff: Backoff,
    expires: Option<Instant>,
}

/// The requests of one matched agent, so that a slow agent holds up no other.
#[derive(Default)]
struct Lane {
    agent: String,
    unpaced: bool,
    /// Oldest first.
    waiting: VecDeque<(Ticket, PacingParams)>,
    connecting: u32,
    last_send: Option<Instant>,
    /// The fleet has no slot for this lane until then.
    deferred: Option<Instant>,
}

impl Schedule {
    /// Whether a request on these params may join, given at most `limit` waiting.
    pub fn has_room(&self, params: &PacingParams, limit: usize) -> bool {
        self.waiting() < limit && (self.lanes.len() < MAX_LANES || self.lane(params).is_some())
    }

    pub fn join(&mut self, ticket: Ticket, params: &PacingParams) {
        let waiting = &mut self.lane_mut(&params.agent, params.unpaced).waiting;
        let index = waiting.partition_point(|(other, _)| *other < ticket);
        if waiting.capacity() == 0 {
            waiting.reserve_exact(1);
        }
        waiting.insert(index, (ticket, params.clone()));
    }

    /// Asks whether a waiting request may have its turn.
    pub fn poll(&mut self, ticket: Ticket, params: &PacingParams, now: Instant) -> Readiness {
        let Some(lane) = self.lane(params).filter(|lane| lane.head() == Some(ticket)) else {
            return Readiness::Blocked;
        };
        if let Some(at) = self.not_before(lane, params).filter(|&at| at > now) {
            return Readiness::At(at);
        }
        if !self.is_free(lane, params) || self.must_yield(ticket, params, now) {
            return Readiness::Blocked;
        }
        self.in_flight += 1;
        let lane = self.lane_mut(&params.agent, params.unpaced);
        lane.waiting.pop_front();
        lane.connecting += 1;
        Readiness::Ready
    }

    /// Whether a connecting request may still be sent: a back-off may have begun meanwhile.
    pub fn may_send(&self, params: &PacingParams, now: Instant) -> bool {
        self.lane(params).is_some_and(|lane| self.not_before(lane, params) <= Some(now))
    }

    /// Takes a connecting request to [`Stage::Sent`]. Only this uses up a slot.
    pub fn send(&mut self, params: &PacingParams, now: Instant) {
        let lane = self.lane_mut(&params.agent, params.unpaced);
        lane.connecting -= 1;
        if params.unpaced {
            return;
        }
        lane.last_send = Some(now);
        if self.rate_limit(params).is_none() {
            let rate_limit = RateLimit::new(params.delay, params.burst, self.last_send, now);
            self.rate_limit = rate_limit.map(Box::new);
        }
        if let Some(rate_limit) = &mut self.rate_limit {
            rate_limit.commit(now);
        }
        self.last_send = Some(now);
        let refill = params.delay.saturating_mul(params.burst.get()).min(MAX_GAP);
        self.keep_until(now + refill.max(params.crawl_delay));
    }

    pub fn leave(&mut self, ticket: Ticket, params: &PacingParams, stage: Stage) {
        if stage != Stage::Waiting {
            self.in_flight -= 1;
        }
        if stage == Stage::Sent {
            return;
        }
        let lane = self.lane_mut(&params.agent, params.unpaced);
        match lane.waiting.binary_search_by_key(&ticket, |(other, _)| *other) {
            Ok(index) => drop(lane.waiting.remove(index)),
            Err(_) => lane.connecting -= 1,
        }
        if lane.is_unused() {
            self.lanes.retain(|lane| !lane.is_unused());
        }
    }

    /// Holds back the requests of one agent until the time that the fleet's server gave.
    pub fn defer(&mut self, params: &PacingParams, until: Instant) {
        self.lane_mut(&params.agent, params.unpaced).deferred = Some(until);
    }

    pub fn on_response(&mut self, feedback: Feedback, now: Instant) {
        self.backoff.on_response(feedback, now);
        if let (Feedback::SlowDown(_), Some(until)) = (feedback, self.backoff.until()) {
            // The doubling must survive a crawler that comes back a while after the back-off.
            self.keep_until(until + MAX_PAUSE);
        }
    }

    /// The least that a request will wait if nobody ahead of it hangs up.
    pub fn expected_wait(&self, ticket: Ticket, params: &PacingParams, now: Instant) -> Duration {
        let Some(own) = self.lane(params) else { return Duration::ZERO };
        let from_now = |at: Option<Instant>| at.map_or(Duration::ZERO, |at| at - now);
        let older = |lane: &Lane| {
            lane.connecting + lane.waiting.partition_point(|(other, _)| *other < ticket) as u32
        };
        // Those held back by a Crawl-delay of their own will be overtaken.
        let competes = |lane: &&Lane| {
            std::ptr::eq(*lane, own)
                || (!lane.unpaced
                    && lane
                        .waiting
                        .front()
                        .is_none_or(|(_, head)| head.crawl_delay <= params.delay))
        };
        let ahead: u32 = self.lanes.iter().filter(competes).map(older).sum();
        let by_host = params.delay.saturating_mul(ahead.saturating_sub(params.burst.get() - 1));
        let by_agent = params.crawl_delay.saturating_mul(older(own));
        (from_now(self.host_not_before(params)).saturating_add(by_host))
            .max(from_now(self.not_before(own, params)).saturating_add(by_agent))
    }

    /// The only requests whose readiness a change to the schedule can alter.
    pub fn heads(&self) -> impl Iterator<Item = Ticket> {
        self.lanes.iter().filter_map(Lane::head)
    }

    pub fn waiting(&self) -> usize {
        self.lanes.iter().map(|lane| lane.waiting.len()).sum()
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn backoff_until(&self) -> Option<Instant> {
        self.backoff.until()
    }

    /// Whether the schedule can be dropped without letting any request go early.
    pub fn is_expired(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.waiting() == 0 && self.expires <= Some(now)
    }

    pub fn history(&self) -> PaceHistory {
        let sent = |lane: &Lane| Some((lane.agent.clone(), lane.last_send?));
        PaceHistory {
            last_send: self.last_send,
            agents: self.lanes.iter().filter_map(sent).collect(),
            backoff_until: self.backoff.until(),
            expires: self.expires,
        }
    }

    /// Merges in the history of another schedule, or of an earlier process.
    pub fn inherit(&mut self, history: PaceHistory) {
        if history.last_send > self.last_send {
            self.last_send = history.last_send;
            self.rate_limit = None;
        }
        for (agent, sent) in history.agents {
            let lane = self.lane_mut(&agent, false);
            lane.last_send = lane.last_send.max(Some(sent));
        }
        self.backoff.extend_to(history.backoff_until);
        self.expires = self.expires.max(history.expires);
    }

    fn not_before(&self, lane: &Lane, params: &PacingParams) -> Option<Instant> {
        self.host_not_before(params).max(lane.not_before(params))
    }

    fn host_not_before(&self, params: &PacingParams) -> Option<Instant> {
        let delay = match self.rate_limit(params) {
            Some(rate_limit) => Some(rate_limit.next()),
            None => gap_after(self.last_send, params.delay),
        };
        delay.max(self.backoff.until())
    }

    /// Whether, time aside, other requests leave room for this one.
    fn is_free(&self, lane: &Lane, params: &PacingParams) -> bool {
        let paced = self.lanes.iter().filter(|lane| !lane.unpaced);
        let connecting: u32 = paced.map(|lane| lane.connecting).sum();
        let remaining = match self.last_send {
            Some(_) => self.rate_limit(params).map_or(0, RateLimit::remaining),
            None => params.burst.get(),
        };
        self.in_flight < params.concurrency.get()
            && (params.delay.is_zero() || connecting < remaining.max(1))
            && lane.is_free(params)
    }

    /// An older request comes first if it may go. It also does if only the host's delay or
    /// concurrency holds it back, or laxer params than its own could starve it.
    fn must_yield(&self, ticket: Ticket, params: &PacingParams, now: Instant) -> bool {
        self.lanes.iter().any(|lane| {
            lane.waiting.front().is_some_and(|(other, theirs)| {
                let due = match params.unpaced {
                    true => self.not_before(lane, theirs),
                    false => lane.not_before(theirs),
                };
                *other < ticket && due <= Some(now) && lane.is_free(theirs)
            })
        })
    }

    fn rate_limit(&self, params: &PacingParams) -> Option<&RateLimit> {
        self.rate_limit
            .as_deref()
            .filter(|rate_limit| rate_limit.is_for(params.delay, params.burst))
    }

    fn keep_until(&mut self, at: Instant) {
        self.expires = self.expires.max(Some(at + LINGER));
    }

    fn lane(&self, params: &PacingParams) -> Option<&Lane> {
        self.lanes.iter().find(|lane| lane.is(&params.agent, params.unpaced))
    }

    fn lane_mut(&mut self, agent: &str, unpaced: bool) -> &mut Lane {
        let index = self.lanes.iter().position(|lane| lane.is(agent, unpaced));
        let index = index.unwrap_or_else(|| {
            // Most hosts only ever have one, and a broad crawl has very many hosts.
            self.lanes.reserve_exact(1);
            self.lanes.push(Lane { agent: agent.to_owned(), unpaced, ..Lane::default() });
            self.lanes.len() - 1
        });
        &mut self.lanes[index]
    }
}

impl Lane {
    fn is(&self, agent: &str, unpaced: bool) -> bool {
        self.agent == agent && self.unpaced == unpaced
    }

    fn head(&self) -> Option<Ticket> {
        self.waiting.front().map(|(ticket, _)| *ticket)
    }

    fn not_before(&self, params: &PacingParams) -> Option<Instant> {
        gap_after(self.last_send, params.crawl_delay).max(self.deferred)
    }

    fn is_free(&self, params: &PacingParams) -> bool {
        params.crawl_delay.is_zero() || self.connecting == 0
    }

    fn is_unused(&self) -> bool {
        self.waiting.is_empty()
            && self.connecting == 0
            && self.last_send.is_none()
            && self.deferred.is_none()
    }
}

fn gap_after(last_send: Option<Instant>, gap: Duration) -> Option<Instant> {
    last_send.filter(|_| !gap.is_zero()).map(|sent| sent + gap)
}
