//! Hosts that keep turning a crawler away.

use super::tally::{Ranked, Tally};

/// A shorter run is likely to be a few dead links.
const MIN_RUN: u64 = 5;

/// By host and crawler.
pub struct RefusingHosts(Tally<Run, 2>);

#[derive(Default)]
struct Run {
    current: u64,
    longest: u64,
}

impl Default for RefusingHosts {
    fn default() -> Self {
        Self(Tally::with_megabytes(4))
    }
}

impl RefusingHosts {
    /// Takes each answer, in order.
    pub fn add(&mut self, host: &str, crawler: &str, is_refusal: bool) {
        if is_refusal {
            let run = self.0.at([host, crawler]);
            run.current += 1;
            run.longest = run.longest.max(run.current);
        } else if let Some(run) = self.0.get_mut([host, crawler]) {
            run.current = 0;
        }
    }

    /// Host, crawler and the longest run, longest first.
    pub fn rows(&self) -> impl Iterator<Item = ([&str; 2], u64)> {
        self.0.rows().map(|(key, run)| (key, run.longest)).take_while(|(_, run)| *run >= MIN_RUN)
    }

    pub fn is_partial(&self) -> bool {
        self.0.is_partial
    }
}

impl Ranked for Run {
    fn rank(&self) -> u64 {
        self.longest
    }
}
