//! Joins decisions with their retries, late verdicts and responses, in fixed memory.
//!
//! Requests come out in the order of their decisions. One that holds up too many others is parked,
//! and comes out when it ends. However many are open, each comes out once, with all its records.

use std::collections::{BTreeSet, VecDeque};
use std::mem;

use ahash::HashMap;

use super::attempt::Attempt;
use super::event::Event;
use super::filter::Filter;
use super::parked::{Key, Open, Parked};
use super::reader::LogEntry;
use super::request::LoggedRequest;
use crate::audit::record::Held;
use crate::audit::scratch::ScratchError;

/// The memory for the queue. Unit tests have so little that a few requests fill it.
const BUDGET: usize = if cfg!(test) { 16 << 10 } else { 24 << 20 };

/// Puts requests together from their records. Each method calls `visit` with the requests that have
/// ended, if the filter takes them.
#[derive(Default)]
pub struct Join {
    filter: Filter,
    queue: VecDeque<LoggedRequest>,
    weight: usize,
    /// How many requests have left the queue.
    dequeued: usize,
    /// The open requests in the queue, by their index plus `dequeued`.
    awaited: HashMap<Key, usize>,
    parked: Parked,
    /// How many records have been added.
    position: u64,
    /// The indices of the logs that have had a record.
    logs: BTreeSet<usize>,
}

pub trait Visit: FnMut(LoggedRequest) -> anyhow::Result<()> {}

impl<F: FnMut(LoggedRequest) -> anyhow::Result<()>> Visit for F {}

impl Join {
    pub fn new(filter: &Filter) -> Self {
        Self { filter: filter.clone(), ..Self::default() }
    }

    /// `log` tells apart logs that are read together.
    pub fn add(
        &mut self,
        log: usize,
        LogEntry { record, line, .. }: LogEntry,
        visit: &mut impl Visit,
    ) -> anyhow::Result<()> {
        self.logs.insert(log);
        self.position += 1;
        let (position, time) = (self.position, record.time);
        match record.event {
            Event::Held(Held { id, status: None, .. })
                if !self.awaited.contains_key(&(log, id.0)) =>
            {
                let open = self.parked.take((log, id.0))?;
                self.parked.put((log, id.0), open.unwrap_or(Open::Held { time, line }))?;
            }
            Event::Decision(decision) => {
                self.add_request(LoggedRequest::new(log, time, decision, line), visit)?;
            }
            Event::Held(Held { id, status: Some(status), .. }) => {
                self.update((log, id.0), |request| request.hold_for_retry(status))?;
            }
            Event::Retry(retry) if retry.decision.is_forwarded() => {
                let key = (log, retry.decision.id.0);
                self.update(key, |request| request.add_retry(position, time, *retry))?;
            }
            Event::RetryCancelled(it) => {
                self.update((log, it.id.0), |request| request.cancel_retry(it.attempt))?;
            }
            Event::Response(response) => {
                let key = (log, response.id.0);
                self.conclude(key, |request| request.add_response(response), visit)?;
            }
            Event::Verdict(verdict) => {
                let mut added = Ok(());
                self.conclude((log, verdict.id.0), |it| added = it.add_verdict(&line), visit)?;
                added?;
            }
            Event::Start => self.end_log(log, visit)?,
            _ => {}
        }
        self.advance(BUDGET, visit)
    }

    /// Lets every finished request out, without waiting for earlier ones.
    pub fn release_finished(&mut self, visit: &mut impl Visit) -> anyhow::Result<()> {
        self.advance(0, visit)
    }

    /// Gives up on a log's open requests, because their gate has ended.
    pub fn end_log(&mut self, log: usize, visit: &mut impl Visit) -> anyhow::Result<()> {
        self.awaited.retain(|&(other, _), _| other != log);
        self.advance(BUDGET, visit)?;
        let is_running = false;
        self.unpark(log, is_running, visit)
    }

    /// Stops waiting for responses, because the logs have been read to their end. The open requests
    /// of the `unfinished` logs are in flight.
    pub fn finish(
        mut self,
        unfinished: &BTreeSet<usize>,
        visit: &mut impl Visit,
    ) -> anyhow::Result<()> {
        for ((log, _), index) in self.awaited.drain() {
            let request = &mut self.queue[index - self.dequeued];
            request.is_in_flight = request.response.is_none() && unfinished.contains(&log);
        }
        self.advance(0, visit)?;
        let mut logs = mem::take(&mut self.logs).into_iter();
        logs.try_for_each(|log| self.unpark(log, unfinished.contains(&log), visit))
    }

    fn add_request(
        &mut self,
        mut request: LoggedRequest,
        visit: &mut impl Visit,
    ) -> anyhow::Result<()> {
        let key = key_of(&request);
        // The decision replaces any `held` record, and ends any open request with the same id.
        if self.awaited.remove(&key).is_none()
            && let Some(Open::LetThrough(earlier)) = self.parked.take(key)?
        {
            self.release(*earlier, visit)?;
        }
        // A late verdict may yet make the request match.
        if !request.awaits_verdict && !self.filter.may_match(request.time, &request.decision) {
            return Ok(());
        }
        if request.decision.is_forwarded() {
            request.attempts = vec![Attempt::new(self.position, request.time, &request.decision)];
        }
        if request.decision.is_let_through() {
            self.awaited.insert(key, self.dequeued + self.queue.len());
        }
        self.weight += request.weight();
        self.queue.push_back(request);
        Ok(())
    }

    /// Changes the request that was let through under `key`, if it is still open.
    fn update(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut LoggedRequest),
    ) -> Result<(), ScratchError> {
        if let Some(index) = self.awaited.get(&key) {
            let request = &mut self.queue[index - self.dequeued];
            self.weight -= request.weight();
            change(request);
            self.weight += request.weight();
        } else if let Some(mut open) = self.parked.take(key)? {
            if let Open::LetThrough(request) = &mut open {
                change(request);
            }
            self.parked.put(key, open)?;
        }
        Ok(())
    }

    /// Like [`Self::update`], for a record that may be the request's last.
    fn conclude(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut LoggedRequest),
        visit: &mut impl Visit,
    ) -> anyhow::Result<()> {
        if let Some(&index) = self.awaited.get(&key) {
            self.update(key, change)?;
            if self.queue[index - self.dequeued].has_ended() {
                self.awaited.remove(&key);
            }
        } else if let Some(Open::LetThrough(mut request)) = self.parked.take(key)? {
            change(&mut request);
            match request.has_ended() {
                true => self.release(*request, visit)?,
                false => self.parked.put(key, Open::LetThrough(request))?,
            }
        }
        Ok(())
    }

    /// Lets out a log's parked requests.
    fn unpark(
        &mut self,
        log: usize,
        is_running: bool,
        visit: &mut impl Visit,
    ) -> anyhow::Result<()> {
        while let Some(open) = self.parked.take_any(log)? {
            let mut request = match open {
                Open::Held { time, line } => LoggedRequest::undecided(log, time, &line)?,
                Open::LetThrough(request) => *request,
            };
            request.is_in_flight = is_running && request.response.is_none();
            if self.filter.may_match(request.time, &request.decision) {
                self.release(request, visit)?;
            }
        }
        Ok(())
    }

    /// Lets out the finished requests at the head of the queue. Open ones there are parked for as
    /// long as the queue weighs more than `budget`.
    fn advance(&mut self, budget: usize, visit: &mut impl Visit) -> anyhow::Result<()> {
        while let Some(key) = self.queue.front().map(key_of) {
            let is_open = self.awaited.get(&key) == Some(&self.dequeued);
            let is_due = !is_open || self.weight > budget;
            let Some(request) = self.queue.pop_front_if(|_| is_due) else { break };
            self.dequeued += 1;
            self.weight -= request.weight();
            if is_open {
                self.awaited.remove(&key);
                self.parked.put(key, Open::LetThrough(request.into()))?;
            } else {
                self.release(request, visit)?;
            }
        }
        Ok(())
    }

    fn release(&self, request: LoggedRequest, visit: &mut impl Visit) -> anyhow::Result<()> {
        // Only the decision of an observed request can have changed since it was tested.
        let is_taken = match request.decision.observed {
            true => self.filter.matches(&request),
            false => self.filter.matches_end(&request),
        };
        if is_taken { visit(request) } else { Ok(()) }
    }
}

fn key_of(request: &LoggedRequest) -> Key {
    (request.log, request.decision.id.0)
}
