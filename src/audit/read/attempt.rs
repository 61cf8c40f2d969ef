//! One try at sending a request, and whether the site's own log can have it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::audit::record::{Decision, NOT_SENT, Response};
use crate::digest::Sha256;
use crate::policy::named::named_enum;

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
/// What a retry's `cause` or a response's `error` says if the site refused the attempt unread. The
/// second is h2's own wording, which is all that older logs have in some places.
const UNPROCESSED: [&str; 2] =
    ["the site did not process the request", "refused stream before processing"];
/// What those two fields say if the connection closed before the attempt was written to it.
const UNWRITTEN: &str = "the request was never written";

/// An attempt that is on record, with the terms under which it was let through.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// The place of its record among all that were read, from 1.
    pub position: u64,
    pub time: Timestamp,
    /// The matched agent, if the site asked a delay of it.
    pub agent: Option<String>,
    pub crawl_delay: Option<Duration>,
    pub robots_sha256: Option<Sha256>,
    pub is_unpaced: bool,
    /// The gate did not know the site's rules, and so whether it asks for a delay.
    pub is_unjudged: bool,
    pub reach: Reach,
    /// The status with which the site said that the attempt came too fast.
    pub too_fast: Option<u16>,
}

named_enum! {
    /// How far an attempt got.
    pub enum Reach {
        /// The site got it, as far as the log can tell.
        Arrived = "arrived",
        /// The site refused its HTTP/2 stream, or went away before it.
        Unprocessed = "unprocessed",
        NoConnection = "no_connection",
        NeverLeft = "never_left",
    }
}

impl Attempt {
    pub(super) fn new(position: u64, time: Timestamp, decision: &Decision) -> Self {
        Self {
            position,
            time,
            agent: decision.crawl_delay.and(decision.matched_agent.as_deref()).map(Into::into),
            crawl_delay: decision.crawl_delay,
            robots_sha256: decision.robots_sha256,
            is_unpaced: decision.unpaced,
            is_unjudged: decision.is_unjudged(),
            reach: Reach::Arrived,
            too_fast: None,
        }
    }

    /// Takes the terms of a verdict that has come after the attempt left.
    pub(super) fn judge(&mut self, decision: &Decision) {
        let (reach, too_fast) = (self.reach, self.too_fast);
        *self = Self { reach, too_fast, ..Self::new(self.position, self.time, decision) };
    }

    pub fn has_arrived(&self) -> bool {
        self.reach == Reach::Arrived
    }
}

impl Reach {
    /// How far the attempt got whose failure a retry's `cause` or a response's `error` describes.
    pub fn of_failure(text: &str) -> Self {
        if text.starts_with(NOT_SENT) || text.contains(UNWRITTEN) {
            Self::NeverLeft
        } else if UNPROCESSED.iter().any(|words| text.contains(words)) {
            Self::Unprocessed
        } else {
            Self::Arrived
        }
    }

    /// How far the last attempt of a request got.
    pub fn of_response(response: &Response) -> Self {
        let fault = response.fault.as_deref().filter(|_| response.status.is_none());
        match fault.is_some_and(|fault| CONNECT_FAULTS.contains(&fault)) {
            true => Self::NoConnection,
            false => response.error.as_deref().map_or(Self::Arrived, Self::of_failure),
        }
    }
}
