//! Turns lines into records, and tells a torn line from a damaged one.

use std::fmt;

use indicatif::ProgressBar;

use super::event::{Event, LogRecord};
use super::lines::{AtEnd, Error, LineReader, Location, RawLine};
use super::log::Log;
use crate::digest::Sha256;

pub struct LogReader {
    lines: LineReader,
    /// Lines that are not records. What comes next tells whether a crash explains them.
    invalid: Option<Damage>,
    peeked: Option<LogItem>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every item is an entry")]
pub enum LogItem {
    LogEntry(LogEntry),
    /// The start of a record whose writing a crash or a full disk cut short.
    Torn(Location),
    Damaged(Damage),
}

/// A record, with its line and the line's place.
pub struct LogEntry {
    pub record: LogRecord,
    pub line: Vec<u8>,
    pub location: Location,
}

/// A run of lines that are not records.
#[derive(Clone, Debug)]
pub struct Damage {
    location: Location,
    lines: u64,
    /// Why the first line does not parse.
    cause: String,
    /// The hash of the last line.
    last: Sha256,
}

impl LogReader {
    /// `progress` counts the bytes of the files.
    pub fn open(log: Log, at_end: AtEnd, progress: ProgressBar) -> Result<Self, Error> {
        Ok(Self { lines: LineReader::open(log, at_end, progress)?, invalid: None, peeked: None })
    }

    /// The next item that has been written so far.
    pub fn next(&mut self) -> Result<Option<LogItem>, Error> {
        if let Some(item) = self.peeked.take() {
            return Ok(Some(item));
        }
        while let Some(RawLine { location, bytes, has_newline }) = self.lines.next()? {
            let item = match LogRecord::parse(&bytes) {
                Ok(record) => LogItem::LogEntry(LogEntry { record, line: bytes, location }),
                Err(_) if !has_newline && could_be_torn(&bytes) => LogItem::Torn(location),
                Err(cause) => {
                    let last = Sha256::of(&bytes);
                    self.invalid = Some(match self.invalid.take() {
                        Some(damage) => Damage { lines: damage.lines + 1, last, ..damage },
                        None => Damage { location, lines: 1, cause: cause.to_string(), last },
                    });
                    continue;
                }
            };
            let Some(invalid) = self.invalid.take() else { return Ok(Some(item)) };
            return Ok(Some(invalid.classify(self.peeked.insert(item))));
        }
        // In a followed log, the `torn` record that explains the lines may be about to come.
        Ok(self.invalid.take_if(|_| !self.lines.is_following()).map(LogItem::Damaged))
    }

    pub fn is_following(&self) -> bool {
        self.lines.is_following()
    }

    /// When following, looks for a rotation since the end was reached.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.lines.refresh()
    }
}

impl Damage {
    /// The lines count as torn if the next item is a `torn` record that covers exactly them.
    fn classify(self, next: &LogItem) -> LogItem {
        if let LogItem::LogEntry(LogEntry { record, .. }) = next
            && let Event::Torn(torn) = &record.event
            && (torn.lines, record.prev) == (self.lines, self.last)
        {
            return LogItem::Torn(self.location);
        }
        LogItem::Damaged(self)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The parser saw one line, so its own line number would mislead.
        let cause = self.cause.replace(" at line 1 column ", " at column ");
        write!(f, "{}: this line is not an audit record ({cause})", self.location)?;
        match self.lines {
            1 => Ok(()),
            2 => f.write_str(", nor is the next"),
            lines => write!(f, ", nor are the next {}", lines - 1),
        }
    }
}

/// A crash leaves the start of a line, and a power cut may leave zeros.
fn could_be_torn(line: &[u8]) -> bool {
    let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(line);
    line.contains(&0) || parsed.is_err_and(|error| error.is_eof())
}
