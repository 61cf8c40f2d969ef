//! Reads a log back, a record at a time.

mod event;
mod filter;
mod join;
mod lines;

use std::fmt;

use indicatif::ProgressBar;

pub use self::event::{Event, Record};
pub use self::filter::{Filter, Ruling};
pub use self::join::{Exchange, Join};
pub use self::lines::{Error, Log, Place};
use self::lines::{Line, Lines};
use crate::digest::Sha256;

pub struct Reader {
    lines: Lines,
    /// Lines that are not records. What comes next tells whether a crash explains them.
    junk: Option<Junk>,
    ahead: Option<Item>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every item is an entry")]
pub enum Item {
    Entry(Entry),
    /// The start of a record whose writing a crash or a full disk cut short.
    Torn(Place),
    Damaged(Damage),
}

/// A record, with its line and where that is.
pub struct Entry {
    pub record: Record,
    pub line: Vec<u8>,
    pub place: Place,
}

/// A run of lines that are not records.
pub struct Damage {
    place: Place,
    lines: u64,
    cause: serde_json::Error,
}

struct Junk {
    damage: Damage,
    last: Sha256,
}

impl Reader {
    /// `progress` counts the bytes of the files.
    pub fn open(log: Log, follow: bool, progress: ProgressBar) -> Result<Self, Error> {
        Ok(Self { lines: Lines::open(log, follow, progress)?, junk: None, ahead: None })
    }

    /// The next item that has been written so far.
    pub fn next(&mut self) -> Result<Option<Item>, Error> {
        if let Some(item) = self.ahead.take() {
            return Ok(Some(item));
        }
        while let Some(Line { place, bytes, is_ended }) = self.lines.next()? {
            let item = match Record::parse(&bytes) {
                Ok(record) => Item::Entry(Entry { record, line: bytes, place }),
                Err(_) if !is_ended && could_be_torn(&bytes) => Item::Torn(place),
                Err(cause) => {
                    let damage = Damage { place, lines: 0, cause };
                    let junk = self.junk.get_or_insert(Junk { damage, last: Sha256::default() });
                    junk.damage.lines += 1;
                    junk.last = Sha256::of(&bytes);
                    continue;
                }
            };
            let Some(junk) = self.junk.take() else { return Ok(Some(item)) };
            return Ok(Some(junk.explained_by(self.ahead.insert(item))));
        }
        Ok(self.junk.take().map(|junk| Item::Damaged(junk.damage)))
    }

    pub fn is_following(&self) -> bool {
        self.lines.is_following()
    }

    /// When following, looks for a rotation since the end was reached.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.lines.refresh()
    }
}

impl Junk {
    fn explained_by(self, next: &Item) -> Item {
        match next {
            Item::Entry(Entry {
                record: Record { event: Event::Torn(torn), prev, .. }, ..
            }) if torn.lines == self.damage.lines && *prev == self.last => {
                Item::Torn(self.damage.place)
            }
            _ => Item::Damaged(self.damage),
        }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The parser saw one line, so its own line number would mislead.
        let cause = self.cause.to_string().replace(" at line 1 column ", " at column ");
        write!(f, "{}: this line is not an audit record ({cause})", self.place)?;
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
