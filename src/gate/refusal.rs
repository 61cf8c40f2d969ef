//! Turns the errors of the modules below the gate into refusals, and puts the pacer's into words.

use std::fmt::Display;
use std::time::Duration;

use bytesize::ByteSize;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};

use crate::audit::{self, Id};
use crate::pacing::{BackoffCause, LongWait, PacingError, Stop};
use crate::policy::client::RefusalBody;
use crate::policy::pacing::WaitCause;
use crate::policy::verdict::{Reason, Refusal};
use crate::robots_cache;
use crate::target::{Target, TargetError};
use crate::upstream::{DestinationDenied, ErrorKind, UpstreamError};

/// A refusal that has been recorded, with what else the client is told.
pub struct Refused {
    pub id: Id,
    pub refusal: Refusal,
    pub url: Option<Target>,
    /// `None` if no named group of robots.txt was obeyed.
    pub matched_agent: Option<String>,
    /// The rule and its line, if a rule is what refused the request.
    pub rule: Option<(String, u32)>,
    pub body: RefusalBody,
}

impl From<TargetError> for Refusal {
    fn from(error: TargetError) -> Self {
        Self::bad_request(error.to_string())
    }
}

impl From<DestinationDenied> for Refusal {
    fn from(denied: DestinationDenied) -> Self {
        Self {
            setting: denied.setting(),
            ..Self::new(Reason::DestinationDenied, denied.to_string())
        }
    }
}

impl From<&UpstreamError> for Refusal {
    fn from(error: &UpstreamError) -> Self {
        bad_gateway(error.kind, &error.cause)
    }
}

impl From<audit::Error> for Refusal {
    fn from(error: audit::Error) -> Self {
        audit_unavailable(error)
    }
}

impl From<robots_cache::Error> for Refusal {
    fn from(error: robots_cache::Error) -> Self {
        match error {
            robots_cache::Error::NoPermit => Self::limit_reached("limits.robots_fetches"),
            robots_cache::Error::Internal(why) => Self::new(Reason::Overloaded, why),
            robots_cache::Error::Blocked(block) => Self::from(&block),
            robots_cache::Error::Store(why) => audit_unavailable(why),
            robots_cache::Error::Fleet(outage) => fleet_unavailable(outage.0),
        }
    }
}

impl From<PacingError> for Refusal {
    fn from(error: PacingError) -> Self {
        match error {
            PacingError::TooLong(wait) => {
                rate_limited("the wait would be too long", &wait).governed_by("pacing.max_wait")
            }
            PacingError::HostFull(wait) => {
                rate_limited("too many requests are waiting for this site", &wait)
                    .governed_by("limits.queued_per_host")
            }
            PacingError::GateFull => Self::limit_reached("limits.queued"),
            PacingError::FetchesFull => Self::limit_reached("limits.robots_fetches"),
            PacingError::Stopped(stop) => Self::from(&stop),
            PacingError::StoreUnreadable => Self::new(
                Reason::Overloaded,
                "the gate does not know the site's pace, because it cannot read its store or \
                 cannot write to its state directory",
            ),
            PacingError::Closed => {
                Self::new(Reason::Overloaded, "the gate is stopping").closing_connection()
            }
            PacingError::Fleet(outage) => fleet_unavailable(outage.0),
        }
    }
}

impl From<&Stop> for Refusal {
    fn from(stop: &Stop) -> Self {
        let refusal = match *stop {
            Stop::RequestsSpent { .. } | Stop::BytesSpent { .. } => {
                let why = format!("the site's budget of {} is spent", amount_spent(stop));
                let is_bytes = matches!(stop, Stop::BytesSpent { .. });
                let setting = if is_bytes { "max_bytes" } else { "max_requests" };
                Self::new(Reason::BudgetSpent, why).governed_by(setting)
            }
            Stop::ShareSpent(ref spent) => {
                let amount = amount_spent(spent);
                let why = format!("this client's share of the site's budget, {amount}, is spent");
                Self::new(Reason::BudgetSpent, why).governed_by("budget_share in a [[client]]")
            }
            Stop::SiteRefusing { refusals, retry_after } => {
                let how_often = if refusals == 1 {
                    "once".into()
                } else {
                    format!("{refusals} times in a row")
                };
                let why = format!(
                    "the site has turned this crawler away {how_often}, so the gate keeps the \
                     crawler from the site until {}",
                    end_of(retry_after)
                );
                Self::new(Reason::SiteRefusing, why).governed_by("max_refusals")
            }
        };
        refusal.retry_after(stop.retry_after())
    }
}

/// The budget or quota that has been spent, as in `100 requests in 24h`.
pub fn amount_spent(stop: &Stop) -> String {
    let (amount, period) = match *stop {
        Stop::RequestsSpent { max: 1, period, .. } => ("1 request".into(), period),
        Stop::RequestsSpent { max, period, .. } => (format!("{max} requests"), period),
        Stop::BytesSpent { max, period, .. } => (ByteSize(max).to_string(), period),
        Stop::ShareSpent(ref spent) => return amount_spent(spent),
        Stop::SiteRefusing { refusals, .. } => return format!("{refusals} refusals"),
    };
    format!("{amount} in {:#}", SignedDuration::try_from(period).unwrap_or(SignedDuration::MAX))
}

pub fn bad_gateway(kind: ErrorKind, cause: &str) -> Refusal {
    let is_final = matches!(kind, ErrorKind::TlsUnsupported | ErrorKind::Malformed);
    let why = [cause, if is_final { "; asking again will not help" } else { "" }].concat();
    let status =
        if kind.is_timeout() { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY };
    Refusal { status, proxy_error: kind.as_str(), ..Refusal::new(Reason::UpstreamFailed, why) }
}

pub fn audit_unavailable(why: impl Display) -> Refusal {
    Refusal::new(
        Reason::AuditUnavailable,
        format!("the gate sends no request that it cannot record: {why}"),
    )
    .governed_by("audit.path or state_dir")
}

/// Refuses a request that only the page cache may answer, and of a kind that it stores.
pub fn not_cached(is_offline: bool) -> Refusal {
    let request = "this URL with this User-Agent and these cookies";
    match is_offline {
        true => offline(&format!("no page is stored for {request}")),
        false => {
            let why = format!(
                "the request says only-if-cached, and no fresh page is stored for {request}"
            );
            Refusal::new(Reason::NotCached, why)
        }
    }
}

pub fn offline(problem: &str) -> Refusal {
    Refusal::new(Reason::NotCached, format!("the gate is offline, and {problem}"))
        .governed_by("page_cache.mode or --offline")
}

fn fleet_unavailable(why: impl Display) -> Refusal {
    Refusal::new(Reason::FleetUnavailable, format!("the fleet's server is unavailable: {why}"))
        .governed_by("fleet.on_outage")
}

/// Names the cause of the wait as `waited_for` does, and tells of any back-off. The URL that
/// started the back-off is left out, since it may be another caller's.
fn rate_limited(problem: &str, LongWait { wait, cause, backoff }: &LongWait) -> Refusal {
    let mut why =
        format!("{problem}; this request would wait for {} ({})", awaited(*cause), cause.as_str());
    if let Some((left, cause)) = backoff {
        let since = match cause.as_deref().map(|cause| cause.status) {
            Some(Some(status)) => format!(", since a request was answered {status}"),
            Some(None) => ", since a request got no answer".into(),
            None => String::new(),
        };
        why = format!("{why}; {}{since}", backing_off(*left, None));
    }
    Refusal::new(Reason::RateLimited, why).retry_after(*wait)
}

pub fn awaited(cause: WaitCause) -> &'static str {
    match cause {
        WaitCause::PageCache => "another request's fetch of the same page",
        WaitCause::Connect => "a connection to the site",
        WaitCause::Robots => "the site's robots.txt",
        WaitCause::Rate => "the client's own rate limit",
        WaitCause::Concurrency => "earlier requests to the site to finish",
        WaitCause::Latency => "the longer gap that a slow site gets",
        WaitCause::Learned => "the gap that the gate has learned from answers of \"too fast\"",
        WaitCause::Delay => "the gap between requests",
        WaitCause::CrawlDelay => "the site's Crawl-delay",
        WaitCause::Bandwidth => "the bandwidth limit",
        WaitCause::Backoff => "the end of a back-off",
    }
}

/// Describes a back-off. Pass a `cause` only for the operator, since it names a URL.
pub fn backing_off(left: Duration, cause: Option<&BackoffCause>) -> String {
    let since = match cause {
        Some(BackoffCause { status: Some(status), url, .. }) => {
            format!(", since the site answered {status} for {url}")
        }
        Some(BackoffCause { status: None, url, .. }) => format!(", since {url} got no answer"),
        None => String::new(),
    };
    format!("the gate is backing off until {}{since}", end_of(left))
}

/// The time that is `left` from now, rounded up to the second.
fn end_of(left: Duration) -> String {
    let end = Timestamp::now().checked_add(left + Duration::from_millis(999));
    format!("{:.0}", end.unwrap_or(Timestamp::MAX))
}
