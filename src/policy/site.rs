//! The operator's own rules for particular hosts.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::pattern::HostPattern;
use crate::target::Host;

/// One `[[site]]` entry. Where a field is `None`, the general setting holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    pub hosts: Vec<HostPattern>,
    pub treatment: Treatment,
    pub delay: Option<Duration>,
    pub concurrency: Option<NonZeroU32>,
    pub on_unreachable: Option<OnUnreachable>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// Requests are checked against robots.txt, as for any other host.
    Check,
    Block,
    /// robots.txt is not consulted, for the reason given.
    Exempt(Arc<str>),
    /// TLS is relayed without interception, for the reason given.
    Tunnel(Arc<str>),
}

/// What a request gets when robots.txt cannot be fetched and no earlier answer stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnUnreachable {
    Deny,
    Allow,
}

impl Site {
    pub fn covers(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host))
    }
}
