//! What the gate would decide about a URL, without sending or recording a request.
//!
//! An [`Explanation`] is the verdict of the settings and the site's files, which needs no running
//! gate. A [`Preview`] is a running gate's whole answer to "would this go?". It takes the steps of
//! `decision.rs` in their order, and so adds the wait and every refusal that follows from the pace.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::Instant;

use super::decision::Gate;
use super::lookup::{Allowed, Findings, SiteLookup, outcome_of};
use super::quota;
use super::refusal::{audit_unavailable, backing_off};
use super::request::PolicyRequest;
use super::snapshot::ConfigSnapshot;
use crate::audit::{self, Decision, Id};
use crate::pacing::{Pacer, PacingError, Reservation};
use crate::policy::client::Client;
use crate::policy::evaluate::{Action, FileState, RequestKind, SiteFiles, agents, evaluate};
use crate::policy::file::PolicyFile;
use crate::policy::overrides::Overrides;
use crate::policy::pacing::WaitCause;
use crate::policy::verdict::{Outcome, Reason, Refusal};
use crate::robots_cache::RobotsCache;
use crate::target::Target;
use crate::text::lossy;

/// If a back-off would delay the fetch of a policy file for longer than this, a preview answers
/// without the file.
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A URL to explain, and who would ask for it.
pub struct Query {
    pub client: Arc<Client>,
    pub caller: IpAddr,
    pub url: Target,
    pub user_agent: Option<HeaderValue>,
}

/// What a preview does about a policy file that the gate lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum MissingFiles {
    /// Resolve the name and fetch the file, as a request would.
    Fetch,
    /// Answer [`Preview::Unknown`], so that a long list costs no site anything.
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Explanation {
    /// A decision without the id and the wait that only a real request has.
    #[serde(flatten)]
    pub decision: Box<Decision<'static>>,
    /// What the asker may not expect, such as a part of the question that made no difference.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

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
        /// A cause of `waited_for`, or else the reason of a temporary refusal.
        waiting_for: Option<String>,
        /// The status with which the proxy would refuse the request.
        #[serde(skip_serializing_if = "Option::is_none")]
        status: Option<u16>,
        /// The setting that governs that refusal.
        #[serde(skip_serializing_if = "Option::is_none")]
        setting: Option<String>,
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

/// What would become of a request.
enum Prospect {
    Goes(Outcome, Option<(Duration, WaitCause)>),
    /// The cause is that of a wait which the proxy would refuse to begin.
    Refused(Refusal, Option<WaitCause>),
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
        self.explanation(&request, &findings, &outcome_of(&checked))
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
        self.explanation(&request, &Findings { agents, evidence, ..Findings::default() }, &outcome)
    }

    /// What the running gate would do with the request if it came now. No turn is taken.
    pub async fn preview(
        &self,
        gate: &Gate,
        config: &ConfigSnapshot,
        missing: MissingFiles,
    ) -> Preview {
        let overrides = config.overrides().current();
        let request = self.request(config, &overrides);
        let mut findings = Findings::default();
        let mut notes = Vec::new();
        let mut checked = look_up(gate, request, &mut findings, MissingFiles::Unknown).await;
        let mut backoff = None;
        if let (MissingFiles::Fetch, Ok((Action::Load(_), address))) = (missing, &checked) {
            backoff = backoff_before_fetch(&gate.pacer, &request, *address).await;
        }
        if missing == MissingFiles::Fetch && backoff.is_none() {
            checked = look_up(gate, request, &mut findings, missing).await;
        }
        let prospect = match checked {
            Ok((Action::Load(file), _)) => {
                let url = self.url.to_string();
                let mut detail = format!("the gate has no current {} of this origin", file.path());
                detail.extend(backoff.map(|left| format!("; {}", backing_off(left, None))));
                return Preview::Unknown { url, verdict: "unknown".into(), detail };
            }
            Ok((Action::Refuse(refusal), _)) | Err(refusal) => Prospect::Refused(refusal, None),
            Ok((Action::AnswerRobotsTxt, _)) => Prospect::Goes(Outcome::ROBOTS_TXT, None),
            Ok((Action::Forward(outcome), _))
                if request.treatment.is_passthrough() || config.settings.is_offline() =>
            {
                Prospect::Goes(outcome, None)
            }
            Ok((Action::Forward(outcome), address)) if request.is_observed() => {
                let asked = ask_pacer(&gate.pacer, &request, &findings, address, &mut notes).await;
                notes.extend(if_enforced(asked).filter(|_| outcome.enforced));
                Prospect::Goes(outcome, None).within(quota::preview(gate, request.client).await)
            }
            Ok((Action::Forward(outcome), address)) => {
                let at_host =
                    match ask_pacer(&gate.pacer, &request, &findings, address, &mut notes).await {
                        Ok(wait) => Prospect::Goes(outcome, wait),
                        Err(error) => error.into(),
                    };
                at_host.within(quota::preview(gate, request.client).await)
            }
        };
        let prospect = match prospect {
            Prospect::Goes(..) if !gate.audit.is_healthy() => {
                Prospect::Refused(audit_unavailable("the audit log cannot be written"), None)
            }
            prospect => prospect,
        };

        let (outcome, wait, waiting_for, refusal) = match prospect {
            Prospect::Goes(outcome, wait) => {
                let (wait, cause) = wait.unzip();
                (outcome, Some(wait.unwrap_or_default()), cause.map(WaitCause::as_str), None)
            }
            Prospect::Refused(refusal, cause) => {
                let cause = cause.map_or(refusal.reason.as_str(), WaitCause::as_str);
                let wait = refusal.retry_after;
                (Outcome::refused(&refusal), wait, wait.and(Some(cause)), Some(refusal))
            }
        };
        if let Some(delay) = overrides.delay(&self.url.origin.host)
            && waiting_for == Some(WaitCause::Delay.as_str())
        {
            let delay = humantime::format_duration(delay);
            notes.push(format!("`site slow` keeps this host's requests at least {delay} apart"));
        }
        let mut explanation = self.explanation(&request, &findings, &outcome);
        explanation.notes.append(&mut notes);
        Preview::Known {
            explanation,
            wait_ms: wait.map(audit::millis),
            waiting_for: waiting_for.map(Into::into),
            status: refusal.as_ref().map(|it| it.status.as_u16()),
            setting: refusal.and_then(|it| it.setting).map(Into::into),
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

    fn explanation(
        &self,
        request: &PolicyRequest<'_, '_>,
        findings: &Findings,
        outcome: &Outcome,
    ) -> Explanation {
        let PolicyRequest { client, site, user_agent, target, .. } = *request;
        let mut decision = Decision {
            url: Some(target.to_string().into()),
            observed: request.is_observed() && outcome.is_forwarded(),
            ..findings.decision(Id(0), outcome, Some(client), site, user_agent, request.signing())
        };
        if outcome.is_forwarded() && request.config.upstream().expects_legacy_tls(&target.origin) {
            decision.set_legacy_tls();
        }
        let is_observed = decision.observed;
        // The decision borrows its fields, and reading it back from JSON makes a copy that does not.
        let copy = serde_json::to_value(decision).and_then(serde_json::from_value);
        let mut notes = Vec::from_iter(self.why_user_agent_is_ignored());
        if is_observed {
            notes.push("in observe mode, the site's rules and pace hold no request back".into());
        }
        if request.config.settings.is_offline() && outcome.is_forwarded() {
            notes.push("the gate is offline, so the page must come from the page cache".into());
        }
        Explanation { notes, ..copy.expect("a decision can be read back") }
    }

    /// Says why the User-Agent in the question has not chosen the rules, if it has not.
    fn why_user_agent_is_ignored(&self) -> Option<String> {
        let given = self.user_agent.as_ref()?;
        let Client { agents, user_agent, .. } = &*self.client;
        if !agents.is_empty() {
            let agents = agents.join(", ");
            return Some(format!(
                "the User-Agent does not choose the rules, because `agents` is set to {agents}"
            ));
        }
        let configured = lossy(user_agent.as_ref().filter(|it| *it != given)?.as_bytes());
        Some(format!(
            "the User-Agent does not choose the rules, because `user_agent` replaces it with \
             {configured}"
        ))
    }
}

/// Takes a request as far as the pacer, and gives the site's address if that is known.
async fn look_up(
    gate: &Gate,
    request: PolicyRequest<'_, '_>,
    findings: &mut Findings,
    missing: MissingFiles,
) -> Result<(Action, Option<IpAddr>), Refusal> {
    if request.target.path.as_str().len() > request.config.settings.limits.url_size {
        return Err(Refusal::url_too_long());
    }
    let mut reservation = Reservation::new(gate.pacer.clone(), Instant::now());
    let mut lookup = SiteLookup::new(request, &gate.cache, findings, &mut reservation);
    let checked = match missing {
        MissingFiles::Unknown => lookup.check_cached().await,
        MissingFiles::Fetch => lookup.check().await.map(|allowed| match allowed {
            Allowed::Forward(outcome, site) => (Action::Forward(outcome), site.route.address()),
            Allowed::Local(_) => (Action::AnswerRobotsTxt, None),
        }),
    };
    lookup.start_backoff().await;
    checked
}

/// What is left of a long back-off that the fetch of a policy file would wait out.
async fn backoff_before_fetch(
    pacer: &Arc<Pacer>,
    request: &PolicyRequest<'_, '_>,
    address: Option<IpAddr>,
) -> Option<Duration> {
    let fetch = request.fetch_pacing(address);
    if !Reservation::new(pacer.clone(), Instant::now()).must_queue_fetch(&fetch) {
        return None;
    }
    let (wait, cause) = pacer.preview(&fetch).await.ok()??;
    (cause == WaitCause::Backoff && wait > MAX_BACKOFF).then_some(wait)
}

/// Asks the pacer for the request's wait. The pause after `max_refusals` applies to one crawler,
/// which the gate knows by its User-Agent. If the question names no crawler, any crawler's pause
/// counts.
async fn ask_pacer(
    pacer: &Pacer,
    request: &PolicyRequest<'_, '_>,
    findings: &Findings,
    address: Option<IpAddr>,
    notes: &mut Vec<String>,
) -> Result<Option<(Duration, WaitCause)>, PacingError> {
    let pacing = request.pacing(findings, address);
    let wait = pacer.preview(&pacing).await?;
    if request.user_agent.is_none()
        && pacing.params.refusal_limit.is_some()
        && let Some(stop) = pacer.inspect(&pacing).await?.pause
    {
        notes.push(
            "the site keeps turning one crawler away; give a User-Agent to see if that is yours"
                .into(),
        );
        if findings.agents.is_empty() {
            return Err(PacingError::Stopped(stop));
        }
    }
    Ok(wait)
}

/// What the pacer would do to a request if it were not observed, unless that is nothing.
fn if_enforced(asked: Result<Option<(Duration, WaitCause)>, PacingError>) -> Option<String> {
    match asked {
        Ok(wait) => wait.map(|(wait, cause)| {
            format!("enforcing would hold it for at least {:.1} s ({cause})", wait.as_secs_f64())
        }),
        Err(error) => Some(format!("enforcing would refuse it: {}", Refusal::from(error).why)),
    }
}

impl Prospect {
    /// Adds what the client's own limits say. The proxy checks the quota before the host, and the
    /// rate after it.
    fn within(self, limits: Result<Option<Duration>, Refusal>) -> Self {
        match (self, limits) {
            (_, Err(refusal)) if refusal.reason != Reason::RateLimited => {
                Self::Refused(refusal, None)
            }
            (Self::Goes(..), Err(refusal)) => Self::Refused(refusal, Some(WaitCause::Rate)),
            (Self::Goes(outcome, wait), Ok(for_rate)) => {
                Self::Goes(outcome, wait.max(for_rate.map(|wait| (wait, WaitCause::Rate))))
            }
            (refused, _) => refused,
        }
    }
}

impl From<PacingError> for Prospect {
    fn from(error: PacingError) -> Self {
        let cause = match &error {
            PacingError::TooLong(wait) | PacingError::HostFull(wait) => Some(wait.cause),
            _ => None,
        };
        Self::Refused(error.into(), cause)
    }
}

impl TryFrom<Map<String, Value>> for Explanation {
    type Error = serde_json::Error;

    fn try_from(mut fields: Map<String, Value>) -> serde_json::Result<Self> {
        let notes = fields.remove("notes").map_or(Ok(Vec::new()), serde_json::from_value)?;
        // A decision cannot be read without an id.
        fields.insert("id".into(), "0".into());
        let decision = Decision::deserialize(Value::Object(fields))?.without_request().into();
        Ok(Self { decision, notes })
    }
}
