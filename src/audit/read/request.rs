//! A request as the log has it: its decision, its retries and its response.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::audit::record::{Decision, NOT_SENT, Reason, Response};
use crate::policy::usage::{self, Signal};

/// A request from its decision to its end.
pub struct LoggedRequest {
    pub time: Timestamp,
    pub decision: Box<Decision<'static>>,
    /// The decision as it was logged.
    pub line: Vec<u8>,
    /// The further attempts that were sent.
    pub retries: Vec<SentRetry>,
    pub response: Option<Response<'static>>,
}

#[derive(Serialize)]
pub struct SentRetry {
    #[serde(serialize_with = "in_microseconds")]
    pub time: Timestamp,
    pub attempt: u32,
    pub cause: String,
    /// Its key in the queue of the `Join`.
    #[serde(skip)]
    pub(super) position: u64,
}

impl LoggedRequest {
    pub fn is_sent(&self) -> bool {
        self.decision.is_forwarded() && self.why_unsent().is_none()
    }

    /// Why a request whose allow is on record never left.
    pub fn why_unsent(&self) -> Option<&str> {
        let error = self.response.as_ref()?.error.as_deref()?;
        (error.starts_with(NOT_SENT) && self.retries.is_empty()).then_some(error)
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
    pub fn status_text(&self) -> Cow<'_, str> {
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

    /// The signal, rule or detail that best explains the outcome.
    pub fn explanation(&self) -> &str {
        let Decision { reason, purposes, signals, rule, detail, .. } = &*self.decision;
        let reserved = self.response.as_ref().filter(|response| response.reserved);
        let signals = match reason {
            Reason::UsageReserved => &**signals,
            Reason::RobotsDisallowed => &[][..],
            _ => reserved.map_or(&[][..], |response| &response.signals),
        };
        let signal = usage::reserving(signals, purposes).map(|signal| &*signal.signal);
        let (rule, detail) = (rule.as_deref(), detail.as_deref());
        let explanation = match reason {
            Reason::RobotsAllowed | Reason::RobotsDisallowed => rule.or(detail),
            _ => detail,
        };
        self.why_unsent().or(signal.or(explanation)).unwrap_or_default()
    }

    /// Those known before the request, then those in the response.
    pub fn signals(&self) -> impl Iterator<Item = &Signal> {
        self.decision
            .signals
            .iter()
            .chain(self.response.iter().flat_map(|response| &*response.signals))
    }

    /// Roughly its bytes in memory.
    pub(super) fn weight(&self) -> usize {
        let signal = |signal: &Signal| 128 + signal.signal.len();
        let response = self.response.as_ref().map_or(0, |response| {
            response.error.as_deref().map_or(0, str::len)
                + response.signals.iter().map(signal).sum::<usize>()
        });
        let retries: usize = self.retries.iter().map(|retry| 128 + retry.cause.len()).sum();
        1024 + 2 * self.line.len() + 64 * self.decision.agents.len() + retries + response
    }
}

fn in_microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
