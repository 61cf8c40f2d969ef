//! What the gate would decide about a URL, without pacing, sending or recording a request.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::decision::check;
use super::lookup::{Findings, PolicyRequest, SiteLookup};
use super::outcome::Outcome;
use super::refusal::Refusal;
use super::snapshot::ConfigSnapshot;
use crate::audit::{self, CacheUse, Reason, Verdict};
use crate::config::Settings;
use crate::digest::Sha256;
use crate::pacing::{Pacer, Reservation};
use crate::policy::client::Client;
use crate::policy::evaluate::{Action, FileState, RequestKind, SiteFiles, agents, evaluate};
use crate::policy::file::PolicyFile;
use crate::policy::overrides::Overrides;
use crate::policy::site::Treatment;
use crate::policy::usage::{ContentUse, Notice, Purpose, Signal, SignalSource};
use crate::robots_cache::RobotsCache;
use crate::target::{Scheme, Target};
use crate::text;

pub struct Query<'a> {
    pub client: &'a Client,
    pub url: &'a Target,
    pub user_agent: Option<&'a HeaderValue>,
}

/// Serializes with the field names of a decision in the audit log.
#[derive(Serialize, Deserialize)]
pub struct Explanation {
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signed_by: Option<String>,
    pub agents: Arc<[String]>,
    pub matched_agent: Option<String>,
    pub verdict: Verdict,
    pub reason: Reason,
    pub enforced: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub robots_sha256: Option<Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheUse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crawl_delay_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub insecure: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub purposes: Arc<[Purpose]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_use: Option<ContentUse>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<Signal>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<Notice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tdmrep_sha256: Option<Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ai_txt_sha256: Option<Sha256>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreachable: Vec<SignalSource>,
}

impl Query<'_> {
    /// Evaluates by the site's own files, fetching them if `cache` lacks them. A fetch waits
    /// its turn like that of a request from `caller`.
    pub async fn by_site(
        &self,
        config: &ConfigSnapshot,
        cache: &Arc<RobotsCache>,
        pacer: &Arc<Pacer>,
        caller: IpAddr,
    ) -> Explanation {
        let (target, kind) = self.as_seen_by_gate(&config.settings);
        let overrides = config.overrides().current();
        let request = PolicyRequest { caller, ..self.request(&target, kind, &overrides) };
        let mut findings = Findings::default();
        let mut reservation = Reservation::new(pacer.clone(), Instant::now());
        let checked =
            check(SiteLookup::new(request, config, cache, &mut findings, &mut reservation)).await;
        self.explanation(config, Outcome::of(&checked), findings)
    }

    /// Evaluates as if `robots` were the site's only policy file. Nothing is resolved or fetched.
    pub fn by_file(&self, config: &ConfigSnapshot, robots: &PolicyFile) -> Explanation {
        let (settings, overrides) = (&*config.settings, config.overrides().current());
        let (target, kind) = self.as_seen_by_gate(settings);
        // With no cache to answer from, a request for robots.txt is one like any other.
        let kind = if kind == RequestKind::Read { RequestKind::Other } else { kind };
        let agents = agents(self.client, self.user_agent());
        let files = SiteFiles::only(FileState::Found(robots));
        let (action, evidence) =
            evaluate(&self.request(&target, kind, &overrides).input(settings, &agents), files);
        let outcome = match action {
            Action::Forward(reason) => Outcome::forwarded(reason, None),
            Action::Refuse(denial) => Outcome::refused(&Refusal::of(denial, None, Duration::ZERO)),
            Action::AnswerRobotsTxt | Action::Load(_) => {
                unreachable!("all files are given, and no request is a read")
            }
        };
        self.explanation(config, outcome, Findings { agents, evidence, ..Findings::default() })
    }

    /// Of a request through a tunnel, the gate sees only the origin.
    pub(super) fn as_seen_by_gate(&self, settings: &Settings) -> (Target, RequestKind) {
        let origin = &self.url.origin;
        match settings.site(&origin.host).map(|site| &site.treatment) {
            Some(Treatment::Tunnel(_)) if origin.scheme == Scheme::Https => {
                let path = PathAndQuery::from_static("/");
                (Target { origin: origin.clone(), path }, RequestKind::Tunnel)
            }
            _ => (self.url.clone(), RequestKind::Read),
        }
    }

    pub(super) fn request<'a>(
        &'a self,
        target: &'a Target,
        kind: RequestKind,
        overrides: &'a Overrides,
    ) -> PolicyRequest<'a> {
        let (client, user_agent) = (self.client, self.user_agent());
        PolicyRequest {
            client,
            target,
            kind,
            user_agent,
            headers: None,
            caller: Ipv4Addr::UNSPECIFIED.into(),
            overrides,
        }
    }

    fn user_agent(&self) -> Option<&HeaderValue> {
        self.client.user_agent.as_ref().or(self.user_agent)
    }

    /// Of the key that would sign the request.
    pub(super) fn key_id<'a>(&self, config: &'a ConfigSnapshot) -> Option<&'a str> {
        let signing = config.signing(self.client, &self.url.origin)?;
        (self.as_seen_by_gate(&config.settings).1 != RequestKind::Tunnel).then(|| signing.key_id())
    }

    pub(super) fn explanation(
        &self,
        config: &ConfigSnapshot,
        outcome: Outcome,
        findings: Findings,
    ) -> Explanation {
        let Findings { agents, cache, evidence, .. } = findings;
        let (rule, rule_line) = evidence.rule.unzip();
        Explanation {
            url: self.url.to_string(),
            user_agent: self.user_agent().map(|it| text::lossy(it.as_bytes()).into()),
            signed_by: self.key_id(config).filter(|_| outcome.is_forwarded()).map(Into::into),
            agents,
            matched_agent: evidence.matched_agent,
            verdict: outcome.verdict,
            reason: outcome.reason,
            enforced: outcome.enforced,
            rule,
            rule_line,
            robots_sha256: evidence.robots_sha256,
            cache,
            crawl_delay_ms: evidence.crawl_delay.map(audit::millis),
            detail: outcome.detail.map(Into::into),
            insecure: config.settings.sites.insecure(&self.url.origin.host).cloned(),
            purposes: self.client.purposes.clone(),
            content_use: self.client.content_use,
            signals: evidence.signals,
            notices: evidence.notices,
            tdmrep_sha256: evidence.tdmrep_sha256,
            ai_txt_sha256: evidence.ai_txt_sha256,
            unreachable: evidence.unreachable,
        }
    }
}
