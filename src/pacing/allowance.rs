//! `pacing.delay` and `pacing.burst`, kept by governor.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::Clock;
use governor::middleware::StateInformationMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use tokio::time::Instant;

/// governor counts nanoseconds in 64 bits, which a whole burst must fit with room to spare.
const LONGEST_BURST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A limiter for one quota. governor cannot be asked without spending, so after each send this
/// keeps its word on when the next may follow.
pub struct Allowance {
    limiter: RateLimiter<NotKeyed, InMemoryState, ToldTime, StateInformationMiddleware>,
    quota: (Duration, NonZeroU32),
    epoch: Instant,
    next: Instant,
    spare: u32,
}

/// A clock that shows the time it was last told, counted from the allowance's epoch.
#[derive(Default)]
struct ToldTime(Cell<Duration>);

impl Allowance {
    /// None if `delay` is zero. A new limiter is full, so one that takes over from earlier sends is
    /// emptied as of the last of them.
    pub fn new(
        delay: Duration,
        burst: NonZeroU32,
        last_send: Option<Instant>,
        now: Instant,
    ) -> Option<Self> {
        let quota = Quota::with_period(delay)?;
        let most = u32::try_from(LONGEST_BURST.as_nanos() / delay.as_nanos()).unwrap_or(u32::MAX);
        let cells = burst.min(NonZeroU32::new(most).unwrap_or(NonZeroU32::MIN));
        let limiter = RateLimiter::new(
            quota.allow_burst(cells),
            InMemoryState::default(),
            ToldTime::default(),
        );
        if last_send.is_some() {
            let _ = limiter.check_n(cells);
        }
        let epoch = last_send.unwrap_or(now);
        Some(Self { limiter, quota: (delay, burst), epoch, next: epoch, spare: 0 })
    }

    pub fn is_for(&self, delay: Duration, burst: NonZeroU32) -> bool {
        self.quota == (delay, burst)
    }

    /// When the next request may be sent.
    pub fn next(&self) -> Instant {
        self.next
    }

    /// How many could have followed the last one at once.
    pub fn spare(&self) -> u32 {
        self.spare
    }

    pub fn commit(&mut self, now: Instant) {
        self.limiter.clock().0.set(now.saturating_duration_since(self.epoch));
        self.spare = self.limiter.check().map_or(0, |left| left.remaining_burst_capacity());
        // With nothing to spare a check fails, which spends nothing and names the time.
        self.next = match (self.spare == 0).then(|| self.limiter.check()) {
            Some(Err(not_until)) => self.epoch + not_until.earliest_possible(),
            _ => now,
        };
    }
}

impl Clock for ToldTime {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.get()
    }
}
