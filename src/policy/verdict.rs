//! Verdicts and their reasons, as the audit log and refusals name them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    RobotsAllowed,
    RobotsMissing,
    RobotsTxt,
    SiteExempt,
    Tunnel,
    RobotsUnreachable,
    RobotsDisallowed,
    SiteBlocked,
    UsageReserved,
    ClientDenied,
    DestinationDenied,
    RateLimited,
    BudgetSpent,
    SiteRefusing,
    AuthRequired,
    HostMismatch,
    BadRequest,
    UpstreamFailed,
    Overloaded,
    AuditUnavailable,
    FleetUnavailable,
    ClientGone,
}

impl Verdict {
    /// Whether a request with this verdict goes to its site. A crawler's own robots.txt comes from
    /// the cache.
    pub fn forwards(self, reason: Reason, enforced: bool) -> bool {
        (self == Self::Allow || !enforced) && reason != Reason::RobotsTxt
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

impl Reason {
    /// Whether a request that was refused for this may well pass later. A spent budget is not
    /// counted, since it is the operator's own limit.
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

    /// Whether a refusal for this rules the URL out.
    pub fn is_permanent(self) -> bool {
        matches!(
            self,
            Self::RobotsDisallowed
                | Self::UsageReserved
                | Self::SiteBlocked
                | Self::DestinationDenied
        )
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::RobotsAllowed => "robots_allowed",
            Self::RobotsMissing => "robots_missing",
            Self::RobotsTxt => "robots_txt",
            Self::SiteExempt => "site_exempt",
            Self::Tunnel => "tunnel",
            Self::RobotsUnreachable => "robots_unreachable",
            Self::RobotsDisallowed => "robots_disallowed",
            Self::SiteBlocked => "site_blocked",
            Self::UsageReserved => "usage_reserved",
            Self::ClientDenied => "client_denied",
            Self::DestinationDenied => "destination_denied",
            Self::RateLimited => "rate_limited",
            Self::BudgetSpent => "budget_spent",
            Self::SiteRefusing => "site_refusing",
            Self::AuthRequired => "auth_required",
            Self::HostMismatch => "host_mismatch",
            Self::BadRequest => "bad_request",
            Self::UpstreamFailed => "upstream_failed",
            Self::Overloaded => "overloaded",
            Self::AuditUnavailable => "audit_unavailable",
            Self::FleetUnavailable => "fleet_unavailable",
            Self::ClientGone => "client_gone",
        }
    }
}
