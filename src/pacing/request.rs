//! What a request asks of the pacer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::rules::PacingParams;
use crate::target::{Host, Origin, TargetError};

/// No host name holds a colon, so the store and the fleet cannot take a named group for a host.
const NAMED_PREFIX: &str = "group:";

#[derive(Clone)]
pub struct PacingRequest<'a> {
    pub origin: &'a Origin,
    pub group: GroupName,
    /// Whether other hosts may be in the group. A host that is paced alone has few policy files, so
    /// their fetches need not queue with its pages.
    pub is_grouped: bool,
    /// The Crawl-delay in these is the origin's own. The pacer raises it to the slowest on the host.
    pub params: PacingParams,
    /// The longest Crawl-delay that the request keeps. `None` means that robots.txt has yet to be
    /// fetched, so the request says nothing about the origin's Crawl-delay.
    pub crawl_delay_cap: Option<Duration>,
    /// When the operator last ended the host's back-off.
    pub resumed: Option<Timestamp>,
    pub max_wait: Duration,
    pub max_queued: usize,
    pub max_queued_per_host: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GroupName {
    /// The host, registrable domain or address that `pacing.group_by` gives.
    Host(Host),
    /// The `group` of a `[[site]]`.
    Named(Arc<str>),
}

impl GroupName {
    pub fn is_host(&self, host: &Host) -> bool {
        matches!(self, Self::Host(own) if own == host)
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(f),
            Self::Named(name) => write!(f, "{NAMED_PREFIX}{name}"),
        }
    }
}

impl FromStr for GroupName {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        match text.strip_prefix(NAMED_PREFIX) {
            Some(name) => Ok(Self::Named(name.into())),
            None => text.parse().map(Self::Host),
        }
    }
}
