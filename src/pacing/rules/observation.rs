//! Something that a gate has learnt about a host. It is a value so that it can be applied twice: to
//! the gate's own pace at once, and to the fleet's when the server is reached.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::{BackoffCause, MAX_PAUSE};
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
    SlowDown {
        retry_after: Option<Duration>,
        cause: Arc<BackoffCause>,
    },
    Success,
    /// The operator has ended the back-off, at this time.
    Resumed(Timestamp),
    /// The site has turned the crawler away.
    Refused,
    /// The site has given any other answer.
    Served,
    /// A response has ended, `duration` after its request was sent.
    Received {
        bytes: u64,
        duration: Duration,
    },
    /// A request has been counted without the fleet.
    Counted,
    /// A request that was counted has not left.
    NotSent,
}

impl Observation {
    /// Updates the back-off and `bandwidth`, and says whether either has changed. `at` is the
    /// observation's time on the clock of `pace`.
    pub fn apply_to_times(&self, pace: &mut Pace, at: Instant) -> bool {
        match (&self.event, self.params.bandwidth) {
            (Event::SlowDown { retry_after, cause }, _) => {
                pace.backoff.start(*retry_after, cause, at);
                // The doubling must survive a crawler that comes back a while after the back-off.
                pace.keep_until(pace.backoff.until.unwrap_or(at) + MAX_PAUSE);
                true
            }
            (Event::Success, _) => pace.backoff.on_success(at),
            (&Event::Resumed(time), _) => pace.backoff.resume(time),
            (&Event::Received { bytes, duration }, Some(bandwidth)) => {
                pace.on_received(bytes, bandwidth, at.checked_sub(duration).unwrap_or(at));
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
