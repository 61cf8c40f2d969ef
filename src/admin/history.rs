//! The rates of the last minutes, so that the page has a chart as soon as it opens.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::activity::Activity;
use super::tally::DecisionEffect;

const STEP: Duration = Duration::from_secs(2);
const STEPS: usize = 150;

#[derive(Default)]
pub struct RateHistory(Mutex<VecDeque<Rates>>);

/// Decisions per second over one step.
#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    allowed: f32,
    refused: f32,
    reported: f32,
}

impl RateHistory {
    /// The oldest comes first.
    pub fn rates(&self) -> VecDeque<Rates> {
        self.0.lock().clone()
    }

    pub async fn sample(&self, activity: &Activity) {
        let mut counted = [0; 3];
        loop {
            let since = Instant::now();
            sleep(STEP).await;
            let (tally, seconds) = (activity.tally(), since.elapsed().as_secs_f32());
            let totals =
                [DecisionEffect::Allowed, DecisionEffect::Refused, DecisionEffect::Reported]
                    .map(|it| tally.total(it));
            let [allowed, refused, reported] =
                std::array::from_fn(|it| (totals[it] - counted[it]) as f32 / seconds);
            counted = totals;

            let mut history = self.0.lock();
            if history.len() == STEPS {
                history.pop_front();
            }
            history.push_back(Rates { allowed, refused, reported });
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_history_stops_growing() {
        let (history, activity) = (RateHistory::default(), Activity::default());
        let _ = timeout(Duration::from_hours(1), history.sample(&activity)).await;
        assert_eq!(history.rates().len(), STEPS);
    }
}
