//! Reads the logs of several gates or runs side by side, in order of time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use indicatif::ProgressBar;
use jiff::Timestamp;

use super::lines::{AtEnd, Error, Log};
use super::reader::{LogItem, LogReader};

pub struct MergedLogs {
    inputs: Vec<MergeInput>,
    /// The time of each log's next item, with the log's index.
    due: BinaryHeap<Reverse<(Timestamp, usize)>>,
    at_end: AtEnd,
    progress: ProgressBar,
}

struct MergeInput {
    log: Log,
    /// A log is open only from its first record's turn to its end, because there may be more logs
    /// than a process may have open files.
    reader: Option<LogReader>,
    next: Option<LogItem>,
}

impl MergedLogs {
    pub fn open(logs: &[Log], at_end: AtEnd, progress: ProgressBar) -> Result<Self, Error> {
        let input = |log: &Log| MergeInput { log: log.clone(), reader: None, next: None };
        let inputs = logs.iter().map(input).collect();
        let mut merged = Self { inputs, due: BinaryHeap::new(), at_end, progress };
        if let [only] = &mut merged.inputs[..] {
            only.reader = Some(LogReader::open(only.log.clone(), at_end, merged.progress.clone())?);
            return Ok(merged);
        }
        for (index, log) in logs.iter().enumerate() {
            let first = LogReader::open(log.clone(), AtEnd::Stop, ProgressBar::hidden())?.next()?;
            merged.due.push(Reverse((first.as_ref().map_or(Timestamp::MIN, time_of), index)));
        }
        Ok(merged)
    }

    /// The next item that has been written so far, with the index of its log.
    pub fn next(&mut self) -> Result<Option<(usize, LogItem)>, Error> {
        // A single log may be a pipe, in which looking ahead would hold a record back.
        if let [MergeInput { reader: Some(reader), .. }] = &mut self.inputs[..] {
            return Ok(reader.next()?.map(|item| (0, item)));
        }
        while let Some(Reverse((_, index))) = self.due.pop() {
            let item = self.inputs[index].next.take();
            self.look_ahead(index)?;
            if let Some(item) = item {
                return Ok(Some((index, item)));
            }
        }
        Ok(None)
    }

    pub fn is_following(&self) -> bool {
        self.inputs.iter().any(|it| it.reader.as_ref().is_some_and(LogReader::is_following))
    }

    /// When following, looks for what has come since the end was reached.
    pub fn refresh(&mut self) -> Result<(), Error> {
        self.due.clear();
        for (index, input) in self.inputs.iter_mut().enumerate() {
            if let Some(reader) = &mut input.reader {
                reader.refresh()?;
                self.due.push(Reverse((Timestamp::MIN, index)));
            }
        }
        Ok(())
    }

    fn look_ahead(&mut self, index: usize) -> Result<(), Error> {
        let input = &mut self.inputs[index];
        let mut reader = match input.reader.take() {
            Some(reader) => reader,
            None => LogReader::open(input.log.clone(), self.at_end, self.progress.clone())?,
        };
        input.next = reader.next()?;
        self.due.extend(input.next.as_ref().map(|item| Reverse((time_of(item), index))));
        input.reader = (input.next.is_some() || reader.is_following()).then_some(reader);
        Ok(())
    }
}

/// A line that is not a record has no time, and goes at once.
fn time_of(item: &LogItem) -> Timestamp {
    match item {
        LogItem::LogEntry(entry) => entry.record.time,
        LogItem::Torn(_) | LogItem::Damaged(_) => Timestamp::MIN,
    }
}
