//! What an operator can declare about a crawl, and a site can reserve.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a crawl is for, as its operator declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Search,
    AiInput,
    AiTrain,
}

/// How much of a page is kept and shown again, from the least to the most. A site gives the most
/// that it allows as Content-Signal's `use=`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ContentUse {
    /// Nothing is stored.
    Immediate,
    /// It is indexed, excerpted and linked to.
    Reference,
    /// It is summarized or reproduced.
    Full,
}

/// All that a client declares. A signal refuses a page only if it conflicts with this.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent<'a> {
    pub purposes: &'a [Purpose],
    pub content_use: Option<ContentUse>,
}

impl Intent<'_> {
    pub fn is_empty(self) -> bool {
        self.purposes.is_empty() && self.content_use.is_none()
    }
}

impl ContentUse {
    pub const ALL: [Self; 3] = [Self::Immediate, Self::Reference, Self::Full];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Immediate => "immediate",
            Self::Reference => "reference",
            Self::Full => "full",
        }
    }
}

impl Purpose {
    pub const ALL: [Self; 3] = [Self::Search, Self::AiInput, Self::AiTrain];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Search => "search",
            Self::AiInput => "ai-input",
            Self::AiTrain => "ai-train",
        }
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
