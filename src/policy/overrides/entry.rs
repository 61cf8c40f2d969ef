//! One `crawlgate site` command, as the state directory and the fleet keep it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::target::Host;

/// It never changes: a lift is an override of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Override {
    pub id: String,
    #[serde(flatten)]
    pub action: OverrideAction,
    /// With its subdomains, except for a resume.
    pub domain: Host,
    pub reason: Arc<str>,
    pub user: String,
    pub issued: Timestamp,
    /// When it is forgotten.
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum OverrideAction {
    Block {
        /// As in a Disallow rule.
        path: Option<String>,
    },
    Slow {
        delay_ms: u64,
    },
    /// It names what it ends, so that no clocks have to agree, and a block that it knew nothing of
    /// stays.
    Lift {
        ends: Vec<String>,
    },
    /// Ends the back-offs and pauses that began before it was issued.
    Resume,
}

impl Override {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

impl OverrideAction {
    /// How long it must be remembered, if the operator has no say in that.
    pub fn lifetime(&self) -> Option<Duration> {
        match self {
            Self::Block { .. } | Self::Slow { .. } => None,
            // A gate that has been away for longer brings the block back.
            Self::Lift { .. } => Some(Duration::from_hours(24 * 365)),
            // A pause lasts for a day at most, and its refusals count for another.
            Self::Resume => Some(Duration::from_hours(48)),
        }
    }

    /// Whether it holds requests back until it is lifted.
    pub fn is_restriction(&self) -> bool {
        matches!(self, Self::Block { .. } | Self::Slow { .. })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Block { .. } => "block",
            Self::Slow { .. } => "slow",
            Self::Lift { .. } => "lift",
            Self::Resume => "resume",
        }
    }

    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Block { path } => path.as_deref(),
            _ => None,
        }
    }

    pub fn delay(&self) -> Option<Duration> {
        match *self {
            Self::Slow { delay_ms } => Some(Duration::from_millis(delay_ms)),
            _ => None,
        }
    }
}

/// `block`, `block /private` or `slow 5s`.
impl fmt::Display for OverrideAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let delay = self.delay().map(|delay| humantime::format_duration(delay).to_string());
        self.path().or(delay.as_deref()).map_or(Ok(()), |detail| write!(f, " {detail}"))
    }
}
