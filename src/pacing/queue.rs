//! The order of one host's waiting requests.
//!
//! Each matched agent and kind of request has a lane, so that an agent with a long Crawl-delay holds
//! up no other. So do the clients with a pace of their own. Within a lane the clients take turns,
//! and each client's oldest request goes first. A client whose oldest request waits for its `rate` is
//! passed over.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::Instant;

use super::rules::PacingParams;
use super::waits::Waits;
use crate::policy::client::ClientId;
use crate::policy::pacing::WaitCause;

/// Every step of a schedule scans the lanes of its host, so they are bounded.
const MAX_LANES: usize = 1024;
/// How many clients' last turns are remembered. Any other client counts as having had none.
const MAX_RECENT: usize = 256;
/// How many clients of each lane are compared across lanes, to estimate a wait.
const MAX_COMPARED: usize = 64;

/// When a request reached the gate, and a number to break ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(Instant, u64);

#[derive(Clone, Debug)]
pub struct QueuedRequest {
    pub ticket: Ticket,
    pub params: Arc<PacingParams>,
    /// Whether the last dial of the request's origin failed.
    pub is_unreachable: bool,
    /// Whether the request waits for its client's rate, and keeps the client's later ones behind it.
    pub awaits_rate: bool,
}

#[derive(Default)]
pub struct HostQueue {
    lanes: Vec<Lane>,
    /// The clients that have had turns, each with the number of its last turn. The latest is last.
    recent: Vec<(ClientId, TurnKind, u64)>,
}

/// The number of a client's last turn, and the age of its oldest request. The lowest goes first.
pub type Rank = (u64, Ticket);

/// Each kind of a client's requests takes turns of its own, so that neither a page's images nor
/// dials that time out can starve the rest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TurnKind {
    subresource: bool,
    unpaced: bool,
    unreachable: bool,
}

/// The requests of one matched agent and kind. A lane in a queue is never empty.
#[derive(Default)]
struct Lane {
    /// The clients that have a request here, sorted by rank.
    clients: VecDeque<ClientQueue>,
    /// The rank by which each client is found in `clients`.
    ranks: HashMap<ClientId, Rank>,
    len: usize,
    /// What the lane's first request has waited for, and with it all requests behind.
    waits: Waits,
}

struct ClientQueue {
    last_turn: u64,
    /// Oldest first.
    requests: VecDeque<QueuedRequest>,
}

impl Ticket {
    pub fn new(arrived: Instant) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self(arrived, SERIAL.fetch_add(1, Relaxed))
    }

    pub fn arrived(self) -> Instant {
        self.0
    }
}

impl HostQueue {
    pub fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.len).sum()
    }

    /// How many requests are not also in the line for their client's rate.
    pub fn unparked(&self) -> usize {
        let queues = self.lanes.iter().flat_map(|lane| &lane.clients);
        queues.flat_map(|it| &it.requests).filter(|it| !it.awaits_rate).count()
    }

    pub fn has_room(&self, request: &QueuedRequest) -> bool {
        self.lanes.len() < MAX_LANES || self.lane(request).is_some()
    }

    pub fn push(&mut self, request: QueuedRequest, now: Instant) {
        let index = self.lane(&request).unwrap_or_else(|| {
            self.lanes.push(Lane::default());
            self.lanes.len() - 1
        });
        let last_turn = self.last_turn(&request);
        let lane = &mut self.lanes[index];
        // The new request may be another client's, whose wait must not be put down to that rate.
        if lane.clients.front().is_some_and(ClientQueue::awaits_rate) {
            lane.waits.switch(None, now);
        }
        let mut queue =
            lane.take(&request).unwrap_or(ClientQueue { last_turn, requests: [].into() });
        queue.requests.insert(queue.older_than(&request), request);
        lane.put(queue);
    }

    pub fn remove(&mut self, request: &QueuedRequest) {
        let Some(index) = self.lane(request) else { return };
        let lane = &mut self.lanes[index];
        let Some(mut queue) = lane.take(request) else { return };
        queue.requests.remove(queue.older_than(request));
        lane.put(queue);
        if lane.len == 0 {
            self.lanes.swap_remove(index);
        }
    }

    /// Sends the request's client to the back, among the lanes and within the request's own lane. In
    /// its other lanes the client keeps its place.
    pub fn count_turn(&mut self, request: &QueuedRequest) {
        let client = &request.params.client;
        let kind = request.kind();
        let turn = self.recent.last().map_or(1, |(.., turn)| turn + 1);
        match self.recent.last_mut() {
            Some((last, last_kind, last_turn)) if (&*last, *last_kind) == (client, kind) => {
                *last_turn = turn;
            }
            _ => {
                self.recent.retain(|(other, their_kind, _)| (other, *their_kind) != (client, kind));
                self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT - 1));
                self.recent.reserve_exact(1);
                self.recent.push((client.clone(), kind, turn));
            }
        }
        if let Some(index) = self.lane(request)
            && let Some(queue) = self.lanes[index].take(request)
        {
            self.lanes[index].put(ClientQueue { last_turn: turn, ..queue });
        }
    }

    /// The first request of each lane. Only one of these can be next.
    pub fn heads(&self) -> impl Iterator<Item = (Rank, &QueuedRequest)> {
        self.lanes.iter().map(Lane::head).map(|head| ((self.last_turn(head), head.ticket), head))
    }

    /// Sets what each of [`Self::heads`] waits for from now on. `None` leaves a lane's cause as it was.
    pub fn set_causes(&mut self, causes: Vec<Option<WaitCause>>, now: Instant) {
        for (lane, cause) in self.lanes.iter_mut().zip(causes).filter(|(_, cause)| cause.is_some())
        {
            lane.waits.switch(cause, now);
        }
    }

    pub fn waits(&self, request: &QueuedRequest, now: Instant) -> Waits {
        self.lane(request).map(|lane| self.lanes[lane].waits.stopped_at(now)).unwrap_or_default()
    }

    /// How many requests of its own lane go before this one. Every other client has a turn between
    /// two of the request's own client, and one before the first if its rank is lower.
    pub fn ahead_in_lane(&self, request: &QueuedRequest) -> u32 {
        let Some(lane) = self.lane(request).map(|index| &self.lanes[index]) else { return 0 };
        let own_rank = self.rank(request);
        let earlier = lane.clients.partition_point(|it| it.rank() < own_rank);
        let ahead = match lane.queue_of(request).map_or(0, |own| own.older_than(request)) {
            0 => earlier,
            own_older => (lane.clients.iter().enumerate())
                .filter(|(_, it)| !it.awaits_rate() || it.rank() == own_rank)
                .map(|(index, it)| it.requests.len().min(own_older + usize::from(index < earlier)))
                .sum(),
        };
        ahead.try_into().unwrap_or(u32::MAX)
    }

    /// At least how many requests go before this one, in its own lane and in those whose head
    /// `competes`. A client that waits in several lanes has one turn for all of them.
    pub fn ahead_on_host(
        &self,
        request: &QueuedRequest,
        competes: impl Fn(&PacingParams) -> bool,
    ) -> u32 {
        let own = (&request.params.client, request.kind());
        let mut own_older = 0;
        let mut others = HashMap::new();
        let lanes = self.lanes.iter().filter(|it| it.takes(request) || competes(&it.head().params));
        for lane in lanes {
            if lane.head().kind() == request.kind() {
                own_older += lane.queue_of(request).map_or(0, |queue| queue.older_than(request));
            }
            for queue in lane.clients.iter().take(MAX_COMPARED) {
                let party = (&queue.first().params.client, queue.first().kind());
                if party != own && !queue.awaits_rate() {
                    others.entry(party).or_insert((0, queue.rank())).0 += queue.requests.len();
                }
            }
        }
        let own_rank = self.rank(request);
        let turns =
            |(count, rank): (usize, Rank)| count.min(own_older + usize::from(rank < own_rank));
        let ahead = own_older + others.into_values().map(turns).sum::<usize>();
        ahead.try_into().unwrap_or(u32::MAX).max(self.ahead_in_lane(request))
    }

    /// The rank that the request's client has in the request's lane, or would have if it joined.
    fn rank(&self, request: &QueuedRequest) -> Rank {
        let known =
            self.lane(request).and_then(|it| self.lanes[it].ranks.get(&request.params.client));
        known.copied().unwrap_or_else(|| (self.last_turn(request), request.ticket))
    }

    fn last_turn(&self, request: &QueuedRequest) -> u64 {
        let own = (&request.params.client, request.kind());
        let found = self.recent.iter().rfind(|(client, kind, _)| (client, *kind) == own);
        found.map_or(0, |(.., turn)| *turn)
    }

    fn lane(&self, request: &QueuedRequest) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.takes(request))
    }
}

impl QueuedRequest {
    fn kind(&self) -> TurnKind {
        let (subresource, unpaced) = (self.params.subresource, self.params.is_unpaced());
        TurnKind { subresource, unpaced, unreachable: self.is_unreachable }
    }
}

impl Lane {
    fn takes(&self, request: &QueuedRequest) -> bool {
        let head = self.head();
        let params = &request.params;
        head.params.agent == params.agent
            && head.params.clients() == params.clients()
            && head.kind() == request.kind()
    }

    fn head(&self) -> &QueuedRequest {
        self.clients[0].first()
    }

    fn queue_of(&self, request: &QueuedRequest) -> Option<&ClientQueue> {
        self.clients.get(self.index(*self.ranks.get(&request.params.client)?))
    }

    /// Takes out the queue of the request's client, which [`Self::put`] sorts in again.
    fn take(&mut self, request: &QueuedRequest) -> Option<ClientQueue> {
        let rank = self.ranks.remove(&request.params.client)?;
        self.clients.remove(self.index(rank)).inspect(|queue| self.len -= queue.requests.len())
    }

    fn put(&mut self, queue: ClientQueue) {
        if let Some(first) = queue.requests.front() {
            self.ranks.insert(first.params.client.clone(), queue.rank());
            self.len += queue.requests.len();
            self.clients.insert(self.index(queue.rank()), queue);
        }
    }

    fn index(&self, rank: Rank) -> usize {
        self.clients.partition_point(|queue| queue.rank() < rank)
    }
}

impl ClientQueue {
    fn first(&self) -> &QueuedRequest {
        &self.requests[0]
    }

    fn rank(&self) -> Rank {
        (if self.awaits_rate() { u64::MAX } else { self.last_turn }, self.first().ticket)
    }

    fn awaits_rate(&self) -> bool {
        self.first().awaits_rate
    }

    fn older_than(&self, request: &QueuedRequest) -> usize {
        self.requests.partition_point(|other| other.ticket < request.ticket)
    }
}
