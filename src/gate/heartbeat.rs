//! Heartbeats: bytes that keep a client from timing out while its request is held.
//! `policy::heartbeat` says which bytes a client accepts, and this file when they are sent.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::policy::heartbeat::Beats;

/// The interval is well within httpx's 5 s, the shortest default time-out among these clients.
const INTERVAL: Duration = Duration::from_millis(3500);
/// After a shorter silence, a client has used too little of its time-out to need a last beat.
const MIN_SILENCE: Duration = Duration::from_millis(250);

/// A connection that can send interim responses.
pub trait Interim: Send + Sync {
    /// Sends the next `count` bytes of a row of `100 Continue` responses, unless the response to the
    /// request that is being served comes first.
    fn send_ahead(&self, count: usize);

    /// Whether the client begins its headers with `host`, in lower case.
    fn has_lower_case_host(&self) -> bool;
}

pub struct Heartbeat {
    connection: Arc<dyn Interim>,
    left: Beats,
    /// When the request arrived, or got its last beat. The client's time-out has run since then,
    /// also between two holds, while the site was asked.
    silent_since: Instant,
}

impl Heartbeat {
    pub fn new(connection: Arc<dyn Interim>, beats: Beats, arrived: Instant) -> Self {
        Self { connection, left: beats, silent_since: arrived }
    }

    fn beat(&mut self) {
        self.silent_since = Instant::now();
        if let Some(count) = self.left.count.checked_sub(1) {
            self.left.count = count;
            self.connection.send_ahead(self.left.size);
        }
    }
}

/// Awaits `held`. If there is a heartbeat, it beats meanwhile and once more at the end, so that the
/// site gets the client's whole time-out.
pub async fn during<T>(
    heartbeat: &mut Option<Heartbeat>,
    mut held: Pin<&mut impl Future<Output = T>>,
) -> T {
    let Some(heartbeat) = heartbeat else { return held.await };
    // A request that need not wait makes no timer.
    let outcome = match poll_fn(|cx| Poll::Ready(held.as_mut().poll(cx))).await {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => loop {
            match timeout_at(heartbeat.silent_since + INTERVAL, &mut held).await {
                Ok(outcome) => break outcome,
                Err(_) => heartbeat.beat(),
            }
        },
    };
    if heartbeat.silent_since.elapsed() >= MIN_SILENCE {
        heartbeat.beat();
    }
    outcome
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use parking_lot::Mutex;
    use tokio::time::sleep;

    use super::*;

    impl Interim for Mutex<Vec<Instant>> {
        fn send_ahead(&self, _: usize) {
            self.lock().push(Instant::now());
        }

        fn has_lower_case_host(&self) -> bool {
            false
        }
    }

    /// The milliseconds at which a request gets its nine beats. In each round it is held for so
    /// long, and then waits so long for the site.
    async fn beats(rounds: &[(u64, u64)]) -> Vec<u128> {
        let (sent, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let mut heartbeat = Some(Heartbeat::new(sent.clone(), Beats { count: 9, size: 1 }, start));
        for &(held, at_site) in rounds {
            during(&mut heartbeat, pin!(sleep(Duration::from_millis(held)))).await;
            sleep(Duration::from_millis(at_site)).await;
        }
        sent.lock().iter().map(|&at| (at - start).as_millis()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn it_beats_every_interval_and_on_leaving_until_its_beats_are_used_up() {
        assert_eq!(beats(&[(100, 9000)]).await, []);
        assert_eq!(beats(&[(3000, 0)]).await, [3000]);
        assert_eq!(beats(&[(8000, 0)]).await, [3500, 7000, 8000]);
        assert_eq!(beats(&[(3_600_000, 0)]).await[7..], [28_000, 31_500]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_second_hold_counts_the_time_that_the_site_took() {
        assert_eq!(beats(&[(1000, 3000), (2000, 0)]).await, [1000, 4500, 6000]);
        assert_eq!(beats(&[(0, 4500), (1000, 0)]).await, [4500, 5500]);
    }
}
