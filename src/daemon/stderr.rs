//! A running gate's stderr. A pipe or a terminal can stall, so a thread of its own writes to those.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use nix::sys::stat::{SFlag, fstat};

const MAX_QUEUED: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Output>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Once [`BackgroundStderr`] has started, writes never wait, and are dropped if too many are queued.
pub struct Stderr;

/// Flushes when it is dropped.
pub struct BackgroundStderr(());

enum Output {
    Bytes(Vec<u8>),
    Flush(SyncSender<()>),
}

impl BackgroundStderr {
    /// The thread inherits the caller's signal mask.
    pub fn start() -> io::Result<Self> {
        let file_type = SFlag::from_bits_truncate(fstat(io::stderr())?.st_mode) & SFlag::S_IFMT;
        if file_type != SFlag::S_IFREG {
            let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
            thread::Builder::new()
                .name("stderr".into())
                .spawn(|| receiver.into_iter().for_each(deliver))?;
            let _ = QUEUE.set(sender);
        }
        Ok(Self(()))
    }
}

impl Drop for BackgroundStderr {
    fn drop(&mut self) {
        let _ = Stderr.flush();
    }
}

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(bytes) };
        if queue.try_send(Output::Bytes(bytes.into())).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(bytes.len())
    }

    /// Blocks until all that is queued is written, or for [`FLUSH_TIMEOUT`].
    fn flush(&mut self) -> io::Result<()> {
        let Some(queue) = QUEUE.get() else { return Ok(()) };
        let (sender, flushed) = mpsc::sync_channel(1);
        let _ = queue.try_send(Output::Flush(sender));
        flushed.recv_timeout(FLUSH_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

fn deliver(message: Output) {
    let _ = match message {
        Output::Bytes(bytes) => io::stderr().write_all(&bytes).ok(),
        Output::Flush(flushed) => flushed.send(()).ok(),
    };
    if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
        tracing::warn!("{dropped} messages were dropped, since stderr was not being read");
    }
}
