//! Back-off: no requests to a host for a while after it has shown that it gets too many.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

pub const MIN_PAUSE: Duration = Duration::from_secs(1);
pub const MAX_PAUSE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backoff {
    pub until: Option<Instant>,
    /// The last pause that the gate chose itself; zero after a success.
    pub pause: Duration,
    pub cause: Option<Arc<BackoffCause>>,
    /// When the operator last ended a back-off. Other gates, the store and the fleet may still have
    /// that back-off, and it is not taken over from them.
    pub resumed: Option<Timestamp>,
}

/// The request that started a back-off.
#[derive(Debug, PartialEq, Eq)]
pub struct BackoffCause {
    /// None if the site gave no answer.
    pub status: Option<u16>,
    /// The URL, masked as in the audit log.
    pub url: String,
    pub time: Timestamp,
}

// A response that arrives during a back-off answers a request from before the back-off, so it
// neither doubles the pause nor ends the doubling.
impl Backoff {
    /// Backs off for `retry_after`, or else for the next of the doubling pauses.
    pub fn start(
        &mut self,
        retry_after: Option<Duration>,
        cause: &Arc<BackoffCause>,
        now: Instant,
    ) {
        let wait = retry_after.unwrap_or_else(|| {
            let pause = if self.is_active(now) { self.pause } else { self.pause.saturating_mul(2) };
            self.pause = pause.clamp(MIN_PAUSE, MAX_PAUSE);
            self.pause
        });
        if Some(now + wait) > self.until {
            (self.until, self.cause) = (Some(now + wait), Some(cause.clone()));
        }
    }

    /// Ends the doubling, and says whether there was any.
    pub fn on_success(&mut self, now: Instant) -> bool {
        !self.is_active(now) && !std::mem::take(&mut self.pause).is_zero()
    }

    /// Takes over the doubling of `other`, and its end if that is later.
    pub fn adopt(&mut self, other: &Self) {
        if other.began_before(self.resumed) {
            return;
        }
        if other.until.is_some() {
            self.pause = other.pause;
        }
        if other.until > self.until {
            (self.until, self.cause) = (other.until, other.cause.clone());
        }
    }

    /// Ends the back-off and its doubling, unless it began after `at`. False if this resume is known.
    pub fn resume(&mut self, at: Timestamp) -> bool {
        if self.resumed >= Some(at) {
            return false;
        }
        if self.cause.is_none() || self.began_before(Some(at)) {
            *self = Self::default();
        }
        self.resumed = Some(at);
        true
    }

    pub fn began_before(&self, time: Option<Timestamp>) -> bool {
        self.cause.as_ref().is_some_and(|cause| Some(cause.time) <= time)
    }

    /// How long the back-off still lasts, and the answer that started it.
    pub fn remaining(&self, now: Instant) -> Option<(Duration, Option<Arc<BackoffCause>>)> {
        self.until.filter(|&until| until > now).map(|until| (until - now, self.cause.clone()))
    }

    pub fn is_active(&self, now: Instant) -> bool {
        self.until > Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause_at(second: i64) -> Arc<BackoffCause> {
        let time = Timestamp::from_second(second).unwrap();
        Arc::new(BackoffCause { status: Some(429), url: String::new(), time })
    }

    #[test]
    fn a_resume_ends_what_began_before_it_wherever_that_comes_from() {
        let (now, resumed) = (Instant::now(), cause_at(10).time);
        let [old, new] = [5, 15].map(|second| {
            let mut backoff = Backoff::default();
            backoff.start(Some(MAX_PAUSE), &cause_at(second), now);
            backoff
        });
        let is_active_after_resume = |mut backoff: Backoff, other: &Backoff| {
            assert!(backoff.resume(resumed) && !backoff.resume(resumed));
            backoff.adopt(other);
            backoff.is_active(now)
        };
        assert!(!is_active_after_resume(old.clone(), &old));
        assert!(is_active_after_resume(old.clone(), &new));
        assert!(is_active_after_resume(new, &old));
    }

    #[test]
    fn the_pause_doubles_once_per_backoff_until_a_success() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let cause = cause_at(0);
        let mut pause_after = |success_first: bool| {
            if success_first {
                backoff.on_success(now);
            }
            backoff.start(None, &cause, now);
            backoff.start(None, &cause, now);
            backoff.on_success(now);
            let before = std::mem::replace(&mut now, backoff.until.unwrap());
            (now - before).as_secs()
        };
        assert_eq!([false; 11].map(&mut pause_after), [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(pause_after(true), 1);
    }
}
