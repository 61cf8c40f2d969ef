//! `/.well-known/tdmrep.json`, the file of the TDM Reservation Protocol.
//!
//! The file should be a JSON array of rules. Sites write it by hand, so it is read token by token,
//! and every object with a `tdm-reservation` counts, wherever it stands and whatever is wrong around
//! it.

use std::borrow::Cow;
use std::iter;

use icu_normalizer::ComposingNormalizer;
use jsonc_parser::tokens::Token;
use jsonc_parser::{Scanner, ScannerOptions};

use super::signal::{SignalSource, Signals};
use super::vocabulary::{self, Preferences, is_same_key};
use crate::robots::{self, RequestPath, WildcardSearch, WorkCounter};
use crate::text;

/// A parsed tdmrep.json.
#[derive(Clone, Debug, Default)]
pub struct Tdmrep {
    rules: Box<[TdmRule]>,
}

#[derive(Clone, Debug)]
struct TdmRule {
    location: Box<str>,
    pattern: Box<[u8]>,
    is_reserved: bool,
}

/// The fields of an object whose end has not been read yet.
#[derive(Default)]
struct OpenObject<'a> {
    location: Option<Cow<'a, str>>,
    is_reserved: Option<bool>,
}

/// Objects that nest deeper than this end the file.
const MAX_DEPTH: usize = 32;

impl Tdmrep {
    pub fn parse(file: &[u8]) -> Self {
        let text = text::decode(file).replace(['“', '”'], "\"").replace('\u{a0}', " ");
        let json = &text[text.find(['[', '{']).unwrap_or(text.len())..];
        let mut scanner = Scanner::new(json, &ScannerOptions::default());
        let (mut rules, mut open) = (Vec::new(), Vec::<OpenObject>::new());
        let (mut last_value, mut key) = (None, None);
        for token in iter::from_fn(|| scanner.scan().ok()?) {
            let value = match token {
                Token::String(text) => text,
                Token::Word(text) | Token::Number(text) => text.into(),
                Token::Boolean(flag) => if flag { "1" } else { "0" }.into(),
                Token::CommentLine(_) | Token::CommentBlock(_) => continue,
                punctuation => {
                    key = last_value.take().filter(|_| punctuation == Token::Colon);
                    match punctuation {
                        Token::OpenBrace if open.len() == MAX_DEPTH => break,
                        Token::OpenBrace => open.push(OpenObject::default()),
                        Token::CloseBrace => rules.extend(open.pop().and_then(OpenObject::rule)),
                        _ => {}
                    }
                    continue;
                }
            };
            match key.take().zip(open.last_mut()) {
                Some((key, object)) => object.set(key, value),
                None => last_value = Some(value),
            }
        }
        rules.extend(open.pop().and_then(OpenObject::rule));
        Self { rules: rules.into_iter().flat_map(TdmRule::with_composed_twin).collect() }
    }

    /// Whether a body is a tdmrep.json, and not some other answer such as an error in JSON.
    pub fn is_file(body: &[u8]) -> bool {
        matches!(robots::decode(body).trim_ascii_start(), [] | [b'[', ..])
            || !Self::parse(body).rules.is_empty()
    }

    pub fn heap_size(&self) -> usize {
        let text = self.rules.iter().map(|rule| rule.location.len() + rule.pattern.len());
        size_of_val(&*self.rules) + text.sum::<usize>()
    }

    /// Adds the first rule that matches, for each form of the path.
    pub(super) fn add_signals(&self, signals: &mut Signals, path_and_query: &str) {
        let mut work = WorkCounter::default();
        for form in RequestPath::new(path_and_query).forms() {
            let mut search = WildcardSearch::new(&form, &mut work);
            let applies =
                |rule: &&TdmRule| search.matches(&rule.pattern).unwrap_or(rule.is_reserved);
            if let Some(TdmRule { location, is_reserved, .. }) = self.rules.iter().find(applies) {
                let text = format!("tdm-reservation: {} for {location}", u8::from(*is_reserved));
                signals.add(&text, SignalSource::Tdmrep, None, Preferences::mining(*is_reserved));
            }
        }
    }
}

impl TdmRule {
    fn new(location: &str, is_reserved: bool) -> Self {
        // A character that was saved in another charset stands for any, but only in a reservation.
        let pattern = match is_reserved {
            true => location.replace(char::REPLACEMENT_CHARACTER, "*"),
            false => location.into(),
        };
        let pattern = robots::normalize_pattern(pattern.as_bytes()).into();
        Self { location: location.into(), pattern, is_reserved }
    }

    /// A name that was copied from a macOS file has its accents apart, while links have them composed.
    fn with_composed_twin(self) -> impl Iterator<Item = Self> {
        let composed = ComposingNormalizer::new_nfc().normalize(&self.location);
        let twin = (*composed != *self.location).then(|| Self::new(&composed, self.is_reserved));
        iter::once(self).chain(twin)
    }
}

impl<'a> OpenObject<'a> {
    fn set(&mut self, key: Cow<str>, value: Cow<'a, str>) {
        if is_same_key(&key, "location") {
            self.location = Some(value);
        } else if is_same_key(&key, "tdm-reservation") {
            self.is_reserved = vocabulary::tdm_reservation(&value);
        }
    }

    /// Without a location, a reservation covers the site and a permission nothing.
    fn rule(self) -> Option<TdmRule> {
        let (is_reserved, location) = (self.is_reserved?, self.location.unwrap_or_default());
        let path = match location.trim() {
            "" if !is_reserved => return None,
            path if path.starts_with(['/', '*']) => path,
            url => match url.split_once("://") {
                Some((_, rest)) => rest.find('/').map_or("", |slash| &rest[slash..]),
                None => url.trim_start_matches("./"),
            },
        };
        let slash = if path.starts_with(['/', '*']) { "" } else { "/" };
        Some(TdmRule::new(&format!("{slash}{path}"), is_reserved))
    }
}
