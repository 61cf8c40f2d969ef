//! The state under the lock: the chain's head, and the lines that the kernel does not have yet.
//!
//! A line that was written in part is finished before any other, so a full disk or a stalled
//! pipe never leaves a torn line inside the log.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use tokio::time::Instant;

use super::fields;
use super::resume::{self, Tail};
use super::sink::Sink;
use crate::audit::link::{Head, MAX_LINE, RELEASE, VERSION};
use crate::audit::{Id, Resume, Rotate, Torn, files};
use crate::digest::Sha256;

/// A backlog of this size is written without waiting for a decision to ride with.
const BATCH: usize = 64 << 10;
/// While the log cannot be written, records beyond this are counted and dropped.
const MAX_BACKLOG: usize = 8 << 20;
/// How long a stream may hold up a write. Once it has failed, it is not waited for again.
const PATIENCE: Duration = Duration::from_millis(250);
/// More than the chain adds to a line.
const ENVELOPE: usize = 256;
const MICROSECONDS: DateTimePrinter = DateTimePrinter::new().precision(Some(6));

pub struct Appender {
    sink: Arc<Sink>,
    /// The last line linked, written or not.
    head: Head,
    /// Whole lines, of which the first `sent` bytes are written.
    backlog: Vec<u8>,
    sent: usize,
    /// The size that the file has unless someone truncated it.
    size: u64,
    write_fault: Option<io::Error>,
    sync_fault: Option<io::Error>,
    /// The file has no name any more, and no other could be opened.
    pub is_deleted: bool,
    /// Records lost since the last `resume` record, if one is due.
    unrecorded: Option<u64>,
    /// The last line as of the last complete write.
    flushed: u64,
    /// Requests whose allow stays in the backlog after a failed write, and whose refusal is to come.
    cut_short: Vec<Id>,
}

/// A decision in the backlog.
#[derive(Clone, Copy)]
pub struct Linked {
    seq: u64,
    after: Head,
    length: usize,
}

impl Appender {
    pub fn new(sink: Sink) -> io::Result<Self> {
        let mut appender = Self {
            sink: Arc::new(sink),
            head: Head::default(),
            backlog: Vec::new(),
            sent: 0,
            size: 0,
            write_fault: None,
            sync_fault: None,
            is_deleted: false,
            unrecorded: None,
            flushed: 0,
            cut_short: Vec::new(),
        };
        appender.carry_on()?;
        Ok(appender)
    }

    /// Links a decision into the chain, to be written by [`Appender::commit`].
    pub fn stage(&mut self, id: Id, body: &[u8]) -> io::Result<Linked> {
        if let Some(index) = self.cut_short.iter().position(|&other| other == id) {
            // A request has one decision, and this one's is already on its way.
            self.cut_short.swap_remove(index);
            return Ok(Linked { seq: 0, after: self.head, length: 0 });
        }
        if let Err(error) = self.check_ready(body) {
            return Err(self.count_lost(error));
        }
        let (after, start) = (self.head, self.backlog.len());
        self.link(body);
        Ok(Linked { seq: self.head.seq, after, length: self.backlog.len() - start })
    }

    /// Writes the backlog, unless that has happened since `line` was linked. If it fails, a line
    /// that can no longer be taken back stays, with a response that says that nothing was sent.
    pub fn commit(
        &mut self,
        line: Linked,
        allowed: Option<Id>,
        unsent: impl FnOnce() -> Option<Vec<u8>>,
    ) -> io::Result<()> {
        if self.flushed >= line.seq {
            return Ok(());
        }
        let Err(error) = self.flush() else { return Ok(()) };
        if self.written_head().seq >= line.seq {
            return Ok(());
        }
        if self.head.seq == line.seq && self.backlog.len() - self.sent >= line.length {
            self.backlog.truncate(self.backlog.len() - line.length);
            self.head = line.after;
            return Err(self.count_lost(error));
        }
        self.cut_short.extend(allowed);
        if let Some(body) = unsent() {
            self.link(&body);
        }
        Err(error)
    }

    pub fn queue(&mut self, body: &[u8]) {
        if self.backlog.len() + body.len() > MAX_BACKLOG {
            *self.unrecorded.get_or_insert(0) += 1;
            return;
        }
        self.link(body);
        if self.backlog.len() >= BATCH && self.write_fault.is_none() {
            // A failure is remembered, and the lines are kept.
            let _ = self.flush();
        }
    }

    /// Writes the backlog. After a failure that includes a `resume` record, so that there is
    /// always something to try the log with.
    pub fn flush(&mut self) -> io::Result<()> {
        let mut written = self.write_backlog();
        let has_recovered = written.is_ok() && self.sync_fault.is_none();
        if let Some(unrecorded) = self.unrecorded.take_if(|_| has_recovered) {
            self.link(&fields::encoded("resume", &Resume { unrecorded }));
            written = self.write_backlog();
        }
        self.write_fault = written.as_ref().err().map(copy);
        written
    }

    /// Goes on in a new file, and returns the head of the old one. The new file may have lines,
    /// as when an editor saved the log; the chain then shows whether they are the old ones.
    pub fn switch_to(&mut self, sink: Sink) -> io::Result<Head> {
        let size = sink.file.metadata()?.len();
        // What the old file does not take goes into the new one.
        let _ = self.flush();
        let head = self.written_head();
        self.sink = Arc::new(sink);
        self.is_deleted = false;
        (self.size, self.sent) = (size, 0);
        if size == 0 {
            self.link(&rotate(head.seq + 1));
        }
        Ok(head)
    }

    /// Notices a truncation, as by logrotate's `copytruncate`.
    pub fn was_truncated(&mut self) -> io::Result<bool> {
        let Some(path) = &self.sink.path else { return Ok(false) };
        let size = self.sink.file.metadata()?.len();
        if size >= self.size {
            return Ok(false);
        }
        let first_seq = if size == 0 { None } else { files::first_seq(path)? };
        (self.size, self.sent) = (size, 0);
        self.link(&rotate(first_seq.unwrap_or_else(|| self.written_head().seq + 1)));
        Ok(true)
    }

    /// While syncing fails, what is written may be lost, so decisions are refused.
    pub fn note_sync(&mut self, outcome: io::Result<()>) {
        self.sync_fault = outcome.err();
    }

    pub fn fault(&self) -> Option<io::Error> {
        self.write_fault.as_ref().or(self.sync_fault.as_ref()).map(copy)
    }

    /// The last line that the kernel has in full.
    pub fn written_head(&self) -> Head {
        #[derive(serde::Deserialize)]
        struct Next {
            seq: u64,
            prev: Sha256,
        }
        match serde_json::Deserializer::from_slice(&self.backlog).into_iter().next() {
            Some(Ok(Next { seq, prev })) => Head { seq: seq - 1, hash: prev },
            _ => self.head,
        }
    }

    pub fn sink(&self) -> Arc<Sink> {
        Arc::clone(&self.sink)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn carry_on(&mut self) -> io::Result<()> {
        let sink = self.sink();
        let Some(path) = &sink.path else { return Ok(()) };
        let tail = Tail::read(&sink.file)?;
        let whole = tail.head.map_or_else(|| resume::head_elsewhere(path), Ok)?;
        self.head = whole;
        tail.end_line(&sink.file)?;
        self.size = sink.file.metadata()?.len();
        if let Some((lines, hash)) = tail.torn {
            tracing::warn!("the audit log {} ends in a torn line, which is kept", path.display());
            self.head.hash = hash;
            self.link(&fields::encoded("torn", &Torn { lines, after: whole.hash }));
        }
        if tail.head.is_none() && whole.seq > 0 {
            self.link(&rotate(whole.seq + 1));
        }
        self.flush()
    }

    fn check_ready(&mut self, body: &[u8]) -> io::Result<()> {
        if body.len() + ENVELOPE > MAX_LINE {
            return Err(io::Error::other("the record is too long"));
        }
        if self.write_fault.is_some() || self.unrecorded.is_some() {
            self.flush()?;
        }
        self.fault().map_or(Ok(()), Err)
    }

    fn count_lost(&mut self, error: io::Error) -> io::Error {
        *self.unrecorded.get_or_insert(0) += 1;
        error
    }

    fn link(&mut self, body: &[u8]) {
        let start = self.backlog.len();
        let seq = self.head.seq.saturating_add(1);
        let line = &mut self.backlog;
        line.extend_from_slice(br#"{"v":"#);
        line.extend_from_slice(itoa::Buffer::new().format(VERSION).as_bytes());
        line.extend_from_slice(br#","seq":"#);
        line.extend_from_slice(itoa::Buffer::new().format(seq).as_bytes());
        line.extend_from_slice(br#","time":""#);
        MICROSECONDS.print_timestamp(&Timestamp::now(), &mut *line).expect("memory takes all");
        line.push(b'"');
        line.extend_from_slice(body);
        if seq == 1 && self.sink.path.is_none() {
            line.extend_from_slice(br#","stream":true"#);
        }
        line.extend_from_slice(br#","prev":""#);
        line.extend_from_slice(&self.head.hash.hex());
        line.extend_from_slice(br#""}"#);
        self.head = Head { seq, hash: Sha256::of(&line[start..]) };
        line.push(b'\n');
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        if self.is_deleted {
            return Err(io::Error::other("it was deleted, and cannot be made again"));
        }
        if self.sent > 0 {
            // The room may have come from emptying this very file, and with it half a line.
            self.was_truncated()?;
        }
        let began = self.sink.path.is_none().then(Instant::now);
        while self.sent < self.backlog.len() {
            let patience = match began {
                Some(began) if self.write_fault.is_none() => {
                    PATIENCE.saturating_sub(began.elapsed())
                }
                _ => Duration::ZERO,
            };
            match self.sink.write(&self.backlog[self.sent..], patience) {
                Ok(0) => return Err(self.keep_unfinished(ErrorKind::WriteZero.into())),
                Ok(written) => {
                    self.sent += written;
                    self.size += written as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.keep_unfinished(error)),
            }
        }
        self.flushed = self.head.seq;
        self.backlog.clear();
        self.backlog.shrink_to(2 * BATCH);
        self.sent = 0;
        Ok(())
    }

    /// Drops the lines that were written in full.
    fn keep_unfinished(&mut self, error: io::Error) -> io::Error {
        let done = memchr::memrchr(b'\n', &self.backlog[..self.sent]).map_or(0, |at| at + 1);
        self.backlog.drain(..done);
        self.sent -= done;
        error
    }
}

fn rotate(first_seq: u64) -> Vec<u8> {
    fields::encoded("rotate", &Rotate { version: Some(RELEASE.into()), first_seq })
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
