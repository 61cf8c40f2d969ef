//! What became of a run's requests, exactly and in fixed memory. The figures are those of the
//! reports. Beside them, a run tracks the URLs that were refused for the moment, to name those that
//! it never got.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount;

use crate::audit::report::{ExactTally, Losses, RefusingHosts};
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

#[derive(Default)]
pub struct Summary {
    hosts: ExactTally<RequestCounts, 1>,
    /// Denied and withheld requests by host, and by the rule or else the reason.
    by_rule: ExactTally<RequestCounts, 2>,
    /// Requests whose client hung up in the queue, by what they waited for and what would help.
    hang_ups: ExactTally<u64, 2>,
    /// Requests beyond a budget, by host and what the refusal said.
    over_budget: ExactTally<u64, 2>,
    refusing: RefusingHosts,
    handshakes_failed: u64,
    /// The failed handshakes by host and error.
    handshake_errors: ExactTally<u64, 2>,
    /// The hint about the CA, if any failed handshake had one.
    handshake_hint: Option<&'static str>,
    /// The URLs that the gate or the site refused temporarily.
    postponed: Losses,
    /// The requests that the gate has open, and so no more than its own limits allow.
    in_flight: HashMap<Id, Decided>,
    /// How many records have been added.
    position: u64,
}

/// What the summary needs of a decision.
pub struct Decided {
    id: Id,
    host: String,
    /// The URL, and its fingerprint before masking: two URLs may differ only in what is masked.
    url: Option<(String, u128)>,
    crawler: String,
    reason: Reason,
    is_forwarded: bool,
    counts: RequestCounts,
    /// The rule or the reason, if the request was denied or passed through.
    ground: Option<String>,
    /// What a client that hung up was waiting for, and what would help.
    hang_up: Option<(&'static str, String)>,
    spent_budget: Option<String>,
}

/// What the summary needs of a response.
pub struct Ended {
    id: Id,
    is_withheld: bool,
    is_complete: bool,
    is_refusal: Option<bool>,
    too_fast: Option<u16>,
}

impl Decided {
    pub fn of(decision: &Decision) -> Self {
        let reason = decision.reason;
        let shown = |text: &str| clipped(text, MAX_URL_CHARS).into_owned();
        let unmasked = decision.target.map(|target| target.path.as_str());
        let rule = decision.rule.as_deref().filter(|_| reason == Reason::RobotsDisallowed);
        let has_ground = decision.verdict == Verdict::Deny || reason == Reason::Passthrough;
        let hang_up = decision.waited_for.zip(decision.hint.as_deref());
        let spent_budget = decision.detail.as_deref().filter(|_| reason == Reason::BudgetSpent);
        Self {
            id: decision.id,
            host: decision.host().unwrap_or("(no host)").into(),
            url: decision.url.as_deref().map(|url| (shown(url), fingerprint((url, unmasked)))),
            crawler: shown(&decision.crawler()),
            reason,
            is_forwarded: decision.is_forwarded(),
            counts: RequestCounts::of_decision(decision),
            ground: has_ground.then(|| shown(rule.unwrap_or(reason.as_str()))),
            hang_up: hang_up.map(|(cause, hint)| (cause.as_str(), hint.into())),
            spent_budget: spent_budget.map(Into::into),
        }
    }
}

impl Ended {
    pub fn of(response: &Response) -> Self {
        Self {
            id: response.id,
            is_withheld: response.withheld,
            is_complete: response.fault.is_none() && response.status.is_some(),
            is_refusal: response.is_refusal(),
            too_fast: response.status.filter(|_| response.is_too_fast() && !response.withheld),
        }
    }
}

impl Summary {
    pub fn add_decision(&mut self, request: Decided) {
        self.position += 1;
        let Decided { host, reason, counts, .. } = &request;
        self.hosts.add([host], *counts);
        if let Some(ground) = &request.ground {
            self.by_rule.add([host, ground], *counts);
        }
        if let Some((cause, hint)) = &request.hang_up {
            self.hang_ups.add([cause, hint], 1);
        }
        if let Some(budget) = &request.spent_budget {
            self.over_budget.add([host, budget], 1);
        }
        match *reason {
            Reason::Passthrough => {}
            _ if request.is_forwarded => drop(self.in_flight.insert(request.id, request)),
            reason if reason.is_temporary() => self.postpone(&request, reason.as_str()),
            // The cache answers for robots.txt, so no response will follow.
            reason if reason.is_permanent() || reason == Reason::RobotsTxt => self.settle(&request),
            _ => {}
        }
    }

    pub fn add_response(&mut self, response: &Ended) {
        self.position += 1;
        let Some(request) = self.in_flight.remove(&response.id) else { return };
        if let Some(is_refusal) = response.is_refusal {
            self.refusing.add(&request.host, &request.crawler, self.position, is_refusal);
        }
        if response.is_withheld {
            let counts = RequestCounts { requests: 1, ..RequestCounts::default() };
            self.by_rule.add([&request.host, "usage_reserved (withheld)"], counts);
        }
        if let Some(status) = response.too_fast {
            self.postpone(&request, &format!("the site answered {status}"));
        } else if response.is_complete {
            self.settle(&request);
        }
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
        self.hosts.finish()?;
        self.by_rule.finish()?;
        self.hang_ups.finish()?;
        self.over_budget.finish()?;
        self.refusing.finish()?;
        self.handshake_errors.finish()?;
        self.postponed.finish()
    }

    fn postpone(&mut self, request: &Decided, cause: &str) {
        if let Some((url, key)) = &request.url {
            self.postponed.lose(
                *key,
                None,
                self.position.cast_signed(),
                &format!("{url} ({cause})"),
            );
        }
    }

    /// Notes that the crawler has no need to ask for the URL again.
    fn settle(&mut self, request: &Decided) {
        if let Some((_, key)) = request.url {
            self.postponed.answer(key, None, self.position.cast_signed());
        }
    }

    fn write_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { hosts, by_rule, .. } = self;
        let number = |count| HumanCount(count).to_string();
        if hosts.len() > 0 {
            writeln!(f, "{:>11} {:>9}  host", "allowed", "refused")?;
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
        list(f, "Hosts that reached their budget:", lines)
    }

    fn write_refusing_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lines = self.refusing.rows().map(|([host, crawler], run)| {
            let crawler = if crawler.is_empty() { "the crawler" } else { &crawler };
            format!(
                "{host} answered {crawler} with 403 or a challenge {} times in a row",
                HumanCount(run)
            )
        });
        list(f, "Hosts that turn a crawler away, which pacing.max_refusals leaves alone:", lines)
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

    fn write_postponed(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let count = self.postponed.count();
        if count > 0 {
            let count = HumanCount(count);
            writeln!(f, "Refused only for the moment, and never fetched afterwards: {count}")?;
        }
        self.postponed.texts().take(URLS).try_for_each(|text| writeln!(f, "  {text}"))?;
        if count > URLS as u64 {
            let more = HumanCount(count - URLS as u64);
            writeln!(f, "  and {more} more; `crawlgate audit log --lost` lists them")?;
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
        self.write_postponed(f)?;
        self.write_hang_ups(f)?;
        self.write_budgets(f)?;
        self.write_refusing_hosts(f)?;
        self.write_handshakes(f)
    }
}
