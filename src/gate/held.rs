//! What goes on while a request waits for its decision: the watch for a block, and the `held`
//! record, which lets a report name a request that was waiting when its gate was killed.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method};
use tokio::time::{Instant, sleep_until};

use super::snapshot::ConfigSnapshot;
use crate::audit::{self, AuditLog, Held, Id};
use crate::policy::client::Client;
use crate::policy::evaluate::RequestKind;
use crate::policy::site::Block;
use crate::target::Target;
use crate::text;

/// A request that has no decision after this long is recorded as held. The time is just under a
/// second, so that the line has reached the file once the request has waited that long.
const RECORDED_AFTER: Duration = Duration::from_millis(900);

/// A request that waits. It shares its parts with the request's context, which the decision borrows
/// meanwhile.
pub(super) struct HeldRequest {
    pub id: Id,
    pub arrived: Instant,
    pub config: Arc<ConfigSnapshot>,
    pub client: Option<Arc<Client>>,
    pub method: Method,
    pub kind: RequestKind,
    pub target: Target,
    pub user_agent: Option<HeaderValue>,
}

impl HeldRequest {
    /// Ends once an override blocks the request.
    pub async fn blocked(&self) -> Block {
        self.config.overrides().blocked(|it| it.treatment(&self.target, self.kind)).await
    }

    /// Records the request once it has waited long enough.
    pub async fn record_when_due(&self, audit: &AuditLog) {
        Box::pin(sleep_until(self.arrived + RECORDED_AFTER)).await;
        self.record(audit, None);
    }

    /// `status` is the site's answer of "too fast", if the request waits for a retry.
    pub fn record(&self, audit: &AuditLog, status: Option<u16>) {
        let (url, redacted) = audit::redact(&self.target, &self.config.settings.audit.redact_query);
        audit.held(&Held {
            id: self.id,
            client: self.client.as_ref().and_then(|client| client.name.as_deref()).map(Into::into),
            method: self.method.as_str().into(),
            url: url.into(),
            redacted,
            user_agent: self.user_agent.as_ref().map(|it| text::lossy(it.as_bytes())),
            waited: self.arrived.elapsed(),
            status,
        });
    }
}
