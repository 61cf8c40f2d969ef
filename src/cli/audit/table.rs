//! A table of the report, which can be shown in the terminal, as JSON or as HTML.

use bytesize::ByteSize;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::wording::{date_time, number, seconds};
use crate::audit::tally::{Ranked, Tally};

/// The title of a column that people are not shown, because others say it better.
pub const JSON_ONLY: &str = "";

/// The keys of the columns that hold figures, beside those that end in `_ms`.
const FIGURES: [&str; 15] = [
    "requests",
    "forwarded",
    "sent",
    "refused",
    "refused_by_gate",
    "other",
    "withheld",
    "retries",
    "bytes",
    "attempts",
    "unpaced",
    "fetches",
    "rule_line",
    "kept",
    "in_a_row",
];

pub struct Table<'a> {
    /// The table's name in JSON.
    pub key: &'static str,
    pub title: &'static str,
    /// An explanation for a reader who does not know the gate.
    pub about: &'static str,
    columns: Vec<Column>,
    pub len: usize,
    /// The table outgrew its memory, so rows are missing and figures may be too low.
    pub is_partial: bool,
    rows: Box<dyn Fn() -> Rows<'a> + 'a>,
}

pub struct Column {
    pub key: &'static str,
    pub title: &'static str,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Value<'a> {
    Text(&'a str),
    Count(u64),
    Bytes(u64),
    Millis(u64),
    Time(Timestamp),
    Kept(bool),
    None,
}

type Rows<'a> = Box<dyn Iterator<Item = Vec<Value<'a>>> + 'a>;

impl<'a> Table<'a> {
    pub fn shown_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.title != JSON_ONLY)
    }

    /// The rows, with the values of [`Self::shown_columns`].
    pub fn shown_rows(&self) -> impl Iterator<Item = Vec<Value<'a>>> {
        (self.rows)().map(|row| {
            let cells = row.into_iter().zip(&self.columns);
            cells.filter(|(_, column)| column.title != JSON_ONLY).map(|(value, _)| value).collect()
        })
    }

    /// What a reader of the first `shown` rows must know about the rest.
    pub fn remainder(&self, shown: usize) -> String {
        let more = match self.len.saturating_sub(shown) {
            0 => String::new(),
            more => format!("{} more not shown. ", number(more as u64)),
        };
        let partial = match self.is_partial {
            true => "There were too many rows to keep, so the figures cover only part of the log.",
            false => "",
        };
        format!("{more}{partial}").trim_end().into()
    }

    pub fn new<I: Iterator<Item = Vec<Value<'a>>> + 'a>(
        columns: impl IntoIterator<Item = (&'static str, &'static str)>,
        len: usize,
        is_partial: bool,
        rows: impl Fn() -> I + 'a,
    ) -> Self {
        let columns = columns.into_iter().map(|(key, title)| Column { key, title }).collect();
        let rows = Box::new(move || Box::new(rows()) as Rows);
        Self { key: "", title: "", about: "", columns, len, is_partial, rows }
    }

    /// A table with a row for each of `tally`'s.
    pub fn of_tally<C: Ranked, const N: usize, const MIB: usize>(
        columns: impl IntoIterator<Item = (&'static str, &'static str)>,
        tally: &'a Tally<C, N, MIB>,
        row: impl Fn(([&'a str; N], &'a C)) -> Vec<Value<'a>> + Copy + 'a,
    ) -> Self {
        Self::new(columns, tally.len(), tally.is_partial(), move || tally.rows().map(row))
    }

    pub fn named(self, key: &'static str, title: &'static str, about: &'static str) -> Self {
        Self { key, title, about, ..self }
    }
}

impl<'a> Value<'a> {
    pub fn text_or_none(text: &'a str) -> Self {
        if text.is_empty() { Self::None } else { Self::Text(text) }
    }

    pub fn text(&self) -> String {
        match *self {
            Self::Text(text) => text.into(),
            Self::Count(count) => number(count),
            Self::Bytes(bytes) => ByteSize(bytes).to_string(),
            Self::Millis(millis) => seconds(millis),
            Self::Time(time) => date_time(time),
            Self::Kept(is_kept) => if is_kept { "yes" } else { "NO" }.into(),
            Self::None => "-".into(),
        }
    }
}

impl Column {
    /// Figures are aligned to the right.
    pub fn is_figure(&self) -> bool {
        self.key.ends_with("_ms") || FIGURES.contains(&self.key)
    }
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq((self.rows)().map(|values| Row(&self.columns, values)))
    }
}

struct Row<'a>(&'a [Column], Vec<Value<'a>>);

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|column| column.key).zip(&self.1))
    }
}
