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

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    /// Watches a stream that is silent for `silence`.
    async fn watch_for(idle: &mut IdleTimeout, silence: Duration) -> Result<(), Elapsed> {
        let mut stream = Box::pin(sleep(silence));
        poll_fn(|cx| {
            let poll = stream.as_mut().poll(cx);
            idle.watch(cx, poll)
        })
        .await
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_silence_and_each_later_one_get_the_whole_limit() {
        for earlier_silences in 0..3 {
            let mut idle = IdleTimeout::new(LIMIT);
            sleep(LIMIT / 2).await;
            for _ in 0..earlier_silences {
                watch_for(&mut idle, LIMIT * 9 / 10).await.unwrap();
            }
            let start = Instant::now();
            assert!(watch_for(&mut idle, LIMIT * 2).await.is_err());
            assert_eq!(start.elapsed(), LIMIT);
        }
    }
}
