//! The one interface of a new network namespace.

#![expect(unsafe_code, reason = "interfaces are set up by ioctl")]

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::{array, io};

use nix::libc::{self, __c_anonymous_ifr_ifru as Value, c_char, c_short, ifreq};
use nix::sys::socket::SockaddrIn;
use socket2::{Domain, Socket, Type};

/// Where the gate listens inside, and so what every name resolves to.
pub const GATE_ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// With 127.0.0.1 alone, glibc assumes that there is no IPv4, and fails each lookup that asks for
/// `AF_INET` with `AI_ADDRCONFIG`.
const SECOND_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

nix::ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, ifreq);
nix::ioctl_write_ptr_bad!(set_address, libc::SIOCSIFADDR, ifreq);

pub fn bring_up() -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let up = request(b"lo", Value { ifru_flags: libc::IFF_UP as c_short });
    let address = SockaddrIn::from(std::net::SocketAddrV4::new(SECOND_ADDRESS, 0));
    // SAFETY: a `sockaddr` is a `sockaddr_in` with its fields unnamed, and each call only reads
    // the `ifreq`, whose union holds the member that the call asks for.
    unsafe {
        let ifru_addr = std::mem::transmute::<libc::sockaddr_in, libc::sockaddr>(address.into());
        set_flags(socket.as_raw_fd(), &up)?;
        set_address(socket.as_raw_fd(), &request(b"lo:1", Value { ifru_addr }))?;
    }
    Ok(())
}

fn request(interface: &[u8], ifr_ifru: Value) -> ifreq {
    let ifr_name = array::from_fn(|at| interface.get(at).map_or(0, |&byte| byte as c_char));
    ifreq { ifr_name, ifr_ifru }
}
