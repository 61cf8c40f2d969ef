//! Limits how often something is done that the network can ask for at any rate, such as a warning.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Throttle {
    interval: Duration,
    last: Mutex<Option<Instant>>,
}

impl Throttle {
    pub const fn new(interval: Duration) -> Self {
        Self { interval, last: Mutex::new(None) }
    }

    /// True the first time, and then at most once in each interval.
    pub fn allows(&self) -> bool {
        let mut last = self.last.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= self.interval);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
