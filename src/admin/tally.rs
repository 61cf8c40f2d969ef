//! Counts of what the gate has done. No key comes from the network, so their number is bounded.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::audit::{Decision, Fetch, Response, Verdict};

/// The upper bounds of a histogram's buckets, in seconds: from a cache hit to `pacing.max_wait`.
const BOUNDS: [f64; 16] = [
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    300.0,
    f64::INFINITY,
];

#[derive(Debug, Default)]
pub struct Tally {
    /// By the client's name, which is empty where there is none.
    pub decisions: BTreeMap<String, Counts<Ruling>>,
    pub cache: Counts<&'static str>,
    /// By the file's path and the outcome.
    pub fetches: Counts<(&'static str, &'static str)>,
    /// By the class of the status.
    pub responses: Counts<&'static str>,
    pub faults: Counts<String>,
    pub bytes: u64,
    pub withheld: u64,
    pub decided_alone: u64,
    pub waits: Histogram,
    pub durations: Histogram,
}

pub type Counts<K> = BTreeMap<K, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ruling {
    pub fate: Fate,
    pub reason: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Allowed,
    Refused,
    /// Denied, and forwarded all the same in report mode.
    Reported,
}

#[derive(Debug, Default)]
pub struct Histogram {
    counts: [u64; BOUNDS.len()],
    pub sum: Duration,
}

impl Tally {
    pub fn decision(&mut self, decision: &Decision) {
        let client = decision.client.as_deref().unwrap_or_default();
        let ruling = Ruling { fate: Fate::of(decision), reason: decision.reason.as_str() };
        // `entry` would copy the name for every request.
        match self.decisions.get_mut(client) {
            Some(counts) => count(counts, ruling),
            None => drop(self.decisions.insert(client.into(), [(ruling, 1)].into())),
        }
        if let Some(how) = decision.cache {
            count(&mut self.cache, how.as_str());
        }
        if decision.is_forwarded() {
            self.waits.observe(decision.waited);
        }
        self.decided_alone += u64::from(decision.fleet_outage);
    }

    pub fn response(&mut self, response: &Response) {
        count(&mut self.responses, status_class(response.status));
        if let Some(fault) = &response.fault {
            count(&mut self.faults, fault.to_string());
        }
        self.bytes += response.bytes;
        self.withheld += u64::from(response.withheld);
        self.durations.observe(response.duration);
    }

    pub fn fetch(&mut self, fetch: &Fetch) {
        count(&mut self.fetches, (fetch.resource.path(), fetch.outcome.as_str()));
    }

    pub fn add(&mut self, other: &Self) {
        for (client, counts) in &other.decisions {
            add(self.decisions.entry(client.clone()).or_default(), counts);
        }
        add(&mut self.cache, &other.cache);
        add(&mut self.fetches, &other.fetches);
        add(&mut self.responses, &other.responses);
        add(&mut self.faults, &other.faults);
        self.bytes += other.bytes;
        self.withheld += other.withheld;
        self.decided_alone += other.decided_alone;
        self.waits.add(&other.waits);
        self.durations.add(&other.durations);
    }

    /// Each client's count of each ruling.
    pub fn rulings(&self) -> impl Iterator<Item = (&str, Ruling, u64)> {
        self.decisions.iter().flat_map(|(client, counts)| {
            counts.iter().map(move |(&ruling, &count)| (client.as_str(), ruling, count))
        })
    }

    pub fn total(&self, fate: Fate) -> u64 {
        self.rulings().filter(|(_, ruling, _)| ruling.fate == fate).map(|(.., count)| count).sum()
    }
}

impl Fate {
    fn of(decision: &Decision) -> Self {
        match (decision.verdict, decision.enforced) {
            (Verdict::Allow, _) => Self::Allowed,
            (Verdict::Deny, true) => Self::Refused,
            (Verdict::Deny, false) => Self::Reported,
        }
    }
}

impl Histogram {
    /// Each upper bound, with the count of that bucket alone.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        BOUNDS.into_iter().zip(self.counts).collect()
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        // The last bound is infinite, so there is always a bucket.
        self.counts[BOUNDS.partition_point(|&bound| bound < seconds)] += 1;
        self.sum = self.sum.saturating_add(time);
    }

    fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum = self.sum.saturating_add(other.sum);
    }
}

fn count<K: Ord>(counts: &mut Counts<K>, key: K) {
    *counts.entry(key).or_default() += 1;
}

fn add<K: Ord + Clone>(counts: &mut Counts<K>, more: &Counts<K>) {
    more.iter().for_each(|(key, count)| *counts.entry(key.clone()).or_default() += count);
}

fn status_class(status: Option<u16>) -> &'static str {
    match status {
        None => "none",
        Some(100..200) => "1xx",
        Some(200..300) => "2xx",
        Some(300..400) => "3xx",
        Some(400..500) => "4xx",
        Some(500..600) => "5xx",
        Some(_) => "other",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound_and_the_last_has_none() {
        let mut histogram = Histogram::default();
        for time in [0, 1000, 1001].map(Duration::from_millis).into_iter().chain([Duration::MAX]) {
            histogram.observe(time);
        }
        let filled: Vec<_> = histogram.buckets().into_iter().filter(|it| it.1 > 0).collect();
        assert_eq!(filled, [(0.001, 1), (1.0, 1), (2.5, 1), (f64::INFINITY, 1)]);
    }
}
