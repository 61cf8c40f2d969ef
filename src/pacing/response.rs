//! What the pacer learns from a request once it has left.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::entry::{QueueEntry, Stage};
use super::pacer::Pacer;
use super::request::PacingRequest;
use super::reservation::Reservation;
use super::rules::{BackoffCause, Event, Feedback, MAX_PAUSE, Observation};

/// How an attempt has ended, up to the head of its response.
pub struct Answer<U> {
    pub feedback: Feedback,
    /// A 403, or a challenge.
    pub is_refusal: bool,
    /// Its time includes that of an upload, and so says nothing of the site.
    pub has_upload: bool,
    /// Gives the URL as it is logged.
    pub url: U,
}

impl Reservation {
    /// A back-off or a pause is in force, in the whole fleet, once this returns.
    pub async fn on_answer(&mut self, answer: Answer<impl FnOnce() -> String>) {
        let Some(entry) = &self.entry else { return };
        let (ledger, params, at) = (&self.pacer.ledger, &entry.request.params, Instant::now());
        let observe =
            |event| ledger.observe(&entry.group, Observation { event, params: params.clone(), at });
        let is_answer = answer.feedback != Feedback::Timeout && params.refusal_limit.is_some();
        let mut must_share = is_answer && observe(Event::Answer { is_refusal: answer.is_refusal });
        must_share |= entry.assess(answer, at).is_some_and(observe);
        if must_share {
            Box::pin(ledger.share(&entry.group)).await;
        }
    }

    /// The client has hung up before the site answered, which would have taken at least this long.
    pub fn on_abandoned(&mut self) {
        if let Some(QueueEntry { group, request, stage: Stage::Sent(sent), .. }) = &self.entry {
            let schedule = &mut group.state.lock().schedule;
            schedule.measure(&request.params, *sent, Instant::now(), false);
        }
    }

    /// The response may stay open for as long as it likes, so it stops counting towards
    /// `concurrency`.
    pub fn on_stream(&mut self) {
        if let Some(entry) = &mut self.entry
            && let Stage::Sent(sent) = entry.stage
        {
            let mut state = entry.group.state.lock();
            entry.stage = Stage::Streaming(sent);
            state.schedule.finish();
            state.wake_next();
        }
    }

    /// The response has ended, one way or another, after `bytes`.
    pub fn on_end(&mut self, bytes: u64) {
        if let Some(entry) = self.entry.as_ref().filter(|it| it.request.params.counts_bytes())
            && let Some(sent) = entry.sent().filter(|_| bytes > 0)
        {
            let (params, at) = (entry.request.params.clone(), Instant::now());
            let event = Event::Received { bytes, duration: at - sent };
            self.pacer.ledger.note(&entry.group, Observation { event, params, at });
        }
        self.release();
    }
}

impl Pacer {
    /// Sends the request's host nothing for `wait`, as after a 429 to a page. It applies to the
    /// group that the host is in, or else to the one that the request names.
    pub async fn back_off(&self, request: PacingRequest<'_>, wait: Duration, cause: BackoffCause) {
        if Some(cause.time) <= request.resumed {
            return;
        }
        let (host, at) = (&request.origin.host, Instant::now());
        let group = loop {
            let group =
                self.groups.of(host).unwrap_or_else(|| self.groups.find(host, &request.group));
            let mut state = group.state.lock();
            state.schedule.pace.keep_until(at);
            if !state.evicted {
                drop(state);
                break group;
            }
        };
        // Now, since a summary could not tell later that this back-off came after the resume.
        self.ledger.resume(&group, &request);
        let event = Event::SlowDown { retry_after: Some(wait), cause: cause.into() };
        self.ledger.observe(&group, Observation { event, params: request.params.into(), at });
        self.ledger.share(&group).await;
    }
}

impl QueueEntry {
    /// Adds the answer to the host's health, and gives what follows for its back-off.
    fn assess(&self, answer: Answer<impl FnOnce() -> String>, now: Instant) -> Option<Event> {
        let (params, feedback) = (&self.request.params, answer.feedback);
        let url = (feedback != Feedback::Success).then(answer.url);
        let state = &mut *self.group.state.lock();
        let mut is_failing = false;
        if let Some(sent) = self.sent().filter(|_| !answer.has_upload) {
            state.schedule.measure(params, sent, now, url.is_none());
        }
        if params.latency_factor > 0.0 {
            let schedule = &mut state.schedule;
            match (&url, feedback.status()) {
                (None, _) => schedule.health.on_success(),
                (Some(url), None | Some(500..)) => {
                    is_failing = schedule.health.on_failure(url);
                    schedule.pace.keep_until(now + MAX_PAUSE);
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
        let cause =
            Arc::new(BackoffCause { status: feedback.status(), url: url?, time: Timestamp::now() });
        Some(Event::SlowDown { retry_after, cause })
    }
}
