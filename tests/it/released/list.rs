//! A part of the public interface, kept as lines of `subject: word word …`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fmt, fs};

use serde_json::Value;

/// JSON fields whose values come from a fixed set, which is then part of the interface.
const ENUMERATED: [&str; 10] = [
    "cache", "fate", "fault", "outcome", "purposes", "reason", "reserves", "source", "state",
    "verdict",
];

#[derive(Default)]
pub struct List(BTreeMap<String, BTreeSet<String>>);

impl List {
    pub fn read(path: &Path) -> Self {
        let mut list = Self::default();
        for line in fs::read_to_string(path).unwrap().lines() {
            let (subject, words) = line.split_once(": ").unwrap();
            words.split(' ').for_each(|word| list.add(subject, word));
        }
        list
    }

    pub fn add(&mut self, subject: &str, word: impl Into<String>) {
        self.0.entry(subject.into()).or_default().insert(word.into());
    }

    /// Adds each field below `path` as `field:type`, or as `field=value` if it is enumerated.
    pub fn add_json(&mut self, subject: &str, path: &str, value: &Value) {
        let is_enumerated =
            || ENUMERATED.contains(&path.rsplit('.').next().unwrap().trim_end_matches("[]"));
        match value {
            Value::Object(fields) => fields.iter().for_each(|(name, field)| {
                self.add_json(subject, &format!("{path}.{name}"), field);
            }),
            Value::Array(items) => {
                items.iter().for_each(|item| self.add_json(subject, &format!("{path}[]"), item));
            }
            Value::String(text) if is_enumerated() => self.add(subject, format!("{path}={text}")),
            Value::String(_) => self.add(subject, format!("{path}:string")),
            Value::Number(_) => self.add(subject, format!("{path}:number")),
            Value::Bool(_) => self.add(subject, format!("{path}:bool")),
            Value::Null => self.add(subject, format!("{path}:null")),
        }
    }

    pub fn words(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|(subject, words)| words.iter().map(|word| (&**subject, &**word)))
    }

    /// The words that `other` lacks. A field that was null may since have got a value.
    pub fn without(mut self, other: &Self) -> Self {
        let covers = |word: &str, other: &str| match word.strip_suffix(":null") {
            Some(field) => other.split([':', '=']).next() == Some(field),
            None => word == other,
        };
        self.0.retain(|subject, words| {
            let others = || other.0.get(subject).into_iter().flatten();
            words.retain(|word| !others().any(|other| covers(word, other)));
            !words.is_empty()
        });
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(subject, words)| {
            writeln!(f, "{subject}: {}", Vec::from_iter(words.iter().map(String::as_str)).join(" "))
        })
    }
}
