//! The one interface of a new network namespace.

#![expect(unsafe_code, reason = "interfaces are set up by ioctl")]

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::{array, io, mem};

use nix::libc::{self, __c_anonymous_ifr_ifru as Value, c_char, c_short, ifreq};
use nix::sys::socket::SockaddrIn;
use socket2::{Domain, Socket, Type};

use crate::policy::address::ISOLATED_SITES;

/// The machine's own address, where the proxy and the name server are.
pub const GATE_ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Where the gate takes direct connections.
pub const WEB_ADDRESSES: [Ipv4Addr; 2] = [GATE_ADDRESS, ISOLATED_SITES];

nix::ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, ifreq);
nix::ioctl_write_ptr_bad!(set_address, libc::SIOCSIFADDR, ifreq);
nix::ioctl_write_ptr_bad!(set_netmask, libc::SIOCSIFNETMASK, ifreq);

/// Brings the interface up, with [`ISOLATED_SITES`] as a second address.
pub fn bring_up() -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let up = request(b"lo", Value { ifru_flags: libc::IFF_UP as c_short });
    let address = request(b"lo:1", Value { ifru_addr: sockaddr(ISOLATED_SITES) });
    // A loopback interface answers for its whole subnet, which would be a /24.
    let netmask = request(b"lo:1", Value { ifru_netmask: sockaddr(Ipv4Addr::BROADCAST) });
    // SAFETY: each call only reads the `ifreq`, whose union holds the member that it asks for.
    unsafe {
        set_flags(socket.as_raw_fd(), &up)?;
        set_address(socket.as_raw_fd(), &address)?;
        set_netmask(socket.as_raw_fd(), &netmask)?;
    }
    Ok(())
}

fn sockaddr(ip: Ipv4Addr) -> libc::sockaddr {
    let address = SockaddrIn::from(SocketAddrV4::new(ip, 0));
    // SAFETY: a `sockaddr` is a `sockaddr_in` with its fields unnamed.
    unsafe { mem::transmute::<libc::sockaddr_in, libc::sockaddr>(address.into()) }
}

fn request(interface: &[u8], ifr_ifru: Value) -> ifreq {
    let ifr_name = array::from_fn(|at| interface.get(at).map_or(0, |&byte| byte as c_char));
    ifreq { ifr_name, ifr_ifru }
}
