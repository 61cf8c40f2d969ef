//! Joins decisions with their retries and responses, in bounded memory.
//!
//! Requests come out in the order of their decisions. One that holds up too many others is
//! parked, and comes out when its response does. When too many are parked, the oldest comes out
//! without a response.

use std::collections::{BTreeMap, HashMap, VecDeque};

use jiff::Timestamp;

use super::event::Event;
use super::filter::Filter;
use super::reader::LogEntry;
use super::request::{LoggedRequest, SentRetry};
use crate::audit::id::Id;
use crate::audit::record::{Decision, Response, Retry, RetryCancelled};

/// The memory for the ordered queue, and as much again for parked requests.
const BUDGET: usize = 24 << 20;

pub struct Join<'a> {
    filter: &'a Filter,
    ordered: Queue,
    parked: Queue,
    /// The positions of forwarded requests that have no response yet.
    awaited: HashMap<Id, u64>,
    last_position: u64,
    /// No response will come for the positions up to this one.
    expired: u64,
    ready: VecDeque<LoggedRequest>,
    /// How many were given up on for lack of room.
    pub abandoned: u64,
}

/// Attempts by their position in the log.
#[derive(Default)]
struct Queue {
    by_position: BTreeMap<u64, Queued>,
    weight: usize,
}

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
enum Queued {
    Request(LoggedRequest),
    /// Holds the retry's own place among the attempts, until it can no longer be cancelled.
    Retry {
        time: Timestamp,
        decision: Box<Decision<'static>>,
        weight: usize,
    },
}

impl<'a> Join<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            ordered: Queue::default(),
            parked: Queue::default(),
            awaited: HashMap::new(),
            last_position: 0,
            expired: 0,
            ready: VecDeque::new(),
            abandoned: 0,
        }
    }

    /// Call [`Self::pop`] until it has no more before adding the next entry.
    pub fn add(&mut self, LogEntry { record, line, .. }: LogEntry) {
        match record.event {
            Event::Decision(decision) if self.filter.may_match(record.time, &decision) => {
                self.add_decision(record.time, decision, line);
            }
            Event::Retry(retry) => self.add_retry(record.time, *retry, line.len()),
            Event::RetryCancelled(cancelled) => self.cancel_retry(&cancelled),
            Event::Response(response) => self.add_response(response),
            Event::Start => self.finish(),
            _ => {}
        }
    }

    /// Lets every finished request out, without waiting for earlier ones.
    pub fn release_finished(&mut self) {
        while self.advance(|_, _| {}) {}
    }

    /// No response will come for the decisions so far: the log has ended, or their gate has.
    pub fn finish(&mut self) {
        self.awaited.clear();
        self.expired = self.last_position;
        while let Some((_, Queued::Request(request))) = self.parked.take_first() {
            self.release(request);
        }
    }

    /// The next request that matches the filter.
    pub fn pop(&mut self) -> Option<LoggedRequest> {
        self.pop_with(|_, _| {})
    }

    /// `on_sent` sees each attempt that was sent, retries included, in the order of the log. So
    /// it sees a slow request before that has its response, which the filter may then rule out.
    pub fn pop_with(
        &mut self,
        mut on_sent: impl FnMut(Timestamp, &Decision),
    ) -> Option<LoggedRequest> {
        while self.ready.is_empty() {
            let (&position, first) = self.ordered.by_position.first_key_value()?;
            if self.is_open(position, first) && self.ordered.weight <= BUDGET {
                return None;
            }
            self.advance(&mut on_sent);
        }
        self.ready.pop_front()
    }

    /// Whether the request's response may still come.
    fn is_open(&self, position: u64, queued: &Queued) -> bool {
        position > self.expired
            && match queued {
                Queued::Request(it) => it.response.is_none() && it.decision.is_forwarded(),
                Queued::Retry { decision, .. } => self.awaited.contains_key(&decision.id),
            }
    }

    fn add_decision(&mut self, time: Timestamp, decision: Box<Decision<'static>>, line: Vec<u8>) {
        self.last_position += 1;
        if decision.is_forwarded() {
            self.awaited.insert(decision.id, self.last_position);
        }
        let request = LoggedRequest { time, decision, line, retries: Vec::new(), response: None };
        self.ordered.put(self.last_position, Queued::Request(request));
    }

    fn add_retry(&mut self, time: Timestamp, retry: Retry<'static>, length: usize) {
        let Retry { attempt, cause, decision } = retry;
        if !decision.is_forwarded() {
            return;
        }
        self.last_position += 1;
        let sent = SentRetry { time, attempt, cause: cause.into(), position: self.last_position };
        if self.update(decision.id, |request| request.retries.push(sent)).is_some() {
            let weight = 1024 + length + 64 * decision.agents.len();
            let queued = Queued::Retry { time, decision: decision.into(), weight };
            self.ordered.put(self.last_position, queued);
        }
    }

    fn cancel_retry(&mut self, cancelled: &RetryCancelled) {
        let retry = self.update(cancelled.id, |request| {
            request.retries.pop_if(|retry| retry.attempt == cancelled.attempt)
        });
        if let Some(retry) = retry.flatten() {
            self.ordered.take(retry.position);
        }
    }

    fn add_response(&mut self, response: Response<'static>) {
        let id = response.id;
        let unsent_retry = self.update(id, |request| {
            request.response = Some(response);
            request.retries.last().filter(|_| request.last_connect_failed()).map(|it| it.position)
        });
        if let Some(position) = unsent_retry.flatten() {
            self.ordered.take(position);
        }
        let position = self.awaited.remove(&id);
        if let Some(Queued::Request(request)) = position.and_then(|it| self.parked.take(it)) {
            self.release(request);
        }
    }

    /// Changes the request that awaits the response to `id`, if there is one.
    fn update<T>(&mut self, id: Id, change: impl FnOnce(&mut LoggedRequest) -> T) -> Option<T> {
        let position = *self.awaited.get(&id)?;
        match self.parked.by_position.contains_key(&position) {
            true => self.parked.update(position, change),
            false => self.ordered.update(position, change),
        }
    }

    /// Takes the first attempt out of the ordered queue, if there is one.
    fn advance(&mut self, on_sent: impl FnOnce(Timestamp, &Decision)) -> bool {
        let Some((position, queued)) = self.ordered.take_first() else { return false };
        let is_open = self.is_open(position, &queued);
        match queued {
            Queued::Retry { time, decision, .. } => on_sent(time, &decision),
            Queued::Request(request) => {
                if request.is_sent() {
                    on_sent(request.time, &request.decision);
                }
                match is_open {
                    true => self.parked.put(position, Queued::Request(request)),
                    false => self.release(request),
                }
            }
        }
        while self.parked.weight > BUDGET
            && let Some((_, Queued::Request(oldest))) = self.parked.take_first()
        {
            self.awaited.remove(&oldest.decision.id);
            self.abandoned += 1;
            self.release(oldest);
        }
        true
    }

    /// Lets a request out, unless the filter rules it out.
    fn release(&mut self, request: LoggedRequest) {
        if self.filter.matches_end(&request) {
            self.ready.push_back(request);
        }
    }
}

impl Queue {
    fn put(&mut self, position: u64, queued: Queued) {
        self.weight += queued.weight();
        self.by_position.insert(position, queued);
    }

    fn update<T>(
        &mut self,
        position: u64,
        change: impl FnOnce(&mut LoggedRequest) -> T,
    ) -> Option<T> {
        let Queued::Request(request) = self.by_position.get_mut(&position)? else { return None };
        self.weight -= request.weight();
        let result = change(request);
        self.weight += request.weight();
        Some(result)
    }

    fn take(&mut self, position: u64) -> Option<Queued> {
        self.by_position.remove(&position).inspect(|queued| self.weight -= queued.weight())
    }

    fn take_first(&mut self) -> Option<(u64, Queued)> {
        self.by_position.pop_first().inspect(|(_, queued)| self.weight -= queued.weight())
    }
}

impl Queued {
    /// Roughly its bytes in memory.
    fn weight(&self) -> usize {
        match self {
            Self::Request(request) => request.weight(),
            Self::Retry { weight, .. } => *weight,
        }
    }
}
