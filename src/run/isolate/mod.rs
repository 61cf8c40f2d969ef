//! `run --isolate`: a command in user, network and mount namespaces whose only way out is the gate.
//!
//! A process with threads cannot enter a user namespace, so a helper does: this program, run again.
//! The helper binds the listeners of the [`network`] inside and hands them to the gate, which stays
//! in the machine's network. Once the gate serves them, the helper hides the gate's files and
//! replaces itself with the command.

pub mod dns;
pub mod helper;
mod network;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::{io, thread};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use self::network::{Names, Network};
use super::entrances::Port;
use super::variables::Variables;
use crate::policy::pattern::OriginPattern;
use crate::proxy::Entrance;
use crate::sys::channel::Channel;
use crate::sys::process::EXECUTABLE;

const HELPER_LOST: &str =
    "--isolate lost its helper process, which was killed or has crashed; try again";

/// Namespaces that wait for their command. If the sandbox is dropped first, the command never runs.
pub struct Sandbox {
    helper: Child,
    channel: Channel,
    proxy: SocketAddr,
    dns: UdpSocket,
    names: Names,
}

/// The gate's own files, which an isolated command can neither read nor write. A path that does
/// not exist is skipped.
#[derive(Default, Serialize, Deserialize)]
pub struct HiddenFiles {
    /// Directories appear empty, and files cannot be opened. Paths need not be UTF-8.
    hidden: Vec<OsString>,
    /// What stays visible inside the hidden directories.
    kept: Vec<OsString>,
}

/// What the helper tells the gate.
#[derive(Serialize, Deserialize)]
enum HelperMessage {
    /// Carries the next socket: one for each of the network's ports, then the proxy's, then DNS's.
    Socket,
    Failed(String),
    CannotRun {
        errno: i32,
    },
}

impl Sandbox {
    /// Makes the namespaces, and gives their listeners. Call this on the main thread, whose end
    /// sends the command SIGTERM.
    pub fn prepare(
        command: &[OsString],
        web_ports: &BTreeSet<u16>,
        passthrough: &[OriginPattern],
    ) -> anyhow::Result<(Self, Vec<Port>)> {
        let Network { names, ports } = Network::new(web_ports, passthrough)?;
        let (channel, far_end) = Channel::pair()?;
        let helper =
            Command::new(EXECUTABLE).arg0(helper::NAME).args(command).stdin(far_end).spawn();
        let helper = helper
            .context(format!("--isolate cannot run {EXECUTABLE}; it needs /proc to be mounted"))?;
        channel.send(&Vec::from_iter(ports.keys()), None)?;

        let port = |entrance| Ok(Port::Isolated(next_socket(&channel)?.into(), entrance));
        let mut ports = ports.into_values().map(port).collect::<anyhow::Result<Vec<_>>>()?;
        let socket = TcpListener::from(next_socket(&channel)?);
        let proxy = socket.local_addr()?;
        ports.push(Port::Isolated(socket, Entrance::Proxy));
        let dns = next_socket(&channel)?.into();
        Ok((Self { helper, channel, proxy, dns, names }, ports))
    }

    /// The proxy's address inside.
    pub fn proxy(&self) -> SocketAddr {
        self.proxy
    }

    /// Runs the command with this process's standard streams and environment, but for `variables`.
    /// The child is the command itself. The inner error is the one that [`Command::spawn`] would
    /// give for a command that cannot be run.
    pub fn start(
        self,
        variables: &Variables,
        hidden: &HiddenFiles,
    ) -> anyhow::Result<io::Result<Child>> {
        let Self { mut helper, channel, dns, names, .. } = self;
        thread::Builder::new().name("dns".into()).spawn(move || dns::serve(&dns, names))?;
        channel.send(&(variables, hidden), Some(io::stdin().as_fd()))?;

        // The far end closes as the command takes the helper's place.
        let Some((message, _)) = channel.receive()? else { return Ok(Ok(helper)) };
        helper.wait()?;
        match message {
            HelperMessage::CannotRun { errno } => Ok(Err(io::Error::from_raw_os_error(errno))),
            HelperMessage::Failed(why) => bail!(why),
            HelperMessage::Socket => bail!(HELPER_LOST),
        }
    }
}

impl HiddenFiles {
    pub fn hide(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.hidden.extend(paths.into_iter().map(PathBuf::into_os_string));
    }

    pub fn keep(&mut self, path: PathBuf) {
        self.kept.push(path.into());
    }
}

fn next_socket(channel: &Channel) -> anyhow::Result<OwnedFd> {
    match channel.receive().context(HELPER_LOST)? {
        Some((HelperMessage::Socket, Some(socket))) => Ok(socket),
        Some((HelperMessage::Failed(why), _)) => bail!(why),
        _ => bail!(HELPER_LOST),
    }
}
