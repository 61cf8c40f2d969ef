//! A site's statements about how its content may be used.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::purpose::{ContentUse, Intent, Purpose};
use super::vocabulary::Preferences;

/// A signal goes into the record of every request it covers, so a site must not choose its size.
pub const MAX_SIGNAL_CHARS: usize = 200;
/// Beyond this many, a signal is kept only if it forbids something that the others do not.
pub const MAX_SIGNALS: usize = 8;

/// One statement by a site about one URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signal {
    /// As the site wrote it, with its name: `Content-Signal: ai-train=no`.
    pub signal: String,
    pub source: SignalSource,
    /// Its line in robots.txt or ai.txt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub reserves: Vec<Purpose>,
    /// The most that the site allows.
    #[serde(rename = "use", default, skip_serializing_if = "Option::is_none")]
    pub content_use: Option<ContentUse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SignalSource {
    #[serde(rename = "robots.txt")]
    RobotsTxt,
    #[serde(rename = "tdmrep.json")]
    Tdmrep,
    #[serde(rename = "ai.txt")]
    AiTxt,
    #[serde(rename = "header")]
    Header,
    /// A tag of the page.
    #[serde(rename = "meta")]
    Meta,
}

impl Signal {
    pub fn forbids(&self, intent: Intent<'_>) -> bool {
        self.reserves.iter().any(|purpose| intent.purposes.contains(purpose))
            || self.content_use.is_some_and(|allowed| intent.content_use > Some(allowed))
    }

    /// Whether there is any client that it would refuse.
    pub fn is_opt_out(&self) -> bool {
        self.forbids(Intent { purposes: &Purpose::ALL, content_use: Some(ContentUse::Full) })
    }
}

/// The first signal that forbids what a client intends. No signal lifts another's reservation.
pub fn reserving<'a>(signals: &'a [Signal], intent: Intent<'_>) -> Option<&'a Signal> {
    signals.iter().find(|signal| signal.forbids(intent))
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
            Self::AiTxt => "ai.txt",
            Self::Header => "header",
            Self::Meta => "meta",
        })
    }
}

/// A list of signals that stays short and loses no reservation.
#[derive(Default)]
pub struct Signals(Vec<Signal>);

impl Signals {
    /// Ignores a statement that says nothing which the gate understands.
    pub fn add(&mut self, text: &str, source: SignalSource, line: Option<u32>, says: Preferences) {
        if says.is_empty() {
            return;
        }
        let (reserves, content_use) = (says.reserves.unwrap_or_default(), says.content_use);
        let is_new = |purpose| self.0.iter().all(|signal| !signal.reserves.contains(purpose));
        let is_stricter =
            |level| self.0.iter().all(|it| it.content_use.is_none_or(|it| level < it));
        if self.0.len() < MAX_SIGNALS
            || reserves.iter().any(is_new)
            || content_use.is_some_and(is_stricter)
        {
            let signal = Signal { signal: loggable(text), source, line, reserves, content_use };
            if !self.0.contains(&signal) {
                self.0.push(signal);
            }
        }
    }

    pub fn into_vec(self) -> Vec<Signal> {
        self.0
    }
}
