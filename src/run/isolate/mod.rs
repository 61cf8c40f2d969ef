//! `run --isolate`: a command in user, network and mount namespaces whose only way out is the gate.
//!
//! A process with threads cannot enter a user namespace, so a helper does: this program, run again.
//! The helper binds listeners inside and hands them to the gate, which stays in the machine's
//! network. Once the gate serves them, the helper replaces itself with the command.

mod dns;
pub mod helper;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{io, thread};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::variables::Variables;
use crate::daemon::Listener;
use crate::gate::ListenerKind;
use crate::policy::address::ISOLATED_SITES;
use crate::sys::channel::Channel;
use crate::sys::process::EXECUTABLE;

/// Where the command finds the proxy and the name server.
const GATE_ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Where the gate takes the command's direct connections.
const WEB_ADDRESSES: [Ipv4Addr; 2] = [GATE_ADDRESS, ISOLATED_SITES];
const WEB_PORTS: [u16; 2] = [80, 443];

/// Namespaces that wait for their command. If the sandbox is dropped first, the command never runs.
pub struct Sandbox {
    helper: Child,
    channel: Channel,
    dns: UdpSocket,
}

/// What the helper tells the gate.
#[derive(Serialize, Deserialize)]
enum HelperMessage {
    /// Carries the next socket: one for each port on each address, then the proxy's, then DNS's.
    Socket,
    Failed(String),
    CannotRun {
        errno: i32,
    },
}

impl Sandbox {
    /// Makes the namespaces, and gives their listeners: first the proxy's, then those on ports 80,
    /// 443 and `extra_ports`. Call this on the main thread, whose end sends the command SIGTERM.
    pub fn prepare(
        command: &[OsString],
        extra_ports: &[u16],
    ) -> anyhow::Result<(Self, Vec<Listener>)> {
        ensure!(!extra_ports.contains(&0), "no site is on port 0; give --port from 1 to 65535");
        let ports: BTreeSet<u16> = WEB_PORTS.iter().chain(extra_ports).copied().collect();

        let (channel, far_end) = Channel::pair()?;
        let helper =
            Command::new(EXECUTABLE).arg0(helper::NAME).args(command).stdin(far_end).spawn();
        let helper = helper
            .context(format!("--isolate cannot run {EXECUTABLE}; it needs /proc to be mounted"))?;
        channel.send(&ports, None)?;

        let next = |kind| anyhow::Ok(Listener::isolated(next_socket(&channel)?.into(), kind)?);
        let web = (0..ports.len() * WEB_ADDRESSES.len()).map(|_| next(ListenerKind::Transparent));
        let mut listeners = web.collect::<anyhow::Result<Vec<_>>>()?;
        listeners.insert(0, next(ListenerKind::Proxy)?);
        let dns = next_socket(&channel)?.into();
        Ok((Self { helper, channel, dns }, listeners))
    }

    /// Runs the command with this process's standard streams and environment, but for `variables`.
    /// The child is the command itself, and a command that cannot be run gives the error that
    /// [`Command::spawn`] would.
    pub fn start(self, variables: &Variables) -> io::Result<Child> {
        let Self { mut helper, channel, dns } = self;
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
