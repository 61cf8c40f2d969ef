//! `pacing.delay` and `pacing.burst`, enforced with governor.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::Clock;
use governor::middleware::StateInformationMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use tokio::time::Instant;

/// governor counts nanoseconds in 64 bits, which a whole burst must fit with room to spare.
const MAX_BURST_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A limiter for one quota. governor has no way to check without consuming, so after each send
/// this caches the time at which the next may follow.
pub struct RateLimit {
    limiter: RateLimiter<NotKeyed, InMemoryState, ManualClock, StateInformationMiddleware>,
    quota: (Duration, NonZeroU32),
    epoch: Instant,
    next: Instant,
    remaining: u32,
}

/// A clock that is set by hand, and counts from the limit's epoch.
#[derive(Default)]
struct ManualClock(Cell<Duration>);

impl RateLimit {
    /// None if `delay` is zero. A new limiter is full, so one that takes over from earlier sends is
    /// emptied as of the last of them.
    pub fn new(
        delay: Duration,
        burst: NonZeroU32,
        last_send: Option<Instant>,
        now: Instant,
    ) -> Option<Self> {
        let quota = Quota::with_period(delay)?;
        let max_cells =
            u32::try_from(MAX_BURST_DURATION.as_nanos() / delay.as_nanos()).unwrap_or(u32::MAX);
        let cells = burst.min(NonZeroU32::new(max_cells).unwrap_or(NonZeroU32::MIN));
        let limiter = RateLimiter::new(
            quota.allow_burst(cells),
            InMemoryState::default(),
            ManualClock::default(),
        );
        if last_send.is_some() {
            let _ = limiter.check_n(cells);
        }
        let epoch = last_send.unwrap_or(now);
        Some(Self { limiter, quota: (delay, burst), epoch, next: epoch, remaining: 0 })
    }

    pub fn is_for(&self, delay: Duration, burst: NonZeroU32) -> bool {
        self.quota == (delay, burst)
    }

    /// When the next request may be sent.
    pub fn next(&self) -> Instant {
        self.next
    }

    /// What was left of the burst after the last send.
    pub fn remaining(&self) -> u32 {
        self.remaining
    }

    pub fn commit(&mut self, now: Instant) {
        self.limiter.clock().0.set(now.saturating_duration_since(self.epoch));
        self.remaining = self.limiter.check().map_or(0, |left| left.remaining_burst_capacity());
        // With the burst used up a check fails, which consumes nothing and gives the time.
        self.next = match (self.remaining == 0).then(|| self.limiter.check()) {
            Some(Err(not_until)) => self.epoch + not_until.earliest_possible(),
            _ => now,
        };
    }
}

impl Clock for ManualClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.get()
    }
}
