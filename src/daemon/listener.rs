//! Listening sockets, bound here or handed over by the service manager.

use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, anyhow, ensure};
use listenfd::ListenFd;
use socket2::{Domain, Socket, Type};

use crate::config::Settings;
use crate::proxy::PortKind::{self, Proxy, TlsProxy, Transparent};

/// Crawlers open connections in bursts. The kernel caps the backlog at `net.core.somaxconn`.
const BACKLOG: i32 = 8192;
/// The `FileDescriptorName=` of crawlgate-confined.socket.
const CONFINED: &str = "confined";

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub kind: PortKind,
    /// The socket is in another network namespace, so its address means nothing in the gate's.
    pub isolated: bool,
}

impl Listener {
    pub fn new(socket: TcpListener, kind: PortKind) -> io::Result<Self> {
        Ok(Self { address: socket.local_addr()?, socket, kind, isolated: false })
    }

    /// The listeners of `serve`. Inherited sockets take the place of `listen` or of `listen_tls`, and
    /// one whose address is in `transparent` serves as a transparent listener. Call this before any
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
            let kind = inherited_kind(address, settings);
            let isolated =
                names.split(':').nth(index) == Some(CONFINED) && address.ip().is_loopback();
            ensure!(
                kind != Proxy || isolated || !settings.listen.is_empty(),
                "systemd supplies {address}, which would take plain HTTP although `listen` is \
                 empty; make ListenStream= in crawlgate.socket agree with `listen_tls`"
            );
            listeners.push(Self { socket, address, kind, isolated });
        }
        for (kind, addresses, setting) in [
            (Proxy, &settings.listen, "listen (or --listen)"),
            (TlsProxy, &settings.listen_tls, "listen_tls"),
        ] {
            if !listeners.iter().any(|it| it.kind == kind && !it.isolated) {
                for &address in addresses {
                    listeners.push(Self::new(bind(address, setting)?, kind)?);
                }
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

/// A socket takes TLS if `listen_tls` has its port, unless another setting has its very address. The
/// port is enough because `ListenStream=3129` gives `[::]:3129`, where the settings may say `0.0.0.0`.
fn inherited_kind(address: SocketAddr, settings: &Settings) -> PortKind {
    let has_tls_port = settings.listen_tls.iter().any(|it| it.port() == address.port());
    if settings.transparent.contains(&address) {
        Transparent
    } else if has_tls_port && !settings.listen.contains(&address) {
        TlsProxy
    } else {
        Proxy
    }
}

/// Listens on `address`. An error names `setting` as the place where the address can be changed.
pub fn bind(address: SocketAddr, setting: &str) -> anyhow::Result<TcpListener> {
    listen(address).map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse => "stop the program that has it, or name another port",
            io::ErrorKind::PermissionDenied => "name a port above 1023",
            _ => "name an address of this machine",
        };
        anyhow!("cannot listen on {address}: {error}; {hint} in {setting}")
    })
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        // Take IPv6 only, so that `0.0.0.0` and `[::]` can both be listed.
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
