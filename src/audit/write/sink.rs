//! Where the bytes go: a file that the gate manages, or a stream that it only writes to.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::state;

/// How long a named pipe may lack a reader at start, as when both are started together.
const READER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a pipe's reader may take nothing before the log counts as failing.
const STALL_MILLIS: u16 = 250;
/// How often a file that is locked is tried again, 10 ms apart.
const LOCK_RETRIES: u32 = 20;
const MAX_FILE_WRITE: usize = 256 << 10;

pub struct Sink {
    file: Arc<File>,
    path: Option<PathBuf>,
    kind: SinkKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SinkKind {
    /// A regular file, which includes stdout that is redirected to one.
    File,
    /// Anything whose writes may wait for a reader: a pipe, a socket or a device.
    Pipe,
}

impl Sink {
    pub fn open(path: &Path) -> io::Result<Self> {
        catch_sigxfsz()?;
        let file: File = if path == Path::new("-") || path == Path::new("/dev/stdout") {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        } else if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            open_stream(path)?
        } else {
            return Self::open_file(path);
        };
        Self::stream(file)
    }

    /// A sink that is never read back, synced or rotated.
    pub fn stream(file: File) -> io::Result<Self> {
        let kind = if file.metadata()?.is_file() { SinkKind::File } else { SinkKind::Pipe };
        Ok(Self { file: file.into(), path: None, kind })
    }

    /// Opens or creates a regular file, and locks out other writers.
    pub fn open_file(path: &Path) -> io::Result<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        let file = state::open(OpenOptions::new().read(true).append(true).mode(0o640), path)?;
        // A reader holds the lock for a moment, to find out whether a gate is running.
        let mut locked = file.try_lock();
        for _ in 0..LOCK_RETRIES {
            let Err(TryLockError::WouldBlock) = locked else { break };
            thread::sleep(Duration::from_millis(10));
            locked = file.try_lock();
        }
        locked.map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(ErrorKind::ResourceBusy, "another crawlgate is writing it")
            }
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { file: file.into(), path: Some(path.canonicalize()?), kind: SinkKind::File })
    }

    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// The real path of a file that the gate manages. A stream has none.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub fn kind(&self) -> SinkKind {
        self.kind
    }

    /// Gives the number of bytes that the next write should offer.
    ///
    /// Stdout is shared with other processes, so it cannot be made non-blocking. A pipe that polls
    /// as writable takes PIPE_BUF bytes without blocking, unless another writer is quicker.
    pub fn wait_for_room(&self) -> io::Result<usize> {
        if self.kind == SinkKind::File {
            return Ok(MAX_FILE_WRITE);
        }
        loop {
            match poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)], STALL_MILLIS) {
                Ok(0) => return Err(io::Error::new(ErrorKind::TimedOut, "its reader has stalled")),
                Ok(_) => return Ok(libc::PIPE_BUF),
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.file).write(bytes)
    }

    /// Whether the path now names another file, or none.
    pub fn was_moved(&self) -> io::Result<bool> {
        let Some(path) = &self.path else { return Ok(false) };
        let ours = self.file.metadata()?;
        match fs::metadata(path) {
            Ok(named) => Ok((named.dev(), named.ino()) != (ours.dev(), ours.ino())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// Makes a write beyond RLIMIT_FSIZE fail as on a full disk. By default it would end the process.
/// A handler, unlike an ignored signal, is not passed on to the crawler that `run` starts.
#[expect(unsafe_code, reason = "sigaction has no safe form")]
fn catch_sigxfsz() -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    // SAFETY: a handler that does nothing is async-signal-safe.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::Handler(nothing)) }.map(drop)
}

fn open_stream(path: &Path) -> io::Result<File> {
    const STEP: Duration = Duration::from_millis(20);
    let is_pipe = fs::metadata(path)?.file_type().is_fifo();
    for _ in 0..READER_TIMEOUT.as_millis() / STEP.as_millis() {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        match OpenOptions::new().append(true).custom_flags(flags).open(path) {
            Err(error) if is_pipe && error.raw_os_error() == Some(libc::ENXIO) => {
                thread::sleep(STEP);
            }
            opened => return opened,
        }
    }
    Err(io::Error::new(ErrorKind::BrokenPipe, "nothing reads the pipe"))
}
