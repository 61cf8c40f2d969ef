//! What `crawlgate check` prints for a URL.

use std::io::{self, BufWriter, StdoutLock, Write};

use serde::Serialize;

use crate::audit::{Decision, Verdict};
use crate::cli::output::{FAILED, NEGATIVE, say, write_json_line};
use crate::cli::table::rounded;
use crate::gate::{Explanation, Preview};
use crate::text::printable;

pub struct Printer {
    out: BufWriter<StdoutLock<'static>>,
    format: Format,
    status: u8,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { out: BufWriter::new(io::stdout().lock()), format, status: 0 }
    }

    /// The exit status for the URLs printed so far.
    pub fn status(&self) -> u8 {
        self.status
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Prints `explanation` as text, or `json` in its place under `--json`.
    pub fn explanation(
        &mut self,
        explanation: &Explanation,
        json: &impl Serialize,
    ) -> io::Result<()> {
        if explanation.is_denied() {
            self.status = self.status.max(NEGATIVE);
        }
        match self.format {
            Format::Text => describe(&mut self.out, &explanation.to_decision()?),
            Format::Json => write_json_line(&mut self.out, json),
        }
    }

    pub fn preview(&mut self, preview: &Preview) -> io::Result<()> {
        if let Preview::Invalid { url, error } = preview {
            self.status = FAILED;
            say(format_args!("{}: {error}", printable(url)));
        }
        match preview {
            Preview::Known { explanation, wait_ms, waiting_for } => {
                self.explanation(explanation, preview)?;
                match (wait_ms.filter(|_| self.format == Format::Text), waiting_for) {
                    (Some(wait), Some(cause)) => {
                        writeln!(self.out, "  wait:    at least {} ({cause})", rounded(wait))
                    }
                    (Some(_), None) => writeln!(self.out, "  wait:    none"),
                    (None, _) => Ok(()),
                }
            }
            _ if self.format == Format::Json => write_json_line(&mut self.out, preview),
            Preview::Unknown { url, detail, .. } => {
                writeln!(self.out, "unknown {}\n  why:     {detail}", printable(url))
            }
            Preview::Invalid { .. } => Ok(()),
        }
    }
}

fn describe(out: &mut impl Write, it: &Decision) -> io::Result<()> {
    let verdict = match (it.verdict, it.enforced) {
        (Verdict::Allow, _) => "allowed",
        (Verdict::Deny, true) => "refused",
        (Verdict::Deny, false) => "would be refused, but for report mode:",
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
        line("agent:", it.agent())?;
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
    it.notices.iter().try_for_each(|it| line("notice:", &format!("{it} ({})", it.source)))
}
