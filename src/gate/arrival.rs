//! What is known of a request from the moment it arrives, even if it cannot be parsed.

use std::sync::Arc;

use http::HeaderValue;
use http::header::USER_AGENT;
use http::request::Parts;
use tokio::time::Instant;

use super::caller::Caller;
use super::outcome::Outcome;
use super::refusal::{Refusal, Refused};
use super::snapshot::ConfigSnapshot;
use super::state::Gate;
use crate::audit::{self, Decision, Id};
use crate::policy::client::Client;
use crate::policy::pacing::PaceSubresources;
use crate::target::Target;
use crate::text;

pub(super) struct Arrival {
    pub id: Id,
    pub time: Instant,
    pub caller: Caller,
    pub config: Arc<ConfigSnapshot>,
    /// Under `config`.
    client: Result<Arc<Client>, Refusal>,
}

impl Gate {
    /// Refuses and records something that names no URL, and so cannot be evaluated.
    pub fn reject(&self, caller: Caller, head: Option<&Parts>, refusal: Refusal) -> Box<Refused> {
        let arrival = Arrival::new(self, caller);
        self.audit.refusal(&arrival.decision(head, None, &Outcome::refused(&refusal)));
        Box::new(Refused { id: arrival.id, refusal, url: None, matched_agent: None, rule: None })
    }
}

impl Arrival {
    pub fn new(gate: &Gate, caller: Caller) -> Self {
        let config = gate.config.load_full();
        let client = caller.identify(&config.settings);
        Self { id: gate.audit.next_id(), time: Instant::now(), caller, config, client }
    }

    pub fn set_config(&mut self, config: Arc<ConfigSnapshot>) {
        if !Arc::ptr_eq(&config, &self.config) {
            self.client = self.caller.identify(&config.settings);
            self.config = config;
        }
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        self.client.as_deref().map_err(Clone::clone)
    }

    /// What the client's settings put in place of the request's own User-Agent.
    pub fn configured_user_agent(&self) -> Option<&HeaderValue> {
        self.client.as_ref().ok()?.user_agent.as_ref()
    }

    /// The User-Agent that the site gets.
    pub fn user_agent<'a>(&'a self, head: &'a Parts) -> Option<&'a HeaderValue> {
        self.configured_user_agent().or_else(|| head.headers.get(USER_AGENT))
    }

    /// The gaps that the request keeps, under its client's `pace_subresources`.
    pub fn gaps(&self, head: &Parts) -> PaceSubresources {
        let setting = self.client.as_ref().map_or(PaceSubresources::All, |it| it.pace_subresources);
        setting.for_request(&head.headers)
    }

    /// The fields of a decision that do not come from evaluating it.
    pub fn decision<'a>(
        &'a self,
        head: Option<&'a Parts>,
        target: Option<&'a Target>,
        outcome: &'a Outcome,
    ) -> Decision<'a> {
        let client = self.client.as_deref().ok();
        let user_agent = head.map_or(self.configured_user_agent(), |head| self.user_agent(head));
        let secrets = &self.config.settings.audit.redact_query;
        let (url, redacted) = target.map(|target| audit::redact(target, secrets)).unzip();
        let insecure = target.and_then(|it| self.config.settings.sites.insecure(&it.origin.host));
        let gaps = head.map(|head| self.gaps(head));
        Decision {
            client: client.and_then(|client| client.name.as_deref()).map(Into::into),
            peer: Some((*self.caller.peer).into()),
            method: head.map(|head| head.method.as_str().into()),
            url: url.map(Into::into),
            redacted: redacted.unwrap_or_default(),
            target,
            user_agent: user_agent.map(|it| text::lossy(it.as_bytes())),
            enforced: outcome.enforced,
            waited: self.time.elapsed(),
            detail: outcome.detail.as_deref().map(Into::into),
            insecure: insecure.map(|reason| (&**reason).into()),
            purposes: client.map_or(&[][..], |client| &client.purposes).into(),
            unpaced: gaps == Some(PaceSubresources::None),
            subresource: gaps == Some(PaceSubresources::CrawlDelay),
            ..Decision::new(self.id, outcome.verdict, outcome.reason)
        }
    }
}
