//! A time limit that runs only while the gate waits for the site. No site is blamed for the time in
//! which the process was stopped, its machine paused, or there was no room for the file.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::large_files::Slot;

/// Time is counted in timers of this length, however late each of them fires.
const STEP: Duration = Duration::from_millis(250);
/// A timer that is this late shows that the gate was suspended.
const SUSPENSION: Duration = Duration::from_secs(2);

pub(super) struct Deadline<'a> {
    limit: Duration,
    slot: &'a Slot,
    was_suspended: bool,
}

impl<'a> Deadline<'a> {
    pub fn new(limit: Duration, slot: &'a Slot) -> Self {
        Self { limit, slot, was_suspended: false }
    }

    /// None if the limit passes first. It starts anew after a suspension.
    pub async fn run<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, mut left) = (pin!(future), self.limit);
        while !left.is_zero() {
            let (step, started) = (left.min(STEP), Instant::now());
            tokio::select! {
                biased;
                () = sleep(step) => if !self.slot.is_waiting() {
                    left -= step;
                },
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
