//! The directory of control sockets.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process;

use jiff::Timestamp;

use crate::state;
use crate::sys::process::descriptor_path;

const NAME: &str = "control";

/// Where several gates run, a command prefers the kind that sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GateKind {
    Serve,
    Run,
}

/// The directory is held open and reached through its descriptor, since a socket's path may have only
/// 107 bytes, and a state directory's path can be longer.
pub struct ControlDir(File);

/// A gate's socket file, which is removed when this value is dropped.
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
        // Gates start in turn, because a socket also looks dead between its bind and its listen.
        dir.0.lock()?;
        for (_, name) in dir.sockets()? {
            if dir.connect(&name).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused) {
                let _ = fs::remove_file(descriptor_path(&dir.0).join(name));
            }
        }
        let name =
            format!("{}-{}-{}", kind.as_str(), Timestamp::now().as_microsecond(), process::id());
        let listener = UnixListener::bind(descriptor_path(&dir.0).join(&name))?;
        dir.0.unlock()?;
        Ok((listener, BoundSocket { dir, name }))
    }

    /// The names of the sockets, the newest first.
    pub fn sockets(&self) -> io::Result<Vec<(GateKind, String)>> {
        let mut sockets = Vec::new();
        for entry in fs::read_dir(descriptor_path(&self.0))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let kinds = [GateKind::Serve, GateKind::Run];
            let kind = kinds.into_iter().find(|it| name.starts_with(it.as_str()));
            sockets.extend(kind.zip(Some(name)));
        }
        sockets.sort_by(|a, b| b.1.cmp(&a.1));
        Ok(sockets)
    }

    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(descriptor_path(&self.0).join(name))
    }
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        // If the socket stays behind, the next gate removes it.
        let _ = fs::remove_file(descriptor_path(&self.dir.0).join(&self.name));
    }
}
