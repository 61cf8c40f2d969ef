//! The smallest gap between the requests that a site got, against the delay that it asked for.
//! Only gaps within one log are judged, since two logs may have two clocks.

use ahash::{HashMap, RandomState};
use jiff::Timestamp;

use crate::audit::record::{Decision, millis};
use crate::audit::tally::{Ranked, Tally};

/// A request is forgotten once this many other hosts and agents, or up to twice as many, have
/// sent since.
const GENERATION: usize = 200_000;
/// A decision is stamped a moment after its slot is taken, and that moment varies.
const TOLERANCE_MS: u64 = 10;

#[derive(Default)]
pub struct Gaps {
    /// By host, matched agent and delay.
    pub table: Tally<DelayGap, 3, 8>,
    /// By host, over all crawlers, with or without a delay.
    pub hosts: Tally<HostGap, 1, 20>,
    /// The last request, by a hash of log, host and agent: the newer generation, then the older.
    last: [HashMap<u64, Timestamp>; 2],
    hasher: RandomState,
}

/// The smallest gap in a series of attempts.
#[derive(Default)]
pub struct Gap {
    pub attempts: u64,
    pub smallest_ms: Option<u64>,
    /// When the smallest gap ended.
    pub smallest_at: Timestamp,
    /// Time ran backwards, as in files of two gates, so a smaller gap may have been missed.
    pub is_unordered: bool,
}

#[derive(Default)]
pub struct DelayGap {
    pub gap: Gap,
    pub delay_ms: u64,
    /// Attempts that came sooner than the delay.
    pub early: u64,
    /// Subresources that the gate did not hold for the delay.
    pub unpaced: u64,
    last_log: Option<usize>,
    is_in_several_logs: bool,
}

#[derive(Default)]
pub struct HostGap {
    pub gap: Gap,
    /// The smallest gap from one log to another, in milliseconds, and when it ended.
    pub between_logs: Option<(u64, Timestamp)>,
    /// The log and the time of the host's last attempt.
    last: Option<(usize, Timestamp)>,
}

impl Gaps {
    /// Takes each attempt that was sent, in the order of its log.
    pub fn add(&mut self, log: usize, time: Timestamp, decision: &Decision) {
        let Some(host) = decision.host() else { return };
        self.add_to_host(log, host, time);

        let Some(delay_ms @ 1..) = decision.crawl_delay.map(millis) else { return };
        let before = self.swap_last(log, host, Some(decision.agent()), time);
        let row = self.table.at([host, decision.agent(), itoa::Buffer::new().format(delay_ms)]);
        row.delay_ms = delay_ms;
        row.is_in_several_logs |= row.last_log.replace(log).is_some_and(|last| last != log);
        row.unpaced += u64::from(decision.unpaced);
        let gap_ms = row.gap.add(before, time);
        row.early += u64::from(gap_ms.is_some_and(|ms| row.is_too_short(ms)));
    }

    /// The smallest gap at `host` over all crawlers.
    pub fn overall_ms(&self, host: &str) -> Option<u64> {
        self.hosts.get([host])?.gap.smallest_ms
    }

    pub fn hosts_in_several_logs(&self) -> usize {
        self.hosts.values().filter(|row| row.between_logs.is_some()).count()
    }

    /// Hosts that are in several logs, with [`HostGap::between_logs`].
    pub fn between_logs(&self) -> impl Iterator<Item = (&str, u64, Timestamp)> {
        self.hosts
            .rows()
            .filter_map(|([host], row)| row.between_logs.map(|(ms, at)| (host, ms, at)))
    }

    fn add_to_host(&mut self, log: usize, host: &str, time: Timestamp) {
        let row = self.hosts.at([host]);
        match row.last.replace((log, time)) {
            Some((other, before)) if other != log => {
                let gap = (millis(time.duration_since(before).unsigned_abs()), time);
                row.between_logs = Some(row.between_logs.map_or(gap, |smallest| smallest.min(gap)));
                self.swap_last(other, host, None, before);
                let before = self.swap_last(log, host, None, time);
                self.hosts.at([host]).gap.add(before, time)
            }
            last => row.gap.add(last.map(|(_, before)| before), time),
        };
    }

    /// Remembers `time` as the last attempt under this key, and gives the one before.
    fn swap_last(
        &mut self,
        log: usize,
        host: &str,
        agent: Option<&str>,
        time: Timestamp,
    ) -> Option<Timestamp> {
        let key = self.hasher.hash_one((log, host, agent.map(str::to_ascii_lowercase)));
        if self.last[0].len() >= GENERATION {
            self.last.swap(0, 1);
            self.last[0].clear();
            self.table.mark_partial();
        }
        self.last[0].insert(key, time).or_else(|| self.last[1].remove(&key))
    }
}

impl Gap {
    /// Counts an attempt at `time`, and gives the gap since `before` in milliseconds.
    fn add(&mut self, before: Option<Timestamp>, time: Timestamp) -> Option<u64> {
        self.attempts += 1;
        let gap = time.duration_since(before?);
        if gap.is_negative() {
            self.is_unordered = true;
            return None;
        }
        let ms = millis(gap.unsigned_abs());
        if self.smallest_ms.is_none_or(|smallest| ms < smallest) {
            (self.smallest_ms, self.smallest_at) = (Some(ms), time);
        }
        Some(ms)
    }
}

impl DelayGap {
    /// Whether the delay was kept. The answer is unknown after a single request, and where a gap
    /// may have been missed or lies between logs.
    pub fn is_kept(&self) -> Option<bool> {
        match self.early {
            0 if self.is_in_several_logs => None,
            0 => self.gap.smallest_ms.filter(|_| !self.gap.is_unordered).map(|_| true),
            _ => Some(false),
        }
    }

    pub fn is_too_short(&self, gap_ms: u64) -> bool {
        gap_ms < self.delay_ms.saturating_sub(TOLERANCE_MS)
    }
}

/// The smallest gaps, relative to their delay, come first.
impl Ranked for DelayGap {
    fn rank(&self) -> u64 {
        let rank = |ms: u64| (self.delay_ms.saturating_mul(1000) / (ms + 1)).max(1);
        self.gap.smallest_ms.map_or(0, rank)
    }
}

impl Ranked for HostGap {
    fn rank(&self) -> u64 {
        self.gap.attempts
    }
}
