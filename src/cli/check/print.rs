//! What `crawlgate check` prints for a URL.

use std::io::{self, BufWriter, StdoutLock, Write};
use std::time::Duration;

use serde::Serialize;

use crate::audit::Verdict;
use crate::cli::output::{FAILED, NEGATIVE, say, write_json_line};
use crate::cli::table::rounded;
use crate::gate::{Explanation, Preview};
use crate::text::printable;

pub struct Printer {
    pub out: BufWriter<StdoutLock<'static>>,
    pub json: bool,
    /// The exit status so far.
    pub status: u8,
}

impl Printer {
    /// `whole` is what `--json` prints.
    pub fn explanation(&mut self, it: &Explanation, whole: &impl Serialize) -> io::Result<()> {
        if it.verdict == Verdict::Deny {
            self.status = self.status.max(NEGATIVE);
        }
        if self.json { write_json_line(&mut self.out, whole) } else { describe(&mut self.out, it) }
    }

    pub fn preview(&mut self, preview: &Preview) -> io::Result<()> {
        if let Preview::Invalid { url, error } = preview {
            self.status = FAILED;
            say(format_args!("{}: {error}", printable(url)));
        }
        match preview {
            Preview::Known { explanation, wait_ms, waiting_for } => {
                self.explanation(explanation, preview)?;
                match (wait_ms.filter(|_| !self.json), waiting_for) {
                    (Some(wait), Some(cause)) => {
                        writeln!(self.out, "  wait:    at least {} ({cause})", rounded(wait))
                    }
                    (Some(_), None) => writeln!(self.out, "  wait:    none"),
                    (None, _) => Ok(()),
                }
            }
            _ if self.json => write_json_line(&mut self.out, preview),
            Preview::Unknown { url, detail, .. } => {
                writeln!(self.out, "unknown {}\n  why:     {detail}", printable(url))
            }
            Preview::Invalid { .. } => Ok(()),
        }
    }
}

fn describe(out: &mut impl Write, it: &Explanation) -> io::Result<()> {
    let verdict = match (it.verdict, it.enforced) {
        (Verdict::Allow, _) => "allowed",
        (Verdict::Deny, true) => "refused",
        (Verdict::Deny, false) => "would be refused, but for report mode:",
    };
    writeln!(out, "{verdict} {}", printable(&it.url))?;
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
        line("agent:", it.matched_agent.as_deref().unwrap_or("*"))?;
    }
    if let Some(millis) = it.crawl_delay_ms {
        line("delay:", &humantime::format_duration(Duration::from_millis(millis)).to_string())?;
    }
    for file in &it.unreachable {
        line("missed:", &format!("{file} cannot be fetched, and counts as absent"))?;
    }
    for it in &it.signals {
        line("signal:", &format!("{} ({})", it.signal, it.source))?;
    }
    it.notices.iter().try_for_each(|it| line("notice:", &format!("{it} ({})", it.source)))
}
