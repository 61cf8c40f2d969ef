//! What Linux shows of other processes: their ancestors, their users and their sockets.

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io, iter};

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Pid, Uid};

/// Ends a walk up the tree of processes, which can loop if an id is reused meanwhile.
const MAX_DEPTH: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
    Other,
}

/// A socket that another process holds.
pub struct ForeignSocket {
    pub thread: Pid,
    pub descriptor: RawFd,
}

struct Status {
    process: Pid,
    parent: Pid,
    effective_user: Uid,
}

impl ForeignSocket {
    /// The number by which the socket is known in every process that holds it.
    pub fn inode(&self) -> io::Result<u64> {
        Ok(fs::metadata(self.path())?.ino())
    }

    pub fn protocol(&self) -> io::Result<Protocol> {
        let path = CString::new(self.path())?;
        let mut name = [0u8; 32];
        // SAFETY: both strings end in a NUL, and the call writes at most the buffer's length.
        Errno::result(unsafe {
            let attribute = c"system.sockprotoname".as_ptr();
            libc::getxattr(path.as_ptr(), attribute, name.as_mut_ptr().cast(), name.len())
        })?;
        Ok(match name.split(|&byte| byte == 0).next().unwrap_or_default() {
            b"TCP" | b"TCPv6" | b"MPTCP" | b"MPTCPv6" => Protocol::Tcp,
            b"UDP" | b"UDPv6" => Protocol::Udp,
            _ => Protocol::Other,
        })
    }

    /// Whether the thread is in this process's network namespace.
    pub fn is_in_our_network(&self) -> bool {
        let network = |process: &str| fs::metadata(format!("/proc/{process}/ns/net")).ok();
        network(&self.thread.to_string()).map(|it| it.ino()) == network("self").map(|it| it.ino())
    }

    /// A descriptor of this process for the same socket. Docker's default profile refuses this.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        let process = Status::of(self.thread).ok_or(Errno::ESRCH)?.process;
        let open = |call, first: RawFd, second: RawFd| {
            // SAFETY: both calls take only numbers, and return a descriptor that nothing else knows.
            Errno::result(unsafe { libc::syscall(call, first, second, 0) })
                .map(|opened| unsafe { OwnedFd::from_raw_fd(opened as RawFd) })
        };
        let process = open(libc::SYS_pidfd_open, process.as_raw(), 0)?;
        Ok(open(libc::SYS_pidfd_getfd, process.as_raw_fd(), self.descriptor)?)
    }

    /// The flags as `open` takes them, such as `O_NONBLOCK` and `O_CLOEXEC`.
    pub fn open_flags(&self) -> io::Result<i32> {
        let info = fs::read_to_string(format!("/proc/{}/fdinfo/{}", self.thread, self.descriptor))?;
        let flags = field(&info, "flags:").and_then(|it| i32::from_str_radix(it, 8).ok());
        flags.ok_or(io::ErrorKind::InvalidData.into())
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.thread, self.descriptor)
    }
}

impl Status {
    fn of(thread: Pid) -> Option<Self> {
        // The first line is the process's name, which need not be UTF-8.
        let status = fs::read(format!("/proc/{thread}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let id = |name| Some(Pid::from_raw(field(&status, name)?.parse().ok()?));
        let user = field(&status, "Uid:")?.split_whitespace().nth(1)?.parse().ok()?;
        Some(Self {
            process: id("Tgid:")?,
            parent: id("PPid:")?,
            effective_user: Uid::from_raw(user),
        })
    }
}

/// The thread's process, then its parent, and so on.
pub fn lineage(thread: Pid) -> impl Iterator<Item = Pid> {
    let statuses = iter::successors(Status::of(thread), |status| Status::of(status.parent));
    statuses.map(|status| status.process).take(MAX_DEPTH)
}

/// Whether a process that descends from this one runs as `user`.
pub fn has_descendant_as(user: Uid) -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut of_user = ids.map(Pid::from_raw).filter_map(Status::of);
    of_user.any(|it| it.effective_user == user && lineage(it.parent).any(|up| up == Pid::this()))
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}
