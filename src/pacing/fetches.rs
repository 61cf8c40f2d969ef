//! `limits.robots_fetches`: how many fetches of policy files run at once, and whose is next.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::error::PacingError;
use super::in_flight::InFlight;
use super::queue::Ticket;
use super::request::PacingRequest;
use super::waiters::{Waiters, WaitingRoom};
use crate::policy::client::ClientId;
use crate::policy::domain::without_www;
use crate::sharded::Sharded;
use crate::target::{Host, Origin};

pub struct Fetches {
    queue: Mutex<FetchQueue>,
    /// How many requests wait for each host's robots.txt, for `status`. No count is zero.
    awaited: Sharded<HashMap<Host, usize>>,
    /// The origins that have a [`Leader`]. Dropping a sender wakes the requests that follow it.
    leaders: Mutex<HashMap<Origin, watch::Sender<()>>>,
}

#[derive(Default)]
struct FetchQueue {
    waiters: Waiters,
    limit: usize,
    /// How many fetches each client has running. No count is zero.
    running: HashMap<ClientId, usize>,
    total: usize,
}

/// Counts as one running fetch until it is dropped.
pub struct FetchPermit {
    fetches: Arc<Fetches>,
    client: ClientId,
    /// In a group of hosts, a fetch also counts towards `concurrency`.
    in_group: Option<InFlight>,
    leader: Option<Leader>,
}

/// The one request that queues for the gap before an origin's robots.txt. If every request for the
/// origin did, each would use up a gap for a file that is fetched once.
pub struct Leader(Arc<Fetches>, Origin);

/// Counts one request as waiting for a host's robots.txt until it is dropped.
pub struct RobotsWait(Arc<Fetches>, Host);

/// Takes a request off the list of those that wait for a permit, however its wait ends.
struct Listed<'a>(&'a Fetches, &'a WaitingRoom, &'a ClientId, Ticket);

impl Fetches {
    pub fn new(limit: usize) -> Arc<Self> {
        let queue = FetchQueue { limit, ..FetchQueue::default() };
        Arc::new(Self {
            queue: queue.into(),
            awaited: Sharded::default(),
            leaders: Mutex::default(),
        })
    }

    /// Gives a permit if there is room, and no waiting request comes first.
    pub fn try_start(self: &Arc<Self>, client: &ClientId, ticket: Ticket) -> Option<FetchPermit> {
        let may_start = self.queue.lock().try_start(client, ticket);
        may_start.then(|| FetchPermit {
            fetches: self.clone(),
            client: client.clone(),
            in_group: None,
            leader: None,
        })
    }

    pub async fn wait(
        self: &Arc<Self>,
        room: &WaitingRoom,
        request: &PacingRequest<'_>,
        ticket: Ticket,
        deadline: Instant,
    ) -> Result<FetchPermit, PacingError> {
        let client = &request.params.client;
        if let Some(permit) = self.try_start(client, ticket) {
            return Ok(permit);
        }
        let admitted = room.admit(&mut self.queue.lock().waiters, usize::MAX, request, ticket);
        let waiter = admitted.map_err(|_| PacingError::GateFull)?;
        let _listed = Listed(self, room, client, ticket);
        let _waiting = self.await_robots(&request.host);
        tracing::debug!("waiting for one of limits.robots_fetches");
        loop {
            if let Some(permit) = self.try_start(client, ticket) {
                return Ok(permit);
            }
            let closes = room.closes();
            if closes.is_some_and(|at| at <= Instant::now()) {
                return Err(PacingError::Closed);
            }
            if waiter.displaced_by().is_some() {
                return Err(PacingError::GateFull);
            }
            let until = closes.map_or(deadline, |at| at.min(deadline));
            if timeout_at(until, waiter.woken()).await.is_err() && until == deadline {
                return Err(PacingError::FetchesFull);
            }
        }
    }

    /// Makes the caller the origin's leader, or else gives a channel that closes with the leader's
    /// fetch.
    pub fn lead(self: &Arc<Self>, origin: &Origin) -> Result<Leader, watch::Receiver<()>> {
        match self.leaders.lock().entry(origin.clone()) {
            Entry::Occupied(leader) => return Err(leader.get().subscribe()),
            Entry::Vacant(none) => none.insert(watch::Sender::new(())),
        };
        Ok(Leader(self.clone(), origin.clone()))
    }

    pub fn await_robots(self: &Arc<Self>, host: &Host) -> RobotsWait {
        let host = without_www(host);
        *self.awaited.lock(&host).entry(host.clone()).or_default() += 1;
        RobotsWait(self.clone(), host)
    }

    pub fn awaiting(&self, host: &Host) -> usize {
        self.awaited.lock(host).get(host).copied().unwrap_or(0)
    }

    pub fn awaiting_by_host(&self) -> HashMap<Host, usize> {
        self.awaited.each().flat_map(|counts| counts.clone()).collect()
    }
}

impl FetchQueue {
    fn try_start(&mut self, client: &ClientId, ticket: Ticket) -> bool {
        let may_start = self.has_room(client)
            && self.next().is_none_or(|next| self.rank((client, ticket)) <= self.rank(next));
        if may_start {
            *self.running.entry(client.clone()).or_default() += 1;
            self.total += 1;
        }
        may_start
    }

    fn wake_next(&self) {
        if let Some((client, ticket)) = self.next().filter(|(client, _)| self.has_room(client)) {
            self.waiters.wake(client, ticket);
        }
    }

    /// A client with no fetch running may start one beyond the limit, so that another client's dead
    /// hosts cannot block it. Breaking off a fetch instead would make that site serve it twice.
    fn has_room(&self, client: &ClientId) -> bool {
        self.total < self.limit * if self.running.contains_key(client) { 1 } else { 2 }
    }

    fn next(&self) -> Option<(&ClientId, Ticket)> {
        self.waiters.oldest().min_by_key(|&waiting| self.rank(waiting))
    }

    /// The client with the fewest fetches goes first.
    fn rank(&self, (client, ticket): (&ClientId, Ticket)) -> (usize, Ticket) {
        (self.running.get(client).copied().unwrap_or(0), ticket)
    }
}

impl FetchPermit {
    pub(super) fn holding(mut self, in_group: Option<InFlight>, leader: Option<Leader>) -> Self {
        self.in_group = in_group;
        self.leader = leader;
        self
    }
}

impl Drop for FetchPermit {
    fn drop(&mut self) {
        let mut queue = self.fetches.queue.lock();
        if let Some((client, count @ 2..)) = queue.running.remove_entry(&self.client) {
            queue.running.insert(client, count - 1);
        }
        queue.total -= 1;
        queue.wake_next();
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.0.leaders.lock().remove(&self.1);
    }
}

impl Drop for RobotsWait {
    fn drop(&mut self) {
        let Self(fetches, host) = self;
        let mut counts = fetches.awaited.lock(host);
        if let Some((host, count @ 2..)) = counts.remove_entry(host) {
            counts.insert(host, count - 1);
        }
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let &mut Self(fetches, room, client, ticket) = self;
        let mut queue = fetches.queue.lock();
        room.leave(&mut queue.waiters, client, ticket);
        queue.wake_next();
    }
}
