//! What the report's tables count for each key.

use serde::{Serialize, Serializer};

use super::opt_outs::MissedScan;
use super::tally::Ranked;
use crate::audit::read::{Disposition, LoggedRequest};
use crate::audit::record::Reason;

#[derive(Clone, Copy, Default, Serialize)]
pub struct RequestCounts {
    pub requests: u64,
    /// Sent, or let through to a site to which no connection could be made.
    pub forwarded: u64,
    /// With an enforced `deny`, which is also what a hang-up gets.
    pub refused: u64,
    /// Forwarded only because of report mode.
    pub would_refuse: u64,
    /// Forwarded, but the body was kept from the crawler.
    pub withheld: u64,
    pub bytes: u64,
    #[serde(skip)]
    pub sent: u64,
    /// Further attempts that were sent. They count in the gaps, but not as requests.
    #[serde(skip)]
    pub retries: u64,
    /// `refused`, less the hang-ups.
    #[serde(skip)]
    pub refused_by_gate: u64,
    /// Refused under the site's own rules, not for the gate's or the operator's reasons.
    #[serde(skip)]
    pub(super) refused_by_site: u64,
}

/// Requests by what became of them.
#[derive(Default)]
pub struct DispositionCounts([u64; Disposition::ALL.len()]);

#[derive(Default)]
pub struct WaitCounts {
    pub requests: u64,
    pub total_ms: u64,
    pub longest_ms: u64,
}

/// The totals of each [`MissedScan`].
#[derive(Default)]
pub struct MissedScans {
    pub failed: u64,
    pub turned_off: u64,
    pub no_content_type: u64,
}

impl RequestCounts {
    pub(super) fn of(request: &LoggedRequest) -> Self {
        use Reason::{RobotsDisallowed, RobotsUnreachable, UsageReserved};
        let (decision, is_attempted) = (&request.decision, request.is_attempted());
        let is_by_site =
            matches!(decision.reason, RobotsDisallowed | RobotsUnreachable | UsageReserved);
        Self {
            requests: 1,
            forwarded: is_attempted.into(),
            refused: decision.is_refused().into(),
            would_refuse: (is_attempted && request.is_reported()).into(),
            withheld: request.is_withheld().into(),
            bytes: request.bytes(),
            sent: request.is_sent().into(),
            retries: request.retries_sent(),
            refused_by_gate: (request.disposition() == Disposition::Refused).into(),
            refused_by_site: (decision.is_refused() && is_by_site).into(),
        }
    }

    /// The requests that were neither sent nor refused by the gate.
    pub fn other(&self) -> u64 {
        self.requests - self.sent - self.refused_by_gate
    }

    pub(super) fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.forwarded += other.forwarded;
        self.refused += other.refused;
        self.would_refuse += other.would_refuse;
        self.withheld += other.withheld;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.sent += other.sent;
        self.retries += other.retries;
        self.refused_by_gate += other.refused_by_gate;
        self.refused_by_site += other.refused_by_site;
    }
}

impl DispositionCounts {
    pub fn get(&self, disposition: Disposition) -> u64 {
        self.0[disposition as usize]
    }

    pub(super) fn add(&mut self, disposition: Disposition) {
        self.0[disposition as usize] += 1;
    }
}

impl Serialize for DispositionCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Disposition::ALL.map(|it| (it, self.get(it))))
    }
}

impl WaitCounts {
    pub(super) fn add(&mut self, waited_ms: u64) {
        self.requests += 1;
        self.total_ms = self.total_ms.saturating_add(waited_ms);
        self.longest_ms = self.longest_ms.max(waited_ms);
    }
}

impl MissedScans {
    pub(super) fn add(&mut self, missed: MissedScan) {
        *match missed {
            MissedScan::Failed(_) => &mut self.failed,
            MissedScan::TurnedOff => &mut self.turned_off,
            MissedScan::NoContentType => &mut self.no_content_type,
        } += 1;
    }
}

impl Ranked for RequestCounts {
    fn rank(&self) -> u64 {
        self.requests
    }
}

impl Ranked for WaitCounts {
    fn rank(&self) -> u64 {
        self.total_ms
    }
}
