//! The I/O around one evaluation: the site's policy files, and its address.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};

use super::outcome::Outcome;
use super::pacing::PacingInput;
use super::refusal::Refusal;
use super::snapshot::ConfigSnapshot;
use crate::audit::CacheUse;
use crate::config::Settings;
use crate::pacing::Reservation;
use crate::policy::client::Client;
use crate::policy::entry::{Failure, Key, Resource};
use crate::policy::evaluate::{
    AllowReason, Denial, Evidence, FileState, PolicyInput, RequestKind, SiteFiles, agents,
};
use crate::policy::loopback;
use crate::policy::overrides::Overrides;
use crate::policy::pacing::WaitCause;
use crate::policy::site::Treatment;
use crate::robots_cache::{
    self, Entry, FetchContext, RobotsCache, RobotsReply, SiteCredentials, Superseded,
};
use crate::target::{Host, Target};
use crate::upstream::{DestinationDenied, Route};

/// A request, as far as the policy is concerned with it.
#[derive(Clone, Copy)]
pub(super) struct PolicyRequest<'a> {
    pub client: &'a Client,
    pub target: &'a Target,
    pub kind: RequestKind,
    /// The one that the site gets.
    pub user_agent: Option<&'a HeaderValue>,
    /// None where there is only a URL to explain.
    pub headers: Option<&'a HeaderMap>,
    pub caller: IpAddr,
    pub overrides: &'a Overrides,
}

/// What evaluating a request has found, however it ended.
#[derive(Default)]
pub(super) struct Findings {
    pub agents: Arc<[String]>,
    pub cache: Option<CacheUse>,
    pub evidence: Evidence,
    pub backoff: Option<RobotsBackoff>,
}

/// A Retry-After on a policy file that binds the request.
pub(super) struct RobotsBackoff {
    pub resource: Resource,
    pub entry: Arc<Entry>,
    /// The site's, if its name had to be resolved.
    pub address: Option<IpAddr>,
}

pub(super) struct SiteLookup<'a> {
    pub input: PolicyInput<'a>,
    pub evidence: &'a mut Evidence,
    cache_use: &'a mut Option<CacheUse>,
    backoff: &'a mut Option<RobotsBackoff>,
    pacing: PacingInput<'a>,
    reservation: &'a mut Reservation,
    cache: &'a Arc<RobotsCache>,
    fetch_context: FetchContext,
    robots: Option<Arc<Entry>>,
    tdmrep: Option<Arc<Entry>>,
    ai_txt: Option<Arc<Entry>>,
    headers: Option<&'a HeaderMap>,
    route: Option<Route>,
}

/// A request that is not refused. `T` is its [`Destination`], and after the wait its connection.
pub(super) enum Allowed<T = Destination> {
    Forward(Outcome, T),
    Local(Box<RobotsReply>),
}

/// A site that has passed the address guard.
pub(super) struct Destination {
    pub route: Route,
    superseded: Option<Superseded>,
}

impl<'a> PolicyRequest<'a> {
    /// Adds the override and the settings that apply to it.
    pub fn input(self, settings: &'a Settings, agents: &'a Arc<[String]>) -> PolicyInput<'a> {
        let site = settings.site(&self.target.origin.host);
        let on_unreachable = site.and_then(|site| site.on_unreachable);
        let treatment =
            self.overrides.treatment(self.target, self.kind).or(site.map(|site| &site.treatment));
        PolicyInput {
            path: self.target.path.as_str(),
            kind: self.kind,
            agents,
            intent: self.client.intent(),
            mode: self.client.mode,
            treatment: treatment.unwrap_or(&Treatment::Check),
            on_unreachable: on_unreachable.unwrap_or(settings.robots.on_unreachable),
        }
    }
}

impl<'a> SiteLookup<'a> {
    pub fn new(
        request: PolicyRequest<'a>,
        config: &'a ConfigSnapshot,
        cache: &'a Arc<RobotsCache>,
        findings: &'a mut Findings,
        reservation: &'a mut Reservation,
    ) -> Self {
        findings.agents = agents(request.client, request.user_agent);
        findings.evidence = Evidence::default();
        findings.backoff = None;
        let Findings { agents, cache: cache_use, evidence, backoff } = findings;
        let signer = (config.keyring.signer(request.client))
            .filter(|_| config.settings.signature_agent(&request.target.origin.host).is_some());
        let input = request.input(&config.settings, agents);
        let credentials = request.headers.and_then(|headers| {
            SiteCredentials::of(headers, request.client.name.as_ref(), || input.is_for_robots_txt())
        });
        let fetch_context = FetchContext {
            settings: config.settings.clone(),
            upstream: config.upstream.clone(),
            user_agent: FetchContext::user_agent(request.user_agent, agents),
            signer: signer.cloned(),
            from_loopback: request.caller.is_loopback(),
            crawl_delay: Duration::ZERO,
            credentials,
        };
        Self {
            input,
            evidence,
            cache_use,
            backoff,
            pacing: PacingInput {
                settings: &config.settings,
                overrides: request.overrides,
                client: request.client,
                caller: request.caller,
                origin: &request.target.origin,
                address: None,
            },
            reservation,
            cache,
            fetch_context,
            robots: None,
            tdmrep: None,
            ai_txt: None,
            headers: request.headers,
            route: None,
        }
    }

    pub fn is_literal_address(&self) -> bool {
        matches!(self.pacing.origin.host, Host::Ip(_))
            || self.pacing.origin.host.is_literal_loopback()
    }

    /// Resolves the host and applies the address guard, unless that has been done.
    pub async fn resolve(&mut self) -> Result<(), Refusal> {
        self.route = Some(self.take_route().await?);
        Ok(())
    }

    pub fn files(&self) -> SiteFiles<'_> {
        let context = &self.fetch_context;
        let [robots, tdmrep, ai_txt] = [&self.robots, &self.tdmrep, &self.ai_txt]
            .map(|entry| entry.as_ref().map_or(FileState::NotLoaded, |it| it.state(context)));
        let varies_by_caller = self.input.is_for_robots_txt()
            && self.robots.as_ref().is_some_and(|entry| entry.varies_for(context));
        SiteFiles { robots, tdmrep, ai_txt, varies_by_caller }
    }

    /// False if memory has no fresh entry.
    pub fn load_from_memory(&mut self, resource: Resource) -> bool {
        let found = self.cache.get_in_memory(&self.key(resource), &self.fetch_context);
        found.map(|found| self.insert(resource, found)).is_some()
    }

    /// False if the store has no fresh entry.
    pub async fn load_from_store(&mut self, resource: Resource) -> bool {
        let found = self.cache.get_stored(&self.key(resource), &self.fetch_context).await;
        found.map(|found| self.insert(resource, found)).is_some()
    }

    /// The name is resolved only if the store has no fresh entry either.
    pub async fn load(&mut self, resource: Resource) -> Result<(), Refusal> {
        // A large robots.txt is not held in memory while another file is fetched.
        self.robots.take_if(|entry| entry.is_large());
        self.fetch_context.crawl_delay = self.evidence.crawl_delay.unwrap_or_default();
        self.reservation.start_wait(WaitCause::Robots);
        if self.load_from_store(resource).await {
            return Ok(());
        }
        self.resolve().await?;
        // Not for the cache: the entry is shared with the spelling that a search domain may find.
        if self.pacing.origin.trailing_dot
            && let Some(error) = self.route.as_ref().and_then(Route::no_such_name)
        {
            return Err(Refusal::UpstreamFailed(error.clone()));
        }
        self.reservation.start_wait(WaitCause::Robots);
        let address = self.route.as_ref().and_then(Route::address);
        let (key, request) = (self.key(resource), PacingInput { address, ..self.pacing }.fetch());
        let mut permit = self.reservation.try_fetch(&request);
        let found = loop {
            let held = permit.map(|permit| Box::new(permit) as _);
            let waiting = self.reservation.await_robots(&key.origin.host);
            let found = self.cache.get(&key, &self.fetch_context, held).await;
            drop(waiting);
            match found {
                Err(robots_cache::Error::NoPermit) => {
                    permit = Some(self.reservation.fetch(&request).await?);
                }
                found => break found?,
            }
        };
        self.insert(resource, found);
        Ok(())
    }

    pub async fn resolve_and_answer(&mut self) -> Result<Allowed, Refusal> {
        self.resolve().await?;
        let entry = self.robots.take().expect("the policy answers only from a loaded file");
        Ok(Allowed::Local(entry.reply_for(&self.fetch_context).into()))
    }

    pub async fn resolve_and_allow(&mut self, reason: AllowReason) -> Result<Allowed, Refusal> {
        let outcome = self.allow(reason);
        let superseded = self.robots.as_ref().map(|entry| entry.superseded());
        (self.robots, self.tdmrep, self.ai_txt) = (None, None, None);
        Ok(Allowed::Forward(outcome, Destination { route: self.take_route().await?, superseded }))
    }

    pub fn allow(&self, reason: AllowReason) -> Outcome {
        Outcome::forwarded(reason, self.failure())
    }

    pub fn refusal(&self, denial: Denial) -> Refusal {
        let next_fetch = (self.robots.as_ref().filter(|_| denial == Denial::RobotsUnreachable))
            .map(|entry| entry.remaining(self.fetch_context.lifetimes()));
        Refusal::of(denial, self.failure().cloned(), next_fetch.unwrap_or_default())
    }

    async fn take_route(&mut self) -> Result<Route, Refusal> {
        let FetchContext { upstream, from_loopback, .. } = &self.fetch_context;
        if let Some(route) = self.route.take() {
            return Ok(route);
        }
        if let Some(site) = self.headers.and_then(|it| loopback::led_by(self.pacing.origin, it)) {
            return Err(DestinationDenied::LedToLoopback(site).into());
        }
        self.reservation.start_wait(WaitCause::Connect);
        Ok(upstream.route(self.pacing.origin, *from_loopback).await?)
    }

    fn insert(&mut self, resource: Resource, (entry, how): (Arc<Entry>, CacheUse)) {
        if self.input.obeys_robots_retry_after()
            && entry.backoff().is_some()
            && (resource == Resource::Robots || entry.is_worth_waiting_for())
        {
            let address = self.route.as_ref().and_then(Route::address);
            *self.backoff = Some(RobotsBackoff { resource, entry: entry.clone(), address });
        }
        match resource {
            Resource::Robots => {
                self.cache.note_agents(self.pacing.origin, &entry, self.input.agents);
                // A request that is evaluated again is still the one that fetched.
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

    fn failure(&self) -> Option<&Failure> {
        self.robots.as_ref()?.record.failure.as_ref()
    }

    fn key(&self, resource: Resource) -> Key {
        Key { origin: self.pacing.origin.clone(), resource }
    }
}

impl Destination {
    /// Whether a refetch or a `cache clear` has replaced the robots.txt that allowed the request.
    pub fn has_new_rules(&self) -> bool {
        self.superseded.as_ref().is_some_and(Superseded::is_set)
    }
}

impl Outcome {
    pub fn of<T>(decided: &Result<Allowed<T>, Refusal>) -> Self {
        match decided {
            Ok(Allowed::Forward(outcome, _)) => outcome.clone(),
            Ok(Allowed::Local(_)) => Self::ROBOTS_TXT,
            Err(refusal) => Self::refused(refusal),
        }
    }
}
