//! A TCP connection to whichever of a host's addresses answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::error::{ErrorKind, UpstreamError};

/// The head start of each address over the next (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 6;

/// Races the addresses, so that one that swallows packets does not use up the whole time-out.
/// Also gives the address that won.
pub(super) async fn connect_any(
    addresses: &[SocketAddr],
) -> Result<(TcpStream, SocketAddr), UpstreamError> {
    if let [only] = addresses {
        return connect(*only).await;
    }
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(SocketAddr::is_ipv4);
    let mut untried = (0..addresses.len())
        .flat_map(|i| [v4.get(i).copied(), v6.get(i).copied()])
        .flatten()
        .take(MAX_ATTEMPTS);
    let mut attempts = JoinSet::new();
    let mut failure = None;
    loop {
        let started = untried.next().map(|address| attempts.spawn(connect(address))).is_some();
        tokio::select! {
            ended = attempts.join_next() => match ended {
                Some(Ok(Ok(connected))) => return Ok(connected),
                // The site might have answered at an address that the gate could not try.
                Some(Ok(Err(error))) if error.kind == ErrorKind::Exhausted => failure = Some(error),
                Some(Ok(Err(error))) => failure = failure.or(Some(error)),
                Some(Err(_)) | None => break,
            },
            () = sleep(ATTEMPT_DELAY), if started => {}
        }
    }
    Err(failure.unwrap_or_else(|| UpstreamError::new(ErrorKind::Unroutable, "no address to dial")))
}

async fn connect(address: SocketAddr) -> Result<(TcpStream, SocketAddr), UpstreamError> {
    let connected = TcpStream::connect(address).await;
    connected
        .and_then(|stream| stream.set_nodelay(true).map(|()| (stream, address)))
        .map_err(|error| connect_error(address, &error))
}

fn connect_error(address: SocketAddr, error: &io::Error) -> UpstreamError {
    let doing = format!("connecting to {address}");
    let (kind, cause) = match error.kind() {
        io::ErrorKind::AddrNotAvailable if lacks_source_address(address) => {
            (ErrorKind::Unroutable, "this machine has no address from which to reach it")
        }
        io::ErrorKind::AddrNotAvailable | io::ErrorKind::AddrInUse => (
            ErrorKind::Exhausted,
            "the gate is out of local ports; widen net.ipv4.ip_local_port_range",
        ),
        _ => return UpstreamError::during(&doing, error),
    };
    UpstreamError::new(kind, format!("{doing}: {cause}"))
}

/// Linux gives the same error when it is out of ports and when it has no source address, as where
/// IPv6 is off. Connecting a UDP socket needs the address but no TCP port, and sends nothing.
fn lacks_source_address(destination: SocketAddr) -> bool {
    let any: IpAddr = match destination {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0)).is_ok_and(|socket| socket.connect(destination).is_err())
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_shortage_of_descriptors_ports_or_memory_is_the_gates_own() {
        use Errno::*;
        for errno in [EMFILE, ENFILE, EADDRNOTAVAIL, EADDRINUSE, ENOBUFS, ENOMEM] {
            let error = connect_error((Ipv4Addr::LOCALHOST, 9).into(), &errno.into());
            assert_eq!(error.kind, ErrorKind::Exhausted, "{error}");
        }
    }
}
