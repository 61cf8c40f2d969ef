//! The writer thread, which owns the sink. It writes the backlog when it is woken and at every
//! tick, and moves the chain to a new file when the old one is full or logrotate has taken it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, Thread};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::time::Instant;

use super::appender::Appender;
use super::backlog::{Backlog, encoded};
use super::sink::Sink;
use super::syncer::Syncer;
use super::tail::{self, Tail};
use crate::audit::files;
use crate::audit::link::{Head, RELEASE, boot_sha256};
use crate::audit::record::{Rotate, Torn};
use crate::config;

/// How often lines that nobody waits for are written, and a failing log is tried again.
const TICK: Duration = Duration::from_millis(20);
/// How often to check whether logrotate has moved or truncated the file.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How long to wait after a rotation has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct WriterHandle {
    /// Only the operator's commands send tasks, and each waits for its reply, so few can queue up.
    tasks: Sender<(Task, Reply)>,
    thread: Thread,
}

pub enum Task {
    Flush,
    Reopen,
    Close,
}

type Reply = SyncSender<io::Result<()>>;

struct Writer {
    sink: Sink,
    appender: Arc<Appender>,
    settings: Arc<ArcSwap<config::Audit>>,
    /// None for a stream.
    syncer: Option<Syncer>,
    /// The bytes being written, copied out of the backlog so that no lock is held meanwhile.
    chunk: Vec<u8>,
    /// The size that the file has unless someone truncated it.
    size: u64,
    /// The file has no name any more, and no other could be opened.
    is_deleted: bool,
    next_watch: Instant,
    no_rotation_before: Instant,
}

impl WriterHandle {
    /// Continues the chain that `sink` holds, and starts the thread.
    pub fn spawn(
        sink: Sink,
        appender: Arc<Appender>,
        settings: Arc<ArcSwap<config::Audit>>,
    ) -> io::Result<Self> {
        let mut writer = Writer {
            sink,
            appender,
            settings,
            syncer: None,
            chunk: Vec::new(),
            size: 0,
            is_deleted: false,
            next_watch: Instant::now(),
            no_rotation_before: Instant::now(),
        };
        writer.continue_chain()?;
        let (tasks, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("audit".into()).spawn(move || writer.run(&inbox));
        Ok(Self { tasks, thread: thread?.thread().clone() })
    }

    /// Has the backlog written now, and not at the next tick.
    pub fn wake(&self) {
        self.thread.unpark();
    }

    /// Blocks until the task is done. Gives None if the task takes too long, or the log is closed.
    pub fn ask(&self, task: Task, timeout: Duration) -> Option<io::Result<()>> {
        let (reply, result) = mpsc::sync_channel(1);
        self.tasks.send((task, reply)).ok()?;
        self.wake();
        result.recv_timeout(timeout).ok()
    }
}

impl Writer {
    fn run(mut self, inbox: &Receiver<(Task, Reply)>) {
        loop {
            // The tasks are taken first, so that the flush covers the lines of whoever sent them.
            let tasks = Vec::from_iter(inbox.try_iter());
            self.flush();
            for (task, reply) in tasks {
                let result = match task {
                    Task::Flush => Ok(()),
                    Task::Reopen => self.follow_logrotate(),
                    // The reply's channel closes after the file does, which unlocks the log.
                    Task::Close => return self.close(),
                };
                let _ = reply.send(result);
            }
            self.rotate_if_due();
            thread::park_timeout(TICK);
        }
    }

    fn close(mut self) {
        if let Err(error) = self.follow_logrotate() {
            self.warn("reopen", &error);
        }
        if let Some(syncer) = self.syncer {
            syncer.finish();
        }
    }

    fn continue_chain(&mut self) -> io::Result<()> {
        let Some(path) = self.sink.path().map(Path::to_owned) else {
            *self.appender.backlog() = Backlog::for_stream();
            return Ok(());
        };
        let tail = Tail::read(self.sink.file())?;
        let whole = tail::head_to_continue(&path, tail.head)?;
        tail.end_line(self.sink.file())?;
        self.size = self.sink.file().metadata()?.len();
        let last_line = tail.torn.map_or(whole, |(_, hash)| Head { hash, ..whole });
        *self.appender.backlog() = Backlog::after(last_line);
        if let Some((lines, _)) = tail.torn {
            tracing::warn!(
                "the audit log {} ends in an unfinished line, as after a crash; the line is kept, and \
                 the log goes on after it",
                path.display()
            );
            self.appender.backlog().push(&encoded("torn", &Torn { lines, after: whole.hash }));
        }
        if tail.head.is_none() && whole.seq > 0 {
            self.push_rotate(Rotate { emptied: has_no_copy(&path), ..rotate_at(whole.seq + 1) });
        }
        self.write_backlog()?;
        let (appender, settings) = (self.appender.clone(), self.settings.clone());
        self.syncer = Some(Syncer::spawn(self.sink.file().clone(), path, appender, settings)?);
        Ok(())
    }

    /// Writes the backlog, then a `resume` record if one is due, and tells the waiting requests.
    fn flush(&mut self) {
        let mut written = self.write_backlog();
        if written.is_ok() && self.appender.push_resume() {
            written = self.write_backlog();
        }
        self.appender.on_flush(written);
    }

    /// Writes as much as the backlog holds now. Lines that are added meanwhile may be left, so
    /// that steady traffic cannot keep a flush from ending.
    fn write_backlog(&mut self) -> io::Result<()> {
        if self.is_deleted {
            return Err(io::Error::other("it was deleted, and cannot be created again"));
        }
        if self.appender.backlog().has_partial_line() {
            // The room may have come from emptying this very file, and with it half a line.
            self.follow_truncation()?;
        }
        let mut left = self.appender.backlog().unsent().len();
        while left > 0 {
            let room = self.sink.wait_for_room()?;
            self.appender.backlog().lend(room, &mut self.chunk);
            if self.chunk.is_empty() {
                // The line was withdrawn meanwhile.
                break;
            }
            let written = self.sink.write(&self.chunk);
            let count = *written.as_ref().unwrap_or(&0);
            self.appender.backlog().advance(count);
            self.size += count as u64;
            left = left.saturating_sub(count);
            match written {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn rotate_if_due(&mut self) {
        let now = Instant::now();
        let is_due = self.is_full() || now >= self.next_watch;
        if !is_due || now < self.no_rotation_before {
            return;
        }
        self.next_watch = now + WATCH_INTERVAL;
        if let Err(error) = self.follow_logrotate().and_then(|()| self.rotate_if_full()) {
            self.warn("rotate", &error);
            self.no_rotation_before = now + RETRY_INTERVAL;
        }
    }

    fn is_full(&self) -> bool {
        self.size >= self.settings.load().rotate_size
    }

    fn rotate_if_full(&mut self) -> io::Result<()> {
        let Some(path) = self.sink.path().filter(|_| self.is_full()) else { return Ok(()) };
        let seq = self.appender.written_head().seq;
        fs::rename(path, files::rotated_name(path, Timestamp::now(), seq))?;
        self.reopen()
    }

    fn follow_logrotate(&mut self) -> io::Result<()> {
        if self.sink.was_moved()? {
            return self.reopen();
        }
        if self.follow_truncation()? {
            self.flush();
            tracing::info!(head = %self.appender.written_head(), "audit log truncated");
        }
        Ok(())
    }

    /// Continues in the file that the path now names. That file may have lines, as when an editor
    /// saved the log; the chain then shows whether they are the old ones.
    fn reopen(&mut self) -> io::Result<()> {
        let Some(path) = self.sink.path().map(Path::to_owned) else { return Ok(()) };
        let was_deleted = self.sink.file().metadata().is_ok_and(|old| old.nlink() == 0);
        let opened = Sink::open_file(&path).and_then(|new| {
            Tail::read(new.file())?.end_line(new.file())?;
            Ok(new)
        });
        // Lines that go to a renamed file are safe there, but those to a deleted one are lost.
        let new = opened.inspect_err(|_| self.is_deleted |= was_deleted)?;
        let size = new.file().metadata()?.len();
        // What the old file does not take goes into the new one, so an error here costs nothing.
        if !was_deleted {
            let _ = self.write_backlog();
        }
        let head = self.appender.written_head();
        self.sink = new;
        self.size = size;
        self.is_deleted = false;
        self.appender.backlog().rewind();
        if size == 0 {
            let emptied = was_deleted && has_no_copy(&path);
            self.push_rotate(Rotate { emptied, ..rotate_at(head.seq + 1) });
        }
        self.flush();
        tracing::info!(%head, "audit log rotated");
        if let Some(syncer) = &self.syncer {
            syncer.switch_to(self.sink.file().clone());
        }
        Ok(())
    }

    /// Notices a truncation, as by logrotate's `copytruncate`, and says whether there was one.
    fn follow_truncation(&mut self) -> io::Result<bool> {
        let Some(path) = self.sink.path() else { return Ok(false) };
        let size = self.sink.file().metadata()?.len();
        if size >= self.size {
            return Ok(false);
        }
        let first_seq = if size == 0 { None } else { files::first_seq(path)? };
        let first_seq = first_seq.unwrap_or_else(|| self.appender.written_head().seq + 1);
        self.size = size;
        self.appender.backlog().rewind();
        self.push_rotate(Rotate { emptied: has_no_copy(path), ..rotate_at(first_seq) });
        Ok(true)
    }

    fn push_rotate(&self, rotate: Rotate) {
        self.appender.backlog().push(&encoded("rotate", &rotate));
    }

    fn warn(&self, verb: &str, error: &io::Error) {
        tracing::warn!("cannot {verb} the audit log {}: {error}", self.appender.path().display());
    }
}

fn rotate_at(first_seq: u64) -> Rotate<'static> {
    Rotate { version: Some(RELEASE.into()), boot_sha256: boot_sha256(), first_seq, emptied: false }
}

/// Whether no rotated file lies beside the log. If one does, the chain itself shows any gap.
fn has_no_copy(path: &Path) -> bool {
    files::rotated(path).is_ok_and(|rotated| rotated.is_empty())
}
