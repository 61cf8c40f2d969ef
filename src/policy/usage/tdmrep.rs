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
    locations: Vec<Cow<'a, str>>,
    is_reserved: Option<bool>,
}

/// Objects that nest deeper than this end the file.
const MAX_DEPTH: usize = 32;
/// How many times the reading goes on after a character that is no JSON.
const MAX_ERRORS: usize = 256;

impl Tdmrep {
    pub fn parse(file: &[u8]) -> Self {
        let json = text::decode(file)
            .replace(['“', '”', '„', '‘', '’'], "\"")
            .replace(['\u{a0}', '\u{200b}'], " ");
        // The outermost object stands for the file, whose braces may be missing.
        let (mut rules, mut open) = (Vec::new(), vec![OpenObject::default()]);
        let (mut last_value, mut key, mut is_in_array) = (None, None::<Cow<str>>, false);
        for token in tokens(&json) {
            let value = match token {
                Token::String(text) => text,
                Token::Word(text) | Token::Number(text) => text.into(),
                Token::Boolean(flag) => if flag { "1" } else { "0" }.into(),
                Token::Colon => {
                    (key, is_in_array) = (last_value.take(), false);
                    continue;
                }
                Token::OpenBracket => {
                    is_in_array = true;
                    continue;
                }
                Token::OpenBrace if open.len() == MAX_DEPTH => break,
                Token::OpenBrace => {
                    // An object may take its location from its key, or from the object around it.
                    let around = open.last().and_then(|it| it.locations.first().cloned());
                    let location = key.take().filter(|key| key.starts_with('/')).or(around);
                    open.push(OpenObject {
                        locations: Vec::from_iter(location),
                        is_reserved: None,
                    });
                    continue;
                }
                Token::CloseBrace | Token::CloseBracket => {
                    let ends_object = token == Token::CloseBrace && open.len() > 1;
                    rules.extend(
                        open.pop_if(|_| ends_object).into_iter().flat_map(OpenObject::rules),
                    );
                    (key, is_in_array) = (None, false);
                    continue;
                }
                Token::Comma | Token::Null | Token::CommentLine(_) | Token::CommentBlock(_) => {
                    continue;
                }
            };
            if let Some((key, object)) = key.as_ref().zip(open.last_mut()) {
                object.set(key, value.clone(), is_in_array);
            }
            key.take_if(|_| !is_in_array);
            last_value = Some(value);
        }
        // A web page may mention the word outside any object.
        let is_json = !json.trim_start().starts_with('<');
        rules
            .extend(open.into_iter().skip(usize::from(!is_json)).rev().flat_map(OpenObject::rules));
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
    fn set(&mut self, key: &str, value: Cow<'a, str>, is_in_array: bool) {
        let is_location =
            ["location", "locations", "path", "paths"].iter().any(|it| is_same_key(key, it));
        if is_location {
            self.locations.retain(|_| is_in_array);
            self.locations.push(value);
        } else if is_same_key(key, "tdm-reservation") {
            self.is_reserved = vocabulary::tdm_reservation(&value);
        }
    }

    /// Without a location, a reservation covers the site and a permission nothing.
    fn rules(mut self) -> impl Iterator<Item = TdmRule> {
        if self.locations.is_empty() {
            self.locations.push("".into());
        }
        self.locations.into_iter().filter_map(move |location| {
            let is_reserved = self.is_reserved?;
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
        })
    }
}

/// The tokens of a text, less the characters at which it stops being JSON.
fn tokens(json: &str) -> impl Iterator<Item = Token<'_>> {
    let options = ScannerOptions::default();
    let (mut rest, mut errors) = (json, 0);
    let mut scanner = Scanner::new(rest, &options);
    iter::from_fn(move || {
        loop {
            if let Ok(token) = scanner.scan() {
                return token;
            }
            errors += 1;
            let mut after =
                rest.get(scanner.token_start()..).filter(|_| errors <= MAX_ERRORS)?.chars();
            after.next()?;
            rest = after.as_str();
            scanner = Scanner::new(rest, &options);
        }
    })
}
