//! The smallest gap between requests, against the delay that the site asked for.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use jiff::Timestamp;

use super::tally::{Ranked, Tally};
use crate::audit::record::{Decision, millis};

/// A request is forgotten once this many other hosts and agents, or up to twice as many, have
/// sent since.
const GENERATION: usize = 200_000;
/// A decision is stamped a moment after its slot is taken, and that moment varies.
const TOLERANCE_MS: u64 = 10;

pub struct Gaps {
    /// By host, matched agent and delay.
    pub table: Tally<Gap, 3>,
    /// The last request, by a hash of host and agent: the newer generation, then the older.
    last: [HashMap<u64, Timestamp>; 2],
    hasher: RandomState,
}

#[derive(Default)]
pub struct Gap {
    pub delay_ms: u64,
    pub requests: u64,
    pub smallest_ms: Option<u64>,
    /// Requests that came sooner than the delay.
    pub early: u64,
}

impl Default for Gaps {
    fn default() -> Self {
        Self {
            table: Tally::with_megabytes(8),
            last: Default::default(),
            hasher: RandomState::new(),
        }
    }
}

impl Gaps {
    /// Takes each attempt that was sent, in the order of the log.
    pub fn add(&mut self, time: Timestamp, decision: &Decision) {
        let (Some(host), Some(delay_ms @ 1..)) =
            (decision.host(), decision.crawl_delay.map(millis))
        else {
            return;
        };
        if decision.unpaced {
            return;
        }
        let before = self.swap_last(host, decision.agent(), time);
        let gap = self.table.at([host, decision.agent(), itoa::Buffer::new().format(delay_ms)]);
        gap.delay_ms = delay_ms;
        gap.requests += 1;
        // A negative gap is a clock that was set back, or the log of another gate.
        if let Some(Ok(ms)) = before.map(|then| time.duration_since(then).as_millis().try_into()) {
            gap.smallest_ms = Some(gap.smallest_ms.map_or(ms, |smallest| smallest.min(ms)));
            gap.early += u64::from(ms < delay_ms.saturating_sub(TOLERANCE_MS));
        }
    }

    fn swap_last(&mut self, host: &str, agent: &str, time: Timestamp) -> Option<Timestamp> {
        let key = self.hasher.hash_one((host, agent.to_ascii_lowercase()));
        if self.last[0].len() >= GENERATION {
            self.last.swap(0, 1);
            self.last[0].clear();
            self.table.is_partial = true;
        }
        self.last[0].insert(key, time).or_else(|| self.last[1].remove(&key))
    }
}

impl Gap {
    /// Unknown after a single request.
    pub fn is_kept(&self) -> Option<bool> {
        self.smallest_ms.map(|_| self.early == 0)
    }
}

/// The smallest gaps, relative to their delay, come first.
impl Ranked for Gap {
    fn rank(&self) -> u64 {
        self.smallest_ms.map_or(0, |ms| (self.delay_ms.saturating_mul(1000) / (ms + 1)).max(1))
    }
}
