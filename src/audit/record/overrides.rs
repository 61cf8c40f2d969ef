//! What the operator has ordered with `crawlgate site`.

use jiff::Timestamp;
use serde::Serialize;

use super::fields::millis;
use crate::policy::overrides::Override;
use crate::target::Host;

/// This gate has applied an override, or one has reached its time (event `override`).
#[derive(Serialize)]
pub struct OverrideChange<'a> {
    action: &'static str,
    domain: &'a Host,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<u64>,
    reason: &'a str,
    user: &'a str,
    issued: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<Timestamp>,
    /// The same in every gate's log.
    override_id: &'a str,
}

impl<'a> OverrideChange<'a> {
    pub fn applied(it: &'a Override) -> Self {
        Self {
            action: it.action.name(),
            domain: &it.domain,
            path: it.action.path(),
            delay_ms: it.action.delay().map(millis),
            reason: &it.reason,
            user: &it.user,
            issued: it.issued,
            until: it.until.filter(|_| it.action.is_restriction()),
            override_id: &it.id,
        }
    }

    pub fn expired(it: &'a Override) -> Self {
        Self { action: "expire", ..Self::applied(it) }
    }
}
