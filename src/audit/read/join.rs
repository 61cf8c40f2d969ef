//! Joins decisions with their retries and responses, in bounded memory.
//!
//! Requests come out in the order of their decisions. One that holds up too many others is
//! parked, and comes out when its response does. When too many are parked, the oldest comes out
//! without a response.

use std::collections::{BTreeMap, VecDeque};

use ahash::HashMap;
use jiff::Timestamp;

use super::event::Event;
use super::filter::Filter;
use super::reader::LogEntry;
use super::request::{LoggedRequest, SentRetry};
use crate::audit::id::Id;
use crate::audit::record::{Decision, NOT_SENT, Response, Retry, RetryCancelled};
use crate::policy::usage::Signal;

/// The memory for the ordered queue, and as much again for parked requests.
const BUDGET: usize = 24 << 20;

#[derive(Default)]
pub struct Join {
    filter: Filter,
    ordered: Queue,
    parked: Queue,
    /// The positions of forwarded requests whose response may still come, by log and id.
    awaited: HashMap<(usize, Id), u64>,
    last_position: u64,
    ready: VecDeque<LoggedRequest>,
    abandoned: u64,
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
    /// Holds a retry's place among the attempts, for as long as the retry can be cancelled.
    Retry {
        log: usize,
        time: Timestamp,
        decision: Box<Decision<'static>>,
        weight: usize,
    },
}

impl Join {
    pub fn new(filter: &Filter) -> Self {
        Self { filter: filter.clone(), ..Self::default() }
    }

    /// `log` tells apart logs that are read together. Call [`Self::pop`] until it has no more
    /// before adding the next entry.
    pub fn add(&mut self, log: usize, LogEntry { record, line, .. }: LogEntry) {
        match record.event {
            Event::Decision(decision) if self.filter.may_match(record.time, &decision) => {
                self.add_decision(log, record.time, decision, line);
            }
            Event::Retry(retry) => self.add_retry(log, record.time, *retry, line.len()),
            Event::RetryCancelled(cancelled) => self.cancel_retry(log, &cancelled),
            Event::Response(response) => self.add_response(log, response),
            Event::Start => self.give_up(|other| other == log),
            _ => {}
        }
    }

    /// Lets every finished request out, without waiting for earlier ones.
    pub fn release_finished(&mut self) {
        while self.advance(|_, _, _| {}) {}
    }

    /// Stops waiting for responses, because the logs have ended.
    pub fn finish(&mut self) {
        self.give_up(|_| true);
    }

    /// How many requests came out without their response, for lack of room.
    pub fn abandoned(&self) -> u64 {
        self.abandoned
    }

    /// The next request that matches the filter.
    pub fn pop(&mut self) -> Option<LoggedRequest> {
        self.pop_with(|_, _, _| {})
    }

    /// Like [`Self::pop`]. `on_sent` sees each attempt that was sent, retries included, in the order
    /// of the log. It therefore sees a slow request early, and the filter may yet rule that out.
    pub fn pop_with(
        &mut self,
        mut on_sent: impl FnMut(usize, Timestamp, &Decision),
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
        match queued {
            Queued::Request(it) => self.awaited.get(&(it.log, it.decision.id)) == Some(&position),
            Queued::Retry { log, decision, .. } => self.awaited.contains_key(&(*log, decision.id)),
        }
    }

    /// Stops waiting for responses in the logs whose gate has ended.
    fn give_up(&mut self, has_ended: impl Fn(usize) -> bool) {
        self.awaited.retain(|&(log, _), _| !has_ended(log));
        let parked = self.parked.by_position.iter();
        let ended = parked.filter(|(_, it)| matches!(it, Queued::Request(it) if has_ended(it.log)));
        for position in Vec::from_iter(ended.map(|(&position, _)| position)) {
            if let Some(Queued::Request(request)) = self.parked.take(position) {
                self.release(request);
            }
        }
    }

    fn add_decision(
        &mut self,
        log: usize,
        time: Timestamp,
        decision: Box<Decision<'static>>,
        line: Vec<u8>,
    ) {
        self.last_position += 1;
        if decision.is_forwarded() {
            self.awaited.insert((log, decision.id), self.last_position);
        }
        let request =
            LoggedRequest { log, time, decision, line, retries: Vec::new(), response: None };
        self.ordered.put(self.last_position, Queued::Request(request));
    }

    fn add_retry(&mut self, log: usize, time: Timestamp, retry: Retry<'static>, length: usize) {
        let Retry { attempt, cause, decision, .. } = retry;
        if !decision.is_forwarded() {
            return;
        }
        self.last_position += 1;
        if cause.starts_with(NOT_SENT) && self.replace_unsent((log, decision.id), time) {
            return;
        }
        let sent = SentRetry { time, attempt, cause: cause.into(), position: self.last_position };
        if self.update((log, decision.id), |request| request.retries.push(sent)).is_some() {
            let weight = 1024 + length + 64 * decision.agents.len();
            let queued = Queued::Retry { log, time, decision: decision.into(), weight };
            self.ordered.put(self.last_position, queued);
        }
    }

    /// Takes back an attempt that was recorded and never left. If that was the first, the request
    /// moves to the `time` and the position of its retry, and the result is true.
    fn replace_unsent(&mut self, id: (usize, Id), time: Timestamp) -> bool {
        if let Some(retry) = self.update(id, |request| request.retries.pop()).flatten() {
            self.ordered.take(retry.position);
            return false;
        }
        let first = self.awaited.get(&id).and_then(|&position| self.ordered.take(position));
        let Some(Queued::Request(request)) = first else { return false };
        self.awaited.insert(id, self.last_position);
        self.ordered.put(self.last_position, Queued::Request(LoggedRequest { time, ..request }));
        true
    }

    fn cancel_retry(&mut self, log: usize, cancelled: &RetryCancelled) {
        let retry = self.update((log, cancelled.id), |request| {
            request.retries.pop_if(|retry| retry.attempt == cancelled.attempt)
        });
        if let Some(retry) = retry.flatten() {
            self.ordered.take(retry.position);
        }
    }

    fn add_response(&mut self, log: usize, response: Response<'static>) {
        let id = (log, response.id);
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
    fn update<T>(
        &mut self,
        id: (usize, Id),
        change: impl FnOnce(&mut LoggedRequest) -> T,
    ) -> Option<T> {
        let position = *self.awaited.get(&id)?;
        let is_parked = self.parked.by_position.contains_key(&position);
        let queue = if is_parked { &mut self.parked } else { &mut self.ordered };
        // The request is taken out and put back, because the change alters its weight.
        let Queued::Request(mut request) = queue.take(position)? else { return None };
        let result = change(&mut request);
        queue.put(position, Queued::Request(request));
        Some(result)
    }

    /// Takes the first attempt out of the ordered queue, if there is one.
    fn advance(&mut self, on_sent: impl FnOnce(usize, Timestamp, &Decision)) -> bool {
        let Some((position, queued)) = self.ordered.take_first() else { return false };
        let is_open = self.is_open(position, &queued);
        match queued {
            Queued::Retry { log, time, decision, .. } => on_sent(log, time, &decision),
            Queued::Request(request) => {
                if request.is_sent() {
                    on_sent(request.log, request.time, &request.decision);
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
            self.awaited.remove(&(oldest.log, oldest.decision.id));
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

    fn take(&mut self, position: u64) -> Option<Queued> {
        self.by_position.remove(&position).inspect(|queued| self.weight -= queued.weight())
    }

    fn take_first(&mut self) -> Option<(u64, Queued)> {
        self.by_position.pop_first().inspect(|(_, queued)| self.weight -= queued.weight())
    }
}

impl Queued {
    /// Roughly the bytes that the attempt takes in memory.
    fn weight(&self) -> usize {
        let request = match self {
            Self::Request(request) => request,
            Self::Retry { weight, .. } => return *weight,
        };
        let signal = |signal: &Signal| 128 + signal.signal.len();
        let response = request.response.as_ref().map_or(0, |response| {
            response.error.as_deref().map_or(0, str::len)
                + response.signals.iter().map(signal).sum::<usize>()
        });
        let retries: usize = request.retries.iter().map(|retry| 128 + retry.cause.len()).sum();
        1024 + 2 * request.line.len() + 64 * request.decision.agents.len() + retries + response
    }
}
