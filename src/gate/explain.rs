//! What the gate would decide about a URL, without pacing it, sending it or putting it on record.

use std::sync::Arc;

use http::HeaderValue;
use http::uri::PathAndQuery;
use serde::Serialize;

use super::judge::{Findings, Ground, Intent, Outcome, Question, Ruling};
use super::{ConfigSnapshot, Refusal};
use crate::audit::{CacheUse, Reason, Verdict};
use crate::config::Settings;
use crate::digest::Sha256;
use crate::policy::client::Client;
use crate::policy::file::PolicyFile;
use crate::policy::site::Treatment;
use crate::policy::usage::{Purpose, Signal};
use crate::robots_cache::RobotsCache;
use crate::target::{Scheme, Target};
use crate::text;

pub struct Query<'a> {
    pub client: &'a Client,
    pub url: &'a Target,
    pub user_agent: Option<&'a HeaderValue>,
}

/// Serializes with the field names of a decision in the audit log.
#[derive(Serialize)]
pub struct Explanation {
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<String>,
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
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub purposes: Arc<[Purpose]>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<Signal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tdmrep_sha256: Option<Sha256>,
}

impl Query<'_> {
    /// Judges by the site's own files, fetching them if `cache` lacks them. `from_loopback` says
    /// that the asker is on this machine.
    pub async fn by_site(
        &self,
        config: &ConfigSnapshot,
        cache: &Arc<RobotsCache>,
        from_loopback: bool,
    ) -> Explanation {
        let (target, intent) = self.as_seen_under(&config.settings);
        let mut found = Findings::new(self.client, self.user_agent());
        let user_agent = self.user_agent();
        let question = Question {
            config,
            client: self.client,
            target: &target,
            intent,
            user_agent,
            from_loopback,
        };
        let ground = question.judge(cache, &mut found).await.map(|ruling| match ruling {
            Ruling::Forward(clearance) => clearance.ground,
            Ruling::RobotsTxt(_) => Ground::ROBOTS_TXT,
        });
        self.explanation(ground, found)
    }

    /// Judges as if `robots` were the site's robots.txt. Nothing is resolved or fetched.
    pub fn by_file(&self, settings: &Settings, robots: &PolicyFile) -> Explanation {
        let (target, intent) = self.as_seen_under(settings);
        let mut found = Findings::new(self.client, self.user_agent());
        let treatment = settings.site(&target.origin.host).map(|site| &site.treatment);
        let ground = Ground::by_treatment(treatment, intent).and_then(|standing| match standing {
            Some(exempt) if intent != Intent::Tunnel => Ok(exempt),
            _ => (found.consult(Some(robots), &target))
                .and_then(|ground| {
                    found.heed_signals(Some(robots), None, &target, &self.client.purposes)?;
                    Ok(standing.unwrap_or(ground))
                })
                .or_else(|refusal| Ground::despite(refusal, self.client.mode)),
        });
        self.explanation(ground, found)
    }

    /// Of a request through a tunnel, the gate sees only the origin.
    fn as_seen_under(&self, settings: &Settings) -> (Target, Intent) {
        let origin = &self.url.origin;
        match settings.site(&origin.host).map(|site| &site.treatment) {
            Some(Treatment::Tunnel(_)) if origin.scheme == Scheme::Https => {
                let path = PathAndQuery::from_static("/");
                (Target { origin: origin.clone(), path }, Intent::Tunnel)
            }
            _ => (self.url.clone(), Intent::Read),
        }
    }

    fn user_agent(&self) -> Option<&HeaderValue> {
        self.client.user_agent.as_ref().or(self.user_agent)
    }

    fn explanation(&self, ground: Result<Ground, Refusal>, found: Findings) -> Explanation {
        let Outcome { verdict, reason, enforced, detail } = match &ground {
            Ok(ground) => ground.outcome(),
            Err(refusal) => refusal.outcome(),
        };
        let (rule, rule_line) = found.rule.unzip();
        Explanation {
            url: self.url.to_string(),
            user_agent: self.user_agent().map(|it| text::lossy(it.as_bytes()).into()),
            agents: found.agents,
            matched_agent: found.matched_agent,
            verdict,
            reason,
            enforced,
            rule,
            rule_line,
            robots_sha256: found.robots_sha256,
            cache: found.cache,
            crawl_delay_ms: found
                .crawl_delay
                .map(|it| it.as_millis().try_into().unwrap_or(u64::MAX)),
            detail: detail.map(Into::into),
            purposes: self.client.purposes.clone(),
            signals: found.signals,
            tdmrep_sha256: found.tdmrep_sha256,
        }
    }
}
