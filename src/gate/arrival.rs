//! What is known of a request from the moment it arrives, even if it cannot be parsed.

use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderValue, Method};
use tokio::time::Instant;

use super::caller::Caller;
use super::outcome::Outcome;
use super::refusal::{Refusal, Refused};
use super::snapshot::ConfigSnapshot;
use super::state::Gate;
use crate::audit::{self, Decision, Id};
use crate::identity::{self, Signing};
use crate::policy::client::Client;
use crate::policy::overrides::Overrides;
use crate::policy::pacing::PaceSubresources;
use crate::target::Target;
use crate::text;

pub(super) struct Arrival {
    pub id: Id,
    pub time: Instant,
    pub caller: Caller,
    pub config: Arc<ConfigSnapshot>,
    pub overrides: Arc<Overrides>,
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
    /// Refuses and records the request for `target` to which this one would lead its client.
    pub fn refuse_next(&self, gate: &Gate, target: Target, refusal: Refusal) -> Box<Refused> {
        let (id, outcome) = (gate.audit.next_id(), Outcome::refused(&refusal));
        let decision = self.decision(None, Some(&target), &outcome);
        gate.audit.refusal(&Decision { id, waited: Duration::ZERO, ..decision });
        Box::new(Refused { id, refusal, url: Some(target), matched_agent: None, rule: None })
    }

    pub fn new(gate: &Gate, caller: Caller) -> Self {
        let config = gate.config.load_full();
        let client = caller.identify(&config.settings);
        let (id, overrides) = (gate.audit.next_id(), config.overrides().current());
        Self { id, time: Instant::now(), caller, config, overrides, client }
    }

    /// Takes up the settings and overrides that are in force now.
    pub fn refresh(&mut self, gate: &Gate) {
        if !self.is_current(gate) {
            self.config = gate.config.load_full();
            self.overrides = self.config.overrides().current();
            self.client = self.caller.identify(&self.config.settings);
        }
    }

    pub fn is_current(&self, gate: &Gate) -> bool {
        Arc::ptr_eq(&self.config, &gate.config.load())
            && self.config.overrides().is_current(&self.overrides)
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

    /// How the gate signs the request, if it does.
    pub fn signing(&self, head: &Parts, target: &Target) -> Option<Signing<'_>> {
        let signing = self.config.signing(self.client.as_ref().ok()?, &target.origin)?;
        (head.method != Method::CONNECT && !identity::is_signed(&head.headers)).then_some(signing)
    }

    /// The gaps that the request keeps: those of its client's `pace_subresources`, or all if an
    /// override slows its host.
    pub fn gaps(&self, head: &Parts, target: &Target) -> PaceSubresources {
        match &self.client {
            Ok(client) if self.overrides.delay(&target.origin.host).is_none() => {
                client.pace_subresources.for_request(&head.headers)
            }
            _ => PaceSubresources::All,
        }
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
        let gaps = head.zip(target).map(|(head, target)| self.gaps(head, target));
        let signing = head.zip(target).and_then(|(head, target)| self.signing(head, target));
        Decision {
            client: client.and_then(|client| client.name.as_deref()).map(Into::into),
            peer: Some((*self.caller.peer).into()),
            method: head.map(|head| head.method.as_str().into()),
            url: url.map(Into::into),
            redacted: redacted.unwrap_or_default(),
            target,
            user_agent: user_agent.map(|it| text::lossy(it.as_bytes())),
            signed_by: signing.filter(|_| outcome.is_forwarded()).map(|it| it.key_id().into()),
            enforced: outcome.enforced,
            waited: self.time.elapsed(),
            detail: outcome.detail.as_deref().map(Into::into),
            insecure: insecure.map(|reason| (&**reason).into()),
            purposes: client.map_or(&[][..], |client| &client.purposes).into(),
            content_use: client.and_then(|client| client.content_use),
            unpaced: gaps == Some(PaceSubresources::None),
            subresource: gaps == Some(PaceSubresources::CrawlDelay),
            ..Decision::new(self.id, outcome.verdict, outcome.reason)
        }
    }
}
