//! Ports that belong to one test, while others run beside it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{io, mem};

use socket2::{Domain, Socket, Type};

/// A port that refuses connections on every address, until the test starts a server there.
///
/// It stays bound, without listening, so that the kernel never gives it to another test. A server
/// that names it and sets `SO_REUSEADDR` can still have it.
pub fn closed_port() -> u16 {
    let holder = hold(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| hold(Ipv4Addr::UNSPECIFIED.into()));
    let holder = holder.unwrap();
    let port = holder.local_addr().unwrap().as_socket().unwrap().port();
    mem::forget(holder);
    port
}

fn hold(ip: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

mod tests {
    use std::io::ErrorKind::{AddrInUse, ConnectionRefused};
    use std::net::TcpStream;

    use super::*;
    use crate::support::SiteBuilder;

    const LOOPBACK: [&str; 3] = ["127.0.0.1", "127.0.0.2", "::1"];

    #[track_caller]
    fn assert_held_and_closed(ip: &str, port: u16) {
        let address = SocketAddr::new(ip.parse().unwrap(), port);
        let rival = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        assert_eq!(rival.bind(&address.into()).map_err(|it| it.kind()), Err(AddrInUse), "{ip}");
        assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ConnectionRefused, "{ip}");
    }

    #[test]
    fn a_closed_port_is_held_on_every_address() {
        let port = closed_port();
        for ip in LOOPBACK {
            assert_held_and_closed(ip, port);
        }
    }

    #[tokio::test]
    async fn a_site_on_another_address_shares_its_port_with_nobody() {
        for own in ["127.0.0.2", "::1"] {
            let site = SiteBuilder { ip: Some(own), ..Default::default() }.start("").await;
            TcpStream::connect((own, site.port)).unwrap();
            for ip in LOOPBACK.into_iter().filter(|ip| *ip != own) {
                assert_held_and_closed(ip, site.port);
            }
        }
    }
}
