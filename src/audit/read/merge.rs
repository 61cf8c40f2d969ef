//! Reads the logs of several gates or runs side by side, in order of time, and each record once.
//!
//! Copies of a record have the same time, so their logs reach them together and move on together.
//! Logs that share a record also share an index from then on. A decision in a backup therefore
//! meets a response that only the original has.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::mem;

use ahash::RandomState;
use indicatif::ProgressBar;
use jiff::Timestamp;

use super::lines::{AtEnd, Error};
use super::log::Log;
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
}

/// A record's time, its number and a hash of its line.
type Order = (Timestamp, u64, u64);

impl MergedLogs {
    pub fn new(at_end: AtEnd, progress: ProgressBar) -> Self {
        let (inputs, due, to_read, idle, ended) = Default::default();
        Self { inputs, due, to_read, idle, ended, at_end, progress }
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
        self.inputs.push(MergeInput { log, index: None, reader: None, next: None, chain: None });
        Ok(())
    }

    /// Has the chain of each log checked as it is read, copies included.
    pub fn check_chains(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.chain = Some(Ok(Chain::of(&input.log))));
    }

    /// The result of [`Self::check_chains`] for each log.
    pub fn into_chains(self) -> Vec<Result<Chain, ChainError>> {
        self.inputs.into_iter().filter_map(|input| input.chain).collect()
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
            let index = match item {
                LogItem::LogEntry(_) => self.share_index(position),
                LogItem::Torn(_) | LogItem::Damaged(_) => position,
            };
            return Ok(Some((index, item)));
        }
    }

    /// After the last item so far: whether more may come.
    pub fn is_following(&self) -> bool {
        !self.idle.is_empty()
    }

    /// After the last item so far: the indices of the logs that have ended since the last call.
    pub fn take_ended(&mut self) -> BTreeSet<usize> {
        let mut ended = mem::take(&mut self.ended);
        for index in self.idle.iter().filter_map(|&position| self.inputs[position].index) {
            ended.remove(&index);
        }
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
            None => LogReader::open(input.log.clone(), self.at_end, self.progress.clone())?.into(),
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
