//! One request on its way through the gate. A case writes exactly one decision, even if it is
//! dropped.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderValue, Method};
use tokio::time::Instant;

use super::judge::{Clearance, Findings, Intent, Outcome, Question, Ruling};
use super::{ConfigSnapshot, Gate, Line, Refusal, Refused};
use crate::audit::{self, AuditLog, Decision, Id};
use crate::config::GroupBy;
use crate::pacing::{PacingParams, PacingRequest, Reservation, Ticket, Turn};
use crate::policy::client::{AuthError, Client, Credentials};
use crate::policy::site::Treatment;
use crate::robots_cache::RobotsCache;
use crate::target::{Host, Target};
use crate::text;
use crate::upstream::{Need, UpstreamError};

/// The values of `Sec-Fetch-Dest` that `pace_subresources` is about.
const SUBRESOURCES: [&str; 4] = ["image", "style", "script", "font"];

#[derive(Clone)]
pub struct Caller {
    /// Canonical: an IPv4 caller on a dual-stack listener is IPv4 here.
    pub address: IpAddr,
    /// The address and port, spelled once for all the records of a connection.
    pub peer: Arc<str>,
    pub kind: ListenerKind,
    pub credentials: Option<Credentials>,
}

/// The kind of listener that a connection came in by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Proxy,
    /// The caller believes that it is talking to the site.
    Transparent,
}

pub struct Case {
    pub(super) gate: Arc<Gate>,
    pub(super) config: Arc<ConfigSnapshot>,
    pub(super) id: Id,
    pub(super) place: Reservation,
    pub(super) found: Findings,
    pub(super) need: Need,
    arrived: Instant,
    caller: Caller,
    client: Result<Arc<Client>, AuthError>,
    method: Option<Method>,
    target: Option<Target>,
    intent: Intent,
    sent_user_agent: Option<HeaderValue>,
    subresource: bool,
    closed: bool,
}

impl Case {
    /// Opens the case of a request, or of something that failed to be one.
    pub fn open(
        gate: &Arc<Gate>,
        caller: Caller,
        head: Option<(&Method, &HeaderMap)>,
    ) -> Box<Self> {
        let (id, arrived, config) = (gate.audit.next_id(), Instant::now(), gate.config.load_full());
        let header = |name| head.and_then(|(_, headers)| headers.get(name));
        let destination = header(const { http::HeaderName::from_static("sec-fetch-dest") });
        Box::new(Self {
            gate: gate.clone(),
            id,
            place: Reservation::new(gate.pacer.clone(), Ticket(arrived, id.0)),
            found: Findings::default(),
            need: Need::default(),
            arrived,
            client: caller.identify(&config),
            config,
            caller,
            method: head.map(|(method, _)| method.clone()),
            target: None,
            intent: Intent::Other,
            sent_user_agent: header(USER_AGENT).cloned(),
            subresource: destination.is_some_and(|it| SUBRESOURCES.iter().any(|name| it == name)),
            closed: false,
        })
    }

    /// Says what the request asks for.
    pub fn aim(&mut self, target: Target, intent: Intent) {
        self.target = Some(target);
        self.intent = intent;
        self.need.http1 = intent == Intent::WebSocket;
    }

    pub fn kind(&self) -> ListenerKind {
        self.caller.kind
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        match (&self.client, self.caller.kind) {
            (Ok(client), _) => Ok(client),
            (Err(AuthError::AuthRequired), ListenerKind::Proxy) => Err(Refusal::AuthRequired),
            _ => Err(Refusal::ClientDenied),
        }
    }

    /// What the operator's `[[site]]` entry says about the target.
    pub fn treatment(&self) -> Option<&Treatment> {
        Some(&self.config.settings.site(&self.target.as_ref()?.origin.host)?.treatment)
    }

    /// Puts a refusal on record.
    pub fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.closed = true;
        self.gate.audit.refusal(&self.decision(&refusal.outcome()));
        self.refused(refusal)
    }

    /// Closes the case of a CONNECT whose requests will be decided one by one.
    pub fn dismiss(mut self: Box<Self>) {
        self.closed = true;
    }

    /// Brings the case up to date with the settings, before it is judged.
    pub(super) fn renew(&mut self, config: Arc<ConfigSnapshot>) {
        if !Arc::ptr_eq(&config, &self.config) {
            self.client = self.caller.identify(&config);
            self.config = config;
        }
    }

    pub(super) async fn judge(&mut self, cache: &Arc<RobotsCache>) -> Result<Ruling, Refusal> {
        self.found = Findings {
            cache: self.found.cache,
            ..Findings::new(self.client()?, self.user_agent())
        };
        // Borrowed field by field, since the findings are written meanwhile.
        let client = self.client.as_ref().ok();
        let client = client.ok_or(Refusal::ClientDenied)?;
        let question = Question {
            config: &self.config,
            client,
            target: self.target.as_ref().ok_or_else(no_target)?,
            intent: self.intent,
            user_agent: client.user_agent.as_ref().or(self.sent_user_agent.as_ref()),
            from_loopback: self.caller.address.is_loopback(),
        };
        question.judge(cache, &mut self.found).await
    }

    pub(super) async fn turn(&mut self, clearance: &Clearance) -> Result<Turn, Refusal> {
        let (max_wait, unpaced) = (self.client()?.max_wait, self.is_unpaced());
        let origin = &self.target.as_ref().ok_or_else(no_target)?.origin;
        let (host, settings) = (&origin.host, &self.config.settings);
        let (pacing, site) = (&settings.pacing, settings.site(host));
        let agent = self.found.matched_agent.as_deref();
        let params = PacingParams {
            agent: agent.map_or("*".into(), |agent| agent.to_ascii_lowercase().into()),
            crawl_delay: self.found.crawl_delay.unwrap_or_default(),
            delay: site.and_then(|site| site.delay).unwrap_or(pacing.delay),
            burst: pacing.burst,
            concurrency: site.and_then(|site| site.concurrency).unwrap_or(pacing.concurrency),
            unpaced,
        };
        let (group_by, group) = match (pacing.group_by, host, clearance.route.address()) {
            (GroupBy::Domain, Host::Name(name), _) => {
                (GroupBy::Domain, Host::Name(psl::domain_str(name).unwrap_or(name).into()))
            }
            (GroupBy::Ip, _, Some(address)) => (GroupBy::Ip, Host::Ip(address)),
            _ => (GroupBy::Host, host.clone()),
        };
        let claim = PacingRequest {
            origin,
            group_by,
            group,
            params,
            crawl_delay_cap: pacing.crawl_delay_cap.unwrap_or(Duration::MAX),
            max_wait,
            max_queued: settings.limits.queued,
            max_queued_per_host: settings.limits.queued_per_host,
        };
        Ok(self.place.turn(claim).await?)
    }

    pub(super) async fn connect<L: Line>(
        &self,
        clearance: &Clearance,
    ) -> Result<Result<L, UpstreamError>, Refusal> {
        let origin = &self.target.as_ref().ok_or_else(no_target)?.origin;
        Ok(L::open(&self.config.upstream, origin, &clearance.route, self.need).await)
    }

    /// Puts a decision on record, in one write with those of the other requests that are ready now.
    pub(super) async fn record(
        &mut self,
        audit: &AuditLog,
        outcome: &Outcome<'_>,
    ) -> Result<(), audit::Error> {
        self.closed = true;
        audit.decision(&self.decision(outcome)).await
    }

    /// The answer to the client, for a case whose decision is on record.
    pub(super) fn refused(&mut self, refusal: Refusal) -> Box<Refused> {
        Box::new(Refused {
            id: self.id,
            refusal,
            url: self.target.take(),
            matched_agent: self.found.matched_agent.take(),
            rule: self.found.rule.take(),
        })
    }

    /// The User-Agent that the site gets.
    pub(super) fn user_agent(&self) -> Option<&HeaderValue> {
        let replacement = self.client().ok().and_then(|client| client.user_agent.as_ref());
        replacement.or(self.sent_user_agent.as_ref())
    }

    fn is_unpaced(&self) -> bool {
        self.subresource && self.client().is_ok_and(|client| !client.pace_subresources)
    }

    fn decision<'a>(&'a self, outcome: &'a Outcome<'_>) -> Decision<'a> {
        let &Outcome { verdict, reason, enforced, ref detail } = outcome;
        let (client, found) = (self.client().ok(), &self.found);
        let secrets = &self.config.settings.audit.redact_query;
        let (url, redacted) = self.target.as_ref().map(|it| audit::redact(it, secrets)).unzip();
        Decision {
            client: client.and_then(|client| client.name.as_deref()).map(Into::into),
            peer: Some((*self.caller.peer).into()),
            method: self.method.as_ref().map(|method| method.as_str().into()),
            url: url.map(Into::into),
            redacted: redacted.unwrap_or_default(),
            target: self.target.as_ref(),
            user_agent: self.user_agent().map(|it| text::lossy(it.as_bytes())),
            agents: found.agents[..].into(),
            matched_agent: found.matched_agent.as_deref().map(Into::into),
            enforced,
            rule: found.rule.as_ref().map(|(text, _)| text.into()),
            rule_line: found.rule.as_ref().map(|(_, line)| *line),
            robots_sha256: found.robots_sha256,
            cache: found.cache,
            waited: self.arrived.elapsed(),
            crawl_delay: found.crawl_delay,
            detail: detail.as_deref().map(Into::into),
            purposes: client.map_or(&[][..], |client| &client.purposes).into(),
            signals: found.signals[..].into(),
            tdmrep_sha256: found.tdmrep_sha256,
            fleet_outage: self.place.in_fleet_outage(),
            unpaced: self.is_unpaced(),
            ..Decision::new(self.id, verdict, reason)
        }
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if !self.closed {
            self.refuse(Refusal::ClientGone);
        }
    }
}

impl Caller {
    fn identify(&self, config: &ConfigSnapshot) -> Result<Arc<Client>, AuthError> {
        config.settings.identify(self.address, self.credentials.as_ref()).cloned()
    }
}

fn no_target() -> Refusal {
    Refusal::BadRequest("the request names no URL".into())
}
