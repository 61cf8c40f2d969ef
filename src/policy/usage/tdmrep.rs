//! `/.well-known/tdmrep.json`, the file of the TDM Reservation Protocol.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::signal::{SignalSource, Signals};
use super::vocabulary;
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

/// An element of the file's array. A malformed one is skipped.
#[derive(Deserialize)]
#[serde(untagged)]
enum Item {
    Rule {
        location: Box<str>,
        #[serde(rename = "tdm-reservation")]
        reservation: u8,
    },
    Malformed(IgnoredAny),
}

impl Tdmrep {
    /// A file that is not a JSON array reserves nothing.
    pub fn parse(file: &[u8]) -> Self {
        let json = text::decode(file);
        // A damaged byte-order mark, or a stray byte after UTF-16, does not invalidate the file.
        let json = json.trim_matches(char::REPLACEMENT_CHARACTER);
        let items: Vec<Item> = serde_json::from_str(json).unwrap_or_default();
        let rules = items.into_iter().filter_map(|item| match item {
            Item::Rule { location, reservation: flag @ (0 | 1) }
                if location.starts_with(['/', '*']) =>
            {
                let pattern = robots::normalize_pattern(location.as_bytes()).into();
                Some(TdmRule { location, pattern, is_reserved: flag == 1 })
            }
            _ => None,
        });
        Self { rules: rules.collect() }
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
                signals.add(&text, SignalSource::Tdmrep, None, vocabulary::mining(*is_reserved));
            }
        }
    }
}
