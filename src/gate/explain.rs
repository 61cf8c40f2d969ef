//! What the gate would decide about a URL, without pacing, sending or recording a request.
//!
//! An [`Explanation`] is the verdict, for which missing files are fetched. A [`Preview`] adds the
//! wait, and uses only what a running gate already knows.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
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
use crate::policy::verdict::{Outcome, Refusal};
use crate::robots_cache::RobotsCache;
use crate::target::Target;

/// A URL to explain, and who would ask for it.
pub struct Query {
    pub client: Arc<Client>,
    pub caller: IpAddr,
    pub url: Target,
    pub user_agent: Option<HeaderValue>,
}

/// A decision without the id and the wait that only a real request has.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Explanation(pub Box<Decision<'static>>);

/// What is said of one URL in a list. Deserializing tries the variants in order, so `Known` comes
/// before `Unknown`, whose fields it also has.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Preview {
    Known {
        #[serde(flatten)]
        explanation: Explanation,
        /// The least that the request would wait, or `None` for a refusal that waiting does not
        /// end.
        wait_ms: Option<u64>,
        /// A cause of `waited_for`, or the reason of a temporary refusal.
        waiting_for: Option<String>,
    },
    Unknown {
        url: String,
        verdict: String,
        detail: String,
    },
    Invalid {
        url: String,
        error: String,
    },
    /// The verdict alone, where there is no running gate to know the wait.
    #[serde(skip_deserializing)]
    Explained(Explanation),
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
                return Preview::Unknown { url, verdict: "unknown".into(), detail };
            }
            Ok(Action::AnswerRobotsTxt) => Ok((Outcome::ROBOTS_TXT, None)),
            Ok(Action::Forward(outcome)) if request.treatment.is_passthrough() => {
                Ok((outcome, None))
            }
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
        // The decision borrows its fields, and reading it back from JSON makes a copy that does not.
        let copy = serde_json::to_value(decision).and_then(serde_json::from_value);
        copy.expect("a decision can be read back")
    }
}

impl TryFrom<Map<String, Value>> for Explanation {
    type Error = serde_json::Error;

    fn try_from(mut fields: Map<String, Value>) -> serde_json::Result<Self> {
        // A decision cannot be read without an id.
        fields.insert("id".into(), "0".into());
        Ok(Self(Decision::deserialize(Value::Object(fields))?.without_request().into()))
    }
}
