//! Pairs decisions with their responses, in bounded memory.
//!
//! Exchanges come out in the order of their decisions. One that holds up too many others is
//! parked, and comes out when its response does. When too many are parked, the oldest comes out
//! without a response.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, VecDeque};

use jiff::Timestamp;

use super::{Entry, Event, Filter};
use crate::audit::{Decision, Id, NOT_SENT, Reason, Response};
use crate::policy::usage::{self, Signal};

/// The memory for exchanges in line, and as much again for parked ones.
const BUDGET: usize = 24 << 20;

/// A request from its decision to its end.
pub struct Exchange {
    pub time: Timestamp,
    pub decision: Box<Decision<'static>>,
    /// The decision as it was logged.
    pub line: Vec<u8>,
    pub response: Option<Response<'static>>,
}

#[derive(Default)]
pub struct Join {
    in_line: Shelf,
    parked: Shelf,
    /// The tickets of forwarded requests that have no response yet, by id.
    awaited: HashMap<Id, u64>,
    tickets: u64,
    /// No response will come for the tickets up to this one.
    expired: u64,
    ready: VecDeque<Exchange>,
    /// How many were given up on for lack of room.
    pub abandoned: u64,
}

#[derive(Default)]
struct Shelf {
    by_ticket: BTreeMap<u64, Exchange>,
    weight: usize,
}

impl Join {
    /// Call [`Self::pop`] until it has no more before adding the next entry. What comes out has
    /// yet to pass [`Filter::admits_end`].
    pub fn add(&mut self, Entry { record, line, .. }: Entry, filter: &Filter) {
        match record.event {
            Event::Decision(decision) if filter.may_admit(record.time, &decision) => {
                self.decision(record.time, decision, line);
            }
            Event::Response(response) => self.response(response),
            Event::Start => self.finish(),
            _ => {}
        }
    }

    /// Lets every finished exchange out, without waiting for earlier ones.
    pub fn overtake(&mut self) {
        while self.advance(|_| {}) {}
    }

    /// No response will come for the decisions so far: the log has ended, or their gate has.
    pub fn finish(&mut self) {
        self.awaited.clear();
        self.expired = self.tickets;
        self.ready.extend(std::mem::take(&mut self.parked).by_ticket.into_values());
    }

    pub fn pop(&mut self) -> Option<Exchange> {
        self.pop_noting(|_| {})
    }

    /// `note` sees each exchange in the order of the decisions, so it sees a slow one before that
    /// has its response.
    pub fn pop_noting(&mut self, mut note: impl FnMut(&Exchange)) -> Option<Exchange> {
        while self.ready.is_empty() {
            let (&ticket, first) = self.in_line.by_ticket.first_key_value()?;
            if self.awaits(ticket, first) && self.in_line.weight <= BUDGET {
                return None;
            }
            self.advance(&mut note);
        }
        self.ready.pop_front()
    }

    fn awaits(&self, ticket: u64, exchange: &Exchange) -> bool {
        ticket > self.expired && exchange.response.is_none() && exchange.decision.is_forwarded()
    }

    fn decision(&mut self, time: Timestamp, decision: Box<Decision<'static>>, line: Vec<u8>) {
        self.tickets += 1;
        if decision.is_forwarded() {
            self.awaited.insert(decision.id, self.tickets);
        }
        self.in_line.put(self.tickets, Exchange { time, decision, line, response: None });
    }

    fn response(&mut self, response: Response<'static>) {
        let Some(ticket) = self.awaited.remove(&response.id) else { return };
        let response = Some(response);
        if let Some(exchange) = self.in_line.take(ticket) {
            self.in_line.put(ticket, Exchange { response, ..exchange });
        } else if let Some(exchange) = self.parked.take(ticket) {
            self.ready.push_back(Exchange { response, ..exchange });
        }
    }

    /// Takes the first exchange out of the line, if there is one.
    fn advance(&mut self, note: impl FnOnce(&Exchange)) -> bool {
        let Some((ticket, exchange)) = self.in_line.take_first() else { return false };
        note(&exchange);
        match self.awaits(ticket, &exchange) {
            true => self.parked.put(ticket, exchange),
            false => self.ready.push_back(exchange),
        }
        while self.parked.weight > BUDGET
            && let Some((_, oldest)) = self.parked.take_first()
        {
            self.awaited.remove(&oldest.decision.id);
            self.abandoned += 1;
            self.ready.push_back(oldest);
        }
        true
    }
}

impl Exchange {
    pub fn is_sent(&self) -> bool {
        self.decision.is_forwarded() && self.why_unsent().is_none()
    }

    /// Why a request whose allow is on record never left.
    pub fn why_unsent(&self) -> Option<&str> {
        self.response.as_ref()?.error.as_deref().filter(|error| error.starts_with(NOT_SENT))
    }

    /// Whether only report mode let the request, or its content, through.
    pub fn is_reported(&self) -> bool {
        !self.decision.enforced
            || self.response.as_ref().is_some_and(|it| it.reserved && !it.withheld)
    }

    pub fn is_withheld(&self) -> bool {
        self.response.as_ref().is_some_and(|response| response.withheld)
    }

    /// How a forwarded request ended, in a word: the site's status if it gave one.
    pub fn outcome(&self) -> Cow<'_, str> {
        match &self.response {
            _ if self.why_unsent().is_some() => "unsent".into(),
            Some(Response { status: Some(status), .. }) => status.to_string().into(),
            Some(Response { fault: Some(fault), .. }) => Cow::Borrowed(fault),
            Some(Response { error: Some(_), .. }) => "failed".into(),
            Some(_) => "closed".into(),
            None if self.decision.is_forwarded() => "unknown".into(),
            None => "".into(),
        }
    }

    /// The signal, rule or remark that best explains the outcome.
    pub fn ground(&self) -> &str {
        let Decision { reason, purposes, signals, rule, detail, .. } = &*self.decision;
        let reserved = self.response.as_ref().filter(|response| response.reserved);
        let signals = match reason {
            Reason::UsageReserved => &**signals,
            Reason::RobotsDisallowed => &[][..],
            _ => reserved.map_or(&[][..], |response| &response.signals),
        };
        let signal = usage::reserving(signals, purposes).map(|signal| &*signal.signal);
        let (rule, detail) = (rule.as_deref(), detail.as_deref());
        let ground = match reason {
            Reason::RobotsAllowed | Reason::RobotsDisallowed => rule.or(detail),
            _ => detail,
        };
        self.why_unsent().or(signal.or(ground)).unwrap_or_default()
    }

    /// Those known before the request, then those in the response.
    pub fn signals(&self) -> impl Iterator<Item = &Signal> {
        self.decision
            .signals
            .iter()
            .chain(self.response.iter().flat_map(|response| &*response.signals))
    }

    /// Roughly its bytes in memory.
    fn weight(&self) -> usize {
        let signal = |signal: &Signal| 128 + signal.signal.len();
        let response = self.response.as_ref().map_or(0, |response| {
            response.error.as_deref().map_or(0, str::len)
                + response.signals.iter().map(signal).sum::<usize>()
        });
        1024 + 2 * self.line.len() + 64 * self.decision.agents.len() + response
    }
}

impl Shelf {
    fn put(&mut self, ticket: u64, exchange: Exchange) {
        self.weight += exchange.weight();
        self.by_ticket.insert(ticket, exchange);
    }

    fn take(&mut self, ticket: u64) -> Option<Exchange> {
        self.by_ticket.remove(&ticket).inspect(|exchange| self.weight -= exchange.weight())
    }

    fn take_first(&mut self) -> Option<(u64, Exchange)> {
        self.by_ticket.pop_first().inspect(|(_, exchange)| self.weight -= exchange.weight())
    }
}
