//! A request as the log has it: its decision, its retries and its response.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::audit::record::{Decision, NOT_SENT, Reason, Response};
use crate::policy::named::named_enum;
use crate::policy::usage::{self, Notice, Signal};

/// The values of a response's `fault` that mean that no connection was made.
const CONNECT_FAULTS: [&str; 9] = [
    "dns_error",
    "dns_timeout",
    "connection_refused",
    "connection_timeout",
    "destination_ip_unroutable",
    "destination_unavailable",
    "proxy_loop_detected",
    "tls_certificate_error",
    "tls_protocol_error",
];

/// A request from its decision to its end.
pub struct LoggedRequest {
    /// The index of its log, among the logs that are read together.
    pub log: usize,
    pub time: Timestamp,
    pub decision: Box<Decision<'static>>,
    /// The decision as it was logged.
    pub line: Vec<u8>,
    /// The further attempts that were made.
    pub retries: Vec<SentRetry>,
    pub response: Option<Response<'static>>,
}

#[derive(Serialize)]
pub struct SentRetry {
    #[serde(serialize_with = "in_microseconds")]
    pub time: Timestamp,
    pub attempt: u32,
    pub cause: String,
    /// The retry's key in the queue of the `Join`.
    #[serde(skip)]
    pub position: u64,
}

named_enum! {
    /// What became of a request. Every request has exactly one disposition.
    pub enum Disposition {
        /// Only these requests are in the site's own log.
        Sent = "sent",
        Refused = "refused",
        /// The client hung up before the decision.
        HungUp = "hung_up",
        /// A crawler asked for robots.txt, and the gate answered.
        FromCache = "from_cache",
        /// Let through, but no connection to the site could be made.
        ConnectFailed = "connect_failed",
        /// On record as let through, but stopped before it left.
        Unsent = "unsent",
    }
}

impl LoggedRequest {
    pub fn disposition(&self) -> Disposition {
        match &self.decision {
            decision if decision.reason == Reason::ClientGone => Disposition::HungUp,
            decision if decision.is_refused() => Disposition::Refused,
            decision if !decision.is_forwarded() => Disposition::FromCache,
            _ if self.why_unsent().is_some() => Disposition::Unsent,
            _ if self.retries.is_empty() && self.last_connect_failed() => {
                Disposition::ConnectFailed
            }
            _ => Disposition::Sent,
        }
    }

    pub fn is_sent(&self) -> bool {
        self.disposition() == Disposition::Sent
    }

    /// Whether the gate sent the request, or tried to connect for it.
    pub fn is_attempted(&self) -> bool {
        matches!(self.disposition(), Disposition::Sent | Disposition::ConnectFailed)
    }

    /// Whether the last attempt got no connection to the site.
    pub fn last_connect_failed(&self) -> bool {
        let fault = self.response.as_ref().and_then(|response| response.fault.as_deref());
        self.status().is_none() && fault.is_some_and(|fault| CONNECT_FAULTS.contains(&fault))
    }

    /// How many retries got a connection.
    pub fn retries_sent(&self) -> u64 {
        (self.retries.len() as u64).saturating_sub(self.last_connect_failed().into())
    }

    /// The site's status, if it answered.
    pub fn status(&self) -> Option<u16> {
        self.response.as_ref()?.status
    }

    /// The body bytes that the client got.
    pub fn bytes(&self) -> u64 {
        self.response.as_ref().map_or(0, |response| response.bytes)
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

    /// The notices of robots.txt, and then those of the response.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.decision.notices.iter().chain(self.response.iter().flat_map(|it| &*it.notices))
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
        let Decision { reason, signals, rule, detail, .. } = &*self.decision;
        let reserved = self.response.as_ref().filter(|response| response.reserved);
        let signals = match reason {
            Reason::UsageReserved => &**signals,
            Reason::RobotsDisallowed => &[][..],
            _ => reserved.map_or(&[][..], |response| &response.signals),
        };
        let signal =
            usage::reserving(signals, self.decision.intent()).map(|signal| &*signal.signal);
        let (rule, detail) = (rule.as_deref(), detail.as_deref());
        let explanation = match reason {
            Reason::RobotsAllowed | Reason::RobotsDisallowed => rule.or(detail),
            _ => detail,
        };
        self.why_unsent().or(signal.or(explanation)).unwrap_or_default()
    }

    /// The signals that were known before the request, and then those in the response.
    pub fn signals(&self) -> impl Iterator<Item = &Signal> {
        self.decision
            .signals
            .iter()
            .chain(self.response.iter().flat_map(|response| &*response.signals))
    }
}

fn in_microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
