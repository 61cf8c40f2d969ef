//! A running gate's stderr. A pipe or a terminal can stall, so a thread of its own writes to those.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::stat::{SFlag, fstat};
use parking_lot::Mutex;

const MAX_QUEUED: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Option<SyncSender<Queued>>> = Mutex::new(None);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// While a [`BackgroundStderr`] runs, writes never wait, and are dropped if too many are queued.
pub struct Stderr;

/// Dropping it flushes, so a reader that has stalled does not hold up an exit for long.
pub struct BackgroundStderr(Option<JoinHandle<()>>);

enum Queued {
    Bytes(Vec<u8>),
    Flush(SyncSender<()>),
}

impl BackgroundStderr {
    /// The thread inherits the caller's signal mask.
    pub fn start() -> io::Result<Self> {
        if SFlag::from_bits_truncate(fstat(io::stderr())?.st_mode) & SFlag::S_IFMT == SFlag::S_IFREG
        {
            return Ok(Self(None));
        }
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
        let thread = thread::Builder::new().name("stderr".into());
        let thread = thread.spawn(|| receiver.into_iter().for_each(deliver))?;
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
        let Some(queue) = QUEUE.lock().clone() else { return io::stderr().write(bytes) };
        if queue.try_send(Queued::Bytes(bytes.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(bytes.len())
    }

    /// Blocks until all that is queued is written, or for [`FLUSH_TIMEOUT`].
    fn flush(&mut self) -> io::Result<()> {
        let Some(queue) = QUEUE.lock().clone() else { return Ok(()) };
        let (sender, flushed) = mpsc::sync_channel(1);
        let _ = queue.try_send(Queued::Flush(sender));
        flushed.recv_timeout(FLUSH_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

fn deliver(queued: Queued) {
    let _ = match queued {
        Queued::Bytes(bytes) => io::stderr().write_all(&bytes).ok(),
        Queued::Flush(flushed) => flushed.send(()).ok(),
    };
    if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
        tracing::warn!("{dropped} messages were dropped, since stderr was not being read");
    }
}
