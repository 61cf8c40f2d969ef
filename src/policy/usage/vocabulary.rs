//! The purposes that an operator can declare, and the words in which sites reserve them.
//!
//! The specifications are drafts, and sites mix them up, so every spelling counts in every field.
//! When a draft renames a category, only [`VOCABULARY`] has to change.

use std::{fmt, iter};

use serde::{Deserialize, Serialize};

use self::Purpose::{AiInput, AiTrain, Search};
use crate::text::is_one_of;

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
    /// The page is indexed, excerpted and linked to.
    Reference,
    /// The page is summarized or reproduced.
    Full,
}

/// What a client declares about its crawl. Only a signal that conflicts with it refuses a page.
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

struct Term {
    purpose: Purpose,
    content_signal: &'static str,
    content_usage: &'static str,
    /// Names from earlier drafts, and common slips.
    aliases: &'static [&'static str],
    /// Whether the opt-outs that name no purpose (`tdm-reservation`, `noai`) reserve this one.
    is_mining: bool,
}

const VOCABULARY: [Term; 3] = [
    Term {
        purpose: Search,
        content_signal: "search",
        content_usage: "search",
        aliases: &[],
        is_mining: false,
    },
    Term {
        purpose: AiInput,
        content_signal: "ai-input",
        content_usage: "ai-use",
        aliases: &["ai", "tdm"],
        is_mining: true,
    },
    Term {
        purpose: AiTrain,
        content_signal: "ai-train",
        content_usage: "train-ai",
        aliases: &["ai", "tdm", "ai-training", "train-genai", "train"],
        is_mining: true,
    },
];

const YES: [&str; 7] = ["yes", "y", "true", "1", "allow", "allowed", "on"];
const NO: [&str; 9] = ["no", "n", "false", "0", "never", "disallow", "disallowed", "deny", "off"];

/// The directives of a robots tag or header that reserve both AI purposes.
pub const NO_MINING: [&str; 4] = ["noai", "no-ai", "no_ai", "noml"];

/// What one statement of a site says.
#[derive(Debug, Default)]
pub struct Preferences {
    /// The reserved purposes: `None` if the statement names no purpose, and empty if it only
    /// permits.
    pub reserves: Option<Vec<Purpose>>,
    pub content_use: Option<ContentUse>,
}

/// What a statement that names no purpose, such as `tdm-reservation`, says of text and data mining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mining {
    Permitted,
    Reserved,
}

impl Preferences {
    /// Reads `search=yes, ai-train=no, use=reference` or `train-ai=n`, whatever its case and
    /// punctuation. Of two answers for one key, the stricter counts.
    pub fn parse(text: &str) -> Self {
        let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c);
        let words = text.split(is_separator).filter(|word| !word.is_empty());
        let pairs = iter::zip(words.clone(), words.skip(1));
        let is_permitted = |term: &Term| {
            let names =
                || [&term.content_signal, &term.content_usage].into_iter().chain(term.aliases);
            let own = pairs.clone().filter(|(key, _)| names().any(|name| is_same_key(name, key)));
            let answers = own.filter(|(_, value)| is_one_of(&YES, value) || is_one_of(&NO, value));
            answers.map(|(_, value)| is_one_of(&YES, value)).min()
        };
        let mut reserves: Option<Vec<Purpose>> = None;
        for term in &VOCABULARY {
            if let Some(is_permitted) = is_permitted(term) {
                reserves.get_or_insert_default().extend((!is_permitted).then_some(term.purpose));
            }
        }
        let uses = pairs.filter(|(key, _)| is_same_key(key, "use")).filter_map(|(_, value)| {
            ContentUse::ALL.into_iter().find(|level| level.as_str().eq_ignore_ascii_case(value))
        });
        Self { reserves, content_use: uses.min() }
    }

    pub fn mining(mining: Mining) -> Self {
        let terms = VOCABULARY.iter().filter(|term| mining == Mining::Reserved && term.is_mining);
        Self { reserves: Some(terms.map(|term| term.purpose).collect()), content_use: None }
    }

    pub fn is_empty(&self) -> bool {
        self.reserves.is_none() && self.content_use.is_none()
    }
}

/// The lines with which a site reserves `purpose`, as it would write them.
pub fn reservations(purpose: Purpose) -> impl Iterator<Item = String> {
    VOCABULARY.iter().filter(move |term| term.purpose == purpose).flat_map(|term| {
        [
            format!("Content-Signal: {}=no", term.content_signal),
            format!("Content-Usage: {}=n", term.content_usage),
        ]
    })
}

/// Whether an opt-out that names no purpose would reserve one of these purposes.
pub fn includes_mining(purposes: &[Purpose]) -> bool {
    VOCABULARY.iter().any(|term| term.is_mining && purposes.contains(&term.purpose))
}

/// Reads a value of `tdm-reservation`, which should be 1 or 0. Sites also write `"1"`, `1.0`,
/// `true`.
pub fn tdm_reservation(value: &str) -> Option<Mining> {
    match value.trim_matches(|c: char| !c.is_ascii_alphanumeric() && c != '-') {
        number if number.parse() == Ok(1.0) => Some(Mining::Reserved),
        number if number.parse() == Ok(0.0) => Some(Mining::Permitted),
        word if is_one_of(&["true", "yes"], word) => Some(Mining::Reserved),
        word if is_one_of(&["false", "no"], word) => Some(Mining::Permitted),
        _ => None,
    }
}

/// The directives in one comma-separated item of a robots header or tag.
pub fn directives(item: &str) -> impl Iterator<Item = &str> + Clone {
    let is_separator = |c: char| c.is_whitespace() || ";|\"'“”".contains(c);
    let words = item.split(is_separator).filter(|word| !word.is_empty());
    // In `max-image-preview: none`, the second word is a value.
    iter::zip(iter::once("").chain(words.clone()), words)
        .filter(|(before, _)| !before.eq_ignore_ascii_case("max-image-preview:"))
        .map(|(_, word)| word.trim_end_matches("=?1").trim_matches(is_punctuation))
}

/// Whether a character is a stray one around a word, such as a curly quote or the slash of `/>`.
pub fn is_punctuation(c: char) -> bool {
    !c.is_ascii_alphanumeric()
}

/// Compares keys without regard to case, hyphens and underscores.
pub fn is_same_key(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|key| {
        key.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase())
    });
    one.eq(other)
}
