//! The counts of a run, in words.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use indicatif::HumanCount;

use super::counts::Counts;
use super::shell;
use crate::text::clipped;

const HOSTS: usize = 10;
const RULES_PER_HOST: usize = 3;
const URLS: usize = 20;
const MAX_RULE_CHARS: usize = 80;

/// What is printed when the command has ended.
pub struct Summary<'a> {
    pub counts: &'a Counts,
    pub audit_log: &'a Path,
}

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "crawlgate: {}", self.counts.headline())?;
        self.hosts(f)?;
        self.postponed(f)?;
        self.hang_ups(f)?;
        self.budgets(f)?;
        self.refusing_hosts(f)?;
        self.handshakes(f)?;
        writeln!(f, "Audit log: {}", shell::shown(self.audit_log))
    }
}

impl Summary<'_> {
    fn hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Counts { hosts, by_rule, .. } = self.counts;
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
                writeln!(f, "{allowed:>11} {refused:>9}    {}", clipped(rule, MAX_RULE_CHARS))?;
            }
        }
        if hosts.is_partial() || by_rule.is_partial() {
            writeln!(
                f,
                "  and too many more to count here; `crawlgate audit report` sums up the log"
            )?;
        } else if hosts.len() > HOSTS {
            writeln!(f, "  and {} more", number((hosts.len() - HOSTS) as u64))?;
        }
        Ok(())
    }

    fn hang_ups(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for ([cause, hint], count) in self.counts.hang_ups.rows() {
            writeln!(f, "Hung up in the queue, waiting for {cause}: {}", HumanCount(*count))?;
            writeln!(f, "  Hint: {hint}")?;
        }
        Ok(())
    }

    fn budgets(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.counts.over_budget.rows();
        let lines = rows
            .map(|([host, why], count)| format!("{host} ({} refused): {why}", HumanCount(*count)));
        list(f, "Hosts that reached their budget:", lines)
    }

    fn refusing_hosts(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lines = self.counts.refusing.rows().map(|([host, crawler], run)| {
            let crawler = if crawler.is_empty() { "the crawler" } else { crawler };
            format!(
                "{host} answered {crawler} with 403 or a challenge {} times in a row",
                HumanCount(run)
            )
        });
        list(f, "Hosts that turn a crawler away, which pacing.max_refusals leaves alone:", lines)
    }

    fn handshakes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Counts { handshakes_failed, handshake_errors, handshake_hint, .. } = self.counts;
        if *handshakes_failed == 0 {
            return Ok(());
        }
        writeln!(f, "Failed TLS handshakes with the gate: {}", HumanCount(*handshakes_failed))?;
        for ([host, error], failures) in handshake_errors.rows().take(HOSTS) {
            writeln!(f, "  {host} ({}): {error}", HumanCount(*failures))?;
        }
        if handshake_errors.len() > HOSTS {
            writeln!(f, "  and more; the log has them as handshake_failed")?;
        }
        handshake_hint.map_or(Ok(()), |hint| writeln!(f, "  Hint: {hint}"))
    }

    fn postponed(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut urls: Vec<_> = self.counts.postponed.values().collect();
        urls.sort_unstable_by_key(|it| it.order);
        if !urls.is_empty() {
            let count = HumanCount(urls.len() as u64);
            writeln!(f, "Refused only for the moment, and never fetched afterwards: {count}")?;
        }
        for it in urls.iter().take(URLS) {
            writeln!(f, "  {} ({})", it.url, it.cause)?;
        }
        if urls.len() > URLS {
            let more = HumanCount((urls.len() - URLS) as u64);
            writeln!(f, "  and {more} more; `crawlgate audit log --lost` lists them")?;
        }
        if self.counts.untracked > 0 {
            let count = HumanCount(self.counts.untracked);
            writeln!(f, "{count} more temporary refusals were not tracked; the log has them")?;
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
