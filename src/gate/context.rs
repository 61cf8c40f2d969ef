//! One request on its way through the gate, and the steps that [`Gate::admit`] takes with it.

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Response};
use hyper::body::Body;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tracing::{Span, debug};

use super::arrival::{Arrival, Caller, reject};
use super::cache_steps::{self, PageLookup, turn_to_fetch};
use super::decision::Gate;
use super::heartbeat::{Heartbeat, Interim};
use super::held::HeldRequest;
use super::late_verdict::UnjudgedRequest;
use super::lookup::{Findings, SiteLookup};
use super::quota::LimitedRequest;
use super::refusal::Refused;
use super::request::PolicyRequest;
use super::warnings::{HangUp, warn_if_unnamed};
use crate::audit::{self, Decision, Id, Retry, Terms};
use crate::config::Settings;
use crate::pacing::{Allowance, BackoffCause, Dial, PacingError, Reservation, Slot, Turn};
use crate::page_cache::{Answered, Transaction};
use crate::policy::browser::{BrowserRequest, PageState};
use crate::policy::client::{Client, Mode};
use crate::policy::evaluate::RequestKind;
use crate::policy::heartbeat::{HeartbeatMode, SentRequest};
use crate::policy::pacing::WaitCause;
use crate::policy::site::{Block, Treatment};
use crate::policy::usage::Signal;
use crate::policy::verdict::{Outcome, Reason, Refusal};
use crate::target::Target;
use crate::upstream::{
    CallerId, ConnectOptions, DestinationDenied, ErrorKind, Identification, PooledConnection,
    ResponseBody, RetryCause, Route, SendError, SiteRequest, UpstreamError,
};

/// The context owns the request, so what is evaluated is what is sent. It records exactly one
/// decision: if it is dropped before there is one, it records `client_gone`.
pub struct RequestContext {
    gate: Arc<Gate>,
    arrival: Arrival,
    request: SiteRequest,
    reservation: Reservation,
    /// Present if the client has a quota or a rate, until the attempt has ended.
    allowance: Option<Box<Allowance>>,
    findings: Findings,
    /// Present if the page cache has a part in the request, until the site has answered.
    page: Option<Box<Transaction>>,
    /// Present if the request's latest attempt is observed, and so has had no turn.
    skipped_turn: Option<Box<SkippedTurn>>,
    connect_options: ConnectOptions,
    /// The latest connection that was made for the request has legacy TLS.
    has_legacy_tls: bool,
    heartbeat: Option<Heartbeat>,
    /// The request could have had a heartbeat, but its client's settings give it none.
    lacks_heartbeat: bool,
    is_recorded: bool,
}

/// What a request will leave on.
pub(super) enum SiteConnection {
    Http(PooledConnection),
    Tunnel(TcpStream),
    Failed(UpstreamError),
}

/// What would have decided when an observed request leaves.
struct SkippedTurn {
    terms: Option<Terms>,
    /// The site's address, by which it may be paced.
    address: Option<IpAddr>,
}

impl RequestContext {
    /// A CONNECT stands for a tunnel to its target's origin.
    pub fn new(gate: &Arc<Gate>, caller: Caller, request: SiteRequest) -> Box<Self> {
        let is_websocket = request.is_websocket();
        let kind = match request.head.method {
            Method::CONNECT => RequestKind::Tunnel,
            Method::GET | Method::HEAD if !is_websocket => RequestKind::Read,
            _ => RequestKind::Other,
        };
        let mut arrival = Arrival::new(gate, caller, kind, Some(&request.target));
        arrival.browser = BrowserRequest::of(&request.head.headers).map(|asked| {
            let is_subresource = asked != BrowserRequest::Document;
            let caller = is_subresource.then(|| arrival.page_caller(&request.head)).flatten();
            let page = caller.map(|it| gate.pacer.page_loads().on_subresource(&it, arrival.time));
            (asked, page.unwrap_or(PageState::Closed))
        });
        arrival.span.in_scope(|| {
            let url =
                || audit::redact(&request.target, &arrival.config.settings.audit.redact_query).0;
            debug!("{} {} from {}", request.head.method, url(), arrival.caller.peer);
        });
        Box::new(Self {
            gate: gate.clone(),
            reservation: Reservation::new(gate.pacer.clone(), arrival.time),
            allowance: None,
            findings: Findings::default(),
            page: None,
            skipped_turn: None,
            connect_options: ConnectOptions {
                http1_only: is_websocket,
                ..ConnectOptions::default()
            },
            has_legacy_tls: false,
            heartbeat: None,
            lacks_heartbeat: false,
            arrival,
            request,
            is_recorded: false,
        })
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        self.arrival.client()
    }

    pub fn caller(&self) -> &Caller {
        &self.arrival.caller
    }

    pub fn target(&self) -> &Target {
        &self.request.target
    }

    /// What the operator's settings say about the target.
    pub fn treatment(&self) -> &Treatment {
        self.arrival.treatment(&self.request.target)
    }

    /// Gives the request a heartbeat on `connection`, if it can have one and its client's settings
    /// ask for one.
    pub fn offer_heartbeat(&mut self, connection: &Arc<impl Interim + 'static>) {
        let request = SentRequest {
            head: &self.request.head,
            has_body: !self.request.body.is_end_stream(),
            has_lower_case_host: connection.has_lower_case_host(),
        };
        if let Ok(client) = &self.arrival.client
            && !self.treatment().is_passthrough()
        {
            let start = |beats| Heartbeat::new(connection.clone(), beats, self.arrival.time);
            self.heartbeat = client.heartbeat.beats(request).map(start);
            self.lacks_heartbeat =
                self.heartbeat.is_none() && HeartbeatMode::Auto.beats(request).is_some();
        }
    }

    /// Refuses the request, and records the refusal.
    pub fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        self.is_recorded = true;
        self.gate.audit.refusal(&self.decision(&Outcome::refused(&refusal)));
        self.for_client(refusal)
    }

    /// Ends a CONNECT without a decision, because each request inside it gets its own.
    pub fn intercept(mut self: Box<Self>) {
        self.is_recorded = true;
        self.span().in_scope(|| debug!("intercepting the connection"));
    }

    // The steps of the decision, in the order in which they run.

    /// Takes up the settings and overrides that are in force, if they have changed, and with them
    /// the client's quota and rate.
    pub(super) fn refresh(&mut self) {
        if !self.is_current() {
            debug!("the settings or overrides have changed");
            self.skipped_turn = None;
            self.arrival.refresh(&self.gate, &self.request.target);
            // The request may now be sent under another name, and so belong to another page.
            match &mut self.page {
                Some(page) if self.is_recorded => page.forbid_storing(),
                page => *page = None,
            }
        }
        let client = self.arrival.client.as_ref().ok();
        let current = client.and_then(|it| self.gate.pacer.accounts().allowance(it));
        if let Some(earlier) = mem::replace(&mut self.allowance, current)
            && let Some(current) = &mut self.allowance
        {
            current.follow(*earlier);
        }
    }

    pub(super) fn lookup(&mut self) -> Result<SiteLookup<'_>, Refusal> {
        let request = self.arrival.policy(&self.request.head, &self.request.target)?;
        let Self { gate, findings, reservation, .. } = self;
        Ok(SiteLookup::new(request, &gate.cache, findings, reservation)
            .with_grace(&gate.late_verdicts))
    }

    pub(super) fn has_page_cache(&self) -> bool {
        self.arrival.config.page_cache().is_some()
    }

    /// Looks for a stored page that answers the request. A retry is never answered from the cache.
    pub(super) async fn look_up_page(&mut self, outcome: &Outcome) -> Result<PageLookup, Refusal> {
        let Self { arrival, request: SiteRequest { head, target, body }, page, .. } = self;
        let policy = arrival.policy(head, target)?;
        let is_plain_read = arrival.kind == RequestKind::Read && body.is_end_stream();
        let Some(cache) = policy.page_cache().filter(|_| is_plain_read && !self.is_recorded) else {
            return cache_steps::bypass(arrival.config.settings.is_offline(), is_plain_read);
        };
        let page = page.get_or_insert_with(|| {
            Transaction::begin(cache, target, policy.for_page_cache(head), arrival.time.elapsed())
        });
        // An unjudged page is not stored, since a policy file that has yet to come may forbid that.
        if outcome.reason == Reason::Unjudged
            || self.findings.evidence.signals.iter().any(Signal::forbids_storing)
        {
            page.forbid_storing();
        }
        cache_steps::look_up(page, &mut self.reservation, policy).await
    }

    /// `None` if the client has neither a quota nor a rate.
    pub(super) fn limited(&mut self) -> Option<LimitedRequest<'_>> {
        Some(LimitedRequest {
            allowance: self.allowance.as_deref_mut()?,
            policy: self.arrival.policy(&self.request.head, &self.request.target).ok()?,
            findings: &self.findings,
            reservation: &mut self.reservation,
            page: (!self.is_recorded).then_some(&mut self.page),
        })
    }

    /// Returns `None` if the request has had to wait, and must be evaluated again.
    pub(super) async fn wait_for_turn(&mut self, route: &Route) -> Result<Option<Turn>, Refusal> {
        let policy = self.arrival.policy(&self.request.head, &self.request.target)?;
        let request = policy.pacing(&self.findings, route.address());
        let reservation = &mut self.reservation;
        let turn = match self.page.as_mut().filter(|_| !self.is_recorded) {
            Some(page) => Box::pin(turn_to_fetch(page, reservation, &request)).await,
            None => reservation.wait_for_turn(&request).await,
        };
        turn.map_err(|error| policy.refusal(error))
    }

    /// Connects an observed request without a turn. `None` means that the settings have changed
    /// during the dial, and the request must be evaluated again.
    pub(super) async fn skip_turn(
        &mut self,
        route: &Route,
    ) -> Result<Option<SiteConnection>, Refusal> {
        self.reservation.give_up();
        let address = route.address();
        let terms = self.policy()?.terms(&self.findings, address);
        self.skipped_turn = Some(Box::new(SkippedTurn { terms, address }));
        let connection = self.connect(route).await?;
        Ok(self.is_current().then_some(connection))
    }

    pub(super) async fn connect(&mut self, route: &Route) -> Result<SiteConnection, Refusal> {
        self.reservation.start_wait(WaitCause::Connect);
        self.connect_options.is_passthrough = self.treatment().is_passthrough();
        self.connect_options.is_insecure =
            self.arrival.site().is_some_and(|it| it.insecure.is_some());
        self.connect_options.caller = Some(CallerId {
            connection: self.arrival.caller.connection,
            client: self.client().ok().and_then(|client| client.name.clone()),
        });
        let upstream = self.arrival.config.upstream();
        let origin = &self.request.target.origin;
        let connected = match self.arrival.kind {
            RequestKind::Tunnel => {
                Box::pin(upstream.open_stream(origin, route)).await.map(SiteConnection::Tunnel)
            }
            RequestKind::Read | RequestKind::Other => upstream
                .connect(origin, route, &self.connect_options)
                .await
                .map(SiteConnection::Http),
        };
        self.has_legacy_tls =
            matches!(&connected, Ok(SiteConnection::Http(it)) if it.has_legacy_tls());
        match connected {
            Err(error) if error.kind == ErrorKind::Exhausted => {
                Err(Refusal::new(Reason::Overloaded, error.cause))
            }
            connected => Ok(connected.unwrap_or_else(SiteConnection::Failed)),
        }
    }

    /// Whether the settings and overrides under which the request was evaluated are still in force.
    pub(super) fn is_current(&self) -> bool {
        let Arrival { config, overrides, .. } = &self.arrival;
        Arc::ptr_eq(config, &self.gate.config.load()) && config.overrides().is_current(overrides)
    }

    pub(super) fn keep_turn(&mut self, turn: Turn) {
        self.reservation.keep_turn(turn);
    }

    /// Returns `None` if the host is no longer free, and the request is back in the queue.
    pub(super) fn take_slot(
        &mut self,
        turn: Turn,
        connection: &SiteConnection,
    ) -> impl Future<Output = Result<Option<Slot>, PacingError>> {
        self.reservation.take_slot(turn, &self.request.target.origin, connection.dial())
    }

    /// Records the decision, in one write with those of the other requests that are ready.
    pub(super) async fn record(&mut self, outcome: &Outcome) -> Result<(), Refusal> {
        self.is_recorded = true;
        Ok(self.gate.audit.decision(&self.decision(outcome)).await?)
    }

    /// For a request that leaves unjudged, starts the task that records its verdict once the site's
    /// files have come.
    pub(super) fn judge_later(&mut self, outcome: &Outcome) {
        if let Some(grace) = self.findings.grace.take()
            && outcome.reason == Reason::Unjudged
        {
            let mut head = self.request.head.clone();
            head.extensions.clear();
            self.gate.late_verdicts.judge(UnjudgedRequest {
                gate: self.gate.clone(),
                arrival: self.arrival.clone(),
                head,
                target: self.request.target.clone(),
                grace,
            });
        }
    }

    /// Makes one attempt at the request.
    pub(super) fn send(
        &mut self,
        connection: PooledConnection,
    ) -> impl Future<Output = Result<Response<ResponseBody>, SendError>> {
        debug!("sending the request");
        let Self { arrival, request, page, .. } = self;
        if let Some(page) = page {
            if connection.is_authenticated(&request.head.headers) {
                page.forbid_storing();
            }
            page.on_send(&mut request.head.headers);
        }
        let signing = arrival.policy(&request.head, &request.target).ok().and_then(|policy| {
            warn_if_unnamed(policy.client, policy.user_agent);
            policy.signing()
        });
        let user_agent = arrival.user_agent(None, Some(&request.target));
        connection.send(request, Identification { user_agent, signing })
    }

    /// Shows the site's last answer to the page cache.
    pub(super) fn offer_to_page_cache(
        &mut self,
        response: &mut Response<ResponseBody>,
    ) -> Answered {
        if let Some(mut page) = self.page.take() {
            if response.body().is_guessed() {
                page.forbid_storing();
            }
            return page.on_response(response);
        }
        if let Some(cache) = self.arrival.config.page_cache() {
            let uses_cache = self.policy().is_ok_and(|policy| policy.page_cache().is_some());
            cache_steps::on_bypassed(cache, &self.request, response, uses_cache);
        }
        Answered::Relay(None)
    }

    /// Holds back the clients that keep a pace, after a site has told an observed request "too fast".
    pub(super) async fn back_off_others(&mut self, wait: Option<Duration>, cause: BackoffCause) {
        let address = self.skipped_turn.as_ref().and_then(|it| it.address);
        let Ok(request) = self.policy().map(|it| it.fetch_pacing(address)) else { return };
        self.gate.pacer.back_off(request, wait, cause).await;
    }

    /// Makes the next connection avoid whatever made the last attempt fail.
    pub(super) fn avoid(&mut self, cause: &RetryCause) {
        cause.avoid_in(&mut self.connect_options);
    }

    pub(super) fn reservation(&mut self) -> &mut Reservation {
        &mut self.reservation
    }

    /// `status` is that of an answer of "too fast" to the attempt before.
    pub(super) async fn record_retry(
        &mut self,
        attempt: u32,
        cause: &str,
        status: Option<u16>,
        outcome: &Outcome,
    ) -> Result<(), Refusal> {
        let retry =
            Retry { attempt, cause: cause.into(), status, decision: self.decision(outcome) };
        Ok(self.gate.audit.retry(&retry).await?)
    }

    /// If the client is a browser that is being given a document, lets it load what the page needs.
    pub(super) fn start_page_load(&self) {
        if let Some((BrowserRequest::Document, _)) = self.arrival.browser
            && let Some(caller) = self.arrival.page_caller(&self.request.head)
        {
            self.gate.pacer.page_loads().on_document(caller, Instant::now());
        }
    }

    /// Refuses and records the request for a loopback URL to which the site redirects the client.
    pub(super) fn refuse_redirect(&self, target: Target) -> Box<Refused> {
        let refusal = DestinationDenied::LedToLoopback(self.request.target.origin.host.clone());
        let caller = self.arrival.caller.clone();
        let refused = reject(&self.gate, caller, None, Some(target), refusal.into());
        debug!("the site redirects to this machine; refused the redirect as {}", refused.id);
        refused
    }

    /// What the client is told of a refusal. Nothing is recorded.
    pub(super) fn for_client(&mut self, refusal: Refusal) -> Box<Refused> {
        let evidence = &mut self.findings.evidence;
        Box::new(Refused {
            id: self.arrival.id,
            url: Some(self.request.target.clone()),
            matched_agent: evidence.matched_agent.take(),
            rule: evidence.rule.take().filter(|_| refusal.reason == Reason::RobotsDisallowed),
            body: self.arrival.refusal_body(),
            refusal,
        })
    }

    // What the permit and the response stages need to know.

    pub(super) fn id(&self) -> Id {
        self.arrival.id
    }

    /// The span that puts the request's id on each of its debug lines.
    pub(super) fn span(&self) -> &Span {
        &self.arrival.span
    }

    pub(super) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    pub(super) fn request(&self) -> &SiteRequest {
        &self.request
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.arrival.config.settings
    }

    pub(super) fn fetched(&self) -> Option<Instant> {
        self.findings.fetched
    }

    pub(super) fn agents(&self) -> &Arc<[String]> {
        &self.findings.agents
    }

    pub(super) fn allowance(&mut self) -> &mut Option<Box<Allowance>> {
        &mut self.allowance
    }

    pub(super) fn heartbeat(&mut self) -> &mut Option<Heartbeat> {
        &mut self.heartbeat
    }

    /// Ends once an override blocks the request. The future costs little until it is polled.
    pub(super) fn blocked(&self) -> impl Future<Output = Block> + Send + Sync + use<> {
        let config = self.arrival.config.clone();
        let target = self.request.target.clone();
        let kind = self.arrival.kind;
        async move { config.overrides().blocked(|it| it.treatment(&target, kind)).await }
    }

    pub(super) fn held(&self) -> HeldRequest {
        let Self { arrival, request: SiteRequest { head, target, .. }, .. } = self;
        HeldRequest {
            id: arrival.id,
            arrived: arrival.time,
            config: arrival.config.clone(),
            client: arrival.client.as_ref().ok().cloned(),
            method: head.method.clone(),
            kind: arrival.kind,
            target: target.clone(),
            user_agent: arrival.user_agent(Some(head), Some(target)).cloned(),
        }
    }

    /// Whether the request is a GET or HEAD that opens no WebSocket.
    pub(super) fn is_read(&self) -> bool {
        self.arrival.kind == RequestKind::Read
    }

    /// Whether a script of an open page has made the request. The site may then delay its answer on
    /// purpose.
    pub(super) fn may_be_long_poll(&self) -> bool {
        let browser = self.arrival.browser;
        matches!(browser, Some((BrowserRequest::Dynamic, PageState::Open | PageState::Loading)))
    }

    pub(super) fn mode(&self) -> Mode {
        let of_client = self.arrival.client.as_ref().map_or(Mode::Enforce, |client| client.mode);
        self.arrival.site().and_then(|site| site.mode).unwrap_or(of_client)
    }

    pub(super) fn is_observed(&self) -> bool {
        self.mode() == Mode::Observe && !self.treatment().is_passthrough()
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    /// The request with the settings that apply to it.
    pub(super) fn policy(&self) -> Result<PolicyRequest<'_, '_>, Refusal> {
        self.arrival.policy(&self.request.head, &self.request.target)
    }

    fn decision<'a>(&'a self, outcome: &'a Outcome) -> Decision<'a> {
        let SiteRequest { head, target, .. } = &self.request;
        let now = Instant::now();
        let is_about_page = outcome.is_forwarded() || outcome.reason == Reason::NotCached;
        let mut decision = Decision {
            page_cache: self.page.as_ref().filter(|_| is_about_page).map(|page| page.usage()),
            waited: now - self.arrival.time,
            waited_for: self.reservation.waited_for(now),
            fleet_outage: self.reservation.in_fleet_outage(),
            ..self.arrival.decision(Some(head), Some(target), &self.findings, outcome)
        };
        if let Some(skipped) = self.skipped_turn.as_ref().filter(|_| decision.is_forwarded()) {
            decision.would_keep = skipped.terms.clone().map(Box::new);
        }
        if decision.is_hit() {
            decision.signed_by = None;
        } else if self.has_legacy_tls && outcome.is_forwarded() {
            decision.set_legacy_tls();
        }
        decision
    }

    /// If the client has hung up in the queue, warns the operator and returns what would help.
    fn warn_of_hang_up(&self) -> Option<String> {
        let cause =
            self.reservation.waited_for(Instant::now()).filter(|_| self.reservation.is_queued())?;
        let is_subresource =
            self.arrival.browser.is_some_and(|it| it.0 != BrowserRequest::Document);
        let is_slowed = self.policy().is_ok_and(|policy| policy.is_slowed());
        let hang_up =
            HangUp { cause, is_subresource, is_slowed, lacks_heartbeat: self.lacks_heartbeat };
        Some(hang_up.report(&self.request.target.origin.host, self.arrival.time.elapsed()))
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        if !self.is_recorded {
            let gone = Refusal::new(Reason::ClientGone, "the client hung up while it waited");
            let outcome = Outcome::refused(&gone);
            let hint = self.warn_of_hang_up().map(Into::into);
            self.gate.audit.refusal(&Decision { hint, ..self.decision(&outcome) });
        }
    }
}

impl SiteConnection {
    pub(super) fn dial(&self) -> Dial {
        match self {
            Self::Http(_) | Self::Tunnel(_) => Dial::Connected,
            Self::Failed(_) => Dial::Failed,
        }
    }
}
