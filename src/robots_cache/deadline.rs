//! A time limit that runs only while the gate does, so that no site is blamed for the time in which
//! the process was stopped or its machine paused.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Time is counted in timers of this length, however late each of them fires.
const STEP: Duration = Duration::from_millis(250);
/// A timer that is this late shows that the gate was suspended.
const SUSPENSION: Duration = Duration::from_secs(2);

pub(super) struct Deadline {
    limit: Duration,
    was_suspended: bool,
}

impl Deadline {
    pub fn new(limit: Duration) -> Self {
        Self { limit, was_suspended: false }
    }

    /// None if the limit passes first. It starts anew after a suspension.
    pub async fn run<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut left) = (pin!(future), self.limit);
        while !left.is_zero() {
            let (step, started) = (left.min(STEP), Instant::now());
            tokio::select! {
                biased;
                () = sleep(step) => left -= step,
                output = &mut future => return Some(output),
            }
            if started.elapsed() > SUSPENSION {
                (self.was_suspended, left) = (true, self.limit);
                // Connections read what has arrived before the future looks at its own time-outs.
                sleep(STEP).await;
            }
        }
        None
    }

    pub fn was_suspended(&self) -> bool {
        self.was_suspended
    }
}
