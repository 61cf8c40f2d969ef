//! Reads the logs of several gates or runs side by side, in order of time, and each record once.
//!
//! Copies of a record have the same time, so their logs reach them together and move on together.
//! Logs that share a record also share an index from then on. A decision in a backup therefore
//! meets a response that only the original has.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::mem;
use std::rc::Rc;

use ahash::RandomState;
use indicatif::ProgressBar;
use jiff::Timestamp;

use super::event::LogRecord;
use super::lines::{AtEnd, Error};
use super::log::Log;
use super::machines::Machines;
use super::reader::{LogItem, LogReader};
use crate::audit::chain::{Chain, ChainError};

/// The seeds are fixed, so that records of the same time and number always come in the same order.
const LINE_HASHER: RandomState = RandomState::with_seeds(1, 2, 3, 4);

pub struct MergedLogs {
    inputs: Vec<MergeInput>,
    /// The inputs that have an item ready, or are yet to be opened.
    due: BinaryHeap<Reverse<(Order, usize)>>,
    /// The inputs to read from before the next item is chosen. They are not read sooner, because
    /// waiting for a pipe would hold back the item before.
    to_read: Vec<usize>,
    /// The followed inputs that have nothing new.
    idle: Vec<usize>,
    /// The indices of the logs that have been read to their end, for [`Self::take_ended`].
    ended: BTreeSet<usize>,
    machines: Machines,
    at_end: AtEnd,
    progress: ProgressBar,
}

struct MergeInput {
    log: Log,
    /// The index under which its items are given: its own, or that of the log which it is a copy of.
    index: Option<usize>,
    /// A log is open only from its first record's turn to its end, because there may be more logs
    /// than a process may have open files.
    reader: Option<Box<LogReader>>,
    next: Option<LogItem>,
    /// The chain so far, if chains are checked.
    chain: Option<Result<Chain, ChainError>>,
    /// The inputs that had its latest record, itself included, unless it was the only one.
    copies: Option<Rc<[usize]>>,
    /// Another input has its first record, and earlier ones.
    starts_within_copy: bool,
    /// A gate was writing the log when it was opened.
    was_being_written: bool,
    /// The number of its latest record.
    seq: u64,
}

/// A log that has been read to its end.
pub struct CheckedLog {
    pub chain: Result<Chain, ChainError>,
    /// Another log has its first record, and earlier ones.
    pub starts_within_copy: bool,
    /// Another log has its last record, and later ones.
    pub ends_within_copy: bool,
    /// The log goes on in a file that was not read.
    pub goes_on: bool,
}

/// A record's time, its number and a hash of its line.
type Order = (Timestamp, u64, u64);

impl MergedLogs {
    pub fn new(at_end: AtEnd, progress: ProgressBar) -> Self {
        Self {
            inputs: Vec::new(),
            due: BinaryHeap::new(),
            to_read: Vec::new(),
            idle: Vec::new(),
            ended: BTreeSet::new(),
            machines: Machines::default(),
            at_end,
            progress,
        }
    }

    /// Adds a log, whose index is the number of those before it.
    pub fn add(&mut self, log: Log) -> Result<(), Error> {
        if log.is_pipe() {
            self.to_read.push(self.inputs.len());
        } else {
            let first = LogReader::open(log.clone(), AtEnd::Stop, ProgressBar::hidden())?.next()?;
            let time = first.as_ref().map_or(Timestamp::MIN, |item| order_of(item).0);
            self.due.push(Reverse(((time, 0, 0), self.inputs.len())));
        }
        self.inputs.push(MergeInput {
            log,
            index: None,
            reader: None,
            next: None,
            chain: None,
            copies: None,
            starts_within_copy: false,
            was_being_written: false,
            seq: 0,
        });
        Ok(())
    }

    /// Has the chain of each log checked as it is read, copies included.
    pub fn check_chains(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.chain = Some(Ok(Chain::of(&input.log))));
    }

    /// After the last item: the result of [`Self::check_chains`] for each log, and their machines.
    pub fn finish(mut self) -> (Vec<CheckedLog>, Machines) {
        let mut logs = Vec::new();
        for position in 0..self.inputs.len() {
            let ends_within_copy = self.ends_within_copy(position);
            let goes_on = self.goes_on(position);
            let MergeInput { chain, copies, starts_within_copy, .. } = &mut self.inputs[position];
            let starts_within_copy = *starts_within_copy;
            logs.extend(chain.take().map(|chain| CheckedLog {
                chain,
                starts_within_copy,
                ends_within_copy,
                goes_on,
            }));
            // Only a shared last record makes a backup. Logs that went separate ways after a shared
            // start may have done so on two machines.
            for &copy in copies.as_deref().unwrap_or_default() {
                self.machines.join(position, copy);
            }
        }
        (logs, self.machines)
    }

    /// After the last item: the indices of the logs whose open requests may end in records that
    /// were not read.
    pub fn unfinished(&self) -> BTreeSet<usize> {
        let inputs = self.inputs.iter().enumerate().filter(|(position, it)| {
            it.was_being_written || it.log.is_being_written() || self.goes_on(*position)
        });
        inputs.filter_map(|(_, input)| input.index).collect()
    }

    /// The next item that has been written so far, with the index of its log.
    pub fn next(&mut self) -> Result<Option<(usize, LogItem)>, Error> {
        loop {
            while let Some(position) = self.to_read.pop() {
                self.read(position)?;
            }
            let Some(Reverse((order, position))) = self.due.pop() else { return Ok(None) };
            self.to_read.push(position);
            let Some(item) = self.inputs[position].next.take() else { continue };
            while let Some(&Reverse((other_order, other))) = self.due.peek()
                && other_order == order
                && self.inputs[other].next.take_if(|other| is_same_record(other, &item)).is_some()
            {
                self.due.pop();
                self.to_read.push(other);
            }
            let index = match &item {
                LogItem::LogEntry(entry) => {
                    self.note_record(position, &entry.record);
                    self.share_index(position)
                }
                LogItem::Torn(_) | LogItem::Damaged(_) => position,
            };
            return Ok(Some((index, item)));
        }
    }

    /// After the last item so far: whether more may come.
    pub fn is_following(&self) -> bool {
        !self.idle.is_empty()
    }

    /// The indices of the logs that have ended since the last call, with all their copies.
    pub fn take_ended(&mut self) -> BTreeSet<usize> {
        let mut ended = mem::take(&mut self.ended);
        ended.retain(|&index| {
            !self.inputs.iter().any(|it| it.reader.is_some() && it.index == Some(index))
        });
        ended
    }

    /// When following, looks for what has come since the end was reached.
    pub fn refresh(&mut self) -> Result<(), Error> {
        for position in self.idle.drain(..) {
            self.inputs[position].reader.as_deref_mut().map_or(Ok(()), LogReader::refresh)?;
            self.to_read.push(position);
        }
        Ok(())
    }

    fn read(&mut self, position: usize) -> Result<(), Error> {
        let input = &mut self.inputs[position];
        let mut reader = match input.reader.take() {
            Some(reader) => reader,
            None => {
                input.was_being_written = input.log.is_being_written();
                LogReader::open(input.log.clone(), self.at_end, self.progress.clone())?.into()
            }
        };
        input.next = reader.next()?;
        match &input.next {
            Some(item) => {
                if let Some(Ok(chain)) = &mut input.chain
                    && let Err(error) = chain.check(item)
                {
                    input.chain = Some(Err(error));
                }
                self.due.push(Reverse((order_of(item), position)));
            }
            None if reader.is_following() => self.idle.push(position),
            None => {
                self.ended.extend(input.index);
                return Ok(());
            }
        }
        input.reader = Some(reader);
        Ok(())
    }

    /// Notes what `record` says about the inputs in `to_read`, which all had it.
    fn note_record(&mut self, first: usize, record: &LogRecord) {
        if let Some(boot) = record.boot_sha256 {
            self.machines.note_boot(first, boot);
        }
        let copies = (self.to_read.len() > 1).then(|| Rc::from(&self.to_read[..]));
        let has_earlier = self.to_read.iter().any(|&it| self.inputs[it].index.is_some());
        for &position in &self.to_read {
            let input = &mut self.inputs[position];
            input.starts_within_copy |= has_earlier && input.index.is_none();
            input.copies.clone_from(&copies);
            input.seq = record.seq;
        }
    }

    fn ends_within_copy(&self, position: usize) -> bool {
        let MergeInput { copies, seq, .. } = &self.inputs[position];
        copies.as_ref().is_some_and(|it| it.iter().any(|&copy| self.inputs[copy].seq != *seq))
    }

    fn goes_on(&self, position: usize) -> bool {
        !self.ends_within_copy(position) && self.inputs[position].log.next_file().is_some()
    }

    /// Gives one index to the inputs in `to_read`, which all had the record that `first` had.
    fn share_index(&mut self, first: usize) -> usize {
        let known = self.to_read.iter().find_map(|&position| self.inputs[position].index);
        let mut index = known.unwrap_or(first);
        if index != first && !self.to_read.contains(&index) && self.inputs[index].next.is_some() {
            // The log that owns the index goes on with other records. Both are copies of one state
            // directory, on which two gates have since been started.
            index = first;
        }
        for &position in &self.to_read {
            self.inputs[position].index = Some(index);
        }
        index
    }
}

/// A line that is not a record has no time, and goes at once.
fn order_of(item: &LogItem) -> Order {
    match item {
        LogItem::LogEntry(it) => (it.record.time, it.record.seq, LINE_HASHER.hash_one(&it.line)),
        LogItem::Torn(_) | LogItem::Damaged(_) => (Timestamp::MIN, 0, 0),
    }
}

fn is_same_record(one: &LogItem, other: &LogItem) -> bool {
    matches!((one, other), (LogItem::LogEntry(one), LogItem::LogEntry(other)) if one.line == other.line)
}
