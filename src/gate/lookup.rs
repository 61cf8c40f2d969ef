//! The I/O around one evaluation: loading the site's policy files, and resolving its address.
//! An offline gate does neither. It judges by the stored files, and its routes cannot be dialled.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tracing::debug;

use super::late_verdict::{Grace, LateVerdicts};
use super::refusal::bad_gateway;
use super::request::PolicyRequest;
use crate::audit::{CacheUse, Decision, Id};
use crate::identity::Signing;
use crate::pacing::{BackoffCause, LongWait, PacingError, Reservation};
use crate::policy::address::shares_loopback;
use crate::policy::client::{Client, Mode};
use crate::policy::entry::{Key, Resource, RetryAfter};
use crate::policy::evaluate::{
    Action, Evidence, FileState, PolicyInput, SiteFiles, agents, evaluate,
};
use crate::policy::loopback;
use crate::policy::pacing::WaitCause;
use crate::policy::site::{Block, Site, Treatment};
use crate::policy::verdict::{Outcome, Reason, Refusal};
use crate::robots_cache::{
    self, Entry, FetchContext, RobotsCache, RobotsReply, SiteCredentials, Superseded,
};
use crate::target::Host;
use crate::text;
use crate::upstream::{DestinationDenied, ErrorKind, Route};

/// One evaluation of a request, with the files that have been loaded for it so far.
pub struct SiteLookup<'a> {
    request: PolicyRequest<'a, 'a>,
    input: PolicyInput<'a>,
    evidence: &'a mut Evidence,
    cache_use: &'a mut Option<CacheUse>,
    fetched: &'a mut Option<Instant>,
    grace: &'a mut Option<Grace>,
    lacks_robots: &'a mut bool,
    /// Present for a crawler's own request, which under `observe` must not wait long for a file.
    late_verdicts: Option<&'a LateVerdicts>,
    reservation: &'a mut Reservation,
    cache: &'a Arc<RobotsCache>,
    fetch_context: FetchContext,
    robots: Option<Arc<Entry>>,
    tdmrep: Option<Arc<Entry>>,
    ai_txt: Option<Arc<Entry>>,
    route: Option<Route>,
    backoff: Option<RobotsBackoff>,
}

/// What evaluating a request has found. It outlives the lookup, so that a request that is refused
/// or abandoned halfway is recorded with all that was known.
#[derive(Default)]
pub struct Findings {
    pub agents: Arc<[String]>,
    pub cache: Option<CacheUse>,
    /// When the request last stopped waiting for the fetch of a file.
    pub fetched: Option<Instant>,
    pub evidence: Evidence,
    /// Present once an observed request has lacked a file.
    pub grace: Option<Grace>,
    /// Whether the site has answered for robots.txt with a Retry-After, and the gate has no copy.
    pub lacks_robots: bool,
}

/// A Retry-After on a policy file that binds the request.
struct RobotsBackoff {
    resource: Resource,
    entry: Arc<Entry>,
    /// The site's address, if its name had to be resolved.
    address: Option<IpAddr>,
}

/// Where the response to an allowed request comes from. `T` is first the site's [`Destination`],
/// and after the wait a connection to it.
pub enum Allowed<T> {
    Forward(Outcome, T),
    Local(Box<RobotsReply>),
}

/// A site that has passed the address guard.
pub struct Destination {
    pub route: Route,
    /// Set once a refetch or a `cache clear` has replaced the robots.txt that allowed the request.
    pub superseded: Option<Superseded>,
}

impl<'a> SiteLookup<'a> {
    pub fn new(
        request: PolicyRequest<'a, 'a>,
        cache: &'a Arc<RobotsCache>,
        findings: &'a mut Findings,
        reservation: &'a mut Reservation,
    ) -> Self {
        findings.agents = agents(request.client, request.user_agent);
        findings.evidence = Evidence::default();
        let Findings { agents, cache: cache_use, fetched, evidence, grace, lacks_robots } =
            findings;
        let input = request.input(agents);
        let credentials = request.headers.and_then(|headers| {
            SiteCredentials::of(headers, request.client.name.as_ref(), || input.is_for_robots_txt())
        });
        let settings = &request.config.settings;
        let fetch_context = FetchContext {
            settings: settings.clone(),
            upstream: request.config.upstream().clone(),
            user_agent: FetchContext::user_agent(request.user_agent, agents),
            client: request.client.name.as_ref().filter(|_| settings.sites.has_clients()).cloned(),
            signer: request.signer().cloned(),
            from_loopback: shares_loopback(request.caller),
            crawl_delay: Duration::ZERO,
            on_unreachable: input.on_unreachable,
            max_wait: request.client.max_wait,
            depth: 0,
            credentials,
        };
        Self {
            request,
            input,
            evidence,
            cache_use,
            fetched,
            grace,
            lacks_robots,
            late_verdicts: None,
            reservation,
            cache,
            fetch_context,
            robots: None,
            tdmrep: None,
            ai_txt: None,
            route: None,
            backoff: None,
        }
    }

    /// Lets an observed request leave unjudged once its origin's grace is over.
    pub fn with_grace(self, late_verdicts: &'a LateVerdicts) -> Self {
        Self { late_verdicts: Some(late_verdicts), ..self }
    }

    /// Evaluates the request, loading the files that the policy asks for. The destination passes
    /// the address guard before anything is fetched or allowed, but a name is not resolved only to
    /// be refused by rules that are cached.
    pub async fn check(&mut self) -> Result<Allowed<Destination>, Refusal> {
        if self.is_guarded_first() {
            self.route = Some(self.take_route().await?);
        }
        let outcome = loop {
            match self.evaluate() {
                Action::Load(file) if self.is_offline() => {
                    Box::pin(self.load_offline(file)).await?;
                }
                Action::Load(file) if self.input.mode == Mode::Observe => {
                    if let Some(unjudged) = Box::pin(self.load_observed(file)).await? {
                        break unjudged;
                    }
                }
                Action::Load(file) => Box::pin(self.load(file)).await?,
                Action::Refuse(refusal) => return Err(refusal),
                Action::AnswerRobotsTxt => {
                    self.take_route().await?;
                    let entry = self.robots.take().expect("the policy answers from a loaded file");
                    return Ok(Allowed::Local(entry.reply_for(&self.fetch_context).into()));
                }
                Action::Forward(outcome) => break outcome,
            }
        };
        let superseded = self.robots.take().map(|entry| entry.superseded());
        // Let go of the files, which may be large, before waiting for DNS.
        (self.tdmrep, self.ai_txt) = (None, None);
        let route = self.take_route().await?;
        Ok(Allowed::Forward(outcome, Destination { route, superseded }))
    }

    /// Like [`Self::check`], but with no fetch and no query to a name server, so the address is
    /// guarded and returned only if it is known. [`Action::Load`] names a file that the gate lacks.
    pub async fn check_cached(&mut self) -> Result<(Action, Option<IpAddr>), Refusal> {
        if self.is_guarded_first() {
            self.route = Some(self.take_route().await?);
        }
        let action = loop {
            match self.evaluate() {
                Action::Load(file) if self.is_offline() => self.load_offline(file).await?,
                Action::Load(file) if self.load_from_store(file).await => {}
                Action::Refuse(refusal) => return Err(refusal),
                action => break action,
            }
        };
        if self.request.config.upstream().is_resolved(&self.request.target.origin) {
            self.route = Some(self.take_route().await?);
        }
        Ok((action, self.route.as_ref().and_then(Route::address)))
    }

    /// Passes a Retry-After on a policy file on to the pacer, unless an earlier request has done so.
    pub async fn start_backoff(&mut self) {
        let Some(RobotsBackoff { resource, entry, address }) = &self.backoff else { return };
        let Some(wait) = entry.backoff().filter(|_| !entry.is_backoff_started()) else { return };
        let cause = BackoffCause {
            status: entry.record.retry_after().and_then(|it| it.status),
            url: self.key(*resource).to_string(),
            time: entry.record.fetched,
        };
        let request = self.request.fetch_pacing(*address);
        Box::pin(self.reservation.pacer().back_off(request, Some(wait), cause)).await;
        entry.set_backoff_started();
    }

    /// Evaluates the request as far as the files in memory allow.
    fn evaluate(&mut self) -> Action {
        loop {
            let action;
            (action, *self.evidence) = evaluate(&self.input, self.files());
            match action {
                Action::Load(file) => {
                    let (key, context) = (&self.key(file), &self.fetch_context);
                    let found = match self.is_offline() {
                        true => self.cache.get_newest_in_memory(key, context),
                        false => self.cache.get_in_memory(key, context),
                    };
                    let is_exempt = matches!(self.input.treatment, Treatment::Exempt(_));
                    match found {
                        Some(found) => self.insert(file, found),
                        // An exempt request waits out one Retry-After. If it asked again after each,
                        // a robots.txt that always gives one would never let it leave.
                        None if is_exempt && *self.lacks_robots => {
                            self.input.keeps_crawl_delay = false;
                        }
                        None => return action,
                    }
                }
                Action::Refuse(refusal) if refusal.reason == Reason::RobotsUnreachable => {
                    return Action::Refuse(self.with_next_fetch(refusal));
                }
                _ => return action,
            }
        }
    }

    fn files(&self) -> SiteFiles<'_> {
        let context = &self.fetch_context;
        let [robots, tdmrep, ai_txt] = [&self.robots, &self.tdmrep, &self.ai_txt]
            .map(|entry| entry.as_ref().map_or(FileState::NotLoaded, |it| it.state(context)));
        let failure = self.robots.as_ref().and_then(|it| Some(&*it.record.failure.as_ref()?.cause));
        let varies_by_caller = self.input.is_for_robots_txt()
            && !self.is_offline()
            && self.robots.as_ref().is_some_and(|entry| entry.varies_for(context));
        SiteFiles { robots, tdmrep, ai_txt, failure, varies_by_caller }
    }

    /// Tells a client whose robots.txt is unreachable when the next fetch is due. If waiting will
    /// not help, as with an unknown name or a bad certificate, the refusal becomes a 502. Offline
    /// there is no next fetch, and the file is simply not stored.
    fn with_next_fetch(&self, refusal: Refusal) -> Refusal {
        let Some(entry) = &self.robots else { return refusal };
        if self.is_offline() {
            let cause = entry.record.failure.as_ref().map(|failure| &*failure.cause);
            return not_stored(Resource::Robots, cause);
        }
        let permanent = entry.record.failure.as_ref().and_then(|it| it.permanent.as_deref());
        match ErrorKind::PERMANENT.into_iter().find(|kind| Some(kind.as_str()) == permanent) {
            Some(kind) => Refusal { setting: refusal.setting, ..bad_gateway(kind, &refusal.why) },
            None => refusal.retry_after(entry.remaining(self.fetch_context.lifetimes())),
        }
    }

    /// Loads a file from the store, or else resolves the site's name and fetches the file.
    async fn load(&mut self, resource: Resource) -> Result<(), Refusal> {
        // A large robots.txt is not held in memory while another file is fetched.
        self.robots.take_if(|entry| entry.is_large());
        self.fetch_context.share_with_all_clients(&self.request.target.origin);
        self.fetch_context.crawl_delay = self.evidence.crawl_delay.unwrap_or_default();
        self.reservation.start_wait(WaitCause::Robots);
        if self.load_from_store(resource).await {
            return Ok(());
        }
        debug!("{} is not cached", resource.path());
        let route = self.take_route().await?;
        // A name with a trailing dot that does not exist is refused here, and not cached as a
        // failure: the entry is shared with the name without the dot, which a search domain may
        // still find.
        if let Some(error) =
            route.no_such_name().filter(|_| self.request.target.origin.trailing_dot)
        {
            return Err(error.into());
        }
        self.reservation.start_wait(WaitCause::Robots);
        let key = self.key(resource);
        let mut request = self.request.fetch_pacing(route.address());
        request.fetch_gap.take_if(|_| resource != Resource::Robots);
        self.route = Some(route);
        let mut permit = self.reservation.try_fetch(&request);
        let found = loop {
            let held = permit.map(|permit| Box::new(permit) as _);
            // An observed request has left, or is about to, so `status` must not show it as held.
            let is_held = self.input.mode != Mode::Observe;
            let waiting = is_held.then(|| self.reservation.await_robots(&key.origin.host));
            let found = tokio::select! {
                biased;
                found = self.cache.get(&key, &self.fetch_context, held) => found,
                too_long = self.follow_pauses(&key), if resource == Resource::Robots => return Err(too_long),
                () = self.closed() => return Err(PacingError::Closed.into()),
            };
            drop(waiting);
            match found {
                Err(robots_cache::Error::NoPermit) => {
                    permit = self.reservation.fetch(&request).await?;
                }
                found => break found?,
            }
        };
        *self.fetched = Some(Instant::now());
        self.insert(resource, found);
        Ok(())
    }

    /// Loads a file for an observed request. Gives the outcome with which the request leaves if the
    /// file does not come in time, or if the gate cannot load it.
    async fn load_observed(&mut self, resource: Resource) -> Result<Option<Outcome>, Refusal> {
        let origin = &self.request.target.origin;
        let grace = &mut *self.grace;
        let ends =
            self.late_verdicts.map(|all| grace.get_or_insert_with(|| all.grace(origin)).ends());
        let loaded = match ends {
            None => Some(self.load(resource).await),
            Some(ends) if ends <= Instant::now() => None,
            Some(ends) => timeout_at(ends, self.load(resource)).await.ok(),
        };
        match loaded {
            Some(Ok(())) => Ok(None),
            Some(Err(refusal)) if refusal.reason.is_permanent() => Err(refusal),
            Some(Err(refusal)) => Ok(Some(Outcome::unjudged(refusal.why))),
            None => Ok(Some(Outcome::unjudged(format!("{} had not come yet", resource.path())))),
        }
    }

    /// Loads a file from the store, however old it is.
    async fn load_offline(&mut self, resource: Resource) -> Result<(), Refusal> {
        self.reservation.start_wait(WaitCause::Robots);
        let found = self.cache.get_newest(&self.key(resource), &self.fetch_context).await;
        self.insert(resource, found.ok_or_else(|| not_stored(resource, None))?);
        Ok(())
    }

    /// Ends when a gate that is stopping sends no more requests.
    async fn closed(&self) {
        sleep_until(self.reservation.pacer().closing().await).await;
    }

    /// Follows the pauses between the tries for robots.txt, and passes each Retry-After on to the
    /// pacer. Ends if they outlast this request's `max_wait`, which may be shorter than that of the
    /// request which began the fetch, or if they outlast the drain of a gate that is stopping.
    async fn follow_pauses(&self, key: &Key) -> Refusal {
        let mut pauses = self.cache.pauses(key);
        let mut time_left = self.request.client.max_wait;
        loop {
            let pause = pauses.next().await;
            let wait = pause.remaining();
            if self.input.obeys_robots_retry_after()
                && let Some(RetryAfter { status, .. }) = pause.take_backoff()
            {
                let cause = BackoffCause { status, url: key.to_string(), time: Timestamp::now() };
                let request =
                    self.request.fetch_pacing(self.route.as_ref().and_then(Route::address));
                Box::pin(self.reservation.pacer().back_off(request, Some(wait), cause)).await;
            }
            let Some(rest) = time_left.checked_sub(wait) else {
                let wait = LongWait { wait, cause: WaitCause::Robots, backoff: None };
                return PacingError::TooLong(wait).into();
            };
            time_left = rest;
            let ends = Instant::now() + wait;
            let closing = self.reservation.pacer().closing();
            if timeout(wait, closing).await.is_ok_and(|closes| closes < ends) {
                return PacingError::Closed.into();
            }
        }
    }

    /// Returns false if the store has no fresh entry.
    async fn load_from_store(&mut self, resource: Resource) -> bool {
        let found = self.cache.get_stored(&self.key(resource), &self.fetch_context).await;
        found.map(|found| self.insert(resource, found)).is_some()
    }

    /// Resolves the host and applies the address guard, unless an earlier step has left its route.
    async fn take_route(&mut self) -> Result<Route, Refusal> {
        if let Some(route) = self.route.take() {
            return Ok(route);
        }
        let origin = &self.request.target.origin;
        if let Some(site) = self.request.headers.and_then(|it| loopback::led_by(origin, it)) {
            return Err(DestinationDenied::LedToLoopback(site).into());
        }
        let upstream = self.request.config.upstream();
        if self.request.treatment.is_passthrough() {
            return Ok(Box::pin(upstream.route_passthrough(origin, self.request.traffic)).await?);
        }
        let mut routing = pin!(upstream.route(origin, shares_loopback(self.request.caller)));
        // The stopwatch starts only if the answer is not cached, so a warm request reads no clock.
        let route = poll_fn(|cx| {
            let polled = routing.as_mut().poll(cx);
            if polled.is_pending() {
                self.reservation.start_wait(WaitCause::Connect);
            }
            polled
        });
        Ok(route.await?)
    }

    fn insert(&mut self, resource: Resource, (entry, how): (Arc<Entry>, CacheUse)) {
        debug!("looked up {}: {}", resource.path(), how.as_str());
        if self.input.obeys_robots_retry_after()
            && entry.backoff().is_some()
            && !self.is_offline()
            && (resource == Resource::Robots || entry.is_worth_waiting_for())
        {
            let address = self.route.as_ref().and_then(Route::address);
            *self.lacks_robots |= resource == Resource::Robots
                && matches!(entry.state(&self.fetch_context), FileState::Unreachable);
            self.backoff = Some(RobotsBackoff { resource, entry: entry.clone(), address });
        }
        match resource {
            Resource::Robots => {
                self.cache.note_agents(&self.request.target.origin, &entry, self.input.agents);
                // A request that fetched the file is not recorded as a hit when it is evaluated
                // again.
                *self.cache_use = self.cache_use.filter(|_| how == CacheUse::Hit).or(Some(how));
                if !entry.wants_credentials(&self.fetch_context) {
                    self.fetch_context.credentials = None;
                }
                self.robots = Some(entry);
            }
            Resource::Tdmrep => self.tdmrep = Some(entry),
            Resource::AiTxt => self.ai_txt = Some(entry),
        }
    }

    fn is_offline(&self) -> bool {
        self.request.config.settings.is_offline()
    }

    /// A literal address meets the address guard before the policy, unless it is out of scope.
    fn is_guarded_first(&self) -> bool {
        let host = &self.request.target.origin.host;
        (matches!(host, Host::Ip(_)) || host.is_literal_loopback())
            && !matches!(self.input.treatment, Treatment::Block(Block::OutOfScope))
    }

    fn key(&self, resource: Resource) -> Key {
        Key { origin: self.request.target.origin.clone(), resource }
    }
}

/// The refusal of an offline gate that lacks a policy file. `failure` is why its last fetch failed.
fn not_stored(resource: Resource, failure: Option<&str>) -> Refusal {
    let since = failure.map(|cause| format!(", since its last fetch failed ({cause})"));
    let why = format!(
        "the gate is offline, and has no copy of the site's {}{}; fetch the page once with \
         `crawlgate run --cache`, or with page_cache.mode = \"on\"",
        resource.path(),
        since.unwrap_or_default()
    );
    Refusal::new(Reason::NotCached, why).governed_by("page_cache.mode")
}

/// How the end of a check or a decision is recorded.
pub fn outcome_of<T>(decided: &Result<Allowed<T>, Refusal>) -> Outcome {
    match decided {
        Ok(Allowed::Forward(outcome, _)) => outcome.clone(),
        Ok(Allowed::Local(_)) => Outcome::ROBOTS_TXT,
        Err(refusal) => Outcome::refused(refusal),
    }
}

impl Findings {
    /// The fields of a decision that a request's record and the explanation of a URL have in
    /// common.
    pub fn decision<'a>(
        &'a self,
        id: Id,
        outcome: &'a Outcome,
        client: Option<&'a Client>,
        site: Option<&'a Site>,
        user_agent: Option<&'a HeaderValue>,
        signing: Option<Signing<'a>>,
    ) -> Decision<'a> {
        let Self { agents, cache, evidence, .. } = self;
        Decision {
            id,
            verdict: outcome.verdict,
            reason: outcome.reason,
            user_agent: user_agent.map(|it| text::lossy(it.as_bytes())),
            signed_by: signing.filter(|_| outcome.is_forwarded()).map(|it| it.key_id().into()),
            enforced: outcome.enforced,
            detail: outcome.detail.as_deref().map(Into::into),
            insecure: site.and_then(|site| site.insecure.as_deref()).map(Into::into),
            purposes: client.map_or(&[][..], |client| &client.purposes).into(),
            content_use: client.and_then(|client| client.content_use),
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
            // The caller fills in what it knows of the rest.
            page_cache: None,
            client: None,
            peer: None,
            method: None,
            url: None,
            redacted: false,
            target: None,
            waited: Duration::ZERO,
            waited_for: None,
            fleet_outage: false,
            legacy_tls: false,
            unpaced: false,
            subresource: false,
            hint: None,
            observed: false,
            would_keep: None,
        }
    }
}
