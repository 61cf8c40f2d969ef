//! A site's statements about how its content may be used.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::purpose::Purpose;

/// A signal goes into the record of every request it covers, so a site must not choose its size.
pub const MAX_SIGNAL_CHARS: usize = 200;
/// Beyond this many, a signal is kept only if it reserves a purpose that the others do not.
pub const MAX_SIGNALS: usize = 8;

/// One statement by a site about one URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signal {
    /// As the site wrote it, with its name: `Content-Signal: ai-train=no`.
    pub signal: String,
    pub source: SignalSource,
    /// Its line in robots.txt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub reserves: Vec<Purpose>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SignalSource {
    #[serde(rename = "robots.txt")]
    RobotsTxt,
    #[serde(rename = "tdmrep.json")]
    Tdmrep,
    #[serde(rename = "header")]
    Header,
    /// A `<meta>` or `<link>` tag of the page.
    #[serde(rename = "meta")]
    Meta,
}

/// The first signal that reserves one of the purposes. No signal lifts another's reservation.
pub fn reserving<'a>(signals: &'a [Signal], purposes: &[Purpose]) -> Option<&'a Signal> {
    signals.iter().find(|signal| signal.reserves.iter().any(|purpose| purposes.contains(purpose)))
}

/// A site's text as one short line.
pub fn loggable(text: &str) -> String {
    let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line = String::with_capacity(text.len().min(MAX_SIGNAL_CHARS));
    line.extend(chars.by_ref().take(MAX_SIGNAL_CHARS));
    line.extend(chars.next().map(|_| '…'));
    line
}

impl fmt::Display for SignalSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RobotsTxt => "robots.txt",
            Self::Tdmrep => "tdmrep.json",
            Self::Header => "header",
            Self::Meta => "meta",
        })
    }
}

/// A list of signals that stays short and loses no reservation.
#[derive(Default)]
pub struct Signals(Vec<Signal>);

impl Signals {
    pub fn add(
        &mut self,
        text: &str,
        source: SignalSource,
        line: Option<u32>,
        reserves: Vec<Purpose>,
    ) {
        let is_new = |&purpose| reserving(&self.0, &[purpose]).is_none();
        if self.0.len() >= MAX_SIGNALS && !reserves.iter().any(is_new) {
            return;
        }
        let signal = Signal { signal: loggable(text), source, line, reserves };
        if !self.0.contains(&signal) {
            self.0.push(signal);
        }
    }

    pub fn into_vec(self) -> Vec<Signal> {
        self.0
    }
}
