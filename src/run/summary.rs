//! What became of a run's requests, exactly and in fixed memory. The figures and the lost URLs are
//! those of the reports, except that a run can also tell apart URLs that the log masks.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};
use std::mem;

use indicatif::HumanCount;

use crate::audit::report::{ExactTally, Fate, Losses, RefusingHosts};
use crate::audit::scratch::ScratchError;
use crate::audit::sorter::fingerprint;
use crate::audit::tally::RequestCounts;
use crate::audit::{Decision, Id, Reason, Response, Verdict};
use crate::text::clipped;

const MAX_URL_CHARS: usize = 300;
/// How many lines of each kind the summary shows.
const HOSTS: usize = 10;
const RULES_PER_HOST: usize = 3;
const URLS: usize = 20;
const MAX_RULE_CHARS: usize = 80;
const NO_ANSWER: &str = "no answer";

#[derive(Default)]
pub struct Summary {
    hosts: ExactTally<RequestCounts, 1>,
    /// Denied and withheld requests by host, and by the rule or else the reason.
    by_rule: ExactTally<RequestCounts, 2>,
    /// Requests whose client hung up in the queue, by what they waited for and what would help.
    hang_ups: ExactTally<u64, 2>,
    /// Requests beyond a budget, by host and what the refusal said.
    over_budget: ExactTally<u64, 2>,
    /// Requests beyond the client's quota, by what the refusal said.
    over_quota: ExactTally<u64, 1>,
    refusing: RefusingHosts,
    handshakes_failed: u64,
    /// The failed handshakes by host and error.
    handshake_errors: ExactTally<u64, 2>,
    /// The hint about the CA, if any failed handshake had one.
    handshake_hint: Option<&'static str>,
    lost: Losses,
    /// Requests other than GET that failed or were put off.
    failed_other_methods: u64,
    /// The requests that the gate has open, and so no more than its own limits allow.
    in_flight: HashMap<Id, Decided>,
    /// How many records have been added.
    position: u64,
}

/// What the summary needs of a decision.
pub struct Decided {
    id: Id,
    host: String,
    /// The place of the decision among the records.
    position: u64,
    /// The URL of a GET, and its fingerprint before masking: two URLs may differ only in what is masked.
    url: Option<(String, u128)>,
    /// The request is for a URL, but is neither a GET nor a tunnel.
    is_other_method: bool,
    /// A fingerprint of the client and its agents, which together decide whether a rule applies.
    client_and_agents: u64,
    crawler: String,
    reason: Reason,
    is_let_through: bool,
    counts: RequestCounts,
    /// The rule or the reason, if the request was denied or passed through.
    ground: Option<String>,
    /// What a client that hung up was waiting for, and what would help.
    hang_up: Option<(&'static str, String)>,
    /// What a refusal for a budget or a quota said.
    spent: Option<String>,
}

/// What the summary needs of a response.
pub struct Ended {
    id: Id,
    is_withheld: bool,
    is_refusal: Option<bool>,
    fate: Fate,
    /// Why the URL is lost, if it is.
    cause: String,
}

impl Decided {
    pub fn of(decision: &Decision) -> Self {
        let reason = decision.reason;
        let shown = |text: &str| clipped(text, MAX_URL_CHARS).into_owned();
        let unmasked = decision.target.map(|target| target.path.as_str());
        let rule = decision.rule.as_deref().filter(|_| reason == Reason::RobotsDisallowed);
        // What enforcing would do to observed requests is listed apart, once all verdicts are in.
        let is_denied = decision.verdict == Verdict::Deny && !decision.observed;
        let has_ground = is_denied || reason == Reason::Passthrough;
        let hang_up = decision.waited_for.zip(decision.hint.as_deref());
        let is_spent = matches!(reason, Reason::BudgetSpent | Reason::QuotaSpent);
        let is_get = decision.method.as_deref() == Some("GET");
        let url = decision.url.as_deref();
        Self {
            id: decision.id,
            position: 0,
            is_other_method: url.is_some() && !is_get && !decision.is_tunnel(),
            client_and_agents: fingerprint((&decision.client, &decision.agents)) as u64,
            host: decision.host().unwrap_or("(no host)").into(),
            url: url.filter(|_| is_get).map(|url| (shown(url), fingerprint((url, unmasked)))),
            crawler: shown(&decision.crawler()),
            reason,
            is_let_through: decision.is_let_through(),
            counts: RequestCounts::of_decision(decision),
            ground: has_ground.then(|| shown(rule.unwrap_or(reason.as_str()))),
            hang_up: hang_up.map(|(cause, hint)| (cause.as_str(), hint.into())),
            spent: decision.detail.as_deref().filter(|_| is_spent).map(Into::into),
        }
    }
}

impl Ended {
    pub fn of(response: &Response) -> Self {
        let fate = Fate::of_response(response);
        let cause = match response.status {
            _ if fate != Fate::Lost => String::new(),
            Some(status @ 300..) if response.is_hit => format!("a stored answer of {status}"),
            Some(status) if !response.is_page() || response.is_too_fast() => {
                format!("the site answered {status}")
            }
            _ => {
                let cause = response.fault.as_deref().or(response.error.as_deref());
                clipped(cause.unwrap_or(NO_ANSWER), MAX_RULE_CHARS).into()
            }
        };
        Self {
            id: response.id,
            is_withheld: response.withheld,
            is_refusal: response.is_refusal(),
            fate,
            cause,
        }
    }
}

impl Summary {
    pub fn add_decision(&mut self, mut request: Decided) {
        self.position += 1;
        request.position = self.position;
        let Decided { host, reason, counts, .. } = &request;
        self.hosts.add([host], *counts);
        if let Some(ground) = &request.ground {
            self.by_rule.add([host, ground], *counts);
        }
        if let Some((cause, hint)) = &request.hang_up {
            self.hang_ups.add([cause, hint], 1);
        }
        match &request.spent {
            Some(why) if *reason == Reason::QuotaSpent => self.over_quota.add([why], 1),
            Some(why) => self.over_budget.add([host, why], 1),
            None => {}
        }
        match *reason {
            _ if request.is_let_through => drop(self.in_flight.insert(request.id, request)),
            // The cache answers for robots.txt, so no response will follow.
            Reason::RobotsTxt => self.end(&request, Some(Fate::Fetched), ""),
            reason => self.end(&request, Fate::of_refusal(reason), reason.as_str()),
        }
    }

    pub fn add_response(&mut self, response: &Ended) {
        self.position += 1;
        let Some(request) = self.in_flight.remove(&response.id) else { return };
        if let Some(is_refusal) = response.is_refusal {
            self.refusing.add(&request.host, &request.crawler, request.position, is_refusal, true);
        }
        if response.is_withheld {
            let counts = RequestCounts { requests: 1, ..RequestCounts::default() };
            self.by_rule.add([&request.host, "usage_reserved (withheld)"], counts);
        }
        self.end(&request, Some(response.fate), &response.cause);
    }

    pub fn add_failed_handshake(&mut self, host: &str, error: &str, hint: Option<&'static str>) {
        self.handshakes_failed += 1;
        self.handshake_errors.add([host, error], 1);
        self.handshake_hint = self.handshake_hint.or(hint);
    }

    /// The lines that follow the headline.
    pub fn into_text(mut self) -> String {
        match self.finish() {
            Ok(()) => self.to_string(),
            Err(error) => format!("There are no details, since crawlgate {error}\n"),
        }
    }

    fn finish(&mut self) -> Result<(), ScratchError> {
        for request in mem::take(&mut self.in_flight).values() {
            self.end(request, Some(Fate::Lost), NO_ANSWER);
        }
        self.hosts.finish()?;
        self.by_rule.finish()?;
        self.hang_ups.finish()?;
        self.over_budget.finish()?;
        self.over_quota.finish()?;
        self.refusing.finish()?;
        self.handshake_errors.finish()?;
        self.lost.finish()
    }

    /// Notes what the end of a request means for its URL. `cause` explains a loss.
    fn end(&mut self, request: &Decided, fate: Option<Fate>, cause: &str) {
        let Some((url, key)) = &request.url else {
            self.failed_other_methods +=
                u64::from(request.is_other_method && fate == Some(Fate::Lost));
            return;
        };
        let crawler = Some(request.client_and_agents);
        let now = self.position.cast_signed();
        match fate {
            Some(Fate::Lost) => {
                let began = request.position.cast_signed();
                self.lost.lose(*key, None, crawler, began, &format!("{url} ({cause})"));
            }
            Some(Fate::Fetched) => self.lost.answer(*key, None, now),
            Some(Fate::Forbidden) => self.lost.answer(*key, crawler, now),
            Some(Fate::InFlight) | None => {}
        }
    }

    fn write_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { hosts, by_rule, .. } = self;
        let number = |count| HumanCount(count).to_string();
        if hosts.len() > 0 {
            let has_observed = hosts.rows().any(|(_, counts)| counts.observed > 0);
            let allowed = if has_observed { "let through" } else { "allowed" };
            writeln!(f, "{allowed:>11} {:>9}  host", "refused")?;
        }
        for ([host], counts) in hosts.rows().take(HOSTS) {
            writeln!(f, "{:>11} {:>9}  {host}", number(counts.allowed()), number(counts.refused))?;
            let of_host = by_rule.rows().filter(|([of, _], _)| *of == host);
            for ([_, rule], counts) in of_host.take(RULES_PER_HOST) {
                let [allowed, refused] = [counts.allowed(), counts.refused]
                    .map(|count| if count > 0 { number(count) } else { String::new() });
                writeln!(f, "{allowed:>11} {refused:>9}    {}", clipped(&rule, MAX_RULE_CHARS))?;
            }
        }
        if hosts.len() > HOSTS {
            writeln!(f, "  and {} more", number((hosts.len() - HOSTS) as u64))?;
        }
        Ok(())
    }

    fn write_hang_ups(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for ([cause, hint], count) in self.hang_ups.rows() {
            writeln!(f, "Hung up in the queue, waiting for {cause}: {}", HumanCount(count))?;
            writeln!(f, "  Hint: {hint}")?;
        }
        Ok(())
    }

    fn write_budgets(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.over_budget.rows();
        let lines = rows
            .map(|([host, why], count)| format!("{host} ({} refused): {why}", HumanCount(count)));
        list(f, "Hosts that reached their budget:", lines)?;
        let rows = self.over_quota.rows();
        let lines = rows.map(|([why], count)| format!("{} refused: {why}", HumanCount(count)));
        list(f, "Quotas that were reached (max_requests or max_bytes in a [[client]]):", lines)
    }

    fn write_refusing_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lines = self.refusing.rows().map(|([host, crawler], run)| {
            let crawler = if crawler.is_empty() { "the crawler" } else { &crawler };
            format!(
                "{host} answered {crawler} with 403 or a challenge {} times in a row",
                HumanCount(run)
            )
        });
        let paused = self.by_rule.rows().filter(|([_, it], _)| it == Reason::SiteRefusing.as_str());
        let paused = paused.map(|([host, _], counts)| {
            format!(
                "{host} did so until the gate paused it ({} refused)",
                HumanCount(counts.refused)
            )
        });
        list(f, "Hosts that turned a crawler away (see pacing.max_refusals):", lines.chain(paused))
    }

    fn write_handshakes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { handshakes_failed, handshake_errors, handshake_hint, .. } = self;
        if *handshakes_failed == 0 {
            return Ok(());
        }
        writeln!(f, "Failed TLS handshakes with the gate: {}", HumanCount(*handshakes_failed))?;
        for ([host, error], failures) in handshake_errors.rows().take(HOSTS) {
            writeln!(f, "  {host} ({}): {error}", HumanCount(failures))?;
        }
        if handshake_errors.len() > HOSTS {
            writeln!(f, "  and more; the log has them as handshake_failed")?;
        }
        handshake_hint.map_or(Ok(()), |hint| writeln!(f, "  Hint: {hint}"))
    }

    fn write_lost(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let count = self.lost.count();
        if count > 0 {
            let count = HumanCount(count);
            writeln!(f, "Failed or put off, and never fetched afterwards: {count}")?;
        }
        self.lost.texts().take(URLS).try_for_each(|text| writeln!(f, "  {text}"))?;
        if count > URLS as u64 {
            let more = HumanCount(count - URLS as u64);
            writeln!(f, "  and {more} more; `crawlgate audit log --lost` lists them")?;
        }
        if self.failed_other_methods > 0 {
            let count = HumanCount(self.failed_other_methods);
            writeln!(f, "Requests other than GET that failed or were put off: {count}")?;
        }
        Ok(())
    }
}

/// Writes a title and the first lines, or nothing if there are no lines.
fn list(f: &mut Formatter<'_>, title: &str, lines: impl Iterator<Item = String>) -> fmt::Result {
    let mut lines = lines.peekable();
    if lines.peek().is_some() {
        writeln!(f, "{title}")?;
    }
    lines.by_ref().take(HOSTS).try_for_each(|line| writeln!(f, "  {line}"))?;
    match lines.count() {
        0 => Ok(()),
        more => writeln!(f, "  and {} more", HumanCount(more as u64)),
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_hosts(f)?;
        self.write_lost(f)?;
        self.write_hang_ups(f)?;
        self.write_budgets(f)?;
        self.write_refusing_hosts(f)?;
        self.write_handshakes(f)
    }
}
