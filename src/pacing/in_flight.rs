//! What the pacer learns from a request once it has left.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::group::Place;
use super::ledger::Departure;
use super::rules::{BackoffCause, Event, Feedback, MAX_PAUSE, Observation, Sample};

/// A request that has been sent. It counts towards `concurrency` until it is dropped.
pub struct InFlight {
    place: Place,
    sent: Instant,
    departure: Option<Departure>,
}

/// How an attempt has ended, up to the head of its response.
pub struct Answer<U> {
    pub feedback: Feedback,
    /// Whether the answer was a 403 or a challenge.
    pub is_refusal: bool,
    /// The time of an answer to an upload includes the upload, and so says nothing of the site.
    pub has_upload: bool,
    /// Gives the URL as the audit log has it.
    pub url: U,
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
    pub async fn on_answer(&self, answer: Answer<impl FnOnce() -> String>) {
        let (place, at) = (&self.place, Instant::now());
        let observe = |event| {
            let observation = Observation { event, params: place.params().clone(), at };
            place.ledger().observe(place.group(), observation)
        };
        let mut must_share = false;
        if answer.feedback != Feedback::Timeout && place.params().refusal_limit.is_some() {
            must_share = observe(if answer.is_refusal { Event::Refused } else { Event::Served });
        }
        must_share |= self.assess(answer, at).is_some_and(observe);
        if must_share {
            Box::pin(place.ledger().publish(place.group())).await;
        }
    }

    /// The client has hung up before the site answered, so the answer takes at least this long.
    pub fn on_abandoned(&self) {
        let pace = &mut self.place.group().lock().schedule.pace;
        pace.measure(self.place.params(), Sample::Failure, self.sent, Instant::now());
    }

    /// The response may stay open for as long as it likes, so it stops counting towards
    /// `concurrency`.
    pub fn on_stream(&mut self) {
        self.place.stream();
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

    /// Adds the answer to the host's health, and gives the event that follows for its back-off.
    fn assess(&self, answer: Answer<impl FnOnce() -> String>, now: Instant) -> Option<Event> {
        let (params, feedback) = (self.place.params(), answer.feedback);
        let failed_url = (feedback != Feedback::Success).then(answer.url);
        let state = &mut *self.place.group().lock();
        let pace = &mut state.schedule.pace;
        if !answer.has_upload {
            let sample = if failed_url.is_some() { Sample::Failure } else { Sample::Success };
            pace.measure(params, sample, self.sent, now);
        }
        let mut is_failing = false;
        if params.latency_factor > 0.0 {
            match (&failed_url, feedback.status()) {
                (None, _) => pace.health.on_success(),
                (Some(url), None | Some(500..)) => {
                    is_failing = pace.health.on_failure(url);
                    pace.keep_until(now + MAX_PAUSE);
                }
                (Some(_), Some(_)) => {}
            }
            state.wake_next();
        }
        let retry_after = match feedback {
            Feedback::Success => {
                return (!state.schedule.pace.backoff.pause.is_zero()).then_some(Event::Success);
            }
            Feedback::SlowDown(_, retry_after) => retry_after,
            Feedback::Failure(_) | Feedback::Timeout if is_failing => None,
            Feedback::Failure(_) | Feedback::Timeout => return None,
        };
        match retry_after {
            Some(wait) => {
                tracing::debug!("the host backs off for {wait:?}, as its Retry-After asks");
            }
            None => tracing::debug!(
                "the host backs off for a doubling pause, with no usable Retry-After"
            ),
        }
        let (status, time) = (feedback.status(), Timestamp::now());
        let cause = Arc::new(BackoffCause { status, url: failed_url?, time });
        Some(Event::SlowDown { retry_after, cause })
    }
}
