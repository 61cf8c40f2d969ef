//! Checks that each line follows from the one before.

use super::link::Head;
use super::read::{Entry, Event, Item, Place};
use crate::digest::Sha256;

/// What the items so far have shown.
#[derive(Default)]
pub struct Chain {
    pub records: u64,
    /// The first record, and the head that it claims to follow.
    pub start: Option<(Place, Head)>,
    pub last: Option<(Place, Head)>,
    /// How often a gate that wrote to a stream began the chain anew.
    pub restarts: u64,
    /// The check failed at a file that begins a chain of its own, as another run's does.
    pub met_another_log: bool,
    /// A `rotate` record says that the first file begins where it does.
    start_is_announced: bool,
    is_stream: bool,
    follows_torn: bool,
}

impl Chain {
    /// The error names the first line that was changed, removed or moved.
    pub fn check(&mut self, item: &Item) -> Result<(), String> {
        match item {
            Item::Entry(entry) => self.check_entry(entry),
            Item::Torn(_) => {
                self.follows_torn = true;
                Ok(())
            }
            Item::Damaged(damage) => Err(damage.to_string()),
        }
    }

    /// After the last item: whether lines were cut from the top, which no later hash can show.
    pub fn check_start(&self) -> Result<(), String> {
        match &self.start {
            None => Err("the log has no records".into()),
            Some((_, before)) if *before == Head::default() || self.start_is_announced => Ok(()),
            Some((place, before)) => Err(format!(
                "{place}: the log begins with record {}, where no rotation began a file: \
                 lines before it were removed, or it was changed",
                before.seq + 1
            )),
        }
    }

    pub fn head(&self) -> Head {
        self.last.as_ref().map(|(_, head)| *head).unwrap_or_default()
    }

    fn check_entry(&mut self, Entry { record, line, place }: &Entry) -> Result<(), String> {
        // The reader has tied a `torn` record's `prev` to the torn line.
        let hash = match (&record.event, std::mem::take(&mut self.follows_torn)) {
            (Event::Torn(torn), true) => torn.after,
            _ => record.prev,
        };
        let claimed = Head { seq: record.seq.saturating_sub(1), hash };
        match &self.last {
            None => {
                self.start = Some((place.clone(), claimed));
                self.is_stream = record.stream;
            }
            Some(_) if self.is_stream && record.stream && claimed == Head::default() => {
                self.restarts += 1;
            }
            Some((_, head)) if *head == claimed => {}
            Some((before, head)) => {
                self.met_another_log = claimed == Head::default() && before.file != place.file;
                return Err(explain(before, *head, place, claimed));
            }
        }
        if let (Event::Rotate(rotate), Some((_, start))) = (&record.event, &self.start) {
            self.start_is_announced |= rotate.first_seq == start.seq + 1;
        }
        self.records += 1;
        self.last = Some((place.clone(), Head { seq: record.seq, hash: Sha256::of(line) }));
        Ok(())
    }
}

/// Says why the line at `place`, which claims to follow `claimed`, does not follow `head`.
fn explain(before: &Place, head: Head, place: &Place, claimed: Head) -> String {
    let (found, due) = (claimed.seq + 1, head.seq.saturating_add(1));
    if claimed.hash == head.hash {
        format!("{place}: this line was changed: its seq is {found} where {due} is due")
    } else if found == due {
        format!("{before}: record {} was changed: its hash is not the next line's prev", head.seq)
    } else if claimed == Head::default() {
        format!(
            "{place}: a new chain begins here, after record {}; if these are different runs or \
             gates, verify each by itself",
            head.seq
        )
    } else if found > due {
        format!("{place}: record {due} was removed or moved: record {found} stands in its place")
    } else {
        format!("{place}: record {found} was moved or repeated: record {due} is due here")
    }
}
