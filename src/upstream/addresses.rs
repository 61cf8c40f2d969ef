//! A host's addresses, and a TCP connection to whichever of them answers first (RFC 8305).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::pin::pin;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::error::{ErrorKind, UpstreamError};
use super::resolver::{Found, LateAddresses};
use crate::policy::address::is_public;

/// The head start of each address over the next (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 6;

/// The addresses of one family may still be on their way from the name server.
#[derive(Clone, Debug)]
pub(super) struct Addresses {
    known: Vec<SocketAddr>,
    /// The late family, and the port at which it is dialled.
    late: Option<(LateAddresses, u16)>,
    public_only: bool,
}

impl Addresses {
    pub fn of(found: Found, port: u16) -> Self {
        let known = found.addresses.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        Self { known, late: found.late.map(|late| (late, port)), public_only: false }
    }

    pub fn known(&self) -> &[SocketAddr] {
        &self.known
    }

    pub fn has_late(&self) -> bool {
        self.late.is_some()
    }

    /// Filters the known addresses, and says whether any is left.
    pub fn retain_known(&mut self, keep: impl Fn(&SocketAddr) -> bool) -> bool {
        self.known.retain(keep);
        !self.known.is_empty()
    }

    /// Leaves out the addresses that are not public, late ones too. `None` if no known one is left.
    pub fn only_public(mut self) -> Option<Self> {
        self.public_only = true;
        self.retain_known(|address| is_public(address.ip())).then_some(self)
    }

    /// Waits for the addresses that are not among the known ones.
    pub async fn late(&self) -> Result<Vec<SocketAddr>, UpstreamError> {
        let Some((late, port)) = self.late.clone() else { return Ok(Vec::new()) };
        let all = late.all().await?;
        let all = all.iter().filter(|&&ip| !self.public_only || is_public(ip));
        Ok(all.map(|&ip| SocketAddr::new(ip, port)).filter(|it| !self.known.contains(it)).collect())
    }

    /// Dials the known addresses, and as soon as they come, the late ones that `may_dial` accepts.
    pub async fn connect(
        &self,
        may_dial: impl Fn(SocketAddr) -> bool,
    ) -> Result<TcpStream, UpstreamError> {
        let mut known = pin!(connect_any(&self.known));
        if self.late.is_none() {
            return known.await;
        }
        let mut late = Box::pin(async {
            let mut late = self.late().await?;
            late.retain(|&address| may_dial(address));
            connect_any(&late).await
        });
        tokio::select! {
            dialled = &mut known => match dialled {
                Ok(connected) => Ok(connected),
                Err(error) => late.await.map_err(|late| error.or_shortage(late)),
            },
            dialled = &mut late => match dialled {
                Ok(connected) => Ok(connected),
                Err(late) => known.await.map_err(|error| error.or_shortage(late)),
            },
        }
    }
}

impl From<Vec<SocketAddr>> for Addresses {
    fn from(known: Vec<SocketAddr>) -> Self {
        Self { known, late: None, public_only: false }
    }
}

/// Races the addresses, so that one that swallows packets does not use up the whole time-out.
async fn connect_any(addresses: &[SocketAddr]) -> Result<TcpStream, UpstreamError> {
    if let [only] = addresses {
        return connect(*only).await;
    }
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(SocketAddr::is_ipv4);
    let mut untried = (0..addresses.len())
        .flat_map(|i| [v4.get(i).copied(), v6.get(i).copied()])
        .flatten()
        .take(MAX_ATTEMPTS);
    let mut attempts = JoinSet::new();
    let mut failures = Vec::new();
    loop {
        let started = untried.next().map(|address| attempts.spawn(connect(address))).is_some();
        tokio::select! {
            ended = attempts.join_next() => match ended {
                Some(Ok(Ok(connected))) => return Ok(connected),
                Some(Ok(Err(error))) => failures.push(error),
                Some(Err(_)) | None => break,
            },
            () = sleep(ATTEMPT_DELAY), if started => {}
        }
    }
    let failure = failures.into_iter().reduce(UpstreamError::or_shortage);
    Err(failure.unwrap_or_else(|| UpstreamError::new(ErrorKind::Unroutable, "no address to dial")))
}

async fn connect(address: SocketAddr) -> Result<TcpStream, UpstreamError> {
    let failed = |error| connect_error(address, &error);
    let stream = TcpStream::connect(address).await.map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    Ok(stream)
}

/// Tells a shortage at the gate apart from a failure to reach `address`, for TCP and UDP alike.
pub(super) fn connect_error(address: SocketAddr, error: &io::Error) -> UpstreamError {
    let doing = format!("connecting to {address}");
    let (kind, cause) = match error.kind() {
        io::ErrorKind::AddrNotAvailable if lacks_source_address(address) => {
            (ErrorKind::Unroutable, "this machine has no address from which to reach it")
        }
        io::ErrorKind::AddrNotAvailable | io::ErrorKind::AddrInUse | io::ErrorKind::WouldBlock => (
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
    bind_udp_for(destination).is_ok_and(|socket| socket.connect(destination).is_err())
}

/// Binds a random port in the family of `destination`.
pub(super) fn bind_udp_for(destination: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = match destination {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_shortage_of_descriptors_ports_or_memory_is_the_gates_own() {
        use Errno::*;
        for errno in [EMFILE, ENFILE, EADDRNOTAVAIL, EADDRINUSE, EAGAIN, ENOSPC, ENOBUFS, ENOMEM] {
            let error = connect_error((Ipv4Addr::LOCALHOST, 9).into(), &errno.into());
            assert_eq!(error.kind, ErrorKind::Exhausted, "{error}");
        }
    }
}
