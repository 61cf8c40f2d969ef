//! How records are counted, for the admin listener, `crawlgate run` and the reports alike.
//!
//! [`RequestCounts`] turns a record into figures, which add up. A [`Tally`] keeps such figures by
//! host or any other key that comes from the network, in bounded memory.

use std::cmp::Reverse;
use std::ops::AddAssign;

use ahash::HashMap;
use serde::{Deserialize, Serialize};

use super::read::{Disposition, LoggedRequest};
use super::record::{Decision, Reason, Response, Verdict};
use crate::text::clipped;

/// Longer parts of a key are cut. Every host name is shorter.
const MAX_PART: usize = 300;
/// What a row costs beside its key's text.
const ROW_BYTES: usize = 192;
/// Joins the parts of a key. No part contains it, because `clipped` escapes control characters.
const SEPARATOR: char = '\n';

/// What a decision does to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allowed,
    Refused,
    /// Denied, and forwarded anyway in a dry run.
    Reported,
    /// The gate ended before it decided, or an observed request left unjudged.
    None,
}

/// Figures for any number of requests. Some, such as `forwarded` and `sent`, depend on all of a
/// request's records together, so only [`Self::of_request`] counts them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RequestCounts {
    pub requests: u64,
    /// Sent, or let through to a site to which no connection could be made.
    pub forwarded: u64,
    /// Decisions that are [`Effect::Refused`], as is that of a client that hung up.
    pub refused: u64,
    /// Let through, or given their content, only because of a dry run.
    pub would_refuse: u64,
    /// Let through, but the body was kept from the crawler.
    pub withheld: u64,
    /// Body bytes from sites, which leaves out those from the page cache.
    pub bytes: u64,
    /// Decisions that are [`Effect::Reported`].
    pub reported: u64,
    pub sent: u64,
    /// Further attempts that the site got, which do not count as requests.
    pub retries: u64,
    /// `refused`, less the hang-ups.
    pub refused_by_gate: u64,
    /// Refused under the site's own rules, not for the gate's or the operator's reasons.
    pub refused_by_site: u64,
    /// A crawler asked for robots.txt, and the gate answered.
    pub from_cache: u64,
    /// A stored page answered, and the site was not asked.
    pub hits: u64,
    /// Refused or failed because the site, or its robots.txt, could not be reached.
    pub unreachable: u64,
    /// Answers of "too fast", including those after which a retry got the page.
    pub too_fast: u64,
    /// Let through under `mode = "observe"`.
    pub observed: u64,
    /// The observed requests that have no verdict.
    pub unjudged: u64,
}

/// What a [`Tally`] holds for one key.
pub trait Ranked: Default {
    /// Rows of higher rank are shown first, and dropped last.
    fn rank(&self) -> u64;
}

/// A table whose keys have `N` parts, in about `MIB` mebibytes. A full table drops its lower half,
/// after which a row's figures may be too low. Reports therefore use an
/// [`ExactTally`](super::report::ExactTally).
#[derive(Default)]
pub struct Tally<C, const N: usize, const MIB: usize = 4> {
    rows: HashMap<Box<str>, C>,
    bytes: usize,
    /// The buffer in which keys are joined, so that a lookup allocates nothing.
    key: String,
}

impl Effect {
    pub fn of(decision: &Decision) -> Self {
        match (decision.verdict, decision.enforced) {
            (Verdict::Allow, _) => Self::Allowed,
            (Verdict::Deny, true) => Self::Refused,
            (Verdict::Deny, false) => Self::Reported,
            (Verdict::None, _) => Self::None,
        }
    }
}

impl RequestCounts {
    pub fn of_decision(decision: &Decision) -> Self {
        use Reason::*;
        let effect = Effect::of(decision);
        let is_refused = effect == Effect::Refused;
        let is_by_site =
            matches!(decision.reason, RobotsDisallowed | RobotsUnreachable | UsageReserved);
        Self {
            requests: 1,
            refused: is_refused.into(),
            reported: (effect == Effect::Reported).into(),
            refused_by_gate: (is_refused && decision.reason != ClientGone).into(),
            unreachable: (is_refused
                && matches!(decision.reason, RobotsUnreachable | UpstreamFailed))
            .into(),
            refused_by_site: (is_refused && is_by_site).into(),
            from_cache: (decision.reason == RobotsTxt).into(),
            hits: decision.is_hit().into(),
            observed: decision.observed.into(),
            unjudged: decision.is_unjudged().into(),
            ..Self::default()
        }
    }

    pub fn of_response(response: &Response) -> Self {
        Self {
            withheld: response.withheld.into(),
            bytes: response.bytes_from_site(),
            ..Self::default()
        }
    }

    pub fn of_request(request: &LoggedRequest) -> Self {
        let is_let_through = request.is_attempted() || request.is_hit();
        let mut counts = Self {
            forwarded: request.is_attempted().into(),
            would_refuse: (is_let_through && request.is_reported()).into(),
            hits: request.is_hit().into(),
            sent: request.is_sent().into(),
            retries: request.retries_sent(),
            too_fast: request.too_fast().count() as u64,
            ..Self::of_decision(&request.decision)
        };
        counts.unreachable += u64::from(request.disposition() == Disposition::ConnectFailed);
        counts += request.response.as_ref().map(Self::of_response).unwrap_or_default();
        counts
    }

    /// The requests that were not refused, including those that only a dry run let through.
    pub fn allowed(&self) -> u64 {
        self.requests - self.refused
    }

    /// Whether nothing but the site's own rules stopped every request for a page.
    pub fn is_closed_by_rules(&self) -> bool {
        self.unreachable == 0 && self.refused_by_site + self.from_cache == self.requests
    }

    /// The requests that were neither sent, nor hits, nor refused by the gate.
    pub fn other(&self) -> u64 {
        self.requests - self.sent - self.hits - self.refused_by_gate
    }
}

impl AddAssign for RequestCounts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.forwarded += other.forwarded;
        self.refused += other.refused;
        self.would_refuse += other.would_refuse;
        self.withheld += other.withheld;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.reported += other.reported;
        self.sent += other.sent;
        self.retries += other.retries;
        self.refused_by_gate += other.refused_by_gate;
        self.refused_by_site += other.refused_by_site;
        self.from_cache += other.from_cache;
        self.hits += other.hits;
        self.unreachable += other.unreachable;
        self.too_fast += other.too_fast;
        self.observed += other.observed;
        self.unjudged += other.unjudged;
    }
}

impl Ranked for RequestCounts {
    fn rank(&self) -> u64 {
        self.requests
    }
}

impl Ranked for u64 {
    fn rank(&self) -> u64 {
        *self
    }
}

impl<C: Ranked, const N: usize, const MIB: usize> Tally<C, N, MIB> {
    /// The row for a key, which is made if there is none.
    pub fn at(&mut self, parts: [&str; N]) -> &mut C {
        write_key(&mut self.key, parts);
        if !self.rows.contains_key(&*self.key) {
            if self.bytes > MIB << 20 {
                self.drop_lower_half();
            }
            self.bytes += ROW_BYTES + self.key.len();
            self.rows.insert(self.key.as_str().into(), C::default());
        }
        self.rows.get_mut(&*self.key).expect("the row was just made")
    }

    /// The rows by rank, and then by key.
    pub fn rows(&self) -> impl Iterator<Item = ([&str; N], &C)> {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_unstable_by_key(|&(key, row)| (Reverse(row.rank()), key));
        rows.into_iter().map(|(key, row)| (split_key(key), row))
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn drop_lower_half(&mut self) {
        let mut rows: Vec<_> = self.rows.drain().collect();
        let half = rows.len() / 2;
        rows.select_nth_unstable_by_key(half, |(_, row)| Reverse(row.rank()));
        rows.truncate(half);
        self.bytes = rows.iter().map(|(key, _)| ROW_BYTES + key.len()).sum();
        self.rows.extend(rows);
    }
}

/// The key with the largest count, unless all counts are zero.
pub fn largest<K>(counts: impl Iterator<Item = (K, u64)>) -> Option<K> {
    counts.filter(|&(_, count)| count > 0).max_by_key(|&(_, count)| count).map(|(key, _)| key)
}

pub(super) fn write_key<const N: usize>(key: &mut String, parts: [&str; N]) {
    key.clear();
    for part in parts {
        key.push_str(&clipped(part, MAX_PART));
        key.push(SEPARATOR);
    }
}

pub(super) fn split_key<const N: usize>(key: &str) -> [&str; N] {
    let mut parts = key.split(SEPARATOR);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}
