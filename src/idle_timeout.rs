//! A time-out on silence, as opposed to total time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// Watches the polls of a stream. No timer is made until a poll is pending.
pub struct IdleTimeout {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    running: bool,
}

/// The stream was silent for this long.
#[derive(Debug, thiserror::Error)]
#[error("silent for {}", humantime::format_duration(*.0))]
pub struct Elapsed(pub Duration);

impl IdleTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, timer: None, running: false }
    }

    /// Passes `poll` on, or fails once polls have been pending for the limit without a break.
    pub fn watch<T>(&mut self, cx: &mut Context<'_>, poll: Poll<T>) -> Poll<Result<T, Elapsed>> {
        if poll.is_ready() {
            self.running = false;
            return poll.map(Ok);
        }
        if !std::mem::replace(&mut self.running, true)
            && let Some(timer) = &mut self.timer
        {
            timer.as_mut().reset(Instant::now() + self.limit);
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(self.limit)));
        ready!(timer.as_mut().poll(cx));
        Poll::Ready(Err(Elapsed(self.limit)))
    }
}
