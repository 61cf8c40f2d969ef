//! The opt-outs that sites publish beside Allow and Disallow.

mod headers;
mod tdmrep;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::headers::in_response;
pub use self::tdmrep::Tdmrep;
use crate::robots::{Robots, UsageField, UsageLine};

/// A signal goes into the record of every request it covers, so a site must not choose its size.
const MAX_SIGNAL_CHARS: usize = 200;
/// Beyond this many, a signal is kept only if it reserves a purpose that the others do not.
const MAX_SIGNALS: usize = 8;

/// What a crawl is for, as its operator declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Search,
    AiInput,
    AiTrain,
}

/// One statement by a site about one URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signal {
    /// As the site wrote it, with its name: `Content-Signal: ai-train=no`.
    pub signal: String,
    pub source: Source,
    /// Its line in robots.txt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub reserves: Vec<Purpose>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    #[serde(rename = "robots.txt")]
    RobotsTxt,
    #[serde(rename = "tdmrep.json")]
    Tdmrep,
    #[serde(rename = "header")]
    Header,
}

/// The signals in a site's policy files that cover a URL, in any form that a server may give it.
pub fn before_request(
    robots: Option<&Robots>,
    tdmrep: Option<&Tdmrep>,
    agents: &[String],
    path_and_query: &str,
) -> Vec<Signal> {
    let mut signals = Signals::default();
    if let Some(robots) = robots {
        robots.usage_lines(agents, path_and_query, |lines| {
            add_longest(&mut signals, lines, UsageField::ContentSignal);
            add_longest(&mut signals, lines, UsageField::ContentUsage);
        });
    }
    if let Some(tdmrep) = tdmrep {
        tdmrep.add_signals(&mut signals, path_and_query);
    }
    signals.0
}

/// The first signal that reserves one of the purposes. No signal lifts another's reservation.
pub fn reserving<'a>(signals: &'a [Signal], purposes: &[Purpose]) -> Option<&'a Signal> {
    signals.iter().find(|signal| signal.reserves.iter().any(|purpose| purposes.contains(purpose)))
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Search => "search",
            Self::AiInput => "ai-input",
            Self::AiTrain => "ai-train",
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RobotsTxt => "robots.txt",
            Self::Tdmrep => "tdmrep.json",
            Self::Header => "header",
        })
    }
}

/// A list of signals that stays short and loses no reservation.
#[derive(Default)]
struct Signals(Vec<Signal>);

impl Signals {
    fn add(&mut self, text: &str, source: Source, line: Option<u32>, reserves: Vec<Purpose>) {
        let is_new = |&purpose| reserving(&self.0, &[purpose]).is_none();
        if self.0.len() >= MAX_SIGNALS && !reserves.iter().any(is_new) {
            return;
        }
        let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
        let mut signal = String::with_capacity(text.len().min(MAX_SIGNAL_CHARS));
        signal.extend(chars.by_ref().take(MAX_SIGNAL_CHARS));
        signal.extend(chars.next().map(|_| '…'));
        let signal = Signal { signal, source, line, reserves };
        if !self.0.contains(&signal) {
            self.0.push(signal);
        }
    }
}

/// Of one field's lines, those with the longest path apply, each on its own. A line that says
/// nothing we understand displaces no other.
fn add_longest(signals: &mut Signals, lines: &[UsageLine], field: UsageField) {
    let read = match field {
        UsageField::ContentSignal => vocabulary::content_signal,
        UsageField::ContentUsage => vocabulary::content_usage,
    };
    let lines = lines.iter().filter(|line| line.field == field);
    let understood: Vec<_> = lines.filter_map(|l| Some((l, read(l.preferences)?))).collect();
    let longest = understood.iter().filter_map(|(line, _)| line.length).max();
    for (line, reserves) in understood {
        if line.length.is_none() || line.length == longest {
            signals.add(line.text, Source::RobotsTxt, Some(line.line), reserves);
        }
    }
}
