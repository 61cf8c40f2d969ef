//! The lines that are linked into the chain, but that the kernel does not have yet.
//!
//! A line that was written in part is finished before any other, so a full disk or a stalled
//! pipe never leaves a torn line inside the log.

use std::cell::Cell;
use std::collections::VecDeque;

use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use serde::Serialize;

use crate::audit::link::{Head, VERSION};
use crate::digest::Sha256;

/// An upper bound on the bytes that the chain adds to a line's body.
pub const ENVELOPE_SIZE: usize = 256;
/// An empty backlog keeps no more memory than this.
const KEPT_CAPACITY: usize = 128 << 10;
/// A thread's buffer for encoding keeps no more memory than this between records.
const KEPT_BODY_CAPACITY: usize = 16 << 10;
const MICROSECONDS: DateTimePrinter = DateTimePrinter::new().precision(Some(6));

#[derive(Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    /// The length and head of each line that is not written in full.
    lines: VecDeque<(usize, Head)>,
    /// Where in `bytes` the first of those lines starts.
    start: usize,
    /// How many of `bytes` are written.
    sent: usize,
    /// How many bytes after `sent` the writer has borrowed for its current write.
    in_flight: usize,
    /// The last line that is written in full.
    written: Head,
    /// The log is a stream, whose first line says that it begins a chain of its own.
    is_stream: bool,
}

impl Backlog {
    pub fn after(written: Head) -> Self {
        Self { written, ..Self::default() }
    }

    pub fn for_stream() -> Self {
        Self { is_stream: true, ..Self::default() }
    }

    /// Makes a line of the fields in `body`, links it to the one before, and returns its `seq`.
    pub fn push(&mut self, body: &[u8]) -> u64 {
        let prev = self.last_head();
        let (start, seq) = (self.bytes.len(), prev.seq.saturating_add(1));
        let line = &mut self.bytes;
        line.extend_from_slice(br#"{"v":"#);
        line.extend_from_slice(itoa::Buffer::new().format(VERSION).as_bytes());
        line.extend_from_slice(br#","seq":"#);
        line.extend_from_slice(itoa::Buffer::new().format(seq).as_bytes());
        line.extend_from_slice(br#","time":""#);
        MICROSECONDS.print_timestamp(&Timestamp::now(), &mut *line).expect("a Vec takes any write");
        line.push(b'"');
        line.extend_from_slice(body);
        if seq == 1 && self.is_stream {
            line.extend_from_slice(br#","stream":true"#);
        }
        line.extend_from_slice(br#","prev":""#);
        line.extend_from_slice(prev.hash.hex().as_bytes());
        line.extend_from_slice(br#""}"#);
        let head = Head { seq, hash: Sha256::of(&line[start..]) };
        line.push(b'\n');
        self.lines.push_back((line.len() - start, head));
        seq
    }

    /// Removes line `seq`, which is possible while it is the last and no write has touched it.
    pub fn withdraw(&mut self, seq: u64) -> bool {
        let untouched = self.unsent().len() - self.in_flight;
        let last = self.lines.pop_back_if(|(length, head)| head.seq == seq && *length <= untouched);
        last.inspect(|(length, _)| self.bytes.truncate(self.bytes.len() - length)).is_some()
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    /// Copies up to `limit` unsent bytes for a write outside the lock. They cannot be withdrawn
    /// until [`Self::advance`] is called.
    pub fn lend(&mut self, limit: usize, chunk: &mut Vec<u8>) {
        let next = &self.unsent()[..self.unsent().len().min(limit)];
        // The chunk ends with a line, so that a stderr on the same pipe cannot write into a record.
        let end = memchr::memrchr(b'\n', next).map_or(next.len(), |at| at + 1);
        chunk.clear();
        chunk.extend_from_slice(&next[..end]);
        self.in_flight = end;
    }

    /// Notes that the kernel took `count` bytes.
    pub fn advance(&mut self, count: usize) {
        self.sent += count;
        self.in_flight = 0;
        while let Some((length, head)) =
            self.lines.pop_front_if(|(length, _)| self.start + *length <= self.sent)
        {
            self.start += length;
            self.written = head;
        }
        // Written lines are removed only once they are half of the buffer, so that a long backlog
        // is not moved for every chunk.
        if self.start >= self.bytes.len() / 2 {
            self.bytes.drain(..self.start);
            (self.start, self.sent) = (0, self.sent - self.start);
        }
        if self.is_empty() {
            self.bytes.shrink_to(KEPT_CAPACITY);
            self.lines.shrink_to(KEPT_CAPACITY / ENVELOPE_SIZE);
        }
    }

    /// Starts a partly written line over, for a file that does not have its beginning.
    pub fn rewind(&mut self) {
        self.sent = self.start;
    }

    pub fn has_partial_line(&self) -> bool {
        self.sent > self.start
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The last line of the chain, written or not.
    pub fn last_head(&self) -> Head {
        self.lines.back().map_or(self.written, |&(_, head)| head)
    }

    /// The last line that the kernel has in full.
    pub fn written_head(&self) -> Head {
        self.written
    }
}

/// Lends `take` the body of a line: `,"event":"NAME"`, and then each field of `record` as
/// `,"key":value`. The buffer is the thread's own, so nothing is allocated.
pub fn with_encoded<T>(event: &str, record: &impl Serialize, take: impl FnOnce(&[u8]) -> T) -> T {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A drop guard may log while its thread is ending, when the buffer is already gone.
    let mut body = BUFFER.try_with(Cell::take).unwrap_or_default();
    body.extend_from_slice(br#","event":""#);
    body.extend_from_slice(event.as_bytes());
    body.push(b'"');
    let brace = body.len();
    serde_json::to_writer(&mut body, record).expect("a record serializes into memory");
    // Every record is an object with at least one field. The line has braces of its own.
    body[brace] = b',';
    body.pop();

    let result = take(&body);
    body.clear();
    body.shrink_to(KEPT_BODY_CAPACITY);
    let _ = BUFFER.try_with(|slot| slot.set(body));
    result
}

/// Like [`with_encoded`], but allocates. For the rare events.
pub fn encoded(event: &str, record: &impl Serialize) -> Vec<u8> {
    with_encoded(event, record, <[u8]>::to_vec)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_line_that_no_write_has_touched_can_be_withdrawn() {
        let mut backlog = Backlog::default();
        let [first, second] = [(); 2].map(|()| backlog.push(b""));
        assert!(!backlog.withdraw(first));
        assert!(backlog.withdraw(second));
        backlog.lend(1, &mut Vec::new());
        assert!(!backlog.withdraw(first));
        backlog.advance(1);
        assert!(!backlog.withdraw(first));
        backlog.rewind();
        assert!(backlog.withdraw(first) && backlog.unsent().is_empty());
    }

    #[test]
    fn a_line_counts_as_written_once_its_newline_is() {
        let (mut backlog, mut chunk, mut output) = (Backlog::default(), Vec::new(), Vec::new());
        (0..9).for_each(|_| _ = backlog.push(b""));
        let expected = backlog.unsent().to_vec();
        while !backlog.is_empty() {
            backlog.lend(1, &mut chunk);
            output.extend_from_slice(&chunk);
            backlog.advance(chunk.len());
            let newlines = output.iter().filter(|&&byte| byte == b'\n').count();
            assert_eq!(backlog.written_head().seq, newlines as u64);
        }
        assert_eq!(output, expected);
    }
}
