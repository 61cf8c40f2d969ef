//! Heartbeats: `100 Continue` responses that keep a client from timing out while its request is
//! held.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

/// The interval is well within httpx's 5 s, the shortest default time-out among these clients.
const INTERVAL: Duration = Duration::from_millis(3500);
/// Python's http.client fails at the hundredth interim response.
const MAX_BEATS: u32 = 90;
/// A request held for less than this has used too little of its time-out to need a last beat.
const MIN_HOLD: Duration = Duration::from_millis(250);

/// A connection that can send interim responses.
pub trait Interim: Send + Sync {
    /// Sends `100 Continue` for the request that is being served, unless its response comes first.
    fn send_continue(&self);
}

pub struct Heartbeat {
    connection: Arc<dyn Interim>,
    left: u32,
}

impl Heartbeat {
    pub fn new(connection: Arc<dyn Interim>) -> Self {
        Self { connection, left: MAX_BEATS }
    }

    fn beat(&mut self) {
        self.left -= 1;
        self.connection.send_continue();
    }
}

/// Awaits `held`. If there is a heartbeat, it beats meanwhile and once more at the end, so that the
/// site gets the client's whole time-out.
pub async fn during<T>(
    heartbeat: &mut Option<Heartbeat>,
    mut held: Pin<&mut impl Future<Output = T>>,
) -> T {
    let Some(heartbeat) = heartbeat else { return held.await };
    let start = Instant::now();
    loop {
        match timeout(INTERVAL, &mut held).await {
            Ok(outcome) => {
                if heartbeat.left > 0 && start.elapsed() >= MIN_HOLD {
                    heartbeat.beat();
                }
                return outcome;
            }
            Err(_) if heartbeat.left > 1 => heartbeat.beat(),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use parking_lot::Mutex;
    use tokio::time::sleep;

    use super::*;

    impl Interim for Mutex<Vec<Instant>> {
        fn send_continue(&self) {
            self.lock().push(Instant::now());
        }
    }

    /// The milliseconds at which a request that is held for `millis` gets a beat.
    async fn beats(millis: u64) -> Vec<u128> {
        let (sent, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        during(&mut Some(Heartbeat::new(sent.clone())), pin!(sleep(Duration::from_millis(millis))))
            .await;
        sent.lock().iter().map(|&at| (at - start).as_millis()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn it_beats_every_interval_and_keeps_the_last_of_ninety_for_leaving() {
        assert_eq!(beats(100).await, []);
        assert_eq!(beats(3000).await, [3000]);
        assert_eq!(beats(8000).await, [3500, 7000, 8000]);
        assert_eq!(beats(3_600_000).await[87..], [308_000, 311_500, 3_600_000]);
    }
}
