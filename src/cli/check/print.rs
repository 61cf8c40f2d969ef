//! What `crawlgate check` prints for a URL.

use std::io::{self, Write};

use crate::audit::Verdict;
use crate::cli::table::rounded;
use crate::gate::{Explanation, Preview};
use crate::text::printable;

/// Writes nothing for an invalid URL, whose error goes to stderr.
pub fn preview(out: &mut impl Write, preview: &Preview) -> io::Result<()> {
    match preview {
        Preview::Explained(explanation) => describe(out, explanation),
        Preview::Known { explanation, wait_ms, waiting_for, status, .. } => {
            describe(out, explanation)?;
            if let Some(status) = status {
                writeln!(out, "  status:  {status}")?;
            }
            match (wait_ms, waiting_for) {
                (Some(wait), Some(cause)) => {
                    writeln!(out, "  wait:    at least {} ({cause})", rounded(*wait))
                }
                (Some(_), None) => writeln!(out, "  wait:    none"),
                (None, _) => Ok(()),
            }
        }
        Preview::Unknown { url, detail, .. } => {
            writeln!(out, "unknown {}\n  why:     {detail}", printable(url))
        }
        Preview::Invalid { .. } => Ok(()),
    }
}

fn describe(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    let Explanation { decision: it, notes } = explanation;
    let verdict = match (it.verdict, it.enforced) {
        (Verdict::Allow, _) => "allowed",
        (_, true) => "refused",
        (Verdict::None, false) => "would be sent unjudged:",
        (_, false) if it.observed => "would be refused, but for observe mode:",
        (_, false) => "would be refused, but for report mode:",
    };
    writeln!(out, "{verdict} {}", printable(it.url.as_deref().unwrap_or_default()))?;
    let mut line = |label: &str, value: &str| writeln!(out, "  {label:<8} {}", printable(value));
    line("reason:", it.reason.as_str())?;
    if let Some(detail) = &it.detail {
        line("why:", detail)?;
    }
    if let Some(reason) = &it.insecure {
        line("insecure:", reason)?;
    }
    if let Some(key_id) = &it.signed_by {
        line("key:", key_id)?;
    }
    if it.robots_sha256.is_some() {
        match it.rule.as_ref().zip(it.rule_line) {
            Some((rule, number)) => line("rule:", &format!("{rule} (line {number})"))?,
            None => line("rule:", "none matches")?,
        }
        let unnamed = "* (to check a crawler's own rules, give its --user-agent)";
        let is_unnamed = it.agents.is_empty() && it.user_agent.is_none();
        line("agent:", if is_unnamed { unnamed } else { it.agent() })?;
    }
    if let Some(delay) = it.crawl_delay {
        line("delay:", &humantime::format_duration(delay).to_string())?;
    }
    for file in it.unreachable.iter() {
        line("missed:", &format!("{file} cannot be fetched, and counts as absent"))?;
    }
    for it in it.signals.iter() {
        line("signal:", &format!("{} ({})", it.signal, it.source))?;
    }
    for it in it.notices.iter() {
        line("notice:", &format!("{it} ({})", it.source))?;
    }
    notes.iter().try_for_each(|note| line("note:", note))
}
