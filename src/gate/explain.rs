//! What the gate would decide about a URL, without pacing, sending or recording a request.
//!
//! An [`Explanation`] is the verdict, for which missing files are fetched. A [`Preview`] adds the
//! wait, and uses only what a running gate already knows.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use tokio::time::Instant;

use super::decision::Gate;
use super::lookup::{Findings, SiteLookup, outcome_of};
use super::request::PolicyRequest;
use super::snapshot::ConfigSnapshot;
use crate::audit::{self, Decision, Id};
use crate::pacing::{Pacer, Reservation};
use crate::policy::client::Client;
use crate::policy::evaluate::{Action, FileState, RequestKind, SiteFiles, agents, evaluate};
use crate::policy::file::PolicyFile;
use crate::policy::overrides::Overrides;
use crate::policy::verdict::{Outcome, Refusal, Verdict};
use crate::robots_cache::RobotsCache;
use crate::target::Target;

/// A URL to explain, and who would ask for it.
pub struct Query {
    pub client: Arc<Client>,
    pub caller: IpAddr,
    pub url: Target,
    pub user_agent: Option<HeaderValue>,
}

/// The JSON fields of a [`Decision`] in their order, without the id and the wait that only a real
/// request has.
pub struct Explanation(Vec<(String, Value)>);

/// `Known` comes last, because deserializing tries the variants in order and any object fits it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Preview {
    Unknown {
        url: String,
        verdict: Unknown,
        detail: String,
    },
    Invalid {
        url: String,
        error: String,
    },
    Known {
        #[serde(flatten)]
        explanation: Explanation,
        /// The least that the request would wait, or `None` for a refusal that waiting does not
        /// end.
        wait_ms: Option<u64>,
        /// A cause of `waited_for`, or the reason of a temporary refusal.
        waiting_for: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    Unknown,
}

impl Query {
    /// Evaluates by the site's own files, fetching them if `cache` lacks them. A fetch waits its
    /// turn like one for a real request.
    pub async fn by_site(
        &self,
        config: &ConfigSnapshot,
        cache: &Arc<RobotsCache>,
        pacer: &Arc<Pacer>,
    ) -> Explanation {
        let overrides = config.overrides().current();
        let request = self.request(config, &overrides);
        let mut findings = Findings::default();
        let mut reservation = Reservation::new(pacer.clone(), Instant::now());
        let checked =
            SiteLookup::new(request, cache, &mut findings, &mut reservation).check().await;
        Explanation::new(&request, &findings, &outcome_of(&checked))
    }

    /// Evaluates as if `robots` were the site's only policy file. Nothing is resolved or fetched.
    pub fn by_file(&self, config: &ConfigSnapshot, robots: &PolicyFile) -> Explanation {
        let overrides = config.overrides().current();
        let mut request = self.request(config, &overrides);
        // With no cache to answer from, a request for robots.txt is one like any other.
        if request.kind == RequestKind::Read {
            request.kind = RequestKind::Other;
        }
        let agents = agents(request.client, request.user_agent);
        let (action, evidence) =
            evaluate(&request.input(&agents), SiteFiles::only(FileState::Found(robots)));
        let outcome = action.into_outcome().expect("no file is left to load");
        Explanation::new(&request, &Findings { agents, evidence, ..Findings::default() }, &outcome)
    }

    /// Evaluates by the files that the gate has. Nothing is fetched, no name is resolved, and no
    /// turn is taken.
    pub async fn preview(&self, gate: &Gate, config: &ConfigSnapshot) -> Preview {
        let overrides = config.overrides().current();
        let request = self.request(config, &overrides);
        let mut findings = Findings::default();
        let mut reservation = Reservation::new(gate.pacer.clone(), Instant::now());
        let checked = SiteLookup::new(request, &gate.cache, &mut findings, &mut reservation)
            .check_cached()
            .await;
        let previewed = match checked {
            Ok(Action::Load(file)) => {
                let url = self.url.to_string();
                let detail = format!("the gate has no current {} of this origin", file.path());
                return Preview::Unknown { url, verdict: Unknown::Unknown, detail };
            }
            Ok(Action::AnswerRobotsTxt) => Ok((Outcome::ROBOTS_TXT, None)),
            Ok(Action::Forward(outcome)) => {
                let wait = gate.pacer.preview(&request.pacing(&findings, None)).await;
                wait.map(|wait| (outcome, wait)).map_err(Refusal::from)
            }
            Ok(Action::Refuse(refusal)) | Err(refusal) => Err(refusal),
        };
        let (outcome, wait, waiting_for) = match previewed {
            Ok((outcome, None)) => (outcome, Some(Duration::ZERO), None),
            Ok((outcome, Some((wait, cause)))) => (outcome, Some(wait), Some(cause.as_str())),
            Err(refusal) => {
                let reason = refusal.retry_after.map(|_| refusal.reason.as_str());
                (Outcome::refused(&refusal), refusal.retry_after, reason)
            }
        };
        Preview::Known {
            explanation: Explanation::new(&request, &findings, &outcome),
            wait_ms: wait.map(audit::millis),
            waiting_for: waiting_for.map(Into::into),
        }
    }

    fn request<'a>(
        &'a self,
        config: &'a ConfigSnapshot,
        overrides: &'a Overrides,
    ) -> PolicyRequest<'a, 'a> {
        PolicyRequest {
            caller: self.caller,
            user_agent: self.client.user_agent.as_ref().or(self.user_agent.as_ref()),
            ..PolicyRequest::for_url(config, overrides, &self.client, &self.url)
        }
    }
}

impl Explanation {
    fn new(request: &PolicyRequest<'_, '_>, findings: &Findings, outcome: &Outcome) -> Self {
        let PolicyRequest { client, site, user_agent, target, .. } = *request;
        let decision = Decision {
            url: Some(target.to_string().into()),
            ..findings.decision(Id(0), outcome, Some(client), site, user_agent, request.signing())
        };
        let json = serde_json::to_string(&decision).and_then(|json| serde_json::from_str(&json));
        let Self(mut fields) = json.expect("a decision is a JSON object");
        fields.retain(|(name, _)| name != "id" && name != "waited_ms");
        Self(fields)
    }

    pub fn is_denied(&self) -> bool {
        self.0.iter().any(|(name, value)| name == "verdict" && value == Verdict::Deny.as_str())
    }

    /// Reads the fields back as a decision, whose id means nothing.
    pub fn to_decision(&self) -> serde_json::Result<Decision<'static>> {
        serde_json::from_value(self.0.iter().cloned().chain([("id".into(), "0".into())]).collect())
    }
}

impl Serialize for Explanation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl<'de> Deserialize<'de> for Explanation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Explanation {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the fields of a decision")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
