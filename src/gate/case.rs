//! One request on its way through the gate. A case writes exactly one decision, even if it is
//! dropped.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderValue, Method};
use tokio::time::Instant;

use super::judge::{Clearance, Findings, Ground, Intent, Question, Ruling};
use super::{Gate, Line, Refusal, Refused, Setup};
use crate::audit::{self, Decision, Id, Reason, Verdict};
use crate::cache::Cache;
use crate::config::GroupBy;
use crate::pace::{Claim, LONGEST_GAP, Place, Terms, Ticket, Turn};
use crate::policy::client::{self, Client, Credentials, SignInError};
use crate::policy::site::Treatment;
use crate::target::{Host, Target};
use crate::upstream::{Fault, Need};

/// The values of `Sec-Fetch-Dest` that `pace_subresources` is about.
const SUBRESOURCES: [&str; 4] = ["image", "style", "script", "font"];

#[derive(Clone)]
pub struct Caller {
    pub peer: SocketAddr,
    pub door: Door,
    pub credentials: Option<Credentials>,
}

/// The kind of listener that a connection came in by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Proxy,
    /// The caller believes that it is talking to the site.
    Transparent,
}

pub struct Case {
    pub(super) gate: Arc<Gate>,
    pub(super) setup: Arc<Setup>,
    pub(super) id: Id,
    pub(super) place: Place,
    pub(super) found: Findings,
    pub(super) need: Need,
    arrived: Instant,
    caller: Caller,
    /// An index into the clients of `setup`.
    client: Result<usize, SignInError>,
    method: Option<Method>,
    target: Option<Target>,
    intent: Intent,
    sent_user_agent: Option<HeaderValue>,
    subresource: bool,
    closed: bool,
}

impl Case {
    /// Opens the case of a request, or of something that failed to be one.
    pub fn open(
        gate: &Arc<Gate>,
        caller: Caller,
        head: Option<(&Method, &HeaderMap)>,
    ) -> Box<Self> {
        let (id, arrived, setup) = (gate.audit.next_id(), Instant::now(), gate.setup.load_full());
        let header = |name| head.and_then(|(_, headers)| headers.get(name));
        let destination = header(const { http::HeaderName::from_static("sec-fetch-dest") });
        Box::new(Self {
            gate: gate.clone(),
            id,
            place: Place::new(gate.pacer.clone(), Ticket(arrived, id.0)),
            found: Findings::default(),
            need: Need::default(),
            arrived,
            client: caller.identify(&setup),
            setup,
            caller,
            method: head.map(|(method, _)| method.clone()),
            target: None,
            intent: Intent::Other,
            sent_user_agent: header(USER_AGENT).cloned(),
            subresource: destination.is_some_and(|it| SUBRESOURCES.iter().any(|name| it == name)),
            closed: false,
        })
    }

    /// Says what the request asks for.
    pub fn aim(&mut self, target: Target, intent: Intent) {
        self.target = Some(target);
        self.intent = intent;
        self.need.http1 = intent == Intent::WebSocket;
    }

    pub fn door(&self) -> Door {
        self.caller.door
    }

    pub fn client(&self) -> Result<&Client, Refusal> {
        let client = self.client.as_ref().map(|&index| self.setup.settings.clients.get(index));
        match (client, self.caller.door) {
            (Ok(Some(client)), _) => Ok(client),
            (Err(SignInError::AuthRequired), Door::Proxy) => Err(Refusal::AuthRequired),
            _ => Err(Refusal::ClientDenied),
        }
    }

    /// What the operator's `[[site]]` entry says about the target.
    pub fn treatment(&self) -> Option<&Treatment> {
        Some(&self.setup.settings.site(&self.target.as_ref()?.origin.host)?.treatment)
    }

    /// Puts a refusal on record.
    pub fn refuse(&mut self, refusal: Refusal) -> Box<Refused> {
        // The request is refused either way, and the log reports its own trouble.
        let _ = self.record_refusal(&refusal, true);
        self.refused(refusal)
    }

    /// Closes the case of a CONNECT whose requests will be decided one by one.
    pub fn dismiss(mut self: Box<Self>) {
        self.closed = true;
    }

    /// Brings the case up to date with the settings, before it is judged.
    pub(super) fn renew(&mut self, setup: Arc<Setup>) {
        if !Arc::ptr_eq(&setup, &self.setup) {
            self.client = self.caller.identify(&setup);
            self.setup = setup;
        }
    }

    pub(super) async fn judge(&mut self, cache: &Arc<Cache>) -> Result<Ruling, Refusal> {
        self.found = Findings {
            cache: self.found.cache,
            ..Findings::new(self.client()?, self.user_agent())
        };
        // Borrowed field by field, since the findings are written meanwhile.
        let client = self.client.as_ref().ok().and_then(|&it| self.setup.settings.clients.get(it));
        let client = client.ok_or(Refusal::ClientDenied)?;
        let question = Question {
            setup: &self.setup,
            client,
            target: self.target.as_ref().ok_or_else(no_target)?,
            intent: self.intent,
            user_agent: client.user_agent.as_ref().or(self.sent_user_agent.as_ref()),
            from_loopback: self.caller.peer.ip().to_canonical().is_loopback(),
        };
        question.judge(cache, &mut self.found).await
    }

    pub(super) async fn turn(&mut self, clearance: &Clearance) -> Result<Turn, Refusal> {
        let (max_wait, unpaced) = (self.client()?.max_wait, self.is_unpaced());
        let host = &self.target.as_ref().ok_or_else(no_target)?.origin.host;
        let settings = &self.setup.settings;
        let (pacing, site) = (&settings.pacing, settings.site(host));
        let gap = |gap: Duration| if unpaced { Duration::ZERO } else { gap.min(LONGEST_GAP) };
        let crawl_delay = self.found.crawl_delay.unwrap_or_default();
        let terms = Terms {
            agent: self.found.matched_agent.as_deref().unwrap_or_default().to_ascii_lowercase(),
            crawl_delay: gap(crawl_delay.min(pacing.crawl_delay_cap.unwrap_or(Duration::MAX))),
            delay: gap(site.and_then(|site| site.delay).unwrap_or(pacing.delay)),
            burst: pacing.burst,
            concurrency: site.and_then(|site| site.concurrency).unwrap_or(pacing.concurrency),
            unpaced,
        };
        let (group_by, group) = match (pacing.group_by, host, clearance.route.address()) {
            (GroupBy::Domain, Host::Name(name), _) => {
                (GroupBy::Domain, Host::Name(psl::domain_str(name).unwrap_or(name).into()))
            }
            (GroupBy::Ip, _, Some(address)) => (GroupBy::Ip, Host::Ip(address)),
            _ => (GroupBy::Host, host.clone()),
        };
        let claim = Claim {
            host,
            group_by,
            group,
            terms,
            max_wait,
            max_queued: settings.limits.queued,
            max_queued_per_host: settings.limits.queued_per_host,
        };
        Ok(self.place.turn(claim).await?)
    }

    pub(super) async fn connect<L: Line>(
        &self,
        clearance: &Clearance,
    ) -> Result<Result<L, Fault>, Refusal> {
        let origin = &self.target.as_ref().ok_or_else(no_target)?.origin;
        Ok(L::open(&self.setup.upstream, origin, &clearance.route, self.need).await)
    }

    /// Puts the grounds for forwarding on record. If that fails, the request is refused.
    pub(super) fn allow(&mut self, ground: Ground) -> Result<(), Box<Refused>> {
        let written = match ground {
            Ground::Allowed { reason, detail } => {
                self.record(Verdict::Allow, reason, true, detail.as_deref())
            }
            Ground::Reported(refusal) => self.record_refusal(&refusal, false),
        };
        written.map_err(|error| self.refuse(Refusal::AuditUnavailable(error.to_string())))
    }

    /// The answer to the client, for a case whose decision is on record.
    pub(super) fn refused(&mut self, refusal: Refusal) -> Box<Refused> {
        Box::new(Refused {
            id: self.id,
            refusal,
            url: self.target.take(),
            matched_agent: self.found.matched_agent.take(),
            rule: self.found.rule.take(),
        })
    }

    /// The User-Agent that the site gets.
    pub(super) fn user_agent(&self) -> Option<&HeaderValue> {
        let replacement = self.client().ok().and_then(|client| client.user_agent.as_ref());
        replacement.or(self.sent_user_agent.as_ref())
    }

    fn is_unpaced(&self) -> bool {
        self.subresource && self.client().is_ok_and(|client| !client.pace_subresources)
    }

    fn record_refusal(&mut self, refusal: &Refusal, enforced: bool) -> Result<(), audit::Error> {
        let description = refusal.describe();
        self.record(Verdict::Deny, description.reason, enforced, description.detail())
    }

    fn record(
        &mut self,
        verdict: Verdict,
        reason: Reason,
        enforced: bool,
        detail: Option<&str>,
    ) -> Result<(), audit::Error> {
        self.closed = true;
        let (client, found) = (self.client().ok(), &self.found);
        let user_agent = self.user_agent().map(|it| String::from_utf8_lossy(it.as_bytes()));
        self.gate.audit.decision(&Decision {
            id: self.id,
            client: client.and_then(|client| client.name.as_deref()),
            peer: self.caller.peer,
            method: self.method.as_ref().map(Method::as_str),
            url: self.target.as_ref(),
            user_agent: user_agent.as_deref(),
            agents: &found.agents,
            matched_agent: found.matched_agent.as_deref(),
            verdict,
            reason,
            enforced,
            rule: found.rule.as_ref().map(|(text, _)| text.as_str()),
            rule_line: found.rule.as_ref().map(|(_, line)| *line),
            robots_sha256: found.robots_sha256.as_ref(),
            cache: found.cache,
            waited: self.arrived.elapsed(),
            crawl_delay: found.crawl_delay,
            detail,
            purposes: client.map_or(&[], |client| &client.purposes),
            signals: &found.signals,
            tdmrep_sha256: found.tdmrep_sha256.as_ref(),
            fleet_outage: self.place.is_alone(),
            unpaced: self.is_unpaced(),
        })
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if !self.closed {
            self.refuse(Refusal::ClientGone);
        }
    }
}

impl Caller {
    fn identify(&self, setup: &Setup) -> Result<usize, SignInError> {
        client::identify(&setup.settings.clients, self.peer.ip(), self.credentials.as_ref())
    }
}

fn no_target() -> Refusal {
    Refusal::BadRequest("the request names no URL".into())
}
