//! A request together with the settings that apply to it, and what follows from the two: the input
//! of `evaluate`, the signature, and the parameters for the page cache and the pacer.

use std::net::{IpAddr, Ipv4Addr};
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};

use super::lookup::Findings;
use super::snapshot::ConfigSnapshot;
use crate::audit::{Terms, millis};
use crate::config::{GroupBy, Settings};
use crate::identity::{self, Signer, Signing};
use crate::pacing::{
    Budget, GroupName, MAX_GAP, OwnPace, PacingError, PacingParams, PacingRequest, RefusalLimit,
};
use crate::page_cache::PageCache;
use crate::policy::address::own_address;
use crate::policy::browser::{BrowserRequest, Gaps, PageState};
use crate::policy::caching::{CacheRequest, CacheRules, Sender};
use crate::policy::client::{Client, ClientId, Mode};
use crate::policy::domain::without_www;
use crate::policy::evaluate::{PolicyInput, RequestKind};
use crate::policy::identity::{crawler_name, tokens_in};
use crate::policy::overrides::Overrides;
use crate::policy::pacing::{DEFAULT_DELAY, SitePacing, WaitCause};
use crate::policy::public_suffix::registrable_domain;
use crate::policy::site::{Block, ClientSet, Site, Treatment};
use crate::policy::verdict::Refusal;
use crate::robots_cache::FetchContext;
use crate::target::{Host, Origin, Scheme, Target};
use crate::text::clipped;
use crate::upstream::Traffic;

/// A crawler's token is stored with its refusals, and cut to this many characters.
const MAX_TOKEN: usize = 64;

/// Who asks for what, under which settings. The client and the `[[site]]` entry have been looked
/// up, and every step takes them from here. `'s` borrows the settings, and `'r` the request.
#[derive(Clone, Copy)]
pub struct PolicyRequest<'s, 'r> {
    pub config: &'s ConfigSnapshot,
    pub overrides: &'s Overrides,
    pub client: &'s Client,
    pub site: Option<&'s Site>,
    /// What the settings say about the target. An override may still block it.
    pub treatment: &'s Treatment,
    pub caller: IpAddr,
    pub traffic: Traffic,
    pub target: &'r Target,
    pub kind: RequestKind,
    /// The User-Agent that the site gets.
    pub user_agent: Option<&'r HeaderValue>,
    /// `None` where there is only a URL to explain.
    pub headers: Option<&'r HeaderMap>,
    /// What a browser is asking for, and how far its page had loaded when the request arrived.
    pub browser: Option<(BrowserRequest, PageState)>,
}

impl<'s: 'r, 'r> PolicyRequest<'s, 'r> {
    /// The request that the gate would see if `client` asked for `target` from this machine.
    pub fn for_url(
        config: &'s ConfigSnapshot,
        overrides: &'s Overrides,
        client: &'s Client,
        target: &'r Target,
    ) -> Self {
        let site = config.settings.site(&target.origin.host, client.name.as_deref());
        let treatment = config.settings.treatment(&target.origin, site);
        let kind = match (treatment, target.origin.scheme) {
            (Treatment::Tunnel(_) | Treatment::Passthrough(_), Scheme::Https) => {
                RequestKind::Tunnel
            }
            _ => RequestKind::Read,
        };
        let caller = Ipv4Addr::LOCALHOST.into();
        Self {
            config,
            overrides,
            client,
            site,
            treatment,
            caller,
            traffic: Traffic::Web,
            target,
            kind,
            user_agent: None,
            headers: None,
            browser: None,
        }
    }

    /// What refuses the request whatever its `[[site]]` says: its client's scope, or an override.
    pub fn block(&self) -> Option<&'s Treatment> {
        match self.client.is_in_scope(&self.target.origin.host) {
            true => self.overrides.treatment(self.target, self.kind),
            false => Some(&Treatment::Block(Block::OutOfScope)),
        }
    }

    pub fn input(&self, agents: &'r Arc<[String]>) -> PolicyInput<'r> {
        let on_unreachable = self.site.and_then(|site| site.on_unreachable);
        PolicyInput {
            path: if self.kind == RequestKind::Tunnel { "/" } else { self.target.path.as_str() },
            kind: self.kind,
            agents,
            intent: self.client.intent(),
            mode: self.mode(),
            treatment: self.block().unwrap_or(self.treatment),
            keeps_crawl_delay: self.site.is_some_and(|site| site.clients.is_some())
                && !self.config.settings.is_offline(),
            on_unreachable: on_unreachable.unwrap_or(self.config.settings.robots.on_unreachable),
        }
    }

    /// The mode of the request's `[[site]]`, or else that of its client.
    pub fn mode(&self) -> Mode {
        self.site.and_then(|site| site.mode).unwrap_or(self.client.mode)
    }

    /// Whether the request keeps no pace because of its mode. A `passthrough` host has no pace.
    pub fn is_observed(&self) -> bool {
        self.mode() == Mode::Observe && !self.treatment.is_passthrough()
    }

    /// The client's signer, unless the site gets no signatures.
    pub fn signer(&self) -> Option<&'s Arc<Signer>> {
        let signer = self.config.signer(self.client)?;
        let is_signed_for = self.site.is_none_or(Site::is_signed_for);
        (is_signed_for && !self.treatment.is_passthrough()).then_some(signer)
    }

    /// How the gate signs the request. It signs neither a tunnel nor a request that is already
    /// signed.
    pub fn signing(&self) -> Option<Signing<'s>> {
        let signer = self.signer()?;
        let form = self.site.and_then(|site| site.signature_agent);
        let form = form.unwrap_or(self.config.settings.identity.signature_agent);
        let signing = signer.signing(form, &self.target.origin)?;
        (self.kind != RequestKind::Tunnel && !self.headers.is_some_and(identity::is_signed))
            .then_some(signing)
    }

    /// The page cache, if it is on and the request's client and host may use it.
    pub fn page_cache(&self) -> Option<&'s Arc<PageCache>> {
        self.config
            .page_cache()
            .filter(|_| self.client.page_cache && !self.treatment.is_passthrough())
    }

    /// The request as the page cache sees it.
    pub fn for_page_cache(&self, head: &Parts) -> CacheRequest {
        let (settings, origin) = (&self.config.settings, &self.target.origin);
        let sender = Sender {
            client: match self.client.id(own_address(self.caller)) {
                ClientId::Name(name) => name.to_string(),
                ClientId::Address(address) => address.to_string(),
            },
            user_agent: self.user_agent,
            key_id: self.signing().map(Signing::key_id),
            is_insecure: self.site.is_some_and(|site| site.insecure.is_some()),
            extra_roots: self.config.extra_roots().filter(|_| origin.scheme == Scheme::Https),
            pinned: settings.upstream.hosts.lookup(&origin.host, origin.port),
            is_absolute: origin.trailing_dot,
        };
        let min_age =
            self.site.and_then(|site| site.min_age).unwrap_or(settings.page_cache.min_age);
        let rules = CacheRules { min_age, is_offline: settings.is_offline() };
        CacheRequest::new(&head.method, &head.headers, sender, rules)
    }

    /// The gaps that the request keeps: those of its client's `pace_subresources`, or all of them
    /// if an override slows its host.
    pub fn gaps(&self) -> Gaps {
        match self.browser.map(|(it, page)| it.gaps(self.client.pace_subresources, page)) {
            None | Some(Gaps::All) => Gaps::All,
            _ if self.overrides.delay(&self.target.origin.host).is_some() => Gaps::All,
            Some(gaps) => gaps,
        }
    }

    /// How the request itself is paced. `address` is the site's, if its name has been resolved.
    pub fn pacing(&self, findings: &Findings, address: Option<IpAddr>) -> PacingRequest<'r> {
        let Findings { agents, evidence, .. } = findings;
        let host = &self.target.origin.host;
        let pacing = &self.config.settings.pacing;
        let site = self.site_pacing();
        let fetch = self.fetch_pacing_under(site, address);
        let crawler = || {
            let user_agent = FetchContext::user_agent(self.user_agent, agents);
            let tokens = tokens_in(user_agent.to_str().unwrap_or_default());
            let token = tokens.first().map(|it| it.to_ascii_lowercase()).unwrap_or_default();
            crawler_name(&clipped(&token, MAX_TOKEN), self.signing().map(Signing::key_id)).into()
        };

        let gaps = self.gaps();
        let subresource = gaps != Gaps::All;
        let delay = self.chosen_delay(site);
        let latency_factor = site.latency_factor.or(pacing.latency_factor);
        // Slow responses stretch the default delay, but not one that the operator has chosen.
        let default_factor = if delay.is_some() { 0.0 } else { 1.0 };
        let slowed = self.overrides.delay(host).map(|it| it.min(MAX_GAP));
        let (delay, own_pace) =
            self.split_pace(site, delay.unwrap_or(DEFAULT_DELAY), subresource, slowed.is_some());
        let max_requests = site.max_requests.or(pacing.max_requests);
        let max_bytes = site.max_bytes.or(pacing.max_bytes);
        let period = site.budget_period.unwrap_or(pacing.budget_period);
        let agent = evidence.matched_agent.as_deref();
        let params = PacingParams {
            agent: agent.map_or("*".into(), |agent| agent.to_ascii_lowercase().into()),
            crawl_delay: evidence.crawl_delay.unwrap_or_default(),
            delay: delay.max(slowed.unwrap_or_default()),
            own_pace,
            burst: slowed.map_or(pacing.burst, |_| NonZeroU32::MIN),
            latency_factor: latency_factor.unwrap_or(default_factor),
            heeds_failures: latency_factor != Some(0.0),
            subresource,
            bandwidth: self.common_pacing().unwrap_or(site).bandwidth.or(pacing.bandwidth),
            budget: max_requests.or(max_bytes).map(|_| Budget {
                owner: self.budget_owner().map(|clients| clients.as_str().into()),
                max_requests,
                max_bytes,
                period,
            }),
            budget_share: self.client.budget_share,
            refusal_limit: site.max_refusals.or(pacing.max_refusals).map(|max| RefusalLimit {
                max,
                host: host.to_string(),
                crawler: crawler(),
                resumed: fetch.resumed,
            }),
            ..fetch.params
        };
        let cap = match gaps {
            Gaps::None => Duration::ZERO,
            _ => pacing.crawl_delay_cap.unwrap_or(MAX_GAP),
        };
        PacingRequest { params, crawl_delay_cap: Some(cap), ..fetch }
    }

    /// What the audit log says of the pace that an observed request skips. `None` for a request for
    /// robots.txt, which enforcing would answer from the cache.
    pub fn terms(&self, findings: &'r Findings, address: Option<IpAddr>) -> Option<Terms> {
        if self.input(&findings.agents).is_for_robots_txt() {
            return None;
        }
        let PacingRequest { group, params, crawl_delay_cap, max_wait, .. } =
            self.pacing(findings, address);
        let budget = params.budget.as_ref();
        let share = |whole: Option<NonZeroU64>| Some(self.client.budget_share?.of(whole?).get());
        let own = params.own_pace.as_deref().filter(|own| own.stands_alone || !own.delay.is_zero());
        Some(Terms {
            group: (!group.is_host(&self.target.origin.host)).then(|| group.to_string()),
            delay_ms: millis(params.delay),
            slowed: self.is_slowed(),
            burst: params.burst.get(),
            own_delay_of: own.map(|own| own.clients.as_str().into()),
            own_delay_ms: own.map(|own| millis(own.delay)),
            concurrency: params.concurrency.get(),
            max_wait_ms: millis(max_wait),
            crawl_delay_cap_ms: crawl_delay_cap.filter(|&cap| cap < MAX_GAP).map(millis),
            bandwidth: params.bandwidth,
            budget_of: params.budget_owner().map(Into::into),
            budget_period_ms: budget.and_then(|it| NonZeroU64::new(millis(it.period))),
            max_requests: budget.and_then(|it| it.max_requests),
            max_bytes: budget.and_then(|it| it.max_bytes),
            share_requests: share(budget.and_then(|it| it.max_requests)),
            share_bytes: share(budget.and_then(|it| it.max_bytes)),
        })
    }

    /// How the gate's own fetch of a policy file for this request is paced.
    pub fn fetch_pacing(&self, address: Option<IpAddr>) -> PacingRequest<'r> {
        self.fetch_pacing_under(self.site_pacing(), address)
    }

    fn fetch_pacing_under(&self, site: &SitePacing, address: Option<IpAddr>) -> PacingRequest<'r> {
        let Settings { pacing, limits, .. } = &*self.config.settings;
        let origin = &self.target.origin;
        // A host is in one group for all clients, or some would escape its Crawl-delay and back-off.
        let common = self.common_pacing().unwrap_or(site);
        let named_group = common.group.as_ref();
        let host = without_www(&origin.host);
        let is_grouped = named_group.is_some() || pacing.group_by != GroupBy::Host;
        let delay = self.chosen_delay(common).unwrap_or(DEFAULT_DELAY);
        let group = match (named_group, pacing.group_by, &host, address) {
            (Some(name), ..) => GroupName::Named(name.clone()),
            (None, GroupBy::Domain, Host::Name(name), _) => {
                GroupName::Host(Host::Name(registrable_domain(name).unwrap_or(name).into()))
            }
            (None, GroupBy::Ip, _, Some(address)) => GroupName::Host(Host::Ip(address)),
            (None, _, host, _) => GroupName::Host(host.clone()),
        };
        let concurrency = self.concurrency(site).max(self.concurrency(common));
        PacingRequest {
            origin,
            group,
            is_grouped,
            fetch_gap: (is_grouped && !delay.is_zero()).then_some((delay, pacing.burst)),
            params: PacingParams::unpaced(self.client.id(self.caller), concurrency),
            crawl_delay_cap: None,
            resumed: self.overrides.resumed(&host),
            host,
            max_wait: self.client.max_wait,
            max_queued: limits.queued,
            max_queued_per_host: limits.queued_per_host,
        }
    }

    /// Whether a `site slow`, and no setting, gives the request its `delay`.
    pub fn is_slowed(&self) -> bool {
        let delay = || self.chosen_delay(self.site_pacing()).unwrap_or(DEFAULT_DELAY);
        self.overrides.delay(&self.target.origin.host).is_some_and(|slowed| slowed > delay())
    }

    /// Puts the pacer's error into words, which name a `site slow` if that is what holds the request.
    pub fn refusal(&self, error: PacingError) -> Refusal {
        let is_for_delay = matches!(
            &error,
            PacingError::TooLong(wait) | PacingError::HostFull(wait) if wait.cause == WaitCause::Delay
        );
        let mut refusal = Refusal::from(error);
        if is_for_delay && self.is_slowed() {
            refusal.why += "; the operator has set that gap with `crawlgate site slow`";
        }
        refusal
    }

    fn site_pacing(&self) -> &'s SitePacing {
        pacing_keys(self.pacing_entry())
    }

    fn pacing_entry(&self) -> Option<&'s Site> {
        let client = self.client.name.as_deref();
        self.config.settings.sites.pacing_entry(&self.target.origin.host, client, self.site)
    }

    /// The host's pacing keys for the clients that no entry names. `None` if no entry names any.
    fn common_pacing(&self) -> Option<&'s SitePacing> {
        let (sites, host) = (&self.config.settings.sites, &self.target.origin.host);
        let entry = || sites.pacing_entry(host, None, sites.first_match(host, None));
        sites.has_clients().then(|| pacing_keys(entry()))
    }

    /// The `clients` of the entry that decides how the request is paced, if it has any.
    fn paced_with(&self) -> Option<&'s ClientSet> {
        [self.pacing_entry(), self.site].into_iter().find_map(|site| site?.clients.as_ref())
    }

    /// The `clients` of the request's entry, if they have a budget to themselves. They share a
    /// budget with the host's other clients only if no entry replaces the budget of `[pacing]`.
    fn budget_owner(&self) -> Option<&'s ClientSet> {
        let clients = self.paced_with()?;
        let sets_budget = |keys: &SitePacing| {
            keys.max_requests.or(keys.max_bytes).is_some() || keys.budget_period.is_some()
        };
        (sets_budget(self.site_pacing()) || self.common_pacing().is_some_and(sets_budget))
            .then_some(clients)
    }

    /// Splits the request's pace into the `delay` that it keeps with all the host's clients, and what
    /// only the `clients` of its entry keep among themselves. A subresource keeps no `delay`.
    fn split_pace(
        &self,
        site: &SitePacing,
        delay: Duration,
        is_subresource: bool,
        is_slowed: bool,
    ) -> (Duration, Option<Box<OwnPace>>) {
        let kept = |delay| if is_subresource { Duration::ZERO } else { delay };
        let delay = kept(delay);
        let entries = self.common_pacing().and_then(|common| Some((common, self.paced_with()?)));
        let Some((common, clients)) = entries else { return (delay, None) };
        let common_delay = kept(self.chosen_delay(common).unwrap_or(DEFAULT_DELAY));
        let concurrency = Some(self.concurrency(site)).filter(|it| *it < self.concurrency(common));
        if delay == common_delay && concurrency.is_none() {
            return (delay, None);
        }
        let is_shorter = delay < common_delay;
        let own = OwnPace {
            clients: clients.clone(),
            delay: if delay == common_delay { Duration::ZERO } else { delay },
            stands_alone: is_shorter && !is_slowed,
            concurrency,
        };
        (if is_shorter { Duration::ZERO } else { common_delay }, Some(own.into()))
    }

    fn concurrency(&self, site: &SitePacing) -> NonZeroU32 {
        site.concurrency.unwrap_or(self.config.settings.pacing.concurrency)
    }

    /// The `delay` that replaces the default, if any does. A URL that names loopback gets none,
    /// because the default is there to spare other people's servers.
    fn chosen_delay(&self, site: &SitePacing) -> Option<Duration> {
        let on_loopback = self.target.origin.host.is_literal_loopback().then_some(Duration::ZERO);
        site.delay.or(self.config.settings.pacing.delay).or(on_loopback)
    }
}

fn pacing_keys(entry: Option<&Site>) -> &SitePacing {
    static UNSET: LazyLock<SitePacing> = LazyLock::new(SitePacing::default);
    entry.map_or(&UNSET, |site| &site.pacing)
}

/// The URL that stands for a tunnel, of whose requests the gate sees only the origin.
pub fn tunnel_target(origin: Origin) -> Target {
    Target { origin, path: PathAndQuery::from_static("/") }
}
