//! What Linux knows about a socket beyond its two addresses.

use std::io;
use std::net::SocketAddr;

use socket2::SockRef;
use tokio::net::TcpStream;

/// The address that the client dialled before a firewall redirected the connection. For a
/// connection that was not redirected, this is the socket's own address.
pub fn original_destination(tcp: &TcpStream) -> io::Result<SocketAddr> {
    let socket = SockRef::from(tcp);
    let here = tcp.local_addr()?;
    let ipv4 = here.ip().to_canonical().is_ipv4();
    let original = if ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Ok(original.ok().and_then(|address| address.as_socket()).unwrap_or(here))
}
