//! The words in which sites reserve a purpose. The specifications are drafts: when they rename a
//! category, this table is the one thing to change.

use std::iter;

use sfv::{Dictionary, ListEntry, Parser};

use super::purpose::Purpose::{self, AiInput, AiTrain, Search};

struct Term {
    purpose: Purpose,
    content_signal: &'static str,
    content_usage: &'static str,
    /// Whether the opt-outs that name no purpose (`tdm-reservation`, `noai`) reserve this one.
    is_mining: bool,
}

const VOCABULARY: [Term; 3] = [
    Term { purpose: Search, content_signal: "search", content_usage: "search", is_mining: false },
    Term { purpose: AiInput, content_signal: "ai-input", content_usage: "ai-use", is_mining: true },
    Term {
        purpose: AiTrain,
        content_signal: "ai-train",
        content_usage: "train-ai",
        is_mining: true,
    },
];

/// The lines with which a site reserves `purpose`, as it would write them.
pub fn reservations(purpose: Purpose) -> impl Iterator<Item = String> {
    VOCABULARY.iter().filter(move |term| term.purpose == purpose).flat_map(|term| {
        [
            format!("Content-Signal: {}=no", term.content_signal),
            format!("Content-Usage: {}=n", term.content_usage),
        ]
    })
}

/// What `search=yes, ai-train=no` reserves, or `None` if it holds nothing that we understand.
/// The format has no grammar, so case and spacing are free and a malformed pair is skipped.
pub fn content_signal(preferences: &str) -> Option<Vec<Purpose>> {
    reserved(|term| {
        let pairs = preferences.split(',').filter_map(|pair| pair.split_once('='));
        let pairs = pairs.filter(|(key, _)| key.trim().eq_ignore_ascii_case(term.content_signal));
        let answers = pairs.filter_map(|(_, value)| match value.trim() {
            no if no.eq_ignore_ascii_case("no") => Some(true),
            yes if yes.eq_ignore_ascii_case("yes") => Some(false),
            _ => None,
        });
        answers.max()
    })
}

/// The same for `search=y, train-ai=n`, a structured-field dictionary (RFC 9651, section 3.2).
pub fn content_usage(preferences: &str) -> Option<Vec<Purpose>> {
    let dictionary: Dictionary = Parser::new(preferences).parse().ok()?;
    reserved(|term| {
        let ListEntry::Item(item) = dictionary.get(term.content_usage)? else { return None };
        match item.bare_item.as_token()?.as_str() {
            "n" => Some(true),
            "y" => Some(false),
            _ => None,
        }
    })
}

/// What an opt-out that names no purpose reserves, if it is set.
pub fn mining(is_set: bool) -> Vec<Purpose> {
    VOCABULARY.iter().filter(|term| is_set && term.is_mining).map(|term| term.purpose).collect()
}

/// Whether such an opt-out would reserve one of these purposes.
pub fn includes_mining(purposes: &[Purpose]) -> bool {
    VOCABULARY.iter().any(|term| term.is_mining && purposes.contains(&term.purpose))
}

/// The words of one comma-separated item in X-Robots-Tag or a robots meta tag.
pub fn directives(item: &str) -> impl Iterator<Item = &str> + Clone {
    let words = item.split_whitespace();
    // In `max-image-preview: none`, the second word is a value.
    iter::zip(iter::once("").chain(words.clone()), words)
        .filter(|(before, _)| !before.eq_ignore_ascii_case("max-image-preview:"))
        .map(|(_, word)| word)
}

fn reserved(is_reserved: impl Fn(&Term) -> Option<bool>) -> Option<Vec<Purpose>> {
    let answers = VOCABULARY.iter().filter_map(|term| Some((term.purpose, is_reserved(term)?)));
    let mut answers = answers.peekable();
    answers.peek()?;
    Some(answers.filter_map(|(purpose, reserved)| reserved.then_some(purpose)).collect())
}
