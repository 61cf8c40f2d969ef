//! Checks that each line follows from the one before.

use std::path::PathBuf;

use super::files::DamagedHead;
use super::link::Head;
use super::read::{Damage, Event, Location, Log, LogEnd, LogEntry, LogItem};
use crate::digest::Sha256;

/// A log's chain, as far as its items have been checked.
#[derive(Default)]
pub struct Chain {
    records: u64,
    start: Option<(Location, Head)>,
    last: Option<(Location, Head)>,
    restarts: u64,
    /// A `rotate` record says that the first file begins where it does.
    start_is_announced: bool,
    /// The `rotate` record also says that the earlier records were lost, and not rotated out.
    starts_emptied: bool,
    is_stream: bool,
    follows_torn: bool,
    /// The files are all that a log has up to its end, and not a choice of them.
    is_whole: bool,
    end: LogEnd,
    /// The record with the saved head's number, if its hash is another.
    unlike_saved: Option<Location>,
}

/// The first line that was changed, removed or moved, or a sign that records are missing.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChainError {
    #[error("{0}")]
    Damaged(Damage),
    #[error("{at}: this line was changed: its seq is {found}, but should be {due}")]
    SeqChanged { at: Location, found: u64, due: u64 },
    #[error("{at}: record {seq} was changed: its hash is not the next line's prev")]
    Changed { at: Location, seq: u64 },
    #[error(
        "{at}: a new chain begins here, after record {after}; if these are different runs or \
         gates, keep them in separate files and folders"
    )]
    NewChain { at: Location, after: u64 },
    #[error("{at}: record {due} was removed or moved: record {found} stands in its place")]
    Removed { at: Location, found: u64, due: u64 },
    #[error("{at}: record {found} was moved or repeated: record {due} should be here")]
    Repeated { at: Location, found: u64, due: u64 },
    #[error("the log has no records")]
    Empty,
    #[error(
        "{at}: the log begins with record {first}, but was not rotated there: the lines before \
         that record were removed, or it was changed"
    )]
    TopCut { at: Location, first: u64 },
    #[error(
        "{at}: the records up to {seq} are missing: the log was emptied or deleted, with no \
         rotated copy beside it"
    )]
    Emptied { at: Location, seq: u64 },
    #[error(
        "the gate last stopped at record {saved}, but the log ends at {last}: its tail is missing"
    )]
    TailCut { saved: u64, last: u64 },
    #[error(
        "{at}: record {seq} is not the one at which the gate last stopped: it or an earlier one \
         was changed"
    )]
    Rewritten { at: Location, seq: u64 },
    #[error(
        "the log has no records, but the gate last stopped at record {saved}: it was emptied, \
         deleted or moved away"
    )]
    Gone { saved: u64 },
    #[error(
        "the log ends at record {last}, but the next file, {}, follows record {due}: the end was \
         cut or changed, or a file between them is missing",
        next.display()
    )]
    UnlikeNext { next: PathBuf, due: u64, last: u64 },
    #[error("{0}")]
    DamagedHead(DamagedHead),
}

impl Chain {
    /// Call this before `log` is read, because a gate that stopped meanwhile would save a head
    /// beyond the records that were read.
    pub fn of(log: &Log) -> Self {
        let end = log.end();
        let is_whole = matches!(end, LogEnd::Saved(_)) || !matches!(log, Log::Files(_));
        Self { is_whole, end, ..Self::default() }
    }

    pub fn check(&mut self, item: &LogItem) -> Result<(), ChainError> {
        match item {
            LogItem::LogEntry(entry) => return self.check_entry(entry),
            LogItem::Torn(_) => self.follows_torn = true,
            LogItem::Damaged(damage) => return Err(ChainError::Damaged(damage.clone())),
        }
        Ok(())
    }

    /// After the last item: whether lines were cut from the top, which no later hash can show.
    pub fn check_start(&self) -> Result<(), ChainError> {
        let (at, before) = self.start.clone().ok_or(match self.end {
            LogEnd::Saved(Head { seq: saved @ 1.., .. }) => ChainError::Gone { saved },
            _ => ChainError::Empty,
        })?;
        if before == Head::default() || self.start_is_announced {
            return Ok(());
        }
        Err(ChainError::TopCut { at, first: before.seq + 1 })
    }

    /// After the last item: whether the chain's start or the files beside the log show that
    /// records which the gate wrote are gone.
    pub fn check_complete(&self) -> Result<(), ChainError> {
        self.check_start()?;
        let last = self.head().seq;
        match (self.start.clone(), self.end.clone(), self.unlike_saved.clone()) {
            (Some((at, Head { seq, .. })), ..) if self.starts_emptied && self.is_whole => {
                Err(ChainError::Emptied { at, seq })
            }
            (_, LogEnd::Saved(Head { seq, .. }), _) if seq > last => {
                Err(ChainError::TailCut { saved: seq, last })
            }
            (_, LogEnd::Saved(Head { seq, .. }), Some(at)) => {
                Err(ChainError::Rewritten { at, seq })
            }
            (_, LogEnd::Before(next, due), _) if due != self.head() => {
                Err(ChainError::UnlikeNext { next, due: due.seq, last })
            }
            (_, LogEnd::Damaged(error), _) => Err(ChainError::DamagedHead(error)),
            _ => Ok(()),
        }
    }

    /// Whether the log ends at the head that its gate saved.
    pub fn ends_at_saved_head(&self) -> bool {
        matches!(self.end, LogEnd::Saved(saved) if saved == self.head())
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    /// Where the first record is, and the head that it claims to follow.
    pub fn start(&self) -> Option<&(Location, Head)> {
        self.start.as_ref()
    }

    /// How often a gate that wrote to a stream began the chain anew.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub fn head(&self) -> Head {
        self.last.as_ref().map(|(_, head)| *head).unwrap_or_default()
    }

    fn check_entry(&mut self, entry: &LogEntry) -> Result<(), ChainError> {
        let LogEntry { record, line, location } = entry;
        // The reader has tied a `torn` record's `prev` to the torn line.
        let hash = match (&record.event, std::mem::take(&mut self.follows_torn)) {
            (Event::Torn(torn), true) => torn.after,
            _ => record.prev,
        };
        let claimed = Head { seq: record.seq.saturating_sub(1), hash };
        match &self.last {
            None => {
                self.start = Some((location.clone(), claimed));
                self.is_stream = record.stream;
            }
            Some(_) if self.is_stream && record.stream && claimed == Head::default() => {
                self.restarts += 1;
            }
            Some((_, head)) if *head == claimed => {}
            Some((before, head)) => return Err(explain(before, *head, location.clone(), claimed)),
        }
        if let (Event::Rotate(rotate), Some((_, start))) = (&record.event, &self.start) {
            let is_about_start = rotate.first_seq == start.seq + 1;
            self.start_is_announced |= is_about_start;
            self.starts_emptied |= is_about_start && rotate.emptied && start.seq > 0;
        }
        self.records += 1;
        let head = Head { seq: record.seq, hash: Sha256::of(line) };
        if matches!(self.end, LogEnd::Saved(saved) if saved.seq == head.seq && saved != head) {
            self.unlike_saved = Some(location.clone());
        }
        self.last = Some((location.clone(), head));
        Ok(())
    }
}

/// Says why the line `at`, which claims to follow `claimed`, does not follow `head`.
fn explain(before: &Location, head: Head, at: Location, claimed: Head) -> ChainError {
    let (found, due) = (claimed.seq + 1, head.seq.saturating_add(1));
    if claimed.hash == head.hash {
        ChainError::SeqChanged { at, found, due }
    } else if found == due {
        ChainError::Changed { at: before.clone(), seq: head.seq }
    } else if claimed == Head::default() {
        ChainError::NewChain { at, after: head.seq }
    } else if found > due {
        ChainError::Removed { at, found, due }
    } else {
        ChainError::Repeated { at, found, due }
    }
}
