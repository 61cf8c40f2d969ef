//! The flusher thread of a pipe, socket or device. It does all the waiting and writing, and both
//! outside the lock.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::thread;
use std::time::Duration;

use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::shared::{FlusherCommand, Shared};
use super::sink::Sink;

/// How often lines that nobody waits for are written, and a broken pipe is tried again.
const TICK: Duration = Duration::from_millis(20);
/// How long a reader may take nothing before the log counts as failing.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

pub struct PipeFlusher {
    shared: Arc<Shared>,
    sink: Arc<Sink>,
    chunk: Vec<u8>,
    was_failing: bool,
}

impl PipeFlusher {
    pub fn new(shared: Arc<Shared>) -> Self {
        let sink = shared.appender.lock().sink();
        Self { shared, sink, chunk: Vec::new(), was_failing: false }
    }

    /// Unpark the thread to have it write at once.
    pub fn run(mut self, commands: &Receiver<FlusherCommand>) {
        loop {
            let command = commands.try_recv();
            self.flush();
            match command {
                Ok(FlusherCommand::Close(done)) => return drop(done),
                Err(TryRecvError::Disconnected) => return,
                _ => thread::park_timeout(TICK),
            }
        }
    }

    /// Writes until the backlog is empty or a write fails.
    fn flush(&mut self) {
        let mut has_failed = false;
        while !has_failed && self.shared.appender.lock().has_work() {
            let written = match self.write_chunk() {
                Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
                written => written,
            };
            has_failed = written.is_err();
            self.shared.appender.lock().on_pipe_write(written);
            self.shared.pipe_progress.notify_all();
            self.shared.report_health(&mut self.was_failing);
        }
    }

    /// Stdout is shared with other processes, so it cannot be made non-blocking. A pipe that polls
    /// as writable takes PIPE_BUF bytes without blocking, unless another writer is quicker.
    fn write_chunk(&mut self) -> io::Result<usize> {
        wait_for_room(&self.sink.file)?;
        self.shared.appender.lock().lend(PIPE_BUF, &mut self.chunk);
        match (&self.sink.file).write(&self.chunk)? {
            0 if !self.chunk.is_empty() => Err(ErrorKind::WriteZero.into()),
            count => Ok(count),
        }
    }
}

fn wait_for_room(pipe: &File) -> io::Result<()> {
    let timeout = PollTimeout::try_from(STALL_TIMEOUT).unwrap_or(PollTimeout::ZERO);
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)], timeout)? {
        0 => Err(io::Error::new(ErrorKind::TimedOut, "its reader has stalled")),
        _ => Ok(()),
    }
}
