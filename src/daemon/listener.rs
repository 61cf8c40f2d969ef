//! Listening sockets, bound here or handed over by the service manager.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, anyhow};
use listenfd::ListenFd;
use socket2::{Domain, Socket, Type};

use crate::config::Settings;
use crate::gate::ListenerKind;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 8192;
/// The `FileDescriptorName=` of crawlgate-confined.socket.
const CONFINED: &str = "confined";

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub kind: ListenerKind,
    /// It is in another network namespace, so its address says nothing about this one.
    pub isolated: bool,
}

impl Listener {
    pub fn new(socket: TcpListener, kind: ListenerKind) -> io::Result<Self> {
        Ok(Self { address: socket.local_addr()?, socket, kind, isolated: false })
    }

    /// The listeners of `serve`. Inherited sockets take the place of `listen`, and one whose address
    /// is in `transparent` serves as that. This edits the environment: call it before any thread
    /// starts.
    pub fn all(settings: &Settings) -> anyhow::Result<Vec<Self>> {
        let mut listeners = Vec::new();
        let mut inherited = ListenFd::from_env();
        let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
        for index in 0..inherited.len() {
            let socket = (inherited.take_tcp_listener(index))
                .context("an inherited socket is no TCP listener; use ListenStream= with a port")?;
            let Some(socket) = socket else { continue };
            let address = socket.local_addr()?;
            settings.check_listener(address)?;
            let transparent = settings.transparent.contains(&address);
            let kind = if transparent { ListenerKind::Transparent } else { ListenerKind::Proxy };
            let isolated =
                names.split(':').nth(index) == Some(CONFINED) && address.ip().is_loopback();
            listeners.push(Self { socket, address, kind, isolated });
        }
        if !listeners
            .iter()
            .any(|listener| listener.kind == ListenerKind::Proxy && !listener.isolated)
        {
            for &address in &settings.listen {
                listeners
                    .push(Self::new(bind(address, "listen (or --listen)")?, ListenerKind::Proxy)?);
            }
        }
        for &address in &settings.transparent {
            if !listeners
                .iter()
                .any(|it| (it.address, it.kind) == (address, ListenerKind::Transparent))
            {
                listeners
                    .push(Self::new(bind(address, "transparent")?, ListenerKind::Transparent)?);
            }
        }
        Ok(listeners)
    }
}

/// `setting` is where the address came from, for the error.
pub fn bind(address: SocketAddr, setting: &str) -> anyhow::Result<TcpListener> {
    let bound = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            // So that `0.0.0.0` and `[::]` can both be listed, on any system.
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    });
    bound.map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse => "stop the program that has it, or name another port",
            io::ErrorKind::PermissionDenied => "name a port above 1023",
            _ => "name an address of this machine",
        };
        anyhow!("cannot listen on {address}: {error}; {hint} in {setting}")
    })
}
