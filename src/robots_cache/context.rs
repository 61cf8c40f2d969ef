//! The request on whose behalf a file is looked up.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;

use super::alias;
use super::approach::would_fail_alike;
use super::credentials::SiteCredentials;
use super::entry::Entry;
use crate::config::Settings;
use crate::identity::{Signer, Signing};
use crate::policy::entry::{Lifetimes, Record, Resource};
use crate::policy::identity::crawler_name;
use crate::policy::refetch::Retries;
use crate::policy::restriction::CredentialsId;
use crate::policy::site::OnUnreachable;
use crate::robots;
use crate::target::{Host, Origin, Scheme};
use crate::upstream::{ErrorKind, OWN_USER_AGENT, Upstream};

#[derive(Clone)]
pub struct FetchContext {
    pub settings: Arc<Settings>,
    pub upstream: Arc<Upstream>,
    pub user_agent: HeaderValue,
    /// The client's name, if any `[[site]]` has `clients`.
    pub client: Option<Arc<str>>,
    /// `None` if the site gets no signatures. A fetch over plain HTTP has the signer too, because it
    /// is mostly redirected to HTTPS.
    pub signer: Option<Arc<Signer>>,
    /// The caller is on this machine, for `allow_loopback`.
    pub from_loopback: bool,
    /// The Crawl-delay that applies to the request, once robots.txt has been read.
    pub crawl_delay: Duration,
    pub on_unreachable: OnUnreachable,
    pub max_wait: Duration,
    /// How many loads of other origins lie between the request and this one.
    pub depth: usize,
    /// The credentials are sent only in a second fetch, if the first is not shown the file.
    pub credentials: Option<Box<SiteCredentials>>,
}

impl FetchContext {
    /// The User-Agent for a fetch: the request's own, if it has one. Many sites refuse a fetch without
    /// any, and the refusal would read as "no rules".
    pub fn user_agent(sent: Option<&HeaderValue>, agents: &[String]) -> HeaderValue {
        (sent.filter(|sent| !sent.is_empty()).cloned())
            .or_else(|| agents.first()?.try_into().ok())
            .unwrap_or(HeaderValue::from_static(OWN_USER_AGENT))
    }

    pub fn lifetimes(&self) -> Lifetimes {
        Lifetimes { ttl: self.settings.robots.ttl, miss_ttl: self.settings.robots.miss_ttl }
    }

    /// The tries that a fetch gets after its first.
    pub(super) fn retries(&self, resource: Resource) -> Retries {
        match (resource, self.on_unreachable) {
            (Resource::Robots, OnUnreachable::Deny) => {
                Retries::for_robots_txt(self.settings.pacing.retries, self.max_wait)
            }
            (Resource::Robots, OnUnreachable::Allow) => Retries::for_robots_txt(0, self.max_wait),
            (Resource::Tdmrep | Resource::AiTxt, _) => Retries::for_opt_out_file(self.crawl_delay),
        }
    }

    /// Gives a fetch from `origin` further tries if any client needs them, since it serves them all.
    pub fn share_with_all_clients(&mut self, origin: &Origin) {
        if self.on_unreachable == OnUnreachable::Allow {
            self.on_unreachable = self.settings.strictest_on_unreachable(&origin.host);
        }
    }

    /// The context for loading the file of `target`, to which a redirect has led. `None` if the
    /// redirects have started too many loads.
    pub(super) fn after_redirect(&self, target: &Origin) -> Option<Self> {
        let depth = self.depth + 1;
        (depth <= alias::MAX_DEPTH).then(|| {
            let mut context = Self { credentials: None, depth, ..self.clone() };
            context.share_with_all_clients(target);
            context
        })
    }

    pub(super) fn is_blocked(&self, host: &Host) -> bool {
        self.upstream.is_blocked(host, self.client.as_deref())
    }

    pub(super) fn is_insecure(&self, host: &Host) -> bool {
        self.settings.sites.is_insecure(host, self.client.as_deref())
    }

    /// Whether a fetch from `origin` goes over TLS, and takes any certificate.
    pub(super) fn skips_verification(&self, origin: &Origin) -> bool {
        origin.scheme == Scheme::Https && self.is_insecure(&origin.host)
    }

    /// False if the record rests on a certificate that this request would have verified.
    pub(super) fn trusts(&self, record: &Record) -> bool {
        record.unverified.iter().all(|host| self.is_insecure(host))
    }

    /// Whether `entry` serves this request without a fetch.
    pub(super) fn can_use(&self, entry: &Entry) -> bool {
        self.is_current(entry) && self.credentials_to_try(entry).is_none()
    }

    /// Whether `entry` would serve this request if it had no credentials.
    pub(super) fn is_current(&self, entry: &Entry) -> bool {
        let record = &entry.record;
        self.trusts(record)
            && !self.gets_own_fetch(record)
            && !self.may_fare_better(record)
            && !self.may_now_accept_certificate(entry)
            && !entry.remaining(self.lifetimes()).is_zero()
    }

    /// Whether the site has turned other crawlers away, and this one may still be shown the file.
    pub(super) fn gets_own_fetch(&self, record: &Record) -> bool {
        !record.refused_crawlers.is_empty() && record.should_refetch_for(&self.crawler())
    }

    /// Whether the fetch failed in a way that may be due to settings which this request lacks.
    pub(super) fn may_fare_better(&self, record: &Record) -> bool {
        record.approach().is_some_and(|approach| {
            let last = || approach.origins.last()?.parse().ok();
            !would_fail_alike(self, approach)
                || (has_failed_on_certificate(record)
                    && last().is_some_and(|origin| self.skips_verification(&origin)))
        })
    }

    pub(super) fn credentials_to_try(&self, entry: &Entry) -> Option<CredentialsId> {
        self.credentials_id(&entry.record).filter(|id| entry.record.should_try(id, entry.age()))
    }

    /// `None` unless the site restricts the file, and the request has credentials to send.
    pub(super) fn credentials_id(&self, record: &Record) -> Option<CredentialsId> {
        record.restriction.as_ref().and(self.credentials.as_ref())?.id(&self.crawler())
    }

    /// Whether the fetch failed on a certificate, under settings that may have trusted less: this
    /// gate's earlier ones, or another gate's. No request reached the site, so a new try repeats none.
    fn may_now_accept_certificate(&self, entry: &Entry) -> bool {
        let record = &entry.record;
        has_failed_on_certificate(record)
            && (entry.is_restored()
                || (record.fetched..Timestamp::now()).contains(&self.upstream.trusts_since()))
    }

    pub(super) fn signing(&self, origin: &Origin) -> Option<Signing<'_>> {
        let signer = self.signer.as_ref()?;
        signer.signing(self.settings.signature_agent(&origin.host, self.client.as_deref())?, origin)
    }

    /// The crawler as the site can recognize it: by its product token and its signing key.
    pub(super) fn crawler(&self) -> Cow<'_, str> {
        crawler_name(Self::token_in(&self.user_agent), self.signer.as_ref().map(|it| it.key.id()))
    }

    /// The product token of `user_agent`, which is empty for a plain browser.
    fn token_in(user_agent: &HeaderValue) -> &str {
        user_agent.to_str().ok().and_then(robots::product_token).unwrap_or_default()
    }
}

fn has_failed_on_certificate(record: &Record) -> bool {
    let permanent = record.failure.as_ref().and_then(|failure| failure.permanent.as_deref());
    permanent == Some(ErrorKind::Certificate.as_str())
}
