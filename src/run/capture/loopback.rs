//! Connecting a caller's socket to the supervisor, in place of the site that it dialled.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::libc::O_NONBLOCK;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use socket2::{Domain, Socket, Type};
use tokio::time::Instant;

use crate::sys::other_process::ForeignSocket;
use crate::sys::seccomp::{Call, Interceptor};

/// A handshake on loopback takes microseconds, unless the machine is overloaded.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections that a listener's queue holds by default.
const MAX_QUEUED: usize = 4096;
/// Clients ask for their peer right after they connect, so old sockets can be forgotten.
const MAX_REMEMBERED: usize = 65_536;

/// A port on loopback that accepts only the connections that the supervisor itself has made.
pub struct Loopback {
    listener: TcpListener,
    port: u16,
    /// The address that each recent socket was dialled to, by the socket's inode.
    dialled: HashMap<u64, SocketAddr>,
    /// The keys of `dialled`, oldest first.
    order: VecDeque<u64>,
}

impl Loopback {
    pub fn bind() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        Ok(Self { listener, port, dialled: HashMap::new(), order: VecDeque::new() })
    }

    /// The address that a redirected socket should show as its peer. Some crawlers refuse a site
    /// whose connection ends at a private address.
    pub fn dialled(&self, socket: &ForeignSocket) -> Option<SocketAddr> {
        self.dialled.get(&socket.inode().ok()?).copied()
    }

    /// Connects the socket of `call`, and returns the other end. Returns `None` if the socket is
    /// connected already, as it is when a signal has made the caller repeat its call.
    ///
    /// Where the caller's own socket cannot be used, it is swapped for a new one. That loses the
    /// socket's options and any registration with epoll, so it is the second choice.
    pub fn redirect(
        &mut self,
        interceptor: &Interceptor,
        call: &Call,
        theirs: &ForeignSocket,
        dialled: SocketAddr,
    ) -> io::Result<Option<TcpStream>> {
        if let Ok(socket) = theirs.duplicate().map(Socket::from)
            && interceptor.is_waiting(call)
        {
            if socket.peer_addr().is_ok() {
                return Ok(None);
            }
            // A socket that is tied to a network device cannot reach loopback.
            if socket.device().is_ok_and(|device| device.is_none())
                && let Ok(ours) = self.connect(&socket, dialled)
            {
                return Ok(Some(ours));
            }
        }
        let flags = theirs.open_flags()?;
        let socket = Socket::new(Domain::for_address(dialled), Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(flags & O_NONBLOCK != 0)?;
        let ours = self.connect(&socket, dialled)?;
        interceptor.replace_socket(call, socket.as_fd(), flags)?;
        Ok(Some(ours))
    }

    fn connect(&mut self, socket: &Socket, mut dialled: SocketAddr) -> io::Result<TcpStream> {
        // Any user can connect to the port, and must not be able to keep its queue full.
        self.listener.incoming().take(MAX_QUEUED).map_while(Result::ok).for_each(drop);
        let mut ip = IpAddr::from(Ipv4Addr::LOCALHOST);
        if socket.local_addr()?.is_ipv6() {
            // Many containers have IPv6 sockets but no `::1`.
            let _ = socket.set_only_v6(false);
            ip = Ipv4Addr::LOCALHOST.to_ipv6_mapped().into();
            if let IpAddr::V4(site) = dialled.ip() {
                dialled.set_ip(site.to_ipv6_mapped().into());
            }
        }
        let is_nonblocking = socket.nonblocking()?;
        let connected = socket.connect_timeout(&SocketAddr::new(ip, self.port).into(), TIMEOUT);
        socket.set_nonblocking(is_nonblocking)?;
        connected?;
        self.remember(fstat(socket)?.st_ino, dialled);
        let source = socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidData)?;
        self.accept_from(SocketAddr::new(source.ip().to_canonical(), source.port()))
    }

    fn remember(&mut self, inode: u64, dialled: SocketAddr) {
        self.dialled.insert(inode, dialled);
        self.order.push_back(inode);
        if self.order.len() > MAX_REMEMBERED
            && let Some(oldest) = self.order.pop_front()
        {
            self.dialled.remove(&oldest);
        }
    }

    fn accept_from(&self, source: SocketAddr) -> io::Result<TcpStream> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match self.listener.accept() {
                Ok((stream, peer)) if peer == source => return Ok(stream),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut queue = [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)];
                    poll(&mut queue, PollTimeout::from(100u8))?;
                }
                Err(error) if error.kind() != ErrorKind::ConnectionAborted => return Err(error),
                _ => {}
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
