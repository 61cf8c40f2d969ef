//! JSON messages between two processes, each of which can carry one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::cmsg_space;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

/// More than the kernel lets one packet hold by default.
const MAX_MESSAGE_SIZE: usize = 256 * 1024;

pub struct Channel(OwnedFd);

impl Channel {
    /// A channel, and the socket at its other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        Ok((Self(near.into()), far.into()))
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let descriptor = descriptor.map(|it| [it.as_raw_fd()]);
        let rights = descriptor.as_ref().map(|it| ControlMessage::ScmRights(it));
        let parts = [IoSlice::new(&bytes)];
        sendmsg::<()>(self.0.as_raw_fd(), &parts, rights.as_slice(), MsgFlags::empty(), None)?;
        Ok(())
    }

    /// Waits for a message. Gives `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let (mut bytes, mut space) = (vec![0; MAX_MESSAGE_SIZE], cmsg_space!(RawFd));
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let packet = loop {
            match recvmsg::<()>(self.0.as_raw_fd(), &mut parts, Some(&mut space), flags) {
                Err(Errno::EINTR) => {}
                packet => break packet?,
            }
        };
        let (size, descriptor) = (packet.bytes, packet.cmsgs()?.find_map(adopt));
        if size == 0 {
            return Ok(None);
        }
        Ok(Some((serde_json::from_slice(&bytes[..size])?, descriptor)))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

fn adopt(message: ControlMessageOwned) -> Option<OwnedFd> {
    let ControlMessageOwned::ScmRights(descriptors) = message else { return None };
    // SAFETY: the kernel has just opened the descriptor, and nothing else knows its number.
    descriptors.first().map(|&it| unsafe { OwnedFd::from_raw_fd(it) })
}
