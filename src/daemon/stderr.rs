//! A running gate's stderr. A pipe or a terminal can stall, so a thread of its own writes to those,
//! from a bounded queue. Whatever does not fit in the queue is dropped, and counted in a warning.

use std::io::{self, Write};
use std::iter;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::stat::{SFlag, fstat};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::Level;

use super::logging;

const MAX_MESSAGES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Option<Sender<Queued>>> = Mutex::new(None);
static FREE_MESSAGES: Semaphore = Semaphore::const_new(MAX_MESSAGES);
static FREE_DEBUG_BYTES: Semaphore = Semaphore::const_new(4 << 20);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// A writer that never waits while a [`BackgroundStderr`] runs.
pub struct Stderr;

/// The writing thread. Dropping it waits only briefly, so a stalled reader cannot hold up an exit.
pub struct BackgroundStderr(Option<JoinHandle<()>>);

enum Queued {
    Bytes { bytes: Vec<u8>, _room: SemaphorePermit<'static> },
    Flush(Sender<()>),
}

impl BackgroundStderr {
    /// Starts the thread, with the caller's signal mask, unless stderr is a regular file.
    pub fn start() -> io::Result<Self> {
        let mode = SFlag::from_bits_truncate(fstat(io::stderr())?.st_mode);
        if mode & SFlag::S_IFMT == SFlag::S_IFREG {
            return Ok(Self(None));
        }
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name("stderr".into()).spawn(|| deliver(receiver))?;
        *QUEUE.lock() = Some(sender);
        Ok(Self(Some(thread)))
    }

    /// Waits for all that is queued, however long that takes. Later writes are direct.
    pub fn finish(mut self) {
        QUEUE.lock().take();
        self.0.take().map(JoinHandle::join);
    }
}

impl Drop for BackgroundStderr {
    fn drop(&mut self) {
        let _ = Stderr.flush();
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        enqueue(bytes, &FREE_MESSAGES, 1).map(|()| bytes.len())
    }

    /// Blocks until all that is queued is written, or for [`FLUSH_TIMEOUT`].
    fn flush(&mut self) -> io::Result<()> {
        let Some(queue) = QUEUE.lock().clone() else { return Ok(()) };
        let (sender, flushed) = mpsc::channel();
        let _ = queue.send(Queued::Flush(sender));
        flushed.recv_timeout(FLUSH_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

/// Writes like [`Stderr`], but to a separate share of the queue, so that a flood of debug lines
/// crowds out neither warnings nor the codes that restore the terminal after the status line.
pub(super) fn write_debug(line: &[u8]) -> io::Result<()> {
    enqueue(line, &FREE_DEBUG_BYTES, line.len().try_into().unwrap_or(u32::MAX))
}

fn enqueue(bytes: &[u8], free: &'static Semaphore, cost: u32) -> io::Result<()> {
    let Some(queue) = QUEUE.lock().clone() else { return io::stderr().write_all(bytes) };
    if let Ok(_room) = free.try_acquire_many(cost) {
        let _ = queue.send(Queued::Bytes { bytes: bytes.into(), _room });
    } else {
        DROPPED.fetch_add(1, Relaxed);
    }
    Ok(())
}

fn deliver(queue: Receiver<Queued>) {
    while let Ok(first) = queue.recv() {
        // A reader that is always behind gets one warning for each batch, not for each line.
        for queued in iter::once(first).chain(queue.try_iter()).take(MAX_MESSAGES) {
            match queued {
                Queued::Bytes { bytes, .. } => drop(io::stderr().write_all(&bytes)),
                Queued::Flush(flushed) => {
                    report_dropped();
                    let _ = flushed.send(());
                }
            }
        }
        report_dropped();
    }
}

/// Writes the warning directly, since a filter could hide it and a full queue would drop it.
fn report_dropped() {
    if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
        let message = format!("{dropped} messages were dropped, since stderr was not being read");
        let _ = io::stderr().write_all(logging::line(Level::WARN, &message).as_bytes());
    }
}
