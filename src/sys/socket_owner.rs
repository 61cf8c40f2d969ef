//! Which user is at the other end of a TCP connection over IPv4 loopback.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use nix::libc::{AF_INET, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG, NLM_F_REQUEST};
use nix::unistd::Uid;
use socket2::{Socket, Type};
use tokio::task::spawn_blocking;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// Where an answer has the socket's user, which its inode follows (`struct inet_diag_msg`).
const USER_OFFSET: usize = 80;

/// Looks up the callers of one listener.
pub struct SocketOwners {
    listener: SocketAddr,
    /// Small kernels and gVisor lack sock_diag. The tables in `/proc` then serve, more slowly.
    has_sock_diag: bool,
}

impl SocketOwners {
    pub fn of_callers(listener: SocketAddr) -> Self {
        let nobody = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);
        let has_sock_diag = match (listener, open_sock_diag()) {
            (SocketAddr::V4(listener), Ok(kernel)) => {
                ask_kernel(kernel, listener, nobody).is_some()
            }
            _ => false,
        };
        Self { listener, has_sock_diag }
    }

    /// The user whose socket is at `caller`, or `None` if that socket has been closed. The
    /// lookup takes a descriptor, and fails if there is none to be had.
    pub async fn find(&self, caller: SocketAddr) -> io::Result<Option<Uid>> {
        let (SocketAddr::V4(local), SocketAddr::V4(remote)) = (caller, self.listener) else {
            return Ok(None);
        };
        let found = match self.has_sock_diag {
            true => ask_kernel(open_sock_diag()?, local, remote),
            false => spawn_blocking(move || read_tables(local, remote)).await??,
        };
        // A closed socket has no inode, and may be listed as root's.
        Ok(found.filter(|&(_, inode)| inode != 0).map(|(user, _)| Uid::from_raw(user)))
    }
}

fn open_sock_diag() -> io::Result<Socket> {
    Socket::new(AF_NETLINK.into(), Type::DGRAM.nonblocking(), Some(NETLINK_SOCK_DIAG.into()))
}

/// The user and the inode of the socket with these addresses, as `sock_diag(7)` gives them.
fn ask_kernel(mut kernel: Socket, local: SocketAddrV4, remote: SocketAddrV4) -> Option<(u32, u32)> {
    let padded = |address: SocketAddrV4| [&address.ip().octets()[..], &[0; 12]].concat();
    let (any_state, any_device, any_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let query = [
        &[AF_INET as u8, IPPROTO_TCP as u8, 0, 0][..],
        &any_state,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &any_device,
        &any_cookie,
    ]
    .concat();
    let (kind, flags) = (SOCK_DIAG_BY_FAMILY.to_ne_bytes(), (NLM_F_REQUEST as u16).to_ne_bytes());
    let length = (16 + query.len() as u32).to_ne_bytes();

    kernel.send(&[&length[..], &kind, &flags, &[0; 8], &query].concat()).ok()?;
    // The kernel has answered by the time the send returns.
    let mut answer = [0; 1024];
    let length = kernel.read(&mut answer).ok()?;
    let answer = Some(&answer[..length]).filter(|it| it.get(4..6) == Some(&kind))?;
    let number = |at: usize| Some(u32::from_ne_bytes(*answer.get(at..)?.first_chunk()?));
    number(USER_OFFSET).zip(number(USER_OFFSET + 4))
}

/// Like [`ask_kernel`], from `/proc/net`. The second table has IPv6 sockets with mapped addresses.
fn read_tables(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<(u32, u32)>> {
    let [local, remote] = [local, remote]
        .map(|it| format!("{:08X}:{:04X}", u32::from_ne_bytes(it.ip().octets()), it.port()));
    let mapped = format!("{:024X}", u32::from_ne_bytes([0, 0, 0xff, 0xff]));
    for (table, prefix) in [("/proc/net/tcp", ""), ("/proc/net/tcp6", &mapped)] {
        let table = match File::open(table) {
            // A kernel without IPv6 has no second table.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            table => table?,
        };
        let wanted = format!(" {prefix}{local} {prefix}{remote} ");
        let mut rows = BufReader::new(table).lines().map_while(Result::ok);
        if let Some(row) = rows.find(|row| row.contains(&wanted)) {
            let column = |index| row.split_whitespace().nth(index)?.parse().ok();
            return Ok(column(7).zip(column(9)));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use nix::unistd::geteuid;

    use super::*;

    #[tokio::test]
    async fn a_caller_is_known_until_it_closes_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let by_table = SocketOwners { listener: address, has_sock_diag: false };
        for owners in [SocketOwners::of_callers(address), by_table] {
            let client = TcpStream::connect(address).unwrap();
            let (_server, caller) = listener.accept().unwrap();
            assert_eq!(owners.find(caller).await.unwrap(), Some(geteuid()));
            drop(client);
            // A child that another test is starting may hold the socket for a moment.
            let closed = async {
                while owners.find(caller).await.unwrap().is_some() {
                    tokio::task::yield_now().await;
                }
            };
            tokio::time::timeout(std::time::Duration::from_mins(1), closed).await.unwrap();
        }
    }
}
