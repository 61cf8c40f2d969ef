//! The pacing settings as they apply to one request.

use std::borrow::Cow;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use http::HeaderValue;

use crate::config::{GroupBy, Settings};
use crate::pacing::{Budget, GroupName, MAX_GAP, PacingParams, PacingRequest, RefusalLimit};
use crate::policy::client::Client;
use crate::policy::evaluate::Evidence;
use crate::policy::identity::crawler_name;
use crate::policy::overrides::Overrides;
use crate::policy::pacing::{DEFAULT_DELAY, PaceSubresources, SitePacing};
use crate::robots_cache::FetchContext;
use crate::target::{Host, Origin};
use crate::text::clipped;

/// A crawler's token is stored with its refusals, and cut to so many characters.
const MAX_TOKEN: usize = 64;

/// Who asks for what, under which settings.
#[derive(Clone, Copy)]
pub(super) struct PacingInput<'a> {
    pub settings: &'a Settings,
    pub overrides: &'a Overrides,
    pub client: &'a Client,
    pub caller: IpAddr,
    pub origin: &'a Origin,
    /// The site's, if its name has been resolved.
    pub address: Option<IpAddr>,
}

impl<'a> PacingInput<'a> {
    /// For a crawler's request. `user_agent` and `key_id` are those that the site gets.
    pub fn page(
        self,
        evidence: &Evidence,
        agents: &[String],
        gaps: PaceSubresources,
        user_agent: Option<&HeaderValue>,
        key_id: Option<&str>,
    ) -> PacingRequest<'a> {
        let token = || {
            FetchContext::token_in(&FetchContext::user_agent(user_agent, agents))
                .to_ascii_lowercase()
        };
        let (pacing, site) = (&self.settings.pacing, self.site());
        let fetch = self.request(&site);
        let (delay, subresource) = (site.delay.or(pacing.delay), gaps != PaceSubresources::All);
        // A delay that the operator has chosen is not second-guessed.
        let default_factor = if delay.is_some() { 0.0 } else { 1.0 };
        let max_requests = site.max_requests.or(pacing.max_requests);
        let max_bytes = site.max_bytes.or(pacing.max_bytes);
        let period = site.budget_period.unwrap_or(pacing.budget_period);
        let agent = evidence.matched_agent.as_deref();
        let delay = if subresource { Duration::ZERO } else { delay.unwrap_or(DEFAULT_DELAY) };
        let slowed = self.overrides.delay(&self.origin.host).map(|it| it.min(MAX_GAP));
        let params = PacingParams {
            agent: agent.map_or("*".into(), |agent| agent.to_ascii_lowercase().into()),
            crawl_delay: evidence.crawl_delay.unwrap_or_default(),
            delay: delay.max(slowed.unwrap_or_default()),
            burst: slowed.map_or(pacing.burst, |_| NonZeroU32::MIN),
            latency_factor: site.latency_factor.or(pacing.latency_factor).unwrap_or(default_factor),
            subresource,
            bandwidth: site.bandwidth.or(pacing.bandwidth),
            budget: max_requests.or(max_bytes).map(|_| Budget { max_requests, max_bytes, period }),
            refusal_limit: site.max_refusals.or(pacing.max_refusals).map(|max| RefusalLimit {
                max,
                host: self.origin.host.to_string(),
                crawler: crawler_name(&clipped(&token(), MAX_TOKEN), key_id).into(),
                resumed: fetch.resumed,
            }),
            ..fetch.params
        };
        let cap = match gaps {
            PaceSubresources::None => Duration::ZERO,
            _ => pacing.crawl_delay_cap.unwrap_or(MAX_GAP),
        };
        PacingRequest { params, crawl_delay_cap: Some(cap), ..fetch }
    }

    /// For the gate's own fetch of a policy file.
    pub fn fetch(self) -> PacingRequest<'a> {
        self.request(&self.site())
    }

    fn request(self, site: &SitePacing) -> PacingRequest<'a> {
        let Settings { pacing, limits, .. } = self.settings;
        let concurrency = site.concurrency.unwrap_or(pacing.concurrency);
        PacingRequest {
            origin: self.origin,
            group: site
                .group
                .clone()
                .map_or_else(|| GroupName::Host(self.group()), GroupName::Named),
            is_grouped: site.group.is_some() || pacing.group_by != GroupBy::Host,
            params: PacingParams::unpaced(self.client.id(self.caller), concurrency),
            crawl_delay_cap: None,
            resumed: self.overrides.resumed(&self.origin.host),
            max_wait: self.client.max_wait,
            max_queued: limits.queued,
            max_queued_per_host: limits.queued_per_host,
        }
    }

    fn site(self) -> Cow<'a, SitePacing> {
        let site = self.settings.site(&self.origin.host);
        site.map_or_else(Cow::default, |site| Cow::Borrowed(&site.pacing))
    }

    fn group(self) -> Host {
        match (self.settings.pacing.group_by, &self.origin.host, self.address) {
            (GroupBy::Domain, Host::Name(name), _) => {
                Host::Name(psl::domain_str(name).unwrap_or(name).into())
            }
            (GroupBy::Ip, _, Some(address)) => Host::Ip(address),
            (_, host, _) => host.clone(),
        }
    }
}
