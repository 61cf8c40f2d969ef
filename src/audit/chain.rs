//! Checks that each line follows from the one before.

use super::link::Head;
use super::read::{Event, Location, LogEntry, LogItem};
use crate::digest::Sha256;

/// What the items so far have shown.
#[derive(Default)]
pub struct Chain {
    pub records: u64,
    /// The first record, and the head that it claims to follow.
    pub start: Option<(Location, Head)>,
    pub last: Option<(Location, Head)>,
    /// How often a gate that wrote to a stream began the chain anew.
    pub restarts: u64,
    /// The check failed at a file that begins a chain of its own, as another run's does.
    pub found_another_chain: bool,
    /// A `rotate` record says that the first file begins where it does.
    start_is_announced: bool,
    /// It also says that the records before were not rotated out, but lost.
    starts_emptied: bool,
    is_stream: bool,
    follows_torn: bool,
}

impl Chain {
    /// The error names the first line that was changed, removed or moved.
    pub fn check(&mut self, item: &LogItem) -> Result<(), String> {
        match item {
            LogItem::LogEntry(entry) => self.check_entry(entry),
            LogItem::Torn(_) => {
                self.follows_torn = true;
                Ok(())
            }
            LogItem::Damaged(damage) => Err(damage.to_string()),
        }
    }

    /// After the last item: whether lines were cut from the top, which no later hash can show.
    pub fn check_start(&self) -> Result<(), String> {
        match &self.start {
            None => Err("the log has no records".into()),
            Some((_, before)) if *before == Head::default() || self.start_is_announced => Ok(()),
            Some((location, before)) => Err(format!(
                "{location}: the log begins with record {}, where no rotation began a file: \
                 lines before it were removed, or it was changed",
                before.seq + 1
            )),
        }
    }

    /// After the last item of all a log's files: whether records that the gate wrote are gone.
    /// `saved` is the head that its last clean stop left.
    pub fn check_whole(&self, saved: Option<Head>) -> Result<(), String> {
        let last = self.head().seq;
        match (&self.start, saved) {
            (Some((location, before)), _) if self.starts_emptied => Err(format!(
                "{location}: the records up to {} are missing: the log was emptied or deleted, \
                 with no rotated copy beside it",
                before.seq
            )),
            (_, Some(Head { seq, .. })) if seq > last => Err(format!(
                "the gate last stopped at record {seq}, but the log ends at {last}: its tail is \
                 missing"
            )),
            _ => Ok(()),
        }
    }

    pub fn head(&self) -> Head {
        self.last.as_ref().map(|(_, head)| *head).unwrap_or_default()
    }

    fn check_entry(
        &mut self,
        LogEntry { record, line, location }: &LogEntry,
    ) -> Result<(), String> {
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
            Some((before, head)) => {
                self.found_another_chain =
                    claimed == Head::default() && before.file != location.file;
                return Err(explain(before, *head, location, claimed));
            }
        }
        if let (Event::Rotate(rotate), Some((_, start))) = (&record.event, &self.start) {
            let is_about_start = rotate.first_seq == start.seq + 1;
            self.start_is_announced |= is_about_start;
            self.starts_emptied |= is_about_start && record.emptied && start.seq > 0;
        }
        self.records += 1;
        self.last = Some((location.clone(), Head { seq: record.seq, hash: Sha256::of(line) }));
        Ok(())
    }
}

/// Says why the line at `location`, which claims to follow `claimed`, does not follow `head`.
fn explain(before: &Location, head: Head, location: &Location, claimed: Head) -> String {
    let (found, due) = (claimed.seq + 1, head.seq.saturating_add(1));
    if claimed.hash == head.hash {
        format!("{location}: this line was changed: its seq is {found} where {due} is due")
    } else if found == due {
        format!("{before}: record {} was changed: its hash is not the next line's prev", head.seq)
    } else if claimed == Head::default() {
        format!(
            "{location}: a new chain begins here, after record {}; if these are different runs or \
             gates, verify each by itself, or name their folders",
            head.seq
        )
    } else if found > due {
        format!("{location}: record {due} was removed or moved: record {found} stands in its place")
    } else {
        format!("{location}: record {found} was moved or repeated: record {due} is due here")
    }
}
