//! The directory of control sockets.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process;

use jiff::Timestamp;

use crate::state;

const NAME: &str = "control";

/// Where several gates run, a command asks the first kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GateKind {
    Serve,
    Run,
}

/// It is held open, since the path of a socket may have only 107 bytes, and that of a state
/// directory can be longer.
pub struct ControlDir(File);

/// Removes its socket when it is dropped.
pub struct BoundSocket {
    dir: ControlDir,
    name: String,
}

impl GateKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Serve => "serve",
            Self::Run => "run",
        }
    }
}

impl ControlDir {
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        File::open(state_dir.join(NAME)).map(Self)
    }

    /// Makes this process's socket, and removes those that dead gates have left.
    pub fn bind(state_dir: &Path, kind: GateKind) -> io::Result<(UnixListener, BoundSocket)> {
        let dir = Self(state::private_dir(&state_dir.join(NAME))?);
        // Between its bind and its listen, the socket of a gate that is starting looks dead too.
        dir.0.lock()?;
        for (_, name) in dir.sockets()? {
            if dir.connect(&name).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused) {
                let _ = fs::remove_file(dir.path().join(name));
            }
        }
        let name =
            format!("{}-{}-{}", kind.as_str(), Timestamp::now().as_microsecond(), process::id());
        let listener = UnixListener::bind(dir.path().join(&name))?;
        dir.0.unlock()?;
        Ok((listener, BoundSocket { dir, name }))
    }

    /// The names of the sockets, the newest first.
    pub fn sockets(&self) -> io::Result<Vec<(GateKind, String)>> {
        let mut sockets = Vec::new();
        for entry in fs::read_dir(self.path())? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let kind = [GateKind::Serve, GateKind::Run]
                .into_iter()
                .find(|it| name.starts_with(it.as_str()));
            sockets.extend(kind.zip(Some(name)));
        }
        sockets.sort_by(|a, b| b.1.cmp(&a.1));
        Ok(sockets)
    }

    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(self.path().join(name))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        // The next gate removes one that stays.
        let _ = fs::remove_file(self.dir.path().join(&self.name));
    }
}
