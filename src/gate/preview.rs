//! "May I, and when?": what a running gate would do with a URL now, from what it already knows.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::explain::{Explanation, Query};
use super::lookup::{Findings, PolicyRequest, SiteLookup};
use super::outcome::Outcome;
use super::pacing::PacingInput;
use super::refusal::Refusal;
use super::snapshot::ConfigSnapshot;
use super::state::Gate;
use crate::audit;
use crate::pacing::Reservation;
use crate::policy::entry::Resource;
use crate::policy::evaluate::{Action, evaluate};
use crate::policy::pacing::PaceSubresources;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Preview {
    Known {
        #[serde(flatten)]
        explanation: Box<Explanation>,
        /// The least that it would wait. None for a refusal that waiting does not end.
        wait_ms: Option<u64>,
        /// A cause of `waited_for`, or the reason of a refusal that passes.
        waiting_for: Option<String>,
    },
    Unknown {
        url: String,
        verdict: Unknown,
        detail: String,
    },
    Invalid {
        url: String,
        error: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    Unknown,
}

enum Cached {
    Forward(Outcome),
    Local,
    Lacks(Resource),
}

impl Query<'_> {
    /// Nothing is fetched, no name is resolved, and no turn is taken.
    pub async fn preview(&self, gate: &Gate, config: &ConfigSnapshot, caller: IpAddr) -> Preview {
        let (settings, overrides) = (&*config.settings, config.overrides().current());
        let (target, kind) = self.as_seen_by_gate(settings);
        let request = PolicyRequest { caller, ..self.request(&target, kind, &overrides) };
        let mut findings = Findings::default();
        let mut reservation = Reservation::new(gate.pacer.clone(), Instant::now());
        let site = SiteLookup::new(request, config, &gate.cache, &mut findings, &mut reservation);
        let previewed = match check_cached(site).await {
            Ok(Cached::Lacks(file)) => {
                let detail = format!("the gate has no current {} of this origin", file.path());
                return Preview::Unknown {
                    url: self.url.to_string(),
                    verdict: Unknown::Unknown,
                    detail,
                };
            }
            Ok(Cached::Local) => Ok((Outcome::ROBOTS_TXT, None)),
            Ok(Cached::Forward(outcome)) => {
                let (client, origin) = (self.client, &target.origin);
                let input = PacingInput {
                    settings,
                    overrides: &overrides,
                    client,
                    caller,
                    origin,
                    address: None,
                };
                let request = input.page(
                    &findings.evidence,
                    &findings.agents,
                    PaceSubresources::All,
                    request.user_agent,
                    self.key_id(config),
                );
                gate.pacer
                    .preview(&request)
                    .await
                    .map(|wait| (outcome, wait))
                    .map_err(Refusal::from)
            }
            Err(refusal) => Err(refusal),
        };
        let (outcome, wait, waiting_for) = match previewed {
            Ok((outcome, None)) => (outcome, Some(Duration::ZERO), None),
            Ok((outcome, Some((wait, cause)))) => (outcome, Some(wait), Some(cause.as_str())),
            Err(refusal) => {
                let (outcome, wait) = (Outcome::refused(&refusal), refusal.describe().retry_after);
                let reason = wait.map(|_| outcome.reason.as_str());
                (outcome, wait, reason)
            }
        };
        Preview::Known {
            explanation: self.explanation(config, outcome, findings).into(),
            wait_ms: wait.map(audit::millis),
            waiting_for: waiting_for.map(Into::into),
        }
    }
}

/// [`check`](super::decision::check), with only the files that are in memory or in the store.
async fn check_cached(mut site: SiteLookup<'_>) -> Result<Cached, Refusal> {
    if site.is_literal_address() {
        site.resolve().await?;
    }
    loop {
        let action;
        (action, *site.evidence) = evaluate(&site.input, site.files());
        match action {
            Action::Load(file) if site.load_from_memory(file) => {}
            Action::Load(file) if site.load_from_store(file).await => {}
            Action::Load(file) => return Ok(Cached::Lacks(file)),
            Action::Refuse(denial) => return Err(site.refusal(denial)),
            Action::AnswerRobotsTxt => return Ok(Cached::Local),
            Action::Forward(reason) => return Ok(Cached::Forward(site.allow(reason))),
        }
    }
}
