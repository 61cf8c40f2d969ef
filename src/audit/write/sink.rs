//! Where the bytes go: a file that the gate manages, or a stream that it only writes to.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::state;

/// How long a named pipe may lack a reader at start, as when both are started together.
const READER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Sink {
    pub file: File,
    /// The real path of a regular file. A stream has none: it is never read back or rotated.
    pub path: Option<PathBuf>,
    /// A write may wait for a reader. Stdout that is redirected to a file is a stream that does not.
    pub may_block: bool,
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
        Ok(Self { may_block: !file.metadata()?.is_file(), file, path: None })
    }

    /// Opens or creates a regular file, and locks out other writers.
    pub fn open_file(path: &Path) -> io::Result<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        let file = state::open(OpenOptions::new().read(true).append(true).mode(0o640), path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::new(ErrorKind::ResourceBusy, "another crawlgate is writing it")
            }
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { file, path: Some(path.canonicalize()?), may_block: false })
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

/// Makes a write beyond RLIMIT_FSIZE fail as on a full disk, where it would end the process.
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
