//! The state under the log's lock: the backlog, and whether the log can be written.
//!
//! Nothing here waits for a pipe. A file is written in place, by [`Appender::flush`]. A pipe is
//! written by its flusher thread, between [`Appender::lend`] and [`Appender::on_pipe_write`].

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::Serialize;
use tokio::sync::oneshot;

use super::backlog::{Backlog, ENVELOPE_SIZE};
use super::encode::encoded;
use super::resume::{self, Tail};
use super::sink::Sink;
use crate::audit::files;
use crate::audit::id::Id;
use crate::audit::link::{Head, MAX_LINE, RELEASE};
use crate::audit::record::{Resume, Rotate, Torn};

/// A backlog of this size is written to a file without waiting for the next decision.
const BATCH_SIZE: usize = 64 << 10;
/// While the log cannot be written, records beyond this are counted and dropped.
const MAX_BACKLOG: usize = 8 << 20;

pub struct Appender {
    sink: Arc<Sink>,
    backlog: Backlog,
    /// The size that the file has unless someone truncated it.
    size: u64,
    /// Set from a failed write until the whole backlog is written.
    write_error: Option<io::Error>,
    sync_error: Option<io::Error>,
    /// The file has no name any more, and no other could be opened.
    pub is_deleted: bool,
    /// Records lost since the last `resume` record, if one is due.
    unrecorded: Option<u64>,
    /// Requests whose allow stays in the backlog after a failed write, and whose refusal is to come.
    already_decided: Vec<Id>,
    /// Tasks that wait for a line to reach a pipe, in order of its `seq`.
    waiters: VecDeque<(u64, oneshot::Sender<()>)>,
}

/// What became of a line that had to be written.
pub enum Commit {
    Written,
    /// The write failed, and the line will never appear.
    Withdrawn(io::Error),
    /// The write failed, but the line cannot be withdrawn: it appears when the log recovers.
    Deferred(io::Error),
}

impl Appender {
    pub fn new(sink: Sink) -> io::Result<Self> {
        let mut appender = Self {
            sink: Arc::new(sink),
            backlog: Backlog::for_stream(),
            size: 0,
            write_error: None,
            sync_error: None,
            is_deleted: false,
            unrecorded: None,
            already_decided: Vec::new(),
            waiters: VecDeque::new(),
        };
        appender.continue_chain()?;
        Ok(appender)
    }

    /// Links a line that must be written, and returns its `seq` for [`Self::commit`].
    pub fn stage(&mut self, body: &[u8]) -> io::Result<u64> {
        if body.len() + ENVELOPE_SIZE > MAX_LINE {
            return Err(io::Error::other("the record is too long"));
        }
        if self.write_error.is_some() || self.unrecorded.is_some() {
            self.flush();
        }
        if self.backlog.unsent().len() > MAX_BACKLOG && self.sink.may_block {
            self.fail(too_slow());
        }
        self.error().map_or_else(|| Ok(self.backlog.push(body)), Err)
    }

    /// Settles a staged line. It is written to a file now, unless another commit has done so. For
    /// a pipe, the caller has waited as long as it will.
    pub fn commit(&mut self, seq: u64) -> Commit {
        if !self.is_written(seq) {
            self.flush();
        }
        if self.is_written(seq) {
            return Commit::Written;
        }
        let error = self.write_error.as_ref().map_or_else(too_slow, copy);
        self.fail(copy(&error));
        if !self.backlog.withdraw(seq) {
            return Commit::Deferred(error);
        }
        // The `resume` record is then what the log is tried again with.
        self.unrecorded.get_or_insert(0);
        Commit::Withdrawn(error)
    }

    /// Links a line that can wait for the next write, and returns its `seq` unless it was dropped.
    pub fn queue(&mut self, body: &[u8]) -> Option<u64> {
        if self.backlog.unsent().len() + body.len() > MAX_BACKLOG {
            self.count_lost();
            return None;
        }
        let seq = self.backlog.push(body);
        if self.backlog.unsent().len() >= BATCH_SIZE && self.write_error.is_none() {
            self.flush();
        }
        Some(seq)
    }

    /// Links a line that corrects a staged one. It is never dropped, or the log would lie.
    pub fn correct(&mut self, body: &[u8]) {
        self.backlog.push(body);
    }

    pub fn count_lost(&mut self) {
        *self.unrecorded.get_or_insert(0) += 1;
    }

    pub fn mark_decided(&mut self, id: Id) {
        self.already_decided.push(id);
    }

    /// Whether the request's one decision is already in the log or its backlog.
    pub fn take_decided(&mut self, id: Id) -> bool {
        let index = self.already_decided.iter().position(|&other| other == id);
        index.map(|index| self.already_decided.swap_remove(index)).is_some()
    }

    /// Writes the backlog to a file. A failure is kept for [`Self::error`], and so are the lines.
    pub fn flush(&mut self) {
        if self.sink.may_block {
            return;
        }
        let mut written = self.write_file();
        if written.is_ok() && self.sync_error.is_none() && self.push_resume() {
            written = self.write_file();
        }
        self.write_error = written.err();
    }

    /// Whether there is anything to write to a pipe, which includes a `resume` record that is due.
    pub fn has_work(&mut self) -> bool {
        !self.backlog.is_empty() || self.push_resume()
    }

    /// Copies the next bytes for a pipe into `chunk`.
    pub fn lend(&mut self, limit: usize, chunk: &mut Vec<u8>) {
        self.backlog.lend(limit, chunk);
    }

    pub fn on_pipe_write(&mut self, written: io::Result<usize>) {
        self.backlog.advance(*written.as_ref().unwrap_or(&0));
        let last = self.written_head().seq;
        while self.waiters.pop_front_if(|(seq, _)| *seq <= last).is_some() {}
        match written {
            Ok(1..) if self.backlog.is_empty() => {
                self.write_error = None;
                self.push_resume();
            }
            Ok(_) => {}
            Err(error) => self.fail(error),
        }
    }

    /// A channel that closes when line `seq`, the last one staged, is written or the pipe fails.
    pub fn subscribe(&mut self, seq: u64) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.waiters.push_back((seq, sender));
        receiver
    }

    /// Whether line `seq` is still on its way to a pipe that works.
    pub fn is_pending(&self, seq: u64) -> bool {
        self.sink.may_block && !self.is_written(seq) && self.write_error.is_none()
    }

    pub fn is_written(&self, seq: u64) -> bool {
        // Past the highest number, lines can only be told apart by the backlog.
        self.written_head().seq >= seq && (seq < u64::MAX || self.backlog.is_empty())
    }

    /// Continues in a new file, and returns the head of the old one. The new file may have lines,
    /// as when an editor saved the log; the chain then shows whether they are the old ones.
    pub fn switch_to(&mut self, sink: Sink) -> io::Result<Head> {
        let size = sink.file.metadata()?.len();
        // What the old file does not take goes into the new one.
        self.flush();
        let head = self.written_head();
        let was_deleted = self.sink.file.metadata().is_ok_and(|old| old.nlink() == 0);
        (self.sink, self.size, self.is_deleted) = (Arc::new(sink), size, false);
        self.backlog.rewind();
        if size == 0 {
            self.push_rotate(head.seq + 1, was_deleted && self.has_no_copy());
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
        self.size = size;
        self.backlog.rewind();
        let first_seq = first_seq.unwrap_or_else(|| self.written_head().seq + 1);
        self.push_rotate(first_seq, self.has_no_copy());
        Ok(true)
    }

    /// While syncing fails, what is written may be lost, so decisions are refused.
    pub fn on_sync(&mut self, synced: io::Result<()>) {
        self.sync_error = synced.err();
    }

    /// Why the log cannot be written, if it cannot.
    pub fn error(&self) -> Option<io::Error> {
        self.write_error.as_ref().or(self.sync_error.as_ref()).map(copy)
    }

    /// The last line that the kernel has in full.
    pub fn written_head(&self) -> Head {
        self.backlog.written_head()
    }

    pub fn sink(&self) -> Arc<Sink> {
        Arc::clone(&self.sink)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn continue_chain(&mut self) -> io::Result<()> {
        let sink = self.sink();
        let Some(path) = &sink.path else { return Ok(()) };
        let tail = Tail::read(&sink.file)?;
        let whole = tail.head.map_or_else(|| resume::head_elsewhere(path), Ok)?;
        tail.end_line(&sink.file)?;
        self.size = sink.file.metadata()?.len();
        self.backlog = Backlog::after(tail.torn.map_or(whole, |(_, hash)| Head { hash, ..whole }));
        if let Some((lines, _)) = tail.torn {
            tracing::warn!("the audit log {} ends in a torn line, which is kept", path.display());
            self.backlog.push(&encoded("torn", &Torn { lines, after: whole.hash }));
        }
        if tail.head.is_none() && whole.seq > 0 {
            self.push_rotate(whole.seq + 1, self.has_no_copy());
        }
        self.write_file()
    }

    fn write_file(&mut self) -> io::Result<()> {
        if self.is_deleted {
            return Err(io::Error::other("it was deleted, and cannot be created again"));
        }
        if self.backlog.has_partial_line() {
            // The room may have come from emptying this very file, and with it half a line.
            self.was_truncated()?;
        }
        while !self.backlog.is_empty() {
            match (&self.sink.file).write(self.backlog.unsent()) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => {
                    self.backlog.advance(count);
                    self.size += count as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn fail(&mut self, error: io::Error) {
        self.write_error = Some(error);
        self.waiters.clear();
    }

    /// Links a `resume` record if one is due, and says whether it was.
    fn push_resume(&mut self) -> bool {
        let Some(unrecorded) = self.unrecorded.take() else { return false };
        self.backlog.push(&encoded("resume", &Resume { unrecorded }));
        true
    }

    /// Whether no rotated file lies beside the log. If one does, the chain itself shows any gap.
    fn has_no_copy(&self) -> bool {
        self.sink
            .path
            .as_ref()
            .is_some_and(|path| files::rotated(path).is_ok_and(|it| it.is_empty()))
    }

    fn push_rotate(&mut self, first_seq: u64, emptied: bool) {
        #[derive(Serialize)]
        struct Fields<'a> {
            #[serde(flatten)]
            rotate: Rotate<'a>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            emptied: bool,
        }
        let rotate = Rotate { version: Some(RELEASE.into()), first_seq };
        self.backlog.push(&encoded("rotate", &Fields { rotate, emptied }));
    }
}

pub fn too_slow() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "its reader is too slow")
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
