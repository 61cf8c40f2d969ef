//! Hosts as the operator sees them: why each is held back, and resuming one.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pacing::PacingInput;
use super::refusal::{Description, Refusal};
use super::state::Gate;
use super::wait_message;
use crate::audit::millis;
use crate::config::Settings;
use crate::pacing::{BudgetUse, HostState, PacingRequest, Stop};
use crate::policy::evaluate::Evidence;
use crate::policy::overrides::Overrides;
use crate::policy::pacing::{PaceSubresources, WaitCause};
use crate::target::{Host, Origin, Scheme};

#[derive(Serialize, Deserialize)]
pub struct HostStatus {
    /// Or the domain, address or `group:NAME` that is paced as one.
    pub host: String,
    /// A cause of `waited_for`, `budget_spent` or `site_refusing`. None if nothing holds it back.
    pub cause: Option<String>,
    /// The cause in words.
    pub detail: Option<String>,
    pub waiting: usize,
    pub in_flight: u32,
    /// What is left of its back-off.
    pub rest_s: f64,
    /// What is left of its pause, or else of its back-off.
    pub left_ms: Option<u64>,
    pub gap_ms: Option<u64>,
    pub latency_ms: Option<u64>,
    pub budget: Option<BudgetUse>,
}

impl Gate {
    /// Any host, busy or not.
    pub async fn host_status(&self, host: &Host) -> Result<HostStatus, Refusal> {
        let config = self.config.load_full();
        let (origin, overrides) = (any_origin(host), config.overrides().current());
        let request = any_request(&config.settings, &overrides, &origin);
        Ok(self.pacer.inspect(&request).await?.into())
    }

    /// Applies the host's resume to the back-off that it is in.
    pub fn resume(&self, host: &Host) {
        let (config, origin) = (self.config.load(), any_origin(host));
        self.pacer.resume(&any_request(&config.settings, &config.overrides().current(), &origin));
    }
}

impl From<HostState> for HostStatus {
    fn from(state: HostState) -> Self {
        let awaits_robots = (state.awaiting_robots > 0).then_some(WaitCause::Robots);
        let (cause, detail) = match (&state.pause, &state.backoff) {
            (Some(stop), _) => {
                let Description { reason, why, .. } = Refusal::Stopped(stop.clone()).describe();
                Some((reason.as_str(), why.into_owned()))
            }
            (None, Some((left, cause))) => Some((
                WaitCause::Backoff.as_str(),
                wait_message::backing_off(*left, cause.as_deref()),
            )),
            (None, None) => awaits_robots.or(state.queue.map(|(_, cause)| cause)).map(|cause| {
                (cause.as_str(), format!("requests wait for {}", wait_message::awaited(cause)))
            }),
        }
        .unzip();
        let backoff = state.backoff.as_ref().map(|(left, _)| *left);
        Self {
            host: state.host.to_string(),
            cause: cause.map(Into::into),
            detail,
            waiting: state.waiting(),
            in_flight: state.in_flight,
            rest_s: backoff.unwrap_or(Duration::ZERO).as_secs_f64(),
            left_ms: state.pause.as_ref().map(Stop::retry_after).or(backoff).map(millis),
            gap_ms: state.gap.map(millis),
            latency_ms: state.latency.map(millis),
            budget: state.budget,
        }
    }
}

/// A host is paced as one on every scheme and port.
fn any_origin(host: &Host) -> Origin {
    Origin::new(Scheme::Https, host.clone(), Scheme::Https.default_port())
}

/// A host's group, budget and back-off are the same for every client.
fn any_request<'a>(
    settings: &'a Settings,
    overrides: &'a Overrides,
    origin: &'a Origin,
) -> PacingRequest<'a> {
    let (client, caller) = (&settings.clients[0], Ipv4Addr::LOCALHOST.into());
    let input = PacingInput { settings, overrides, client, caller, origin, address: None };
    input.page(&Evidence::default(), &[], PaceSubresources::All, None, None)
}
