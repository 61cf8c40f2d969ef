//! The words in which sites reserve a purpose. The specifications are drafts, and sites mix them up,
//! so every spelling counts in every field. When a draft renames a category, this table is the one
//! thing to change.

use std::iter;

use super::purpose::ContentUse;
use super::purpose::Purpose::{self, AiInput, AiTrain, Search};
use crate::text::is_one_of;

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
    /// `None` if it speaks of no purpose, and empty if it only permits.
    pub reserves: Option<Vec<Purpose>>,
    pub content_use: Option<ContentUse>,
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
            own.filter_map(|(_, value)| answer(value)).min()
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

    /// An opt-out that names no purpose, or the statement that there is none.
    pub fn mining(is_reserved: bool) -> Self {
        let terms = VOCABULARY.iter().filter(|term| is_reserved && term.is_mining);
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

/// Whether a value of `tdm-reservation` reserves. It should be 1 or 0, and is also written as
/// `"1"`, `1.0` or `true`.
pub fn tdm_reservation(value: &str) -> Option<bool> {
    match value.trim_matches(|c: char| !c.is_ascii_alphanumeric() && c != '-') {
        number if number.parse() == Ok(1.0) => Some(true),
        number if number.parse() == Ok(0.0) => Some(false),
        word if is_one_of(&["true", "yes"], word) => Some(true),
        word if is_one_of(&["false", "no"], word) => Some(false),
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

fn answer(word: &str) -> Option<bool> {
    (is_one_of(&YES, word) || is_one_of(&NO, word)).then(|| is_one_of(&YES, word))
}
