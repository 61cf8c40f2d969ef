//! The hosts that share one schedule, and the requests that sleep on it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::crawl_delays::CrawlDelays;
use super::schedule::{Schedule, Ticket};
use crate::target::Host;

pub struct HostGroup {
    /// The host, registrable domain or address that `pacing.group_by` gives.
    pub name: Host,
    pub state: Mutex<GroupState>,
}

#[derive(Default)]
pub struct GroupState {
    pub schedule: Schedule,
    pub crawl_delays: CrawlDelays,
    /// Wakes each queued request.
    pub wakers: HashMap<Ticket, Arc<Notify>>,
    /// Set once the pacer has dropped the group. Whoever still holds it must look it up again.
    pub evicted: bool,
}

impl GroupState {
    /// Wakes the first request of each lane, after a change to the schedule.
    pub fn wake_heads(&self) {
        if !self.wakers.is_empty() {
            let heads = self.schedule.heads().filter_map(|ticket| self.wakers.get(&ticket));
            heads.for_each(|waker| waker.notify_one());
        }
    }
}
