//! May this be fetched? Site policy, then the destination, then robots.txt and usage signals.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use percent_encoding::percent_decode_str;

use super::{ConfigSnapshot, Refusal};
use crate::audit::{CacheUse, Reason, Verdict};
use crate::config::{Mode, OnUnreachable};
use crate::digest::Sha256;
use crate::policy::client::Client;
use crate::policy::entry::{Key, Resource};
use crate::policy::file::PolicyFile;
use crate::policy::site::Treatment;
use crate::policy::usage::{self, Purpose, Signal};
use crate::robots;
use crate::robots_cache::{Asker, Entry, RobotsCache};
use crate::target::Target;
use crate::text;
use crate::upstream::Route;

const OWN_USER_AGENT: &str = concat!("crawlgate/", env!("CARGO_PKG_VERSION"));

/// A request, as far as judging it goes.
pub(super) struct Question<'a> {
    pub config: &'a ConfigSnapshot,
    pub client: &'a Client,
    pub target: &'a Target,
    pub intent: Intent,
    pub user_agent: Option<&'a HeaderValue>,
    pub from_loopback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// GET or HEAD.
    Read,
    WebSocket,
    /// A CONNECT to a site that is not intercepted.
    Tunnel,
    Other,
}

/// What judging found out, whichever way it ended. It goes on record.
#[derive(Default)]
pub(super) struct Findings {
    pub agents: Arc<[String]>,
    pub matched_agent: Option<String>,
    pub rule: Option<(String, u32)>,
    pub crawl_delay: Option<Duration>,
    pub robots_sha256: Option<Sha256>,
    pub tdmrep_sha256: Option<Sha256>,
    pub cache: Option<CacheUse>,
    pub signals: Vec<Signal>,
}

pub(super) enum Ruling {
    Forward(Clearance),
    RobotsTxt(Arc<Entry>),
}

pub(super) struct Clearance {
    pub ground: Ground,
    pub route: Route,
    entry: Option<Arc<Entry>>,
}

/// Why a request is forwarded.
pub(super) enum Ground {
    Allowed {
        reason: Reason,
        detail: Option<Arc<str>>,
    },
    /// It would be refused, but for report mode.
    Reported(Refusal),
}

/// A ground or a refusal, as the log states it.
pub(super) struct Outcome<'a> {
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    pub detail: Option<Cow<'a, str>>,
}

impl Question<'_> {
    pub async fn judge(
        &self,
        cache: &Arc<RobotsCache>,
        found: &mut Findings,
    ) -> Result<Ruling, Refusal> {
        let site = self.config.settings.site(&self.target.origin.host);
        let standing = Ground::by_treatment(site.map(|site| &site.treatment), self.intent)?;
        let route = self.config.upstream.route(&self.target.origin, self.from_loopback).await?;
        if let Some(ground @ Ground::Allowed { reason: Reason::SiteExempt, .. }) = standing {
            return Ok(Ruling::Forward(Clearance { ground, route, entry: None }));
        }

        let asker = self.asker(&found.agents);
        let (entry, how) = cache.get(&self.key(Resource::Robots), &asker).await?;
        cache.note_asker(&self.target.origin, &entry, &found.agents);
        // A request that is judged again is still the one that fetched.
        found.cache = found.cache.filter(|_| how == CacheUse::Hit).or(Some(how));
        let wants_robots_txt = self.intent == Intent::Read && is_robots_txt(self.target);

        let verdict = match (&entry.record.answer, &entry.record.failure) {
            (Some(_), _) if wants_robots_txt => {
                found.consult(entry.file.as_deref(), self.target)?;
                return Ok(Ruling::RobotsTxt(entry));
            }
            (Some(_), _) => self.apply(entry.file.as_deref(), cache, &asker, found).await,
            (None, failure) => {
                let policy = site.and_then(|site| site.on_unreachable);
                match policy.unwrap_or(self.config.settings.robots.on_unreachable) {
                    OnUnreachable::Allow if !wants_robots_txt => {
                        let detail = failure.as_ref().map(|failure| failure.cause.as_str().into());
                        let ground = Ground::Allowed { reason: Reason::RobotsUnreachable, detail };
                        self.apply(None, cache, &asker, found).await.map(|_| ground)
                    }
                    _ => Err(Refusal::RobotsUnreachable {
                        failure: failure.clone(),
                        retry_after: entry.remaining(asker.lifetimes()),
                    }),
                }
            }
        };
        let ground = match verdict {
            Ok(ground) => standing.unwrap_or(ground),
            // Forwarding it would be a second fetch.
            Err(refusal) if wants_robots_txt => return Err(refusal),
            Err(refusal) => Ground::despite(refusal, self.client.mode)?,
        };
        Ok(Ruling::Forward(Clearance { ground, route, entry: Some(entry) }))
    }

    /// Applies robots.txt, if the site has one, and then the usage signals.
    async fn apply(
        &self,
        robots: Option<&PolicyFile>,
        cache: &Arc<RobotsCache>,
        asker: &Asker,
        found: &mut Findings,
    ) -> Result<Ground, Refusal> {
        let purposes = &self.client.purposes;
        let ground = found.consult(robots, self.target)?;
        // tdmrep.json has no say about search, so it is not fetched for that alone.
        let tdmrep = match purposes.iter().any(|purpose| *purpose != Purpose::Search) {
            true => cache.get(&self.key(Resource::Tdmrep), asker).await?.0.file.clone(),
            false => None,
        };
        found.heed_signals(robots, tdmrep.as_deref(), self.target, purposes).map(|()| ground)
    }

    fn key(&self, resource: Resource) -> Key {
        Key { origin: self.target.origin.clone(), resource }
    }

    fn asker(&self, agents: &[String]) -> Asker {
        // Many sites turn away a fetch without a User-Agent, which would read as "no rules".
        let stand_in = || {
            let agent = agents.first().and_then(|agent| agent.try_into().ok());
            agent.unwrap_or(HeaderValue::from_static(OWN_USER_AGENT))
        };
        Asker {
            settings: self.config.settings.clone(),
            upstream: self.config.upstream.clone(),
            user_agent: self
                .user_agent
                .filter(|it| !it.is_empty())
                .map_or_else(stand_in, Clone::clone),
            from_loopback: self.from_loopback,
        }
    }
}

impl Findings {
    /// Starts with whose rules apply. The header counts only where no agents are configured.
    pub fn new(client: &Client, user_agent: Option<&HeaderValue>) -> Self {
        let agents = match user_agent.filter(|_| client.agents.is_empty()) {
            Some(header) => {
                let header = text::lossy(header.as_bytes());
                robots::product_token(&header).map(str::to_owned).into_iter().collect()
            }
            None => client.agents.clone(),
        };
        Self { agents, ..Self::default() }
    }

    pub fn consult(
        &mut self,
        file: Option<&PolicyFile>,
        target: &Target,
    ) -> Result<Ground, Refusal> {
        let Some((file, robots)) = file.and_then(|file| Some((file, file.robots()?))) else {
            return Ok(Ground::Allowed { reason: Reason::RobotsMissing, detail: None });
        };
        let verdict = robots.check(&self.agents, target.path.as_str());
        self.robots_sha256 = Some(file.sha256);
        self.matched_agent = verdict.matched_agent().map(str::to_owned);
        self.rule = verdict.rule().map(|rule| (rule.text().into(), rule.line()));
        self.crawl_delay = verdict.crawl_delay();
        if verdict.is_allowed() {
            return Ok(Ground::Allowed { reason: Reason::RobotsAllowed, detail: None });
        }
        self.signals =
            usage::before_request(Some(robots), None, &self.agents, target.path.as_str());
        Err(Refusal::RobotsDisallowed)
    }

    pub fn heed_signals(
        &mut self,
        robots: Option<&PolicyFile>,
        tdmrep: Option<&PolicyFile>,
        target: &Target,
        purposes: &[Purpose],
    ) -> Result<(), Refusal> {
        self.tdmrep_sha256 = tdmrep.map(|file| file.sha256);
        let (robots, tdmrep) =
            (robots.and_then(PolicyFile::robots), tdmrep.and_then(PolicyFile::tdmrep));
        self.signals = usage::before_request(robots, tdmrep, &self.agents, target.path.as_str());
        Refusal::unless_free_for(purposes, &self.signals)
    }
}

impl Clearance {
    pub fn is_superseded(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.is_superseded())
    }
}

impl Ground {
    pub const ROBOTS_TXT: Self = Self::Allowed { reason: Reason::RobotsTxt, detail: None };

    pub fn outcome(&self) -> Outcome<'_> {
        match self {
            Self::Allowed { reason, detail } => {
                let detail = detail.as_deref().map(Cow::Borrowed);
                Outcome { verdict: Verdict::Allow, reason: *reason, enforced: true, detail }
            }
            Self::Reported(refusal) => Outcome { enforced: false, ..refusal.outcome() },
        }
    }

    /// What the operator's `[[site]]` entry makes of a request, if anything.
    pub fn by_treatment(site: Option<&Treatment>, intent: Intent) -> Result<Option<Self>, Refusal> {
        let (reason, why) = match (site, intent) {
            (Some(Treatment::Block), _) => return Err(Refusal::SiteBlocked),
            (Some(Treatment::Tunnel(why)), Intent::Tunnel) => (Reason::Tunnel, why),
            (_, Intent::Tunnel) => return Err(Refusal::TunnelWithdrawn),
            (Some(Treatment::Exempt(why)), _) => (Reason::SiteExempt, why),
            _ => return Ok(None),
        };
        Ok(Some(Self::Allowed { reason, detail: Some(why.clone()) }))
    }

    /// Report mode forwards what the site's own rules would refuse, and nothing else.
    pub fn despite(refusal: Refusal, mode: Mode) -> Result<Self, Refusal> {
        match (mode, refusal) {
            (Mode::Report, Refusal::RobotsUnreachable { mut failure, retry_after }) => {
                // Forwarded, it is not the 502 that a lasting cause would have made it.
                failure.iter_mut().for_each(|failure| failure.lasting = None);
                Ok(Self::Reported(Refusal::RobotsUnreachable { failure, retry_after }))
            }
            (Mode::Report, it @ (Refusal::RobotsDisallowed | Refusal::UsageReserved(_))) => {
                Ok(Self::Reported(it))
            }
            (_, refusal) => Err(refusal),
        }
    }
}

fn is_robots_txt(target: &Target) -> bool {
    percent_decode_str(target.path.as_str()).eq(Resource::Robots.path().bytes())
}
