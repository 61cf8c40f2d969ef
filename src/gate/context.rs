//! One request on its way through the gate.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::header::AUTHORIZATION;
use tokio::net::TcpStream;

use super::arrival::Arrival;
use super::caller::Caller;
use super::lookup::{Findings, PolicyRequest, RobotsBackoff, SiteLookup};
use super::outcome::Outcome;
use super::refusal::{Refusal, Refused};
use super::snapshot::ConfigSnapshot;
use super::state::Gate;
use crate::audit::{Decision, Retry};
use crate::config::GroupBy;
use crate::pacing::{PacingError, PacingParams, PacingRequest, Reservation, Ticket, Turn};
use crate::policy::client::Client;
use crate::policy::evaluate::RequestKind;
use crate::policy::site::Treatment;
use crate::target::Host;
use crate::upstream::{
    CallerId, ConnectOptions, ErrorKind, PooledConnection, RetryCause, Route, SiteRequest,
    UpstreamError,
};

/// Owns the request, so what is evaluated is what is sent. It records exactly one decision: dropped
/// before that, it records `client_gone`.
pub struct RequestContext {
    pub(super) gate: Arc<Gate>,
    pub(super) arrival: Arrival,
    pub(super) request: SiteRequest,
    pub(super) reservation: Reservation,
    pub(super) findings: Findings,
    pub(super) connect_options: ConnectOptions,
    kind: RequestKind,
    recorded: bool,
}

/// What a request will leave on.
pub(super) enum SiteConnection {
    Http(PooledConnection),
    Tunnel(TcpStream),
    Failed(UpstreamError),
}

impl RequestContext {
    /// A CONNECT stands for a tunnel to its target's origin.
    pub fn new(gate: &Arc<Gate>, caller: Caller, request: SiteRequest) -> Box<Self> {
        let (arrival, is_websocket) = (Arrival::new(gate, caller), request.is_websocket());
        let kind = match request.head.method {
            Method::CONNECT => RequestKind::Tunnel,
            Method::GET | Method::HEAD if !is_websocket => RequestKind::Read,
            _ => RequestKind::Other,
        };
        Box::new(Self {
            gate: gate.clone(),
            reservation: Reservation::new(gate.pacer.clone(), Ticket(arrival.time, arrival.id.0)),
            findings: Findings::default(),
            connect_options: ConnectOptions {
                http1_only: is_websocket,
                ..ConnectOptions::default()
            },
            arrival,
            request,
            kind,
            recorded: false,
        })
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        self.arrival.client()
    }

    /// What the operator's `[[site]]` entry says about the target.
    pub fn treatment(&self) -> &Treatment {
        let site = self.config().settings.site(&self.request.target.origin.host);
        site.map_or(&Treatment::Check, |site| &site.treatment)
    }

    /// Refuses the request, and records that.
    pub fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.recorded = true;
        self.gate.audit.refusal(&self.decision(&Outcome::refused(&refusal)));
        self.for_client(refusal)
    }

    /// Ends a CONNECT without a decision, because each request inside it gets its own.
    pub fn intercept(mut self: Box<Self>) {
        self.recorded = true;
    }

    pub(super) fn config(&self) -> &Arc<ConfigSnapshot> {
        &self.arrival.config
    }

    pub(super) fn set_config(&mut self, config: Arc<ConfigSnapshot>) {
        self.arrival.set_config(config);
    }

    pub(super) fn lookup(&mut self) -> Result<SiteLookup<'_>, Refusal> {
        let request = PolicyRequest {
            client: self.arrival.client()?,
            target: &self.request.target,
            kind: self.kind,
            user_agent: self.arrival.user_agent(&self.request.head),
            has_authorization: self.request.head.headers.contains_key(AUTHORIZATION),
            from_loopback: self.arrival.caller.address.is_loopback(),
        };
        Ok(SiteLookup::new(request, &self.arrival.config, &self.gate.cache, &mut self.findings))
    }

    /// Passes a Retry-After on robots.txt on to the pacer, unless an earlier request has.
    pub(super) async fn start_robots_backoff(&mut self) {
        let Some(RobotsBackoff { entry, address }) = &self.findings.backoff else { return };
        let Some(wait) = entry.backoff().filter(|_| !entry.is_backoff_started()) else { return };
        let (host, by) = (&self.request.target.origin.host, self.config().settings.pacing.group_by);
        let (by, group) = pacing_group(by, host, *address);
        Box::pin(self.gate.pacer.back_off(host, by, &group, wait)).await;
        entry.set_backoff_started();
    }

    pub(super) async fn wait_for_turn(&mut self, route: &Route) -> Result<Turn, Refusal> {
        let (origin, settings) = (&self.request.target.origin, &self.arrival.config.settings);
        let (pacing, site) = (&settings.pacing, settings.site(&origin.host));
        let evidence = &self.findings.evidence;
        let agent = evidence.matched_agent.as_deref();
        let params = PacingParams {
            agent: agent.map_or("*".into(), |agent| agent.to_ascii_lowercase().into()),
            crawl_delay: evidence.crawl_delay.unwrap_or_default(),
            delay: site.and_then(|site| site.delay).unwrap_or(pacing.delay),
            burst: pacing.burst,
            concurrency: site.and_then(|site| site.concurrency).unwrap_or(pacing.concurrency),
            unpaced: self.arrival.is_unpaced(&self.request.head),
        };
        let (group_by, group) = pacing_group(pacing.group_by, &origin.host, route.address());
        let request = PacingRequest {
            origin,
            group_by,
            group,
            params,
            crawl_delay_cap: pacing.crawl_delay_cap.unwrap_or(Duration::MAX),
            max_wait: self.arrival.client()?.max_wait,
            max_queued: settings.limits.queued,
            max_queued_per_host: settings.limits.queued_per_host,
        };
        let turn = self.reservation.turn(request).await;
        let failure =
            self.findings.backoff.as_ref().and_then(|it| it.entry.record.failure.as_ref());
        turn.map_err(|error| match (error, failure) {
            (PacingError::TooLong(wait), Some(failure)) => {
                Refusal::RobotsBackoff { cause: failure.cause.clone(), wait }
            }
            (error, _) => error.into(),
        })
    }

    pub(super) async fn connect(&mut self, route: &Route) -> Result<SiteConnection, Refusal> {
        self.connect_options.caller = Some(CallerId {
            connection: self.arrival.caller.connection,
            client: self.client().ok().and_then(|client| client.name.clone()),
        });
        let (upstream, origin) = (&self.arrival.config.upstream, &self.request.target.origin);
        let connected = match self.kind {
            RequestKind::Tunnel => {
                Box::pin(upstream.open_stream(origin, route)).await.map(SiteConnection::Tunnel)
            }
            RequestKind::Read | RequestKind::Other => upstream
                .connect(origin, route, &self.connect_options)
                .await
                .map(SiteConnection::Http),
        };
        match connected {
            Err(error) if error.kind == ErrorKind::Exhausted => Err(Refusal::Internal(error.cause)),
            connected => Ok(connected.unwrap_or_else(SiteConnection::Failed)),
        }
    }

    /// Records the decision, in one write with those of the other requests that are ready now.
    pub(super) async fn record(&mut self, outcome: Outcome) -> Result<(), Refusal> {
        self.recorded = true;
        Ok(self.gate.audit.decision(&self.decision(&outcome)).await?)
    }

    pub(super) async fn record_retry(
        &mut self,
        attempt: u32,
        cause: &RetryCause,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        let retry =
            Retry { attempt, cause: cause.to_string().into(), decision: self.decision(&outcome) };
        Ok(self.gate.audit.retry(&retry).await?)
    }

    /// What the client is told of a refusal. This records nothing.
    pub(super) fn for_client(&mut self, refusal: Refusal) -> Box<Refused> {
        Box::new(Refused {
            id: self.arrival.id,
            refusal,
            url: Some(self.request.target.clone()),
            matched_agent: self.findings.evidence.matched_agent.take(),
            rule: self.findings.evidence.rule.take(),
        })
    }

    fn decision<'a>(&'a self, outcome: &'a Outcome) -> Decision<'a> {
        let Findings { agents, cache, evidence, .. } = &self.findings;
        let SiteRequest { head, target, .. } = &self.request;
        Decision {
            agents: agents[..].into(),
            matched_agent: evidence.matched_agent.as_deref().map(Into::into),
            rule: evidence.rule.as_ref().map(|(text, _)| text.into()),
            rule_line: evidence.rule.as_ref().map(|(_, line)| *line),
            robots_sha256: evidence.robots_sha256,
            cache: *cache,
            crawl_delay: evidence.crawl_delay,
            signals: evidence.signals[..].into(),
            tdmrep_sha256: evidence.tdmrep_sha256,
            fleet_outage: self.reservation.in_fleet_outage(),
            ..self.arrival.decision(Some(head), Some(target), outcome)
        }
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        if !self.recorded {
            self.refuse(Refusal::ClientGone);
        }
    }
}

impl SiteConnection {
    pub fn into_error(self) -> Option<UpstreamError> {
        match self {
            Self::Failed(error) => Some(error),
            Self::Http(_) | Self::Tunnel(_) => None,
        }
    }
}

/// The name under which `host` is paced, and the kind of name that it is.
fn pacing_group(by: GroupBy, host: &Host, address: Option<IpAddr>) -> (GroupBy, Host) {
    match (by, host, address) {
        (GroupBy::Domain, Host::Name(name), _) => {
            (GroupBy::Domain, Host::Name(psl::domain_str(name).unwrap_or(name).into()))
        }
        (GroupBy::Ip, _, Some(address)) => (GroupBy::Ip, Host::Ip(address)),
        _ => (GroupBy::Host, host.clone()),
    }
}
