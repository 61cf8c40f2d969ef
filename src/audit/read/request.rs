//! A request as the log has it: its decision, its retries and its response.

use std::borrow::Cow;
use std::mem;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::attempt::{Attempt, Reach};
use crate::audit::record::{Decision, Held, NOT_SENT, Reason, Response, Retry, Verdict};
use crate::policy::named::named_enum;
use crate::policy::usage::{self, Notice, Signal};

/// The fields of a decision that a late verdict replaces.
const VERDICT_FIELDS: [&str; 15] = [
    "verdict",
    "reason",
    "enforced",
    "detail",
    "matched_agent",
    "rule",
    "rule_line",
    "robots_sha256",
    "tdmrep_sha256",
    "ai_txt_sha256",
    "unreachable",
    "cache",
    "crawl_delay_ms",
    "signals",
    "notices",
];

/// A request from its decision to its end.
pub struct LoggedRequest {
    /// The index of its log, among the logs that are read together.
    pub log: usize,
    pub time: Timestamp,
    pub decision: Box<Decision<'static>>,
    /// The decision as it was logged, with any late verdict in it.
    pub line: Vec<u8>,
    /// Every attempt that is on record. A request that was not forwarded has none.
    pub attempts: Vec<Attempt>,
    /// Why further attempts were made. An attempt that only replaces an unsent one is not listed.
    pub retries: Vec<SentRetry>,
    pub response: Option<Response<'static>>,
    /// The request has not ended yet, and its gate is still running or its log goes on unread.
    pub is_in_flight: bool,
    /// The request left unjudged, and its `verdict` record has not been read.
    pub awaits_verdict: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SentRetry {
    #[serde(serialize_with = "in_microseconds")]
    pub time: Timestamp,
    pub attempt: u32,
    pub cause: String,
    /// The status with which the site told the attempt before that it came too fast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
}

named_enum! {
    /// What became of a request. Every request has exactly one disposition.
    pub enum Disposition {
        /// Only these requests are in the site's own log.
        Sent = "sent",
        Refused = "refused",
        /// The client hung up before the decision.
        HungUp = "hung_up",
        /// A crawler asked for robots.txt, and the gate answered.
        FromCache = "from_cache",
        /// A stored page answered, and the site was not asked.
        FromPageCache = "from_page_cache",
        /// Let through, but no connection to the site could be made.
        ConnectFailed = "connect_failed",
        /// On record as let through, but stopped before it left.
        Unsent = "unsent",
        /// The site turned every attempt down unread, as HTTP/2 lets it.
        Unprocessed = "unprocessed",
        /// The request was still waiting when its gate was killed.
        Undecided = "undecided",
    }
}

impl LoggedRequest {
    pub fn disposition(&self) -> Disposition {
        let any = |reach| self.attempts.iter().any(|attempt| attempt.reach == reach);
        match &self.decision {
            decision if decision.reason == Reason::ClientGone => Disposition::HungUp,
            decision if decision.reason == Reason::Undecided => Disposition::Undecided,
            decision if decision.is_refused() => Disposition::Refused,
            decision if !decision.is_let_through() => Disposition::FromCache,
            decision if decision.is_hit() => match self.response.as_ref().map(Reach::of_response) {
                Some(Reach::NeverLeft) => Disposition::Unsent,
                _ => Disposition::FromPageCache,
            },
            _ if any(Reach::Arrived) => Disposition::Sent,
            _ if any(Reach::NoConnection) => Disposition::ConnectFailed,
            _ if any(Reach::Unprocessed) => Disposition::Unprocessed,
            _ => Disposition::Unsent,
        }
    }

    pub fn is_sent(&self) -> bool {
        self.disposition() == Disposition::Sent
    }

    pub fn is_hit(&self) -> bool {
        self.disposition() == Disposition::FromPageCache
    }

    /// Whether the request got as far as its content, at the site or in the page cache.
    pub fn is_served(&self) -> bool {
        matches!(self.disposition(), Disposition::Sent | Disposition::FromPageCache)
    }

    /// Whether the gate sent the request, or tried to.
    pub fn is_attempted(&self) -> bool {
        use Disposition::{ConnectFailed, Sent, Unprocessed};
        matches!(self.disposition(), Sent | ConnectFailed | Unprocessed)
    }

    /// The attempts that the site's own log has.
    pub fn arrivals(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.has_arrived())
    }

    /// How often the site got the request after the first time.
    pub fn retries_sent(&self) -> u64 {
        self.arrivals().skip(1).count() as u64
    }

    /// The status of each answer that said "too fast", whether or not a retry followed.
    pub fn too_fast(&self) -> impl Iterator<Item = u16> {
        self.attempts.iter().filter_map(|attempt| attempt.too_fast)
    }

    /// The site's status, if it answered, or that of a hit. Without a response, it is the answer for
    /// whose retry the request was waiting.
    pub fn status(&self) -> Option<u16> {
        match &self.response {
            Some(response) => response.status,
            None => self.attempts.last()?.too_fast,
        }
    }

    /// The body bytes that the client got from the site, and not from the page cache.
    pub fn bytes(&self) -> u64 {
        self.response.as_ref().map_or(0, Response::bytes_from_site)
    }

    /// Why a request whose allow is on record never left.
    fn why_unsent(&self) -> Option<&str> {
        let error = self.response.as_ref()?.error.as_deref()?;
        (self.disposition() == Disposition::Unsent).then_some(error)
    }

    /// Whether only a dry run let the request, or its content, through.
    pub fn is_reported(&self) -> bool {
        self.decision.is_reported()
            || self.response.as_ref().is_some_and(|it| it.reserved && !it.withheld)
    }

    pub fn is_withheld(&self) -> bool {
        self.response.as_ref().is_some_and(|response| response.withheld)
    }

    /// The notices of robots.txt, and then those of the response.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.decision.notices.iter().chain(self.response.iter().flat_map(|it| &*it.notices))
    }

    /// How a request that was let through ended, in a word: the site's status if it gave one.
    pub fn status_text(&self) -> Cow<'_, str> {
        if let Some(status) = self.status() {
            return status.to_string().into();
        }
        match &self.response {
            _ if self.why_unsent().is_some() => "unsent".into(),
            Some(Response { fault: Some(fault), .. }) => Cow::Borrowed(fault),
            Some(Response { error: Some(_), .. }) => "failed".into(),
            Some(_) => "closed".into(),
            None if self.decision.is_let_through() => "unknown".into(),
            None => "".into(),
        }
    }

    /// The signal, rule or detail that best explains the outcome.
    pub fn explanation(&self) -> &str {
        let Decision { reason, signals, rule, detail, .. } = &*self.decision;
        let reserved = self.response.as_ref().filter(|response| response.reserved);
        let signals = match reason {
            Reason::UsageReserved => &**signals,
            Reason::RobotsDisallowed => &[][..],
            _ => reserved.map_or(&[][..], |response| &response.signals),
        };
        let signal =
            usage::reserving(signals, self.decision.intent()).map(|signal| &*signal.signal);
        let (rule, detail) = (rule.as_deref(), detail.as_deref());
        let explanation = match reason {
            Reason::RobotsAllowed | Reason::RobotsDisallowed => rule.or(detail),
            _ => detail,
        };
        self.why_unsent().or(signal.or(explanation)).unwrap_or_default()
    }

    /// The signals that were known before the request, and then those in the response.
    pub fn signals(&self) -> impl Iterator<Item = &Signal> {
        self.decision
            .signals
            .iter()
            .chain(self.response.iter().flat_map(|response| &*response.signals))
    }
}

/// How a [`Join`](super::Join) puts a request together from its records.
impl LoggedRequest {
    pub(super) fn new(
        log: usize,
        time: Timestamp,
        decision: Box<Decision<'static>>,
        line: Vec<u8>,
    ) -> Self {
        let awaits_verdict = decision.is_unjudged();
        Self {
            log,
            time,
            decision,
            line,
            attempts: Vec::new(),
            retries: Vec::new(),
            response: None,
            is_in_flight: false,
            awaits_verdict,
        }
    }

    /// The request of which a `held` record is the last trace. Its line gains the fields that
    /// every decision has.
    pub(super) fn undecided(log: usize, time: Timestamp, held: &[u8]) -> serde_json::Result<Self> {
        let envelope = ["v", "seq", "time", "event", "prev"];
        let mut fields: Map<String, Value> = serde_json::from_slice(held)?;
        fields.retain(|name, _| envelope.contains(&name.as_str()));
        let known = serde_json::to_value(serde_json::from_slice::<Held>(held)?)?;
        let verdict = serde_json::json!({
            "agents": [], "matched_agent": null,
            "verdict": Verdict::None, "reason": Reason::Undecided, "enforced": true,
        });
        for mut more in [known, verdict] {
            more.as_object_mut().into_iter().for_each(|more| fields.append(more));
        }
        let line = serde_json::to_vec(&fields)?;
        Ok(Self::new(log, time, serde_json::from_slice(&line)?, line))
    }

    pub(super) fn hold_for_retry(&mut self, status: u16) {
        if let Some(last) = self.attempts.last_mut() {
            last.too_fast = Some(status);
        }
    }

    pub(super) fn add_retry(&mut self, position: u64, time: Timestamp, retry: Retry) {
        let Retry { attempt, cause, status, decision } = retry;
        self.end_attempt(Reach::of_failure(&cause), status);
        self.attempts.push(Attempt::new(position, time, &decision));
        match (cause.starts_with(NOT_SENT), self.retries.last_mut()) {
            (true, Some(unsent)) => (unsent.time, unsent.attempt) = (time, attempt),
            (true, None) => self.time = time,
            (false, _) => {
                self.retries.push(SentRetry { time, attempt, cause: cause.into(), status });
            }
        }
    }

    pub(super) fn cancel_retry(&mut self, attempt: u32) {
        self.retries.pop_if(|retry| retry.attempt == attempt);
        if self.attempts.len() > 1 {
            self.end_attempt(Reach::NeverLeft, None);
        }
    }

    pub(super) fn add_response(&mut self, response: Response<'static>) {
        let response = Response { is_hit: self.decision.is_hit(), ..response };
        let too_fast = response.status.filter(|_| response.is_too_fast());
        self.end_attempt(Reach::of_response(&response), too_fast);
        self.response = Some(response);
    }

    /// Puts the fields of a `verdict` record in place of the decision's.
    pub(super) fn add_verdict(&mut self, record: &[u8]) -> serde_json::Result<()> {
        if !mem::take(&mut self.awaits_verdict) {
            return Ok(());
        }
        let mut verdict: Map<String, Value> = serde_json::from_slice(record)?;
        let mut fields: Map<String, Value> = serde_json::from_slice(&self.line)?;
        for name in VERDICT_FIELDS {
            match verdict.remove(name) {
                Some(value) => fields.insert(name.into(), value),
                None => fields.remove(name),
            };
        }
        let line = serde_json::to_vec(&fields)?;
        (self.decision, self.line) = (serde_json::from_slice(&line)?, line);
        let unjudged = self.attempts.iter_mut().filter(|attempt| attempt.is_unjudged);
        unjudged.for_each(|attempt| attempt.judge(&self.decision));
        Ok(())
    }

    /// Whether no more records will come. A request that never left may get no late verdict.
    pub(super) fn has_ended(&self) -> bool {
        self.response.is_some() && (!self.awaits_verdict || self.why_unsent().is_some())
    }

    /// Roughly the bytes that the request takes in memory.
    pub(super) fn weight(&self) -> usize {
        let signal = |signal: &Signal| 128 + signal.signal.len();
        let notice = |notice: &Notice| 128 + notice.value.as_deref().map_or(0, str::len);
        let response = self.response.as_ref().map_or(0, |response| {
            response.error.as_deref().map_or(0, str::len)
                + response.signals.iter().map(signal).sum::<usize>()
                + response.notices.iter().map(notice).sum::<usize>()
        });
        let retries: usize = self.retries.iter().map(|retry| 256 + retry.cause.len()).sum();
        1280 + 2 * self.line.len() + 64 * self.decision.agents.len() + retries + response
    }

    /// Notes how the last attempt ended, unless it is known not to have arrived. A response that
    /// follows such an attempt may repeat the status of an earlier one.
    fn end_attempt(&mut self, reach: Reach, too_fast: Option<u16>) {
        if let Some(last) = self.attempts.last_mut().filter(|last| last.has_arrived()) {
            last.reach = reach;
            last.too_fast = too_fast.or(last.too_fast).filter(|_| reach == Reach::Arrived);
        }
    }
}

fn in_microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
