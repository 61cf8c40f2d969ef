//! Back-off: no requests to a host for a while after it answers 429 or 503.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

use crate::policy::retry_after::retry_after;

pub const MIN_PAUSE: Duration = Duration::from_secs(1);
pub const MAX_PAUSE: Duration = Duration::from_secs(5 * 60);

/// What a response says about the pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feedback {
    /// With its Retry-After, if it has a usable one.
    SlowDown(Option<Duration>),
    Success,
    /// Another server error: no reason to back off, and no sign of recovery.
    Neither,
}

#[derive(Default)]
pub struct Backoff {
    until: Option<Instant>,
    /// The last pause that the gate chose itself; zero after a success.
    pause: Duration,
}

impl Feedback {
    pub fn of(status: StatusCode, headers: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Self {
        match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Self::SlowDown(retry_after(headers, now()))
            }
            _ if status.is_server_error() => Self::Neither,
            _ => Self::Success,
        }
    }
}

impl Backoff {
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    pub fn extend_to(&mut self, until: Option<Instant>) {
        self.until = self.until.max(until);
    }

    pub fn on_response(&mut self, feedback: Feedback, now: Instant) {
        // Responses that arrive during a back-off are to requests sent before it: they neither
        // double the pause nor end the doubling.
        let is_active = self.until > Some(now);
        match feedback {
            Feedback::SlowDown(Some(wait)) => self.extend_to(Some(now + wait)),
            Feedback::SlowDown(None) => {
                let pause = if is_active { self.pause } else { self.pause * 2 };
                self.pause = pause.clamp(MIN_PAUSE, MAX_PAUSE);
                self.extend_to(Some(now + self.pause));
            }
            Feedback::Success if !is_active => self.pause = Duration::ZERO,
            Feedback::Success | Feedback::Neither => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_once_per_backoff_until_a_success() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let mut pause_after = |feedback: &[Feedback]| {
            feedback.iter().for_each(|&feedback| backoff.on_response(feedback, now));
            let before = std::mem::replace(&mut now, backoff.until().unwrap());
            (now - before).as_secs()
        };
        let slow = Feedback::SlowDown(None);
        let pauses = [(); 11].map(|()| pause_after(&[slow, slow, Feedback::Success]));
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(pause_after(&[Feedback::Neither, slow]), 300);
        assert_eq!(pause_after(&[Feedback::Success, slow]), 1);
    }
}
