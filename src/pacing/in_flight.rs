//! What the pacer learns from a request once it has left.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::group::Place;
use super::ledger::Departure;
use super::rules::{
    Attempt, BackoffCause, Event, Feedback, MAX_PAUSE, Observation, Sample, TooFast,
};
use crate::policy::domain::without_www;
use crate::target::Host;

/// A request that leaves within this time of a fetch counts as following it.
const RIGHT_AFTER: Duration = Duration::from_millis(500);

/// A request that has been sent. It counts towards `concurrency` until it is dropped.
pub struct InFlight {
    place: Place,
    sent: Instant,
    departure: Option<Departure>,
}

/// How an attempt has ended, up to the head of its response.
pub struct Answer<'a, U> {
    pub feedback: Feedback,
    pub attempt: Attempt,
    pub host: &'a Host,
    /// When a fetch of a policy file ended, if the request has waited for one.
    pub fetched: Option<Instant>,
    /// Whether the answer was a 403 or a challenge.
    pub is_refusal: bool,
    /// False if the time of the answer says nothing of the site, as after an upload or a long poll.
    pub is_timed: bool,
    /// Gives the URL as the audit log has it.
    pub url: U,
}

#[derive(PartialEq)]
enum HostHealth {
    Steady,
    /// A success has come to a host that has a learned gap or a doubling pause.
    Recovering,
    /// The run of failures is long enough for a back-off.
    Failing,
}

impl InFlight {
    /// Ends the turn of `place` with a send. If the request's clearance has run out, that is left to
    /// [`Self::may_leave`], so that a request which never leaves causes no gap.
    pub(super) fn new(mut place: Place, mut departure: Option<Departure>) -> Self {
        let sent = Instant::now();
        if departure.as_ref().is_none_or(|it| place.ledger().is_cleared(it, sent)) {
            place.send(sent);
            departure.iter_mut().for_each(|it| it.on_sent(place.group(), sent));
        }
        Self { place, sent, departure }
    }

    /// Asked right before the request is written. False means that other gates have gone on since
    /// the slot was taken, as they do if this one is suspended, and the request must queue again.
    pub async fn may_leave(&mut self) -> bool {
        let Some(mut departure) = self.departure.take() else { return true };
        let ledger = self.place.ledger();
        if !ledger.is_cleared(&departure, Instant::now())
            && !Box::pin(ledger.renew(self.place.group(), &mut departure)).await
        {
            return false;
        }
        if self.place.has_turn() {
            self.sent = Instant::now();
            self.place.send(self.sent);
        }
        true
    }

    pub fn sent(&self) -> Instant {
        self.sent
    }

    /// Any back-off or pause that the answer starts is in force at every gate once this returns.
    pub async fn on_answer(&self, answer: Answer<'_, impl FnOnce() -> String>) {
        let place = &self.place;
        let at = Instant::now();
        let feedback = answer.feedback;
        let observe = |event| {
            let observation = Observation { event, params: place.params().clone(), at };
            place.ledger().observe(place.group(), observation)
        };
        let mut must_share = false;
        if feedback != Feedback::NoAnswer && place.params().refusal_limit.is_some() {
            must_share = observe(if answer.is_refusal { Event::Refused } else { Event::Served });
        }
        let url = (feedback != Feedback::Success).then(answer.url);
        let health = self.assess(feedback, answer.is_timed, url.as_deref(), at);
        if health == HostHealth::Recovering {
            must_share |= observe(Event::Success(at - self.sent));
        }
        let retry_after = match feedback {
            Feedback::SlowDown(_, retry_after) => Some(retry_after),
            Feedback::Pause(_, wait) => Some(Some(wait)),
            _ => (health == HostHealth::Failing).then_some(None),
        };
        if let (Some(retry_after), Some(url)) = (retry_after, url) {
            let time = Timestamp::now();
            let cause = Arc::new(BackoffCause { status: feedback.status(), url, time });
            let mut too_fast = None;
            if let Feedback::SlowDown(status, _) = feedback {
                let pace = &mut place.group().lock().schedule.pace;
                let attempt = answer.attempt;
                let is_retry = matches!(attempt, Attempt::Retry | Attempt::LastRetry);
                let refusal = TooFast {
                    attempt,
                    status,
                    kept: place.params().gap().max(pace.learned_gap(place.params(), at)),
                    follows_fetch: answer.fetched.is_some_and(|it| self.sent - it < RIGHT_AFTER),
                    served_before: if is_retry { pace.health.take_served() } else { 0 },
                    time,
                };
                too_fast = Some((refusal, at - self.sent));
            }
            must_share |= observe(Event::SlowDown { retry_after, cause: cause.clone(), too_fast });
            let until = place.group().lock().schedule.pace.backoff.until;
            let wait = until.unwrap_or(at) - at;
            tracing::debug!("the host backs off for {wait:?}");
            if matches!(feedback, Feedback::SlowDown(..) | Feedback::Challenge(_)) {
                place.domains().on_too_fast(&without_www(answer.host), wait, &cause, at);
            }
        }
        if must_share {
            Box::pin(place.ledger().publish(place.group())).await;
        }
    }

    /// The client has hung up before the site answered, so the answer takes longer than this. It
    /// counts as half as long again, or a site that delays its answers would never get to catch up.
    pub fn on_abandoned(&self) {
        let pace = &mut self.place.group().lock().schedule.pace;
        let now = Instant::now();
        pace.measure(self.place.params(), Sample::Failure, self.sent, now + (now - self.sent) / 2);
    }

    /// The response may stay open for as long as it likes, so it stops counting towards
    /// `concurrency`.
    pub fn on_stream(&mut self) {
        self.place.stream();
    }

    /// A page's request is taking long, and stops counting towards `concurrency` if there is room.
    pub fn on_long_poll(&mut self) {
        self.place.long_poll();
    }

    /// The response has ended, one way or another, after `bytes`.
    pub fn end(self, bytes: u64) {
        let place = &self.place;
        if bytes > 0 && place.params().counts_bytes() {
            let at = Instant::now();
            let event = Event::Received { bytes, duration: at - self.sent };
            let observation = Observation { event, params: place.params().clone(), at };
            place.ledger().note(place.group(), observation);
        }
    }

    /// Adds the answer to the host's latency and to its run of failures. Any answer but a plain
    /// success has a `url`.
    fn assess(
        &self,
        feedback: Feedback,
        is_timed: bool,
        url: Option<&str>,
        now: Instant,
    ) -> HostHealth {
        let params = self.place.params();
        let state = &mut *self.place.group().lock();
        let pace = &mut state.schedule.pace;
        if is_timed {
            let sample = if feedback.is_served() { Sample::Success } else { Sample::Failure };
            pace.measure(params, sample, self.sent, now);
        }
        let mut health = HostHealth::Steady;
        if feedback.is_served() {
            pace.health.on_success();
            if !pace.backoff.pause.is_zero() || !pace.learned_gap(params, now).is_zero() {
                health = HostHealth::Recovering;
            }
        } else if let Some(url) = url.filter(|_| params.heeds_failures && feedback.is_failure()) {
            pace.keep_until(now + MAX_PAUSE);
            if pace.health.on_failure(url) {
                health = HostHealth::Failing;
            }
        }
        // Only a success can shorten the latency gap of the request that sleeps.
        if params.latency_factor > 0.0 && feedback.is_served() {
            state.wake_next();
        }
        health
    }
}
