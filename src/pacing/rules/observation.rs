//! Something that a gate has learnt about a host. It is a value so that it can be applied twice: to
//! the gate's own pace at once, and to the fleet's when the server is reached.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::{BackoffCause, MAX_PAUSE};
use super::learned::{LearnedGap, TooFast};
use super::pace::Pace;
use super::params::PacingParams;

#[derive(Clone, Debug)]
pub struct Observation {
    pub event: Event,
    pub params: Arc<PacingParams>,
    pub at: Instant,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// A back-off starts, for the wait that the site has named or else for a doubling pause.
    SlowDown {
        retry_after: Option<Duration>,
        cause: Arc<BackoffCause>,
        /// The answer, if it was one of "too fast", and how long after its request it came.
        too_fast: Option<(TooFast, Duration)>,
    },
    /// The site has served a request, this long after it was sent.
    Success(Duration),
    /// The operator has ended the back-off and the learned gap, at this time.
    Resumed(Timestamp),
    /// The site has turned the crawler away.
    Refused,
    /// The site has given any other answer.
    Served,
    /// A response has ended, `duration` after its request was sent.
    Received { bytes: u64, duration: Duration },
    /// A request has been counted without the fleet.
    Counted,
    /// A request that was counted has not left.
    NotSent,
}

impl Observation {
    /// Updates the back-off, the learned gap and `bandwidth`, and says whether any has changed. `at` is the
    /// observation's time on the clock of `pace`.
    pub fn apply_to_times(&self, pace: &mut Pace, at: Instant) -> bool {
        let params = &*self.params;
        let sent = |duration| at.checked_sub(duration).unwrap_or(at);
        match (&self.event, params.bandwidth) {
            (Event::SlowDown { retry_after, cause, too_fast }, _) => {
                let after_retry =
                    || too_fast.as_ref()?.0.pause_after_retry(params, pace.backoff.pause);
                pace.backoff.start(retry_after.or_else(after_retry), cause, at);
                if let &Some((refusal, duration)) = too_fast {
                    let known = pace.learned_for(params);
                    let widened =
                        LearnedGap::widened(known.as_deref(), refusal, params, sent(duration), at);
                    *known = widened.map(Box::new).or(known.take());
                }
                // The doubling must survive a crawler that comes back a while after the back-off.
                pace.keep_until(pace.backoff.until.unwrap_or(at) + MAX_PAUSE);
                true
            }
            (&Event::Success(duration), _) => {
                let learned = pace.learned_for(params).as_mut();
                let has_narrowed =
                    learned.is_some_and(|it| it.on_success(params, sent(duration), at));
                pace.backoff.on_success(at) | has_narrowed
            }
            (&Event::Resumed(time), _) => {
                let learned = pace.learned.iter_mut().flatten();
                let has_ended = learned.fold(false, |any, it| it.resume(time, at) | any);
                pace.backoff.resume(time) | has_ended
            }
            (&Event::Received { bytes, duration }, Some(bandwidth)) => {
                pace.on_received(bytes, bandwidth, sent(duration));
                true
            }
            _ => false,
        }
    }

    /// Updates the counters, if `pace` has any, and says whether they have changed. `at` is the
    /// observation's time on their wall clock.
    pub fn apply_to_counters(&self, pace: &mut Pace, at: Timestamp) -> bool {
        let Some(counters) = &mut pace.counters else { return false };
        let params = &self.params;
        match (&self.event, &params.refusal_limit) {
            (Event::Refused, Some(limit)) => counters.on_refused(limit, at),
            (Event::Served, Some(limit)) => return counters.on_served(limit),
            (&Event::Received { bytes, .. }, _) => counters.count_bytes(bytes, params, at),
            (Event::Counted, _) => counters.count_request(params, at),
            (Event::NotSent, _) => counters.uncount_request(params, at),
            _ => return false,
        }
        true
    }
}
