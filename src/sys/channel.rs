//! JSON messages between two processes, each of which can carry one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::cmsg_space;
use nix::errno::Errno;
use nix::libc::SOMAXCONN;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg,
};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

/// More than the kernel lets one packet hold by default.
const MAX_MESSAGE_SIZE: usize = 256 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Channel(Socket);

/// Takes channels at a name in Linux's abstract namespace, which goes when the listener does.
pub struct ChannelListener(Socket);

impl Channel {
    /// A channel, and the socket at its other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        Ok((Self(near), far.into()))
    }

    /// Connects to the [`ChannelListener`] with this name. Any process can have taken the name.
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        // A listener whose queue is full would otherwise keep the caller waiting for good.
        socket.set_write_timeout(Some(CONNECT_TIMEOUT))?;
        socket.connect(&abstract_address(name)?)?;
        Ok(Self(socket))
    }

    /// The process at the other end.
    pub fn peer(&self) -> io::Result<Pid> {
        Ok(Pid::from_raw(getsockopt(&self.0, PeerCredentials)?.pid()))
    }

    /// Waits at most `patience` for the other side to catch up, so that a few sends will not block.
    pub fn has_room(&self, patience: Duration) -> bool {
        let mut socket = [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)];
        poll(&mut socket, PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX)) != Ok(0)
    }

    /// Ends the channel for both sides, which can still read what has been sent.
    pub fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let descriptor = descriptor.map(|it| [it.as_raw_fd()]);
        let rights = descriptor.as_ref().map(|it| ControlMessage::ScmRights(it));
        let parts = [IoSlice::new(&bytes)];
        loop {
            let flags = MsgFlags::MSG_NOSIGNAL;
            match sendmsg::<()>(self.0.as_raw_fd(), &parts, rights.as_slice(), flags, None) {
                Err(Errno::EINTR) => {}
                sent => return Ok(sent.map(drop)?),
            }
        }
    }

    /// Waits for a message. Gives `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut bytes = vec![0; MAX_MESSAGE_SIZE];
        let mut space = cmsg_space!(RawFd);
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let packet = loop {
            match recvmsg::<()>(self.0.as_raw_fd(), &mut parts, Some(&mut space), flags) {
                Err(Errno::EINTR) => {}
                packet => break packet?,
            }
        };
        // The kernel leaves the descriptor out if this process has no room for another.
        let descriptor = packet.cmsgs().ok().and_then(|mut messages| messages.find_map(adopt));
        let size = packet.bytes;
        if size == 0 {
            return Ok(None);
        }
        Ok(Some((serde_json::from_slice(&bytes[..size])?, descriptor)))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl ChannelListener {
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        socket.bind(&abstract_address(name)?)?;
        socket.listen(SOMAXCONN)?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> io::Result<Channel> {
        Ok(Channel(self.0.accept()?.0))
    }
}

fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

fn adopt(message: ControlMessageOwned) -> Option<OwnedFd> {
    let ControlMessageOwned::ScmRights(descriptors) = message else { return None };
    // SAFETY: the kernel has just opened the descriptor, and nothing else knows its number.
    descriptors.first().map(|&it| unsafe { OwnedFd::from_raw_fd(it) })
}
