//! Gaps are kept on the monotonic clock, which means nothing to another process.

use jiff::Timestamp;
use tokio::time::Instant;

use super::rules::MAX_GAP;

/// One moment on the monotonic clock and on a wall clock: this machine's, or the fleet's server's.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub monotonic: Instant,
    pub wall: Timestamp,
}

impl Clocks {
    pub fn now() -> Self {
        Self { monotonic: Instant::now(), wall: Timestamp::now() }
    }

    /// The clocks by which to read times that were `written` down. If that is in the future, the
    /// wall clock has been set back since, and no time counts as having passed.
    pub fn for_reading(self, written: Option<Timestamp>) -> Self {
        Self { wall: written.map_or(self.wall, |written| written.max(self.wall)), ..self }
    }

    pub fn wall(&self, at: Instant) -> Timestamp {
        let moved = match at.checked_duration_since(self.monotonic) {
            Some(ahead) => self.wall.checked_add(ahead),
            None => self.wall.checked_sub(self.monotonic - at),
        };
        moved.unwrap_or(self.wall)
    }

    pub fn monotonic(&self, at: Timestamp) -> Instant {
        let offset = at.duration_since(self.wall).unsigned_abs().min(MAX_GAP * 10);
        let moved = match at > self.wall {
            true => self.monotonic.checked_add(offset),
            false => self.monotonic.checked_sub(offset),
        };
        moved.unwrap_or(self.monotonic)
    }
}
