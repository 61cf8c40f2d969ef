//! Who has sent a request, when, and under which settings.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderValue;
use http::header::USER_AGENT;
use http::request::Parts;
use tokio::time::Instant;
use tracing::{Span, debug, debug_span};

use super::decision::Gate;
use super::lookup::Findings;
use super::refusal::Refused;
use super::request::PolicyRequest;
use super::snapshot::ConfigSnapshot;
use crate::audit::{self, Decision, Id};
use crate::config::Settings;
use crate::pacing::PageCaller;
use crate::policy::address::own_address;
use crate::policy::browser::{BrowserRequest, Gaps, PageState};
use crate::policy::client::{AuthError, Client, Credentials, RefusalBody};
use crate::policy::evaluate::RequestKind;
use crate::policy::overrides::Overrides;
use crate::policy::site::{Site, Treatment};
use crate::policy::verdict::{Outcome, Reason, Refusal};
use crate::target::Target;
use crate::upstream::Traffic;

/// What is known of a request from the moment it arrives, even if it cannot be parsed. The client
/// and the `[[site]]` entry are looked up once, and again only when the settings change.
#[derive(Clone)]
pub(super) struct Arrival {
    pub id: Id,
    pub span: Span,
    pub time: Instant,
    pub caller: Caller,
    pub kind: RequestKind,
    pub config: Arc<ConfigSnapshot>,
    pub overrides: Arc<Overrides>,
    pub client: Result<Arc<Client>, AuthError>,
    /// The position of the request's entry among the sites of `config`.
    site: Option<usize>,
    pub browser: Option<(BrowserRequest, PageState)>,
}

/// Who sent a request.
#[derive(Clone)]
pub struct Caller {
    /// The canonical address: an IPv4 caller on a dual-stack listener is IPv4 here.
    pub address: IpAddr,
    /// The address and port, formatted once for all the records of a connection.
    pub peer: Arc<str>,
    /// A number that is unique among the client connections of this process.
    pub connection: u64,
    pub listener: ListenerKind,
    /// Only a listener for one port of a `passthrough` host has other traffic than the web's.
    pub traffic: Traffic,
    pub credentials: Option<Credentials>,
}

/// The kind of listener that accepted a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Proxy,
    /// The caller believes that it is talking to the site.
    Transparent,
}

impl Arrival {
    pub fn new(gate: &Gate, caller: Caller, kind: RequestKind, target: Option<&Target>) -> Self {
        let id = gate.audit.next_id();
        let config = gate.config.load_full();
        let client = caller.identify(&config.settings);
        Self {
            id,
            span: debug_span!(parent: None, "request", id = %id),
            time: Instant::now(),
            overrides: config.overrides().current(),
            site: target.and_then(|target| site_position(&config.settings, &client, target)),
            client,
            browser: None,
            caller,
            kind,
            config,
        }
    }

    /// Takes up the settings and overrides that are in force.
    pub fn refresh(&mut self, gate: &Gate, target: &Target) {
        self.config = gate.config.load_full();
        self.overrides = self.config.overrides().current();
        self.client = self.caller.identify(&self.config.settings);
        self.site = site_position(&self.config.settings, &self.client, target);
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        self.client.as_deref().map_err(|error| match (error, self.caller.listener) {
            (AuthError::AuthRequired, ListenerKind::Proxy) => {
                let why = "proxy credentials are missing or wrong; give the client's name as the \
                           user name, with the client's password";
                Refusal::new(Reason::AuthRequired, why)
                    .governed_by("name and password in a [[client]]")
            }
            _ => Refusal::new(Reason::ClientDenied, "no client may use the gate from this address")
                .governed_by("networks in a [[client]]"),
        })
    }

    pub fn refusal_body(&self) -> RefusalBody {
        let Settings { clients, refusals, .. } = &*self.config.settings;
        match &self.client {
            Ok(client) => client.refusals,
            Err(_) => clients.refusals_for_stranger(self.caller.credentials.is_some(), *refusals),
        }
    }

    pub fn page_caller(&self, head: &Parts) -> Option<PageCaller> {
        let address = self.caller.address;
        Some(PageCaller::new(self.client.as_ref().ok()?.id(address), address, &head.headers))
    }

    pub fn site(&self) -> Option<&Site> {
        self.site.map(|position| &self.config.settings.sites[position])
    }

    pub fn treatment(&self, target: &Target) -> &Treatment {
        self.config.settings.treatment(&target.origin, self.site())
    }

    /// The User-Agent that `target` gets: the one in the client's settings, or else the one in
    /// `head`. A `passthrough` host always gets the one in `head`.
    pub fn user_agent<'a>(
        &'a self,
        head: Option<&'a Parts>,
        target: Option<&Target>,
    ) -> Option<&'a HeaderValue> {
        let configured = self.client.as_ref().ok().and_then(|client| client.user_agent.as_ref());
        let applies = |_: &_| !target.is_some_and(|it| self.treatment(it).is_passthrough());
        configured.filter(applies).or_else(|| head?.headers.get(USER_AGENT))
    }

    pub fn policy<'s: 'r, 'r>(
        &'s self,
        head: &'r Parts,
        target: &'r Target,
    ) -> Result<PolicyRequest<'s, 'r>, Refusal> {
        Ok(PolicyRequest {
            config: &self.config,
            overrides: &self.overrides,
            client: self.client()?,
            site: self.site(),
            treatment: self.treatment(target),
            caller: self.caller.address,
            traffic: self.caller.traffic,
            target,
            kind: self.kind,
            user_agent: self.user_agent(Some(head), Some(target)),
            headers: Some(&head.headers),
            browser: self.browser,
        })
    }

    /// Builds the record of a decision, and logs the verdict at debug.
    pub fn decision<'a>(
        &'a self,
        head: Option<&'a Parts>,
        target: Option<&'a Target>,
        findings: &'a Findings,
        outcome: &'a Outcome,
    ) -> Decision<'a> {
        self.span.in_scope(|| debug!("verdict: {outcome}"));
        let client = self.client.as_deref().ok();
        let policy = head.zip(target).and_then(|(head, target)| self.policy(head, target).ok());
        let gaps = policy.map(|it| it.gaps());
        let signing = policy.and_then(|it| it.signing());
        let user_agent = policy.map_or_else(|| self.user_agent(head, target), |it| it.user_agent);
        let secrets = &self.config.settings.audit.redact_query;
        let (url, redacted) = target.map(|target| audit::redact(target, secrets)).unzip();
        Decision {
            client: client.and_then(|client| client.name.as_deref()).map(Into::into),
            peer: Some((*self.caller.peer).into()),
            method: head.map(|head| head.method.as_str().into()),
            url: url.map(Into::into),
            redacted: redacted.unwrap_or_default(),
            target,
            unpaced: gaps == Some(Gaps::None),
            subresource: gaps == Some(Gaps::CrawlDelay),
            observed: policy.is_some_and(|it| it.is_observed()) && outcome.is_forwarded(),
            ..findings.decision(self.id, outcome, client, self.site(), user_agent, signing)
        }
    }
}

impl Caller {
    pub fn new(peer: SocketAddr, connection: u64, listener: ListenerKind) -> Self {
        let address = peer.ip().to_canonical();
        let peer = SocketAddr::new(address, peer.port()).to_string().into();
        Self { address, peer, connection, listener, traffic: Traffic::Web, credentials: None }
    }

    pub fn identify(&self, settings: &Settings) -> Result<Arc<Client>, AuthError> {
        settings.identify(own_address(self.address), self.credentials.as_ref()).cloned()
    }
}

/// Refuses and records input that is never evaluated, with as much of a request as it has.
pub fn reject(
    gate: &Gate,
    caller: Caller,
    head: Option<&Parts>,
    url: Option<Target>,
    refusal: Refusal,
) -> Box<Refused> {
    let arrival = Arrival::new(gate, caller, RequestKind::Other, url.as_ref());
    let outcome = Outcome::refused(&refusal);
    gate.audit.refusal(&arrival.decision(head, url.as_ref(), &Findings::default(), &outcome));
    let body = arrival.refusal_body();
    Box::new(Refused { id: arrival.id, refusal, url, matched_agent: None, rule: None, body })
}

fn site_position(
    settings: &Settings,
    client: &Result<Arc<Client>, AuthError>,
    target: &Target,
) -> Option<usize> {
    let name = client.as_ref().ok().and_then(|client| client.name.as_deref());
    settings.sites.position(&target.origin.host, name)
}
