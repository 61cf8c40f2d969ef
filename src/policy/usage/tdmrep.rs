//! `/.well-known/tdmrep.json`, the file of the TDM Reservation Protocol.
//!
//! The file should be a JSON array of rules. Sites write it by hand, so it is read token by token,
//! and every object with a `tdm-reservation` counts, wherever it stands and whatever is wrong
//! around it.

use std::borrow::Cow;
use std::iter;

use icu_normalizer::ComposingNormalizer;
use jsonc_parser::tokens::Token;
use jsonc_parser::{Scanner, ScannerOptions};

use super::signal::{SignalSource, Signals};
use super::vocabulary::{self, Mining, Preferences, is_same_key};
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
    mining: Mining,
}

/// The fields of a JSON object that can make a rule.
#[derive(Default)]
struct Object<'a> {
    locations: Vec<Cow<'a, str>>,
    mining: Option<Mining>,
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
        let mut open = vec![Object::default()];
        let mut closed = Vec::new();
        let mut last_value = None;
        let mut key = None::<Cow<str>>;
        let mut is_in_array = false;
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
                    open.push(Object { locations: Vec::from_iter(location), mining: None });
                    continue;
                }
                Token::CloseBrace | Token::CloseBracket => {
                    if token == Token::CloseBrace && open.len() > 1 {
                        closed.extend(open.pop().filter(|object| object.mining.is_some()));
                    }
                    (key, is_in_array) = (None, false);
                    continue;
                }
                Token::Comma | Token::Null | Token::CommentLine(_) | Token::CommentBlock(_) => {
                    continue;
                }
            };
            if let Some((key, object)) = key.as_ref().zip(open.last_mut()) {
                if ["location", "locations", "path", "paths"].iter().any(|it| is_same_key(key, it))
                {
                    object.locations.retain(|_| is_in_array);
                    object.locations.push(value.clone());
                } else if is_same_key(key, "tdm-reservation") {
                    object.mining = vocabulary::tdm_reservation(&value);
                }
            }
            key.take_if(|_| !is_in_array);
            last_value = Some(value);
        }
        // A web page may mention `tdm-reservation` in its text, so there only real objects count.
        let is_html = json.trim_start().starts_with('<');
        closed.extend(open.into_iter().skip(usize::from(is_html)).rev());
        let rules = closed.into_iter().flat_map(Object::rules);
        Self { rules: rules.flat_map(TdmRule::with_composed_twin).collect() }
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
            let applies = |rule: &&TdmRule| {
                search.matches(&rule.pattern).unwrap_or(rule.mining == Mining::Reserved)
            };
            if let Some(TdmRule { location, mining, .. }) = self.rules.iter().find(applies) {
                let value = u8::from(*mining == Mining::Reserved);
                let text = format!("tdm-reservation: {value} for {location}");
                signals.add(&text, SignalSource::Tdmrep, None, Preferences::mining(*mining));
            }
        }
    }
}

impl TdmRule {
    fn new(location: &str, mining: Mining) -> Self {
        // In a reservation, a character that could not be decoded matches anything.
        let pattern = match mining {
            Mining::Reserved => location.replace(char::REPLACEMENT_CHARACTER, "*"),
            Mining::Permitted => location.into(),
        };
        let pattern = robots::normalize_pattern(pattern.as_bytes()).into();
        Self { location: location.into(), pattern, mining }
    }

    /// Adds the rule again with its accents composed (NFC), as links have them. A name that was
    /// copied from a macOS file has its accents apart.
    fn with_composed_twin(self) -> impl Iterator<Item = Self> {
        let composed = ComposingNormalizer::new_nfc().normalize(&self.location);
        let twin = (*composed != *self.location).then(|| Self::new(&composed, self.mining));
        iter::once(self).chain(twin)
    }
}

impl Object<'_> {
    /// Without a location, a reservation covers the site and a permission nothing.
    fn rules(mut self) -> impl Iterator<Item = TdmRule> {
        if self.locations.is_empty() {
            self.locations.push("".into());
        }
        self.locations.into_iter().filter_map(move |location| {
            let mining = self.mining?;
            let path = match location.trim() {
                "" if mining == Mining::Permitted => return None,
                path if path.starts_with(['/', '*']) => path,
                url => match url.split_once("://") {
                    Some((_, rest)) => rest.find('/').map_or("", |slash| &rest[slash..]),
                    None => url.trim_start_matches("./"),
                },
            };
            let slash = if path.starts_with(['/', '*']) { "" } else { "/" };
            Some(TdmRule::new(&format!("{slash}{path}"), mining))
        })
    }
}

/// The JSON tokens of a text. A character that cannot be read as JSON is skipped.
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
