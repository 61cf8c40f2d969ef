//! Refusals, and the one place that gives each its status, reason and message.

use std::borrow::Cow;
use std::time::Duration;

use http::StatusCode;

use super::wait_message;
use crate::audit::{self, Id, Reason};
use crate::pacing::{LongWait, PacingError, Stop};
use crate::policy::entry::Failure;
use crate::policy::evaluate::Denial;
use crate::policy::site::Block;
use crate::policy::usage::Signal;
use crate::robots_cache;
use crate::target::{Target, TargetError};
use crate::upstream::{DestinationDenied, ErrorKind, UpstreamError};

/// For the gate's own errors, whose end it cannot foresee.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Refusal {
    RobotsDisallowed,
    RobotsUnreachable {
        failure: Option<Failure>,
        retry_after: Duration,
    },
    UsageReserved(Signal),
    SiteBlocked(Block),
    ClientDenied,
    AuthRequired,
    DestinationDenied(DestinationDenied),
    WaitTooLong(LongWait),
    HostQueueFull(LongWait),
    Stopped(Stop),
    HostMismatch,
    BadRequest(String),
    UpstreamFailed(UpstreamError),
    /// With the setting that was reached.
    LimitReached(&'static str),
    TooManyConnections(&'static str),
    /// A page could not be scanned for opt-outs in time, and must not pass unread.
    NoRoomToScan,
    Stopping,
    NoLongerTunnel,
    Internal(String),
    AuditUnavailable(String),
    FleetUnavailable(String),
    ClientGone,
}

/// A refusal that has been recorded, with what else the client is told.
pub struct Refused {
    pub id: Id,
    pub refusal: Refusal,
    pub url: Option<Target>,
    pub matched_agent: Option<String>,
    pub rule: Option<(String, u32)>,
}

pub struct Description {
    pub reason: Reason,
    pub status: StatusCode,
    /// The error type of RFC 9209.
    pub proxy_error: &'static str,
    pub retry_after: Option<Duration>,
    pub why: Cow<'static, str>,
    /// The setting that governs it, where one does.
    pub setting: Option<&'static str>,
}

impl Refusal {
    /// `failure` and `retry_after` matter only where robots.txt is unreachable.
    pub(super) fn of(denial: Denial, failure: Option<Failure>, retry_after: Duration) -> Self {
        match denial {
            Denial::SiteBlocked(block) => Self::SiteBlocked(block),
            Denial::NoLongerTunnel => Self::NoLongerTunnel,
            Denial::RobotsDisallowed => Self::RobotsDisallowed,
            Denial::RobotsUnreachable => Self::RobotsUnreachable { failure, retry_after },
            Denial::UsageReserved(signal) => Self::UsageReserved(signal),
        }
    }

    pub fn describe(&self) -> Description {
        match self {
            Self::RobotsDisallowed => denied(Reason::RobotsDisallowed)
                .because("the site's robots.txt disallows it")
                .governed_by("agents; exempt in a [[site]]"),
            Self::RobotsUnreachable { failure, retry_after } => {
                let cause = failure.as_ref().map_or("no answer", |failure| &failure.cause);
                let permanent = failure.as_ref().and_then(|failure| failure.permanent.as_deref());
                let why = format!("the site's robots.txt cannot be fetched: {cause}");
                match ErrorKind::PERMANENT.into_iter().find(|kind| Some(kind.as_str()) == permanent)
                {
                    Some(kind) => bad_gateway(kind, why),
                    None => unavailable(Reason::RobotsUnreachable, "destination_unavailable")
                        .retry_after(*retry_after)
                        .because(why),
                }
                .governed_by("robots.on_unreachable")
            }
            Self::UsageReserved(Signal { signal, source, content_use, .. }) => {
                denied(Reason::UsageReserved)
                    .because(format!("the site reserves this use: {signal} ({source})"))
                    .governed_by(content_use.map_or("purposes", |_| "purposes; content_use"))
            }
            Self::SiteBlocked(block) => blocked(block),
            Self::ClientDenied => denied(Reason::ClientDenied)
                .because("no client may use the gate from this address")
                .governed_by("networks in a [[client]]"),
            Self::AuthRequired => Description {
                status: StatusCode::PROXY_AUTHENTICATION_REQUIRED,
                ..denied(Reason::AuthRequired)
            }
            .because("proxy credentials are missing or wrong; the user is the client's name")
            .governed_by("name and password in a [[client]]"),
            Self::DestinationDenied(why) => Description {
                proxy_error: "destination_ip_prohibited",
                setting: why.setting(),
                ..denied(Reason::DestinationDenied)
            }
            .because(why.to_string()),
            Self::WaitTooLong(wait) => too_many(Reason::RateLimited, wait.wait)
                .because(format!("the wait would be too long: {}", wait_message::long_wait(wait)))
                .governed_by("pacing.max_wait"),
            Self::HostQueueFull(wait) => too_many(Reason::RateLimited, wait.wait)
                .because(format!(
                    "too many requests are waiting for this site: {}",
                    wait_message::long_wait(wait)
                ))
                .governed_by("limits.queued_per_host"),
            &Self::Stopped(Stop::RequestsSpent { max, period, retry_after }) => {
                too_many(Reason::BudgetSpent, retry_after)
                    .because(wait_message::requests_spent(max, period))
                    .governed_by("max_requests")
            }
            &Self::Stopped(Stop::BytesSpent { max, period, retry_after }) => {
                too_many(Reason::BudgetSpent, retry_after)
                    .because(wait_message::bytes_spent(max, period))
                    .governed_by("max_bytes")
            }
            &Self::Stopped(Stop::SiteRefusing { refusals, retry_after }) => {
                unavailable(Reason::SiteRefusing, "destination_unavailable")
                    .retry_after(retry_after)
                    .because(wait_message::site_refusing(refusals, retry_after))
                    .governed_by("max_refusals")
            }
            Self::HostMismatch => {
                request_error(Reason::HostMismatch, StatusCode::MISDIRECTED_REQUEST)
                    .because("the request names another host or port than its connection leads to")
            }
            Self::BadRequest(why) => {
                request_error(Reason::BadRequest, StatusCode::BAD_REQUEST).because(why.clone())
            }
            Self::UpstreamFailed(error) => bad_gateway(error.kind, error.cause.clone()),
            Self::LimitReached(setting) | Self::TooManyConnections(setting) => {
                internal(Reason::Overloaded)
                    .because(format!("the gate has reached {setting}"))
                    .governed_by(setting)
            }
            Self::NoRoomToScan => internal(Reason::Overloaded)
                .because("too many large or slow pages are being scanned for opt-outs")
                .governed_by("page_signals"),
            Self::Stopping => internal(Reason::Overloaded).because("the gate is stopping"),
            Self::NoLongerTunnel => internal(Reason::Overloaded)
                .because("the site stopped being a tunnel while this waited; connect again")
                .governed_by("tunnel in a [[site]]"),
            Self::Internal(why) => internal(Reason::Overloaded).because(why.clone()),
            Self::AuditUnavailable(why) => internal(Reason::AuditUnavailable)
                .because(format!("the request cannot be put on record: {why}"))
                .governed_by("audit.path; state_dir"),
            Self::FleetUnavailable(why) => internal(Reason::FleetUnavailable)
                .because(format!("the fleet's server is unavailable: {why}"))
                .governed_by("fleet.on_outage"),
            Self::ClientGone => request_error(Reason::ClientGone, StatusCode::BAD_REQUEST)
                .because("the client hung up while it waited"),
        }
    }

    /// Whether the connection should end with the response: it is over a limit, or its framing
    /// cannot be trusted.
    pub fn closes_connection(&self) -> bool {
        matches!(self, Self::BadRequest(_) | Self::TooManyConnections(_) | Self::Stopping)
    }
}

impl Refused {
    /// The matched agent as people are shown it.
    pub fn agent(&self) -> &str {
        self.matched_agent.as_deref().unwrap_or("*")
    }
}

impl Description {
    fn new(reason: Reason, status: StatusCode, proxy_error: &'static str) -> Self {
        Self { reason, status, proxy_error, retry_after: None, why: "".into(), setting: None }
    }

    fn because(self, why: impl Into<Cow<'static, str>>) -> Self {
        Self { why: why.into(), ..self }
    }

    fn governed_by(self, setting: &'static str) -> Self {
        Self { setting: Some(setting), ..self }
    }

    fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }
}

fn denied(reason: Reason) -> Description {
    Description::new(reason, StatusCode::FORBIDDEN, "http_request_denied")
}

fn blocked(block: &Block) -> Description {
    const WHY: &str = "the operator has blocked this site";
    let (reason, setting) = match block {
        Block::Setting(reason) => (reason.as_ref(), "block in a [[site]]"),
        Block::Override(reason) => (Some(reason), "an override; see `crawlgate site list`"),
    };
    let why = reason.map_or(Cow::from(WHY), |reason| format!("{WHY}: {reason}").into());
    denied(Reason::SiteBlocked).because(why).governed_by(setting)
}

fn request_error(reason: Reason, status: StatusCode) -> Description {
    Description::new(reason, status, "http_request_error")
}

fn too_many(reason: Reason, wait: Duration) -> Description {
    request_error(reason, StatusCode::TOO_MANY_REQUESTS).retry_after(wait)
}

fn unavailable(reason: Reason, proxy_error: &'static str) -> Description {
    Description::new(reason, StatusCode::SERVICE_UNAVAILABLE, proxy_error)
}

fn internal(reason: Reason) -> Description {
    unavailable(reason, "proxy_internal_error").retry_after(DEFAULT_RETRY_AFTER)
}

fn bad_gateway(kind: ErrorKind, mut why: String) -> Description {
    if matches!(kind, ErrorKind::TlsUnsupported | ErrorKind::Malformed) {
        why.push_str("; asking again will not help");
    }
    let status =
        if kind.is_timeout() { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY };
    Description::new(Reason::UpstreamFailed, status, kind.as_str()).because(why)
}

impl From<DestinationDenied> for Refusal {
    fn from(denied: DestinationDenied) -> Self {
        Self::DestinationDenied(denied)
    }
}

impl From<audit::Error> for Refusal {
    fn from(error: audit::Error) -> Self {
        Self::AuditUnavailable(error.to_string())
    }
}

impl From<TargetError> for Refusal {
    fn from(error: TargetError) -> Self {
        Self::BadRequest(error.to_string())
    }
}

impl From<robots_cache::Error> for Refusal {
    fn from(error: robots_cache::Error) -> Self {
        match error {
            robots_cache::Error::NoPermit => Self::LimitReached("limits.robots_fetches"),
            robots_cache::Error::Internal(why) => Self::Internal(why),
            robots_cache::Error::Blocked(block) => Self::SiteBlocked(block),
            robots_cache::Error::Store(why) => Self::AuditUnavailable(why),
            robots_cache::Error::Fleet(outage) => Self::FleetUnavailable(outage.0),
        }
    }
}

impl From<PacingError> for Refusal {
    fn from(error: PacingError) -> Self {
        match error {
            PacingError::TooLong(wait) => Self::WaitTooLong(wait),
            PacingError::HostFull(wait) => Self::HostQueueFull(wait),
            PacingError::GateFull => Self::LimitReached("limits.queued"),
            PacingError::FetchesFull => Self::LimitReached("limits.robots_fetches"),
            PacingError::Stopped(stop) => Self::Stopped(stop),
            PacingError::StoreUnreadable => Self::Internal(
                "the site's pace is unknown, because the store cannot be read".into(),
            ),
            PacingError::Closed => Self::Stopping,
            PacingError::Fleet(outage) => Self::FleetUnavailable(outage.0),
        }
    }
}
