//! `run --isolate`: a command in user, network and mount namespaces whose only way out is the gate.
//!
//! A process with threads cannot enter a user namespace, so a helper does: this program, run again.
//! It hands the sockets that it binds there to the gate, which stays in the machine's network, and
//! then becomes the command.

mod channel;
mod dns;
pub mod helper;
mod loopback;
mod mounts;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{io, mem, thread};

use anyhow::{Context, bail, ensure};

use self::channel::{Channel, HelperMessage};
use self::loopback::WEB_ADDRESSES;
use super::variables::Variables;
use crate::gate::ListenerKind;

const WEB_PORTS: [u16; 2] = [80, 443];

/// Namespaces that wait for their command. If this is dropped first, the command never runs.
pub struct Sandbox {
    helper: Child,
    channel: Channel,
    proxy_address: SocketAddr,
    listeners: Vec<(TcpListener, ListenerKind)>,
    dns: UdpSocket,
}

impl Sandbox {
    /// Makes the namespaces, with listeners on ports 80, 443 and `extra_ports`. Call it on the
    /// main thread: the command is sent SIGTERM if the calling thread ends first.
    pub fn prepare(command: &[OsString], extra_ports: &[u16]) -> anyhow::Result<Self> {
        ensure!(!extra_ports.contains(&0), "no site is on port 0; give --port from 1 to 65535");
        let ports: BTreeSet<u16> = WEB_PORTS.iter().chain(extra_ports).copied().collect();

        let (channel, far_end) = Channel::pair()?;
        // This path leads to the running program even after an upgrade has replaced its file.
        let helper = (Command::new("/proc/self/exe").arg0(helper::NAME).args(command))
            .stdin(far_end)
            .spawn()
            .context("--isolate cannot run /proc/self/exe; it needs /proc to be mounted")?;
        channel.send(&ports, None)?;

        let mut listeners = Vec::new();
        for _ in 0..ports.len() * WEB_ADDRESSES.len() {
            listeners.push((next_socket(&channel)?.into(), ListenerKind::Transparent));
        }
        let proxy = TcpListener::from(next_socket(&channel)?);
        let proxy_address = proxy.local_addr()?;
        listeners.insert(0, (proxy, ListenerKind::Proxy));
        let dns = next_socket(&channel)?.into();
        Ok(Self { helper, channel, proxy_address, listeners, dns })
    }

    /// Where the command finds the proxy, if it looks for one.
    pub fn proxy_address(&self) -> SocketAddr {
        self.proxy_address
    }

    /// The sockets for the gate to serve, which are bound in the new network namespace.
    pub fn take_listeners(&mut self) -> Vec<(TcpListener, ListenerKind)> {
        mem::take(&mut self.listeners)
    }

    /// Runs the command with this process's standard streams and environment, but for `variables`.
    /// The child is the command itself, and a command that cannot be run gives the error that
    /// [`Command::spawn`] would.
    pub fn start(self, variables: &Variables) -> io::Result<Child> {
        let Self { mut helper, channel, dns, .. } = self;
        thread::Builder::new().name("dns".into()).spawn(move || dns::serve(&dns))?;
        channel.send(variables, Some(io::stdin().as_fd()))?;

        let error = match channel.receive()? {
            // The far end closes as the command takes the helper's place.
            None => return Ok(helper),
            Some((HelperMessage::CannotRun { errno }, _)) => io::Error::from_raw_os_error(errno),
            Some((HelperMessage::Failed(why), _)) => io::Error::other(why),
            Some((HelperMessage::Socket, _)) => io::ErrorKind::InvalidData.into(),
        };
        helper.wait()?;
        Err(error)
    }
}

fn next_socket(channel: &Channel) -> anyhow::Result<OwnedFd> {
    match channel.receive().context("--isolate lost its helper process")? {
        Some((HelperMessage::Socket, Some(socket))) => Ok(socket),
        Some((HelperMessage::Failed(why), _)) => bail!(why),
        _ => bail!("--isolate lost its helper process"),
    }
}
