//! One request on its way through the gate.

use std::net::IpAddr;
use std::sync::Arc;

use http::{Method, Response, Version};
use hyper::body::Body;
use tokio::net::TcpStream;

use super::arrival::Arrival;
use super::caller::Caller;
use super::hang_up::HangUp;
use super::heartbeat::{Heartbeat, Interim};
use super::lookup::{Findings, PolicyRequest, RobotsBackoff, SiteLookup};
use super::outcome::Outcome;
use super::pacing::PacingInput;
use super::refusal::{Refusal, Refused};
use super::snapshot::ConfigSnapshot;
use super::state::Gate;
use super::unnamed::warn_if_unnamed;
use crate::audit::{Decision, Retry};
use crate::identity::Signing;
use crate::pacing::{BackoffCause, Dial, Reservation, Slot, Turn};
use crate::policy::client::Client;
use crate::policy::evaluate::RequestKind;
use crate::policy::pacing::{PaceSubresources, WaitCause, is_subresource};
use crate::policy::site::{Block, Treatment};
use crate::upstream::{
    CallerId, ConnectOptions, ErrorKind, Identification, PooledConnection, ResponseBody,
    RetryCause, Route, SendError, SiteRequest, UpstreamError,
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
    pub(super) heartbeat: Option<Heartbeat>,
    /// It could have had a heartbeat, and has none.
    lacks_heartbeat: bool,
    pub(super) has_upload: bool,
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
            reservation: Reservation::new(gate.pacer.clone(), arrival.time),
            findings: Findings::default(),
            connect_options: ConnectOptions {
                http1_only: is_websocket,
                ..ConnectOptions::default()
            },
            heartbeat: None,
            lacks_heartbeat: false,
            has_upload: !request.body.is_end_stream(),
            arrival,
            request,
            kind,
            recorded: false,
        })
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        self.arrival.client()
    }

    /// Gives the request a heartbeat on `connection`, if it can have one and its client's settings
    /// ask for that.
    pub fn offer_heartbeat(&mut self, connection: &Arc<impl Interim + 'static>) {
        let head = &self.request.head;
        if head.version == Version::HTTP_11 && !self.has_upload {
            let is_on = self.client().is_ok_and(|client| client.heartbeat.is_on(&head.headers));
            self.heartbeat = is_on.then(|| Heartbeat::new(connection.clone()));
            self.lacks_heartbeat = !is_on;
        }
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

    /// Ends once an override blocks the request. It costs little until it is polled.
    pub(super) fn blocked(&self) -> impl Future<Output = Block> + Send + Sync + use<> {
        let (config, target, kind) =
            (self.config().clone(), self.request.target.clone(), self.kind);
        async move { config.overrides().blocked(|it| it.treatment(&target, kind)).await }
    }

    pub(super) fn lookup(&mut self) -> Result<SiteLookup<'_>, Refusal> {
        let request = PolicyRequest {
            client: self.arrival.client()?,
            target: &self.request.target,
            kind: self.kind,
            user_agent: self.arrival.user_agent(&self.request.head),
            headers: Some(&self.request.head.headers),
            caller: self.arrival.caller.address,
            overrides: &self.arrival.overrides,
        };
        let (config, cache) = (&self.arrival.config, &self.gate.cache);
        Ok(SiteLookup::new(request, config, cache, &mut self.findings, &mut self.reservation))
    }

    /// Passes a Retry-After on a policy file on to the pacer, unless an earlier request has.
    pub(super) async fn start_robots_backoff(&mut self) {
        let Some(RobotsBackoff { resource, entry, address }) = &self.findings.backoff else {
            return;
        };
        let Some(wait) = entry.backoff().filter(|_| !entry.is_backoff_started()) else { return };
        let Ok(input) = pacing_input(&self.arrival, &self.request, *address) else { return };
        let cause = BackoffCause {
            status: entry.record.retry_after().and_then(|it| it.status),
            url: format!("{}{}", input.origin, resource.path()),
            time: entry.record.fetched,
        };
        Box::pin(self.gate.pacer.back_off(input.fetch(), wait, cause)).await;
        entry.set_backoff_started();
    }

    pub(super) async fn wait_for_turn(&mut self, route: &Route) -> Result<Option<Turn>, Refusal> {
        let (input, head) =
            (pacing_input(&self.arrival, &self.request, route.address())?, &self.request.head);
        let Findings { evidence, agents, .. } = &self.findings;
        let gaps = self.arrival.gaps(head, &self.request.target);
        let key_id = self.arrival.signing(head, &self.request.target).map(Signing::key_id);
        let request = input.page(evidence, agents, gaps, self.arrival.user_agent(head), key_id);
        Ok(self.reservation.wait_for_turn(&request).await?)
    }

    pub(super) async fn connect(&mut self, route: &Route) -> Result<SiteConnection, Refusal> {
        self.reservation.start_wait(WaitCause::Connect);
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

    pub(super) async fn take_slot(
        &mut self,
        turn: Turn,
        connection: &SiteConnection,
    ) -> Result<Option<Slot>, Refusal> {
        let dial = match connection {
            SiteConnection::Http(_) | SiteConnection::Tunnel(_) => Dial::Connected,
            SiteConnection::Failed(_) => Dial::Failed,
        };
        Ok(self.reservation.take_slot(turn, &self.request.target.origin, dial).await?)
    }

    /// Makes one attempt.
    pub(super) fn send(
        &mut self,
        connection: PooledConnection,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        let Self { arrival, request, .. } = self;
        if let Ok(client) = arrival.client() {
            warn_if_unnamed(client, arrival.user_agent(&request.head));
        }
        let signing = arrival.signing(&request.head, &request.target);
        connection
            .send(request, Identification { user_agent: arrival.configured_user_agent(), signing })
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

    /// Tells the operator, if the client has hung up in the queue. Gives what would help.
    fn warn_of_hang_up(&self) -> Option<String> {
        let cause = self.reservation.waited_for().filter(|_| self.reservation.is_queued())?;
        let is_paced_subresource = is_subresource(&self.request.head.headers)
            && self.client().is_ok_and(|it| {
                it.pace_subresources.for_request(&self.request.head.headers)
                    == PaceSubresources::All
            });
        let hang_up = HangUp { cause, is_paced_subresource, lacks_heartbeat: self.lacks_heartbeat };
        Some(hang_up.report(&self.request.target.origin.host, self.arrival.time.elapsed()))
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
            notices: evidence.notices[..].into(),
            tdmrep_sha256: evidence.tdmrep_sha256,
            ai_txt_sha256: evidence.ai_txt_sha256,
            unreachable: evidence.unreachable[..].into(),
            waited_for: self.reservation.waited_for(),
            fleet_outage: self.reservation.in_fleet_outage(),
            ..self.arrival.decision(Some(head), Some(target), outcome)
        }
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        if !self.recorded {
            let (outcome, hint) = (Outcome::refused(&Refusal::ClientGone), self.warn_of_hang_up());
            self.gate
                .audit
                .refusal(&Decision { hint: hint.map(Into::into), ..self.decision(&outcome) });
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

fn pacing_input<'a>(
    arrival: &'a Arrival,
    request: &'a SiteRequest,
    address: Option<IpAddr>,
) -> Result<PacingInput<'a>, Refusal> {
    let (settings, origin) = (&arrival.config.settings, &request.target.origin);
    Ok(PacingInput {
        settings,
        overrides: &arrival.overrides,
        client: arrival.client()?,
        caller: arrival.caller.address,
        origin,
        address,
    })
}
