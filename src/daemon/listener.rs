//! Listening sockets, bound here or handed over by the service manager.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, anyhow};
use listenfd::ListenFd;
use socket2::{Domain, Socket, Type};

use crate::config::Settings;
use crate::gate::ListenerKind::{self, Proxy, Transparent};

/// Crawlers open connections in bursts. The kernel caps the backlog at `net.core.somaxconn`.
const BACKLOG: i32 = 8192;
/// The `FileDescriptorName=` of crawlgate-confined.socket.
const CONFINED: &str = "confined";

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub kind: ListenerKind,
    /// The socket is in another network namespace, so its address means nothing in the gate's.
    pub isolated: bool,
}

impl Listener {
    pub fn new(socket: TcpListener, kind: ListenerKind) -> io::Result<Self> {
        Ok(Self { address: socket.local_addr()?, socket, kind, isolated: false })
    }

    /// The listeners of `serve`. Inherited sockets take the place of `listen`, and an inherited socket
    /// whose address is in `transparent` serves as a transparent listener. Call this before any
    /// thread starts, since it edits the environment.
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
            let kind = if transparent { Transparent } else { Proxy };
            let isolated =
                names.split(':').nth(index) == Some(CONFINED) && address.ip().is_loopback();
            listeners.push(Self { socket, address, kind, isolated });
        }
        if !listeners.iter().any(|it| it.kind == Proxy && !it.isolated) {
            for &address in &settings.listen {
                listeners.push(Self::new(bind(address, "listen (or --listen)")?, Proxy)?);
            }
        }
        for &address in &settings.transparent {
            if !listeners.iter().any(|it| it.address == address && it.kind == Transparent) {
                listeners.push(Self::new(bind(address, "transparent")?, Transparent)?);
            }
        }
        Ok(listeners)
    }
}

/// Listens on `address`. An error names `setting` as the place where the address can be changed.
pub fn bind(address: SocketAddr, setting: &str) -> anyhow::Result<TcpListener> {
    let bound = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            // Take IPv6 only, so that `0.0.0.0` and `[::]` can both be listed.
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
