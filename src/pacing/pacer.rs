//! The schedules of all hosts, and the limits that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::fetches::Fetches;
use super::groups::Groups;
use super::ledger::Ledger;
use super::persist;
use super::queue::Ticket;
use super::request::PacingRequest;
use super::robots_waits::RobotsWaits;
use super::waiters::{QueueLimit, Waiter, Waiters};
use crate::fleet::Fleet;
use crate::store::{self, Store};

pub struct Pacer {
    pub(super) groups: Groups,
    pub(super) ledger: Arc<Ledger>,
    /// Every request that waits for a turn or a fetch. Lock it after a group or `fetches`.
    pub(super) waiters: Mutex<Waiters>,
    pub(super) fetches: Mutex<Fetches>,
    pub(super) robots_waits: Arc<RobotsWaits>,
    /// Counts reloads and overrides, after which waiting requests are judged again.
    pub(super) reloads: AtomicU64,
    pub(super) closed: AtomicBool,
}

impl Pacer {
    /// Without a store, it remembers nothing for long.
    pub fn new(max_fetches: usize, store: Option<Store>, fleet: Option<Arc<Fleet>>) -> Arc<Self> {
        Arc::new(Self {
            groups: Groups::default(),
            ledger: Arc::new(Ledger { store, fleet }),
            waiters: Mutex::default(),
            robots_waits: Arc::default(),
            fetches: Fetches::new(max_fetches).into(),
            reloads: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        })
    }

    /// Takes up the gaps and back-offs that an earlier process has left in the store.
    pub async fn restore(&self) -> Result<(), store::Error> {
        let Some(store) = &self.ledger.store else { return Ok(()) };
        persist::restore(store, &self.groups).await
    }

    /// Leaves all that it knows with the fleet and in the store.
    pub async fn save(&self) -> Result<(), store::Error> {
        let mut groups = Vec::new();
        self.groups.for_each(|group| groups.push(group.clone()));
        for group in &groups {
            self.ledger.share(group).await;
        }
        let Some(store) = &self.ledger.store else { return Ok(()) };
        persist::save_all(store, &groups).await
    }

    /// Sends every waiting request back to be judged again. Each keeps its place.
    pub fn interrupt(&self) {
        self.reloads.fetch_add(1, Relaxed);
        self.waiters.lock().wake_all();
    }

    /// Ends a back-off now, as the host's next request would.
    pub fn resume(&self, request: &PacingRequest<'_>) {
        if let Some(group) = self.groups.peek(&request.origin.host, &request.group) {
            self.ledger.resume(&group, request);
        }
    }

    /// From now on, a request that would have to wait is refused.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.interrupt();
    }

    /// Drops the groups that are idle and can no longer delay a request, and tells the fleet what
    /// it has missed in an outage.
    pub fn sweep(&self) {
        if self.ledger.fleet.is_some() {
            self.groups.for_each(|group| {
                if !group.state.lock().unshared.is_empty() {
                    self.ledger.share_soon(group);
                }
            });
        }
        self.groups.sweep(Instant::now());
    }

    pub fn queued(&self) -> usize {
        self.waiters.lock().len()
    }

    /// Lists a request that must sleep among `own`, and among all of the gate's, if it is within
    /// the limits on both.
    pub(super) fn admit_waiter(
        &self,
        own: &mut Waiters,
        request: &PacingRequest<'_>,
        ticket: Ticket,
    ) -> Result<Arc<Waiter>, QueueLimit> {
        let (client, mut all) = (&request.params.client, self.waiters.lock());
        if let Some((other, ticket)) =
            own.make_room(client, request.max_queued_per_host, QueueLimit::Host)?
        {
            all.remove(&other, ticket);
        }
        all.make_room(client, request.max_queued, QueueLimit::Gate)?;
        let waiter = Arc::<Waiter>::default();
        own.insert(client, ticket, waiter.clone());
        all.insert(client, ticket, waiter.clone());
        Ok(waiter)
    }
}
