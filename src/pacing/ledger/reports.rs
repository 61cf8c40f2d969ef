//! What a gate's requests have done that the state directory's journal has yet to be told, and the
//! two guards that report it however a request ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::time::Instant;

use super::Ledger;
use super::shared::SharedPace;
use crate::pacing::group::HostGroup;
use crate::pacing::rules::PacingParams;

/// Stands for a count that the journal may or may not have, so that any true count is news.
const UNKNOWN: u32 = u32::MAX;

/// One group's reports. There is at most one for each request that has held a slot or been listed.
#[derive(Default)]
pub struct Reports {
    pending: Vec<Report>,
    /// How many requests have been granted, and are not among the schedule's sent ones yet.
    granted: u32,
    /// How many requests in flight the journal has for this gate.
    in_journal: u32,
}

enum Report {
    Sent { token: String, params: Arc<PacingParams>, at: Instant },
    GaveUp(Arc<PacingParams>),
}

/// A request that other gates may be yielding to. Dropping it lets them go on.
pub struct Listing {
    ledger: Arc<Ledger>,
    group: Arc<HostGroup>,
    params: Arc<PacingParams>,
    is_listed: AtomicBool,
}

/// A request that the journal has let leave. Dropping it records the send at that moment.
pub struct Grant {
    listing: Arc<Listing>,
    /// The token of the request's hold. A request that keeps no gap has none.
    token: Option<String>,
    is_sent: bool,
}

impl Reports {
    pub fn handed_over(in_flight: u32) -> Self {
        Self { in_journal: in_flight, ..Self::default() }
    }

    /// `sent` is how many requests the schedule has in flight.
    pub fn has_news(&self, sent: u32) -> bool {
        !self.pending.is_empty() || self.in_journal != sent + self.granted
    }

    /// Enters the reports in `shared`, and says how many there were.
    pub fn apply(&self, shared: &mut SharedPace, gate: &str, sent: u32) -> usize {
        for report in &self.pending {
            match report {
                Report::Sent { token, params, at } => shared.release(token, &params.agent, *at),
                Report::GaveUp(params) => shared.withdraw(gate, &params.line()),
            }
        }
        shared.set_in_flight(gate, sent + self.granted);
        self.pending.len()
    }

    /// The journal has the first `applied` reports and a count of `in_flight`, of which `granted`
    /// requests are new.
    pub fn on_written(&mut self, applied: usize, in_flight: u32, granted: u32) {
        self.pending.drain(..applied);
        self.granted += granted;
        self.in_journal = in_flight;
    }

    /// The gate has been expelled, so other gates may have dropped its count.
    pub fn on_expelled(&mut self) {
        if self.in_journal > 0 {
            self.in_journal = UNKNOWN;
        }
    }

    /// A write has failed in such a way that it may still count.
    pub fn on_write_failed(&mut self) {
        self.in_journal = UNKNOWN;
    }
}

impl Listing {
    /// The listing in `slot`, which is replaced if it is for another group or agent.
    pub fn renew(
        slot: &mut Option<Arc<Self>>,
        ledger: &Arc<Ledger>,
        group: &Arc<HostGroup>,
        params: &Arc<PacingParams>,
    ) -> Arc<Self> {
        slot.take_if(|it| !Arc::ptr_eq(&it.group, group) || it.params.line() != params.line());
        let new = || {
            let (ledger, group, params) = (ledger.clone(), group.clone(), params.clone());
            Arc::new(Self { ledger, group, params, is_listed: false.into() })
        };
        slot.get_or_insert_with(new).clone()
    }

    pub fn group(&self) -> &Arc<HostGroup> {
        &self.group
    }

    pub(super) fn on_wait(&self) {
        self.is_listed.store(true, Relaxed);
    }

    /// A gate that has taken over since has no reports, and nobody to tell.
    fn change_reports(&self, change: impl FnOnce(&mut Reports)) {
        self.group.lock().sync.reports.as_deref_mut().map(change);
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if *self.is_listed.get_mut() {
            self.change_reports(|it| it.pending.push(Report::GaveUp(self.params.clone())));
            self.ledger.share_soon(&self.group);
        }
    }
}

impl Grant {
    pub fn new(listing: &Arc<Listing>, token: Option<String>) -> Self {
        listing.is_listed.store(false, Relaxed);
        Self { listing: listing.clone(), token, is_sent: false }
    }

    pub fn group(&self) -> &Arc<HostGroup> {
        &self.listing.group
    }

    pub fn token(&self) -> Option<&String> {
        self.token.as_ref()
    }

    /// The schedule counts the request from now on.
    pub fn on_sent(&mut self) {
        if !std::mem::replace(&mut self.is_sent, true) {
            self.listing.change_reports(|it| it.granted = it.granted.saturating_sub(1));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.on_sent();
        if let Some(token) = self.token.take() {
            let params = self.listing.params.clone();
            let at = Instant::now();
            self.listing.change_reports(|it| it.pending.push(Report::Sent { token, params, at }));
        }
        self.listing.ledger.share_soon(&self.listing.group);
    }
}
