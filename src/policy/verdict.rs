//! The two forms of a verdict: the [`Outcome`] that the audit log records, and the [`Refusal`] that
//! a client is given. Both name a [`Reason`].

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use http::StatusCode;

use super::named::named_enum;

/// The Retry-After of the gate's own errors, whose end it cannot foresee.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(5);

/// A verdict as the audit log records it.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    /// False if a dry run forwards the request although it is denied, or has no verdict yet.
    pub enforced: bool,
    pub detail: Option<Cow<'static, str>>,
}

/// Why a request gets an error from the gate in place of the site's response.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{why}")]
pub struct Refusal {
    pub reason: Reason,
    pub why: Cow<'static, str>,
    pub status: StatusCode,
    /// The error type of RFC 9209.
    pub proxy_error: &'static str,
    pub retry_after: Option<Duration>,
    /// The setting that governs the refusal, where one does.
    pub setting: Option<&'static str>,
    /// The client's connection ends with the response, because it is over a limit or its framing
    /// cannot be trusted.
    pub closes_connection: bool,
}

named_enum! {
    pub enum Verdict {
        Allow = "allow",
        Deny = "deny",
        /// Goes with [`Reason::Unjudged`] and [`Reason::Undecided`].
        None = "none",
    }
}

named_enum! {
    pub enum Reason {
        RobotsAllowed = "robots_allowed",
        RobotsMissing = "robots_missing",
        RobotsTxt = "robots_txt",
        SiteExempt = "site_exempt",
        Tunnel = "tunnel",
        Passthrough = "passthrough",
        RobotsUnreachable = "robots_unreachable",
        RobotsDisallowed = "robots_disallowed",
        SiteBlocked = "site_blocked",
        OutOfScope = "out_of_scope",
        UsageReserved = "usage_reserved",
        ClientDenied = "client_denied",
        DestinationDenied = "destination_denied",
        RateLimited = "rate_limited",
        BudgetSpent = "budget_spent",
        QuotaSpent = "quota_spent",
        SiteRefusing = "site_refusing",
        NotCached = "not_cached",
        AuthRequired = "auth_required",
        HostMismatch = "host_mismatch",
        BadRequest = "bad_request",
        UpstreamFailed = "upstream_failed",
        Overloaded = "overloaded",
        AuditUnavailable = "audit_unavailable",
        FleetUnavailable = "fleet_unavailable",
        ClientGone = "client_gone",
        /// An observed request has left without the site's files.
        Unjudged = "unjudged",
        /// No gate logs this. The readers give it to a request that was held when its gate ended.
        Undecided = "undecided",
    }
}

impl Outcome {
    /// The outcome of a crawler's own request for robots.txt, which the cache answers.
    pub const ROBOTS_TXT: Self =
        Self { verdict: Verdict::Allow, reason: Reason::RobotsTxt, enforced: true, detail: None };

    pub fn allowed(reason: Reason, detail: Option<&str>) -> Self {
        let detail = detail.map(|detail| detail.to_owned().into());
        Self { verdict: Verdict::Allow, reason, enforced: true, detail }
    }

    pub fn refused(refusal: &Refusal) -> Self {
        // A disallowed request needs no detail, because its record has the rule.
        let detail = (refusal.reason != Reason::RobotsDisallowed).then(|| refusal.why.clone());
        Self { verdict: Verdict::Deny, reason: refusal.reason, enforced: true, detail }
    }

    pub fn unjudged(why: impl Into<Cow<'static, str>>) -> Self {
        let detail = Some(why.into());
        Self { verdict: Verdict::None, reason: Reason::Unjudged, enforced: false, detail }
    }

    pub fn is_forwarded(&self) -> bool {
        self.verdict.forwards(self.reason, self.enforced)
    }
}

/// The verdict, its reason and any detail, as in `allow, site_exempt (our own site)`.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.enforced { "" } else { " in a dry run" };
        write!(f, "{}{mode}, {}", self.verdict.as_str(), self.reason.as_str())?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

impl Refusal {
    /// A refusal with the status and the error type that go with `reason`.
    pub fn new(reason: Reason, why: impl Into<Cow<'static, str>>) -> Self {
        use Reason::*;
        let (status, proxy_error) = match reason {
            RobotsDisallowed | UsageReserved | SiteBlocked | OutOfScope | ClientDenied => {
                (StatusCode::FORBIDDEN, "http_request_denied")
            }
            AuthRequired => (StatusCode::PROXY_AUTHENTICATION_REQUIRED, "http_request_denied"),
            DestinationDenied => (StatusCode::FORBIDDEN, "destination_ip_prohibited"),
            RateLimited | BudgetSpent | QuotaSpent => {
                (StatusCode::TOO_MANY_REQUESTS, "http_request_error")
            }
            HostMismatch => (StatusCode::MISDIRECTED_REQUEST, "http_request_error"),
            BadRequest | ClientGone => (StatusCode::BAD_REQUEST, "http_request_error"),
            UpstreamFailed => (StatusCode::BAD_GATEWAY, "destination_unavailable"),
            NotCached => (StatusCode::GATEWAY_TIMEOUT, "destination_unavailable"),
            RobotsUnreachable | SiteRefusing => {
                (StatusCode::SERVICE_UNAVAILABLE, "destination_unavailable")
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_error"),
        };
        Self {
            reason,
            why: why.into(),
            status,
            proxy_error,
            retry_after: (status == StatusCode::SERVICE_UNAVAILABLE).then_some(DEFAULT_RETRY_AFTER),
            setting: None,
            closes_connection: reason == BadRequest,
        }
    }

    pub fn bad_request(why: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Reason::BadRequest, why)
    }

    pub fn url_too_long() -> Self {
        Self::bad_request("the URL is longer than limits.url_size")
    }

    pub fn limit_reached(setting: &'static str) -> Self {
        Self::new(
            Reason::Overloaded,
            format!("the gate has reached {setting}; try again later, or raise that limit"),
        )
        .governed_by(setting)
    }

    pub fn governed_by(self, setting: &'static str) -> Self {
        Self { setting: Some(setting), ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub fn closing_connection(self) -> Self {
        Self { closes_connection: true, ..self }
    }
}

impl Verdict {
    /// Whether a request with this verdict goes to its site. A crawler's own robots.txt comes from
    /// the cache.
    pub fn forwards(self, reason: Reason, enforced: bool) -> bool {
        (self == Self::Allow || !enforced) && reason != Reason::RobotsTxt
    }
}

impl Reason {
    /// Whether the operator has set the request's host apart from the checks.
    pub fn is_exemption(self) -> bool {
        matches!(self, Self::SiteExempt | Self::Tunnel | Self::Passthrough)
    }

    /// Whether a request that was refused for this reason may well pass later. A spent budget or
    /// quota does not count as temporary, since it is the operator's own limit.
    pub fn is_temporary(self) -> bool {
        matches!(
            self,
            Self::RateLimited
                | Self::SiteRefusing
                | Self::RobotsUnreachable
                | Self::Overloaded
                | Self::AuditUnavailable
                | Self::FleetUnavailable
                | Self::ClientGone
        )
    }

    /// Whether a refusal for this reason rules the URL out.
    pub fn is_permanent(self) -> bool {
        matches!(
            self,
            Self::RobotsDisallowed
                | Self::UsageReserved
                | Self::SiteBlocked
                | Self::OutOfScope
                | Self::DestinationDenied
        )
    }
}
