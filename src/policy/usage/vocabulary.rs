//! The purposes that an operator can declare, and the words in which sites reserve them.
//!
//! The specifications are drafts, and sites mix them up, so every spelling counts in every field.
//! When a draft renames a category, only [`Purpose::keys`] has to change.

use std::iter;

use self::Purpose::{AiInput, AiTrain, Search};
use crate::policy::named::named_enum;
use crate::text::is_one_of;

named_enum! {
    /// What a crawl is for, as its operator declares it.
    pub enum Purpose {
        Search = "search",
        AiInput = "ai-input",
        AiTrain = "ai-train",
    }
}

named_enum! {
    /// How much of a page is kept and shown again, from the least to the most. A site gives the
    /// most that it allows as Content-Signal's `use=`.
    pub enum ContentUse {
        /// Nothing is stored.
        Immediate = "immediate",
        /// The page is indexed, excerpted and linked to.
        Reference = "reference",
        /// The page is summarized or reproduced.
        Full = "full",
    }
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

impl Purpose {
    /// The keys by which sites name the purpose: Content-Signal's, then Content-Usage's, then names
    /// from earlier drafts and common slips.
    fn keys(self) -> &'static [&'static str] {
        match self {
            Search => &["search", "search"],
            AiInput => &["ai-input", "ai-use", "ai", "tdm"],
            AiTrain => {
                &["ai-train", "train-ai", "ai", "tdm", "ai-training", "train-genai", "train"]
            }
        }
    }
}

/// The purposes that an opt-out reserves if it names none, as `tdm-reservation` and `noai` do.
const MINING: [Purpose; 2] = [AiInput, AiTrain];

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
        let mut reserves: Option<Vec<Purpose>> = None;
        for purpose in Purpose::ALL {
            let is_own = |key| purpose.keys().iter().any(|own| is_same_key(own, key));
            for (_, answer) in pairs.clone().filter(|&(key, _)| is_own(key)) {
                if is_one_of(&NO, answer) {
                    reserves.get_or_insert_default().push(purpose);
                    break;
                } else if is_one_of(&YES, answer) {
                    reserves.get_or_insert_default();
                }
            }
        }
        let uses = pairs.filter(|(key, _)| is_same_key(key, "use")).filter_map(|(_, value)| {
            ContentUse::ALL.into_iter().find(|level| level.as_str().eq_ignore_ascii_case(value))
        });
        Self { reserves, content_use: uses.min() }
    }

    pub fn mining(mining: Mining) -> Self {
        let reserves = if mining == Mining::Reserved { MINING.into() } else { Vec::new() };
        Self { reserves: Some(reserves), content_use: None }
    }

    pub fn is_empty(&self) -> bool {
        self.reserves.is_none() && self.content_use.is_none()
    }
}

/// The lines with which a site reserves `purpose`, as it would write them.
pub fn reservations(purpose: Purpose) -> impl Iterator<Item = String> {
    let keys = purpose.keys();
    [format!("Content-Signal: {}=no", keys[0]), format!("Content-Usage: {}=n", keys[1])].into_iter()
}

/// Whether an opt-out that names no purpose would reserve one of these purposes.
pub fn includes_mining(purposes: &[Purpose]) -> bool {
    MINING.iter().any(|purpose| purposes.contains(purpose))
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
