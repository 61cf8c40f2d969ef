//! The order of one host's waiting requests: clients take turns, oldest first within each.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::Instant;

use super::rules::PacingParams;
use super::waits::Waits;
use crate::policy::client::ClientId;
use crate::policy::pacing::WaitCause;

/// Lanes on one host. Every step scans them.
const MAX_LANES: usize = 1024;
/// Clients whose last turn is remembered. Any other counts as having had none.
const MAX_RECENT: usize = 256;

/// When a request reached the gate, and a number to break ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) Instant, u64);

#[derive(Clone, Debug)]
pub struct QueuedRequest {
    pub ticket: Ticket,
    pub params: Arc<PacingParams>,
    /// The last dial of its origin failed.
    pub is_unreachable: bool,
}

#[derive(Default)]
pub struct HostQueue {
    lanes: Vec<Lane>,
    /// Who has had turns, the latest last, with the number of that turn.
    recent: Vec<(ClientId, TurnKind, u64)>,
}

/// Lower goes first: the number of its client's last turn, then its age.
pub type Rank = (u64, Ticket);

/// Each kind of a client's requests takes turns of its own, so that neither a page's images nor
/// dials that time out can starve the rest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TurnKind {
    subresource: bool,
    unpaced: bool,
    unreachable: bool,
}

/// The requests of one matched agent and kind, so that a slow agent holds up no other.
struct Lane {
    /// None of them is empty.
    clients: Vec<ClientQueue>,
    /// What its first request has waited for, and with it all behind.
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
}

impl HostQueue {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.lanes.iter().flat_map(|lane| &lane.clients).map(|it| it.requests.len()).sum()
    }

    pub fn has_room(&self, request: &QueuedRequest) -> bool {
        self.lanes.len() < MAX_LANES || self.lane(request).is_some()
    }

    pub fn push(&mut self, request: QueuedRequest) {
        let lane = self.lane(&request).unwrap_or_else(|| {
            self.lanes.push(Lane { clients: Vec::new(), waits: Waits::default() });
            self.lanes.len() - 1
        });
        let last_turn = self.last_turn(&request);
        let lane = &mut self.lanes[lane];
        match lane.client(&request) {
            Some(index) => {
                let queue = &mut lane.clients[index];
                queue.requests.insert(queue.older_than(&request), request);
            }
            None => lane.clients.push(ClientQueue { last_turn, requests: [request].into() }),
        }
    }

    pub fn remove(&mut self, request: &QueuedRequest) {
        let Some((lane, client)) = self.position(request) else { return };
        let clients = &mut self.lanes[lane].clients;
        let index = clients[client].older_than(request);
        clients[client].requests.remove(index);
        if clients[client].requests.is_empty() {
            clients.swap_remove(client);
        }
        if clients.is_empty() {
            self.lanes.swap_remove(lane);
        }
    }

    /// Sends the request's client to the back. It does so in the lane as well, where the client
    /// must not lose its place by the turns that it has in others.
    pub fn count_turn(&mut self, request: &QueuedRequest) {
        let (client, kind) = (&request.params.client, request.kind());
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
        if let Some((lane, client)) = self.position(request) {
            self.lanes[lane].clients[client].last_turn = turn;
        }
    }

    /// The first request of each lane. No other can be next.
    pub fn heads(&self) -> impl Iterator<Item = (Rank, &QueuedRequest)> {
        self.lanes.iter().map(Lane::head).map(|head| ((self.last_turn(head), head.ticket), head))
    }

    /// Takes what each of [`Self::heads`] waits for from now on. `None` leaves that as it was.
    pub fn set_causes(&mut self, causes: Vec<Option<WaitCause>>, now: Instant) {
        for (lane, cause) in self.lanes.iter_mut().zip(causes).filter(|(_, cause)| cause.is_some())
        {
            lane.waits.switch(cause, now);
        }
    }

    /// What the request's lane has waited for since it began.
    pub fn waits(&self, request: &QueuedRequest, now: Instant) -> Waits {
        self.lane(request).map(|lane| self.lanes[lane].waits.stopped_at(now)).unwrap_or_default()
    }

    /// How many requests go before this one: in its lane, and in the others whose head `competes`.
    pub fn ahead(&self, request: &QueuedRequest, competes: impl Fn(&PacingParams) -> bool) -> u32 {
        let own = (&request.params.client, request.kind());
        let (mut own_older, mut others) = (0, HashMap::new());
        let lanes = self.lanes.iter().filter(|it| it.takes(request) || competes(&it.head().params));
        for queue in lanes.flat_map(|lane| &lane.clients) {
            let first = queue.first();
            match (&first.params.client, first.kind()) {
                party if party == own => own_older += queue.older_than(request),
                party => others.entry(party).or_insert((0, queue.rank())).0 += queue.requests.len(),
            }
        }
        // Every other client has a turn between two of its own, and perhaps one before the first.
        let own_queue =
            self.position(request).map(|(lane, client)| &self.lanes[lane].clients[client]);
        let own_rank =
            own_queue.map_or((self.last_turn(request), request.ticket), ClientQueue::rank);
        let turns =
            |(count, rank): (usize, Rank)| count.min(own_older + usize::from(rank < own_rank));
        (own_older + others.into_values().map(turns).sum::<usize>()).try_into().unwrap_or(u32::MAX)
    }

    fn last_turn(&self, request: &QueuedRequest) -> u64 {
        let own = (&request.params.client, request.kind());
        let found = self.recent.iter().rfind(|(client, kind, _)| (client, *kind) == own);
        found.map_or(0, |(.., turn)| *turn)
    }

    fn lane(&self, request: &QueuedRequest) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.takes(request))
    }

    /// The request's lane, and its client's queue in that.
    fn position(&self, request: &QueuedRequest) -> Option<(usize, usize)> {
        let lane = self.lane(request)?;
        Some((lane, self.lanes[lane].client(request)?))
    }
}

impl QueuedRequest {
    /// The same request, without what it would be counted for.
    pub fn uncounted(&self) -> Self {
        let params =
            PacingParams { budget: None, refusal_limit: None, ..PacingParams::clone(&self.params) };
        Self { params: params.into(), ..*self }
    }

    fn kind(&self) -> TurnKind {
        let (subresource, unpaced) = (self.params.subresource, self.params.is_unpaced());
        TurnKind { subresource, unpaced, unreachable: self.is_unreachable }
    }
}

impl Lane {
    fn takes(&self, request: &QueuedRequest) -> bool {
        let member = self.clients[0].first();
        member.params.agent == request.params.agent && member.kind() == request.kind()
    }

    fn client(&self, request: &QueuedRequest) -> Option<usize> {
        self.clients.iter().position(|it| it.first().params.client == request.params.client)
    }

    fn head(&self) -> &QueuedRequest {
        self.clients.iter().min_by_key(|it| it.rank()).expect("no lane is empty").first()
    }
}

impl ClientQueue {
    fn first(&self) -> &QueuedRequest {
        &self.requests[0]
    }

    fn rank(&self) -> Rank {
        (self.last_turn, self.first().ticket)
    }

    fn older_than(&self, request: &QueuedRequest) -> usize {
        self.requests.partition_point(|other| other.ticket < request.ticket)
    }
}
