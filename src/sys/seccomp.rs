//! Seeing and answering other processes' socket calls, through seccomp's user notifications.
//!
//! The filter holds each call that gives or asks for a remote address until the [`Interceptor`] answers it.
//! Two ways of connecting that it could not see fail as on a system that lacks them, so that
//! programs fall back to `connect`: io_uring, and TCP Fast Open through a send.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, offset_of};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc::{self, c_long, mmsghdr, msghdr, seccomp_data, sock_filter, sockaddr_in6};
use nix::sys::prctl;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::{Pid, geteuid};

use super::process::kernel_setting;

/// The kernel's name for this machine's kind of system call, from `linux/audit.h`.
const ARCHITECTURE: Option<u32> = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => Some(0xc000_003e),
    b"aarch64" => Some(0xc000_00b7),
    b"riscv64" => Some(0xc000_00f3),
    _ => None,
};
/// An x86-64 machine also runs 32-bit programs, whose calls have other numbers. They connect by a
/// call of that name, or by `socketcall`, which takes a number and a pointer to the arguments.
const X86: u32 = 0x4000_0003;
const X86_CONNECT: u32 = 362;
const X86_SOCKETCALL: u32 = 102;
const SOCKETCALL_CONNECT: u32 = 3;
/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`, which hands the CPU straight from caller to interceptor.
const SYNC_WAKE_UP: u64 = 1;
/// The kernel takes no more messages than this from one `sendmmsg`.
const MAX_MESSAGES: u64 = 1024;

pub struct Interceptor(OwnedFd);

/// A system call whose thread waits for an answer.
pub struct Call(libc::seccomp_notif);

#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    Connect,
    Send,
    /// `getpeername`
    PeerName,
}

pub enum Answer {
    /// The kernel makes the call, as if there were no filter.
    Continue,
    /// The call returns 0 without being made.
    Succeed,
    Fail(Errno),
}

/// Why this system does not let a process intercept its children's calls.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("it needs an x86-64, Arm64 or RISC-V machine")]
    Architecture,
    #[error("it needs Linux 5.9 or later")]
    OldKernel,
    #[error("the sysctl kernel.yama.ptrace_scope forbids it")]
    Yama,
    #[error("a container or sandbox already intercepts this process's calls")]
    Taken,
    #[error("the system refuses {0} ({1})")]
    Refused(&'static str, Errno),
}

impl Interceptor {
    /// Puts the calling thread, and all that it starts, under the filter for good. Another thread
    /// must answer the calls. Without privileges, the thread can also no longer gain any.
    pub fn install() -> Result<Self, Unsupported> {
        let program = filter(ARCHITECTURE.ok_or(Unsupported::Architecture)?);
        match kernel_setting("yama/ptrace_scope").as_deref() {
            Some("3") => return Err(Unsupported::Yama),
            Some("2") if !geteuid().is_root() => return Err(Unsupported::Yama),
            _ => {}
        }
        read_memory(Pid::this(), program.as_ptr() as u64, &mut [0])
            .map_err(|error| Unsupported::Refused("process_vm_readv", error))?;

        let load = || match load(&program, libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            // Before Linux 5.19, any signal can interrupt a call that is being answered.
            Err(Errno::EINVAL) => load(&program, 0),
            loaded => loaded,
        };
        let loaded = match load() {
            Err(Errno::EACCES) => prctl::set_no_new_privs().and_then(|()| load()),
            loaded => loaded,
        };
        let interceptor = Self(loaded.map_err(|error| match error {
            Errno::EINVAL => Unsupported::OldKernel,
            Errno::EBUSY => Unsupported::Taken,
            other => Unsupported::Refused("seccomp", other),
        })?);
        // A kernel that has every operation used here reports that there is no such call.
        if interceptor.add_descriptor(0, interceptor.0.as_raw_fd(), 0, 0) != Err(Errno::ENOENT) {
            return Err(Unsupported::OldKernel);
        }
        let descriptor = interceptor.0.as_raw_fd();
        let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
        // SAFETY: the request takes a number and touches no memory. Older kernels refuse it.
        unsafe { libc::ioctl(descriptor, request, SYNC_WAKE_UP) };
        Ok(interceptor)
    }

    /// Waits for a call.
    pub fn next(&self) -> io::Result<Call> {
        loop {
            // SAFETY: the structure holds only integers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request fills in a `seccomp_notif`.
            match unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } {
                // A signal has interrupted the call, or this wait.
                Err(Errno::ENOENT | Errno::EINTR) => {}
                received => return Ok(received.map(|()| Call::new(call))?),
            }
        }
    }

    pub fn answer(&self, call: Call, answer: Answer) {
        let (error, flags) = match answer {
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Succeed => (0, 0),
            Answer::Fail(errno) => (-(errno as i32), 0),
        };
        let mut answer = libc::seccomp_notif_resp { id: call.0.id, val: 0, error, flags };
        // SAFETY: the request reads a `seccomp_notif_resp`. It fails only if the caller has gone.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// Whether the thread is still in the call, so that its id cannot have passed to another.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: the request reads a `u64`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.0.id }) }.is_ok()
    }

    /// Gives the caller `socket` in place of the one that it made the call on. Of `open_flags`,
    /// only `O_CLOEXEC` counts.
    pub fn replace_socket(
        &self,
        call: &Call,
        socket: BorrowedFd,
        open_flags: i32,
    ) -> io::Result<()> {
        let flags = open_flags & libc::O_CLOEXEC;
        Ok(self.add_descriptor(call.0.id, socket.as_raw_fd(), call.socket(), flags)?)
    }

    fn add_descriptor(&self, id: u64, ours: RawFd, theirs: RawFd, flags: i32) -> nix::Result<()> {
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: ours.cast_unsigned(),
            newfd: theirs.cast_unsigned(),
            newfd_flags: flags.cast_unsigned(),
        };
        // SAFETY: the request reads a `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` takes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<()> {
        // SAFETY: the caller vouches for the type, and the reference for the memory.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) })
            .map(drop)
    }
}

impl Call {
    /// Gives a 32-bit program's `connect` the form of a native one.
    fn new(mut call: libc::seccomp_notif) -> Self {
        let thread = Pid::from_raw(call.pid.cast_signed());
        let data = &mut call.data;
        if data.arch == X86 {
            let mut words = [0; 12];
            // If the memory may not be read, the address is not read either, which is reported.
            if data.nr == X86_SOCKETCALL as i32
                && read_memory(thread, data.args[1], &mut words).is_ok()
            {
                for (argument, word) in data.args.iter_mut().zip(words.as_chunks().0) {
                    *argument = u32::from_ne_bytes(*word).into();
                }
            } else if data.nr == X86_SOCKETCALL as i32 {
                data.args[2] = size_of::<sockaddr_in6>() as u64;
            }
            data.nr = libc::SYS_connect as i32;
        }
        Self(call)
    }

    pub fn thread(&self) -> Pid {
        Pid::from_raw(self.0.pid.cast_signed())
    }

    /// The socket's descriptor, in the caller's process.
    pub fn socket(&self) -> RawFd {
        self.0.data.args[0] as RawFd
    }

    pub fn kind(&self) -> CallKind {
        match c_long::from(self.0.data.nr) {
            libc::SYS_connect => CallKind::Connect,
            libc::SYS_getpeername => CallKind::PeerName,
            _ => CallKind::Send,
        }
    }

    /// Writes the result of a [`CallKind::PeerName`], cut to the room that the caller has given.
    pub fn write_peer(&self, peer: SocketAddr) -> nix::Result<()> {
        let [_, address_at, length_at, ..] = self.0.data.args;
        let mut room = [0; 4];
        let address = encode_address(peer);
        read_memory(self.thread(), length_at, &mut room)?;
        let shown = &address[..address.len().min(u32::from_ne_bytes(room) as usize)];
        let length = (address.len() as u32).to_ne_bytes();
        let to = [(address_at, shown.len()), (length_at, length.len())]
            .map(|(base, len)| RemoteIoVec { base: base as usize, len });
        process_vm_writev(self.thread(), &[IoSlice::new(shown), IoSlice::new(&length)], &to)
            .map(drop)
    }

    /// The internet addresses that a connect or a send names. Fails if the caller's memory may not be read.
    pub fn destinations(&self) -> nix::Result<Vec<SocketAddr>> {
        let [_, second, third, _, fifth, sixth] = self.0.data.args;
        let places = match c_long::from(self.0.data.nr) {
            libc::SYS_connect => vec![(second, third)],
            libc::SYS_sendto => vec![(fifth, sixth)],
            libc::SYS_sendmsg => self.message_names(second, 1, size_of::<msghdr>())?,
            _ => self.message_names(second, third.min(MAX_MESSAGES), size_of::<mmsghdr>())?,
        };
        let places = places.into_iter().filter(|&(pointer, _)| pointer != 0);
        let addresses = places.map(|(pointer, length)| {
            let mut bytes = [0; size_of::<sockaddr_in6>()];
            let length = bytes.len().min(length as u32 as usize);
            let length = read_memory(self.thread(), pointer, &mut bytes[..length])?;
            Ok(parse_address(&bytes[..length]))
        });
        addresses.filter_map(Result::transpose).collect()
    }

    /// Where the address of each of `count` messages is, and its length. A `mmsghdr` begins with a
    /// `msghdr`.
    fn message_names(&self, first: u64, count: u64, size: usize) -> nix::Result<Vec<(u64, u64)>> {
        let mut messages = vec![0; count as usize * size];
        let length = read_memory(self.thread(), first, &mut messages)?;
        let name = |message: &[u8]| {
            let pointer = message[offset_of!(msghdr, msg_name)..].first_chunk()?;
            let length = message[offset_of!(msghdr, msg_namelen)..].first_chunk()?;
            Some((u64::from_ne_bytes(*pointer), u32::from_ne_bytes(*length).into()))
        };
        Ok(messages[..length].chunks_exact(size).filter_map(name).collect())
    }
}

/// A bad pointer reads as nothing, since the call itself will then fail on it.
fn read_memory(thread: Pid, pointer: u64, into: &mut [u8]) -> nix::Result<usize> {
    let from = RemoteIoVec { base: pointer as usize, len: into.len() };
    match process_vm_readv(thread, &mut [IoSliceMut::new(into)], &[from]) {
        Err(Errno::EFAULT) => Ok(0),
        read => read,
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`. An IPv4-mapped address becomes IPv4.
fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => Ipv4Addr::from(*rest.first_chunk::<4>()?).into(),
        // The flow label comes before the address.
        libc::AF_INET6 => Ipv6Addr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

fn encode_address(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address {
        SocketAddr::V4(it) => (libc::AF_INET, [&it.ip().octets()[..], &[0; 8]].concat()),
        SocketAddr::V6(it) => (libc::AF_INET6, [&[0; 4][..], &it.ip().octets(), &[0; 4]].concat()),
    };
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat()
}

fn load(program: &[sock_filter], more_flags: libc::c_ulong) -> nix::Result<OwnedFd> {
    // Without `SPEC_ALLOW`, older kernels slow a filtered process to guard it against speculation.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | more_flags;
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel copies the program, which outlives the call.
    let descriptor = Errno::result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })?;
    // SAFETY: the kernel has just opened the descriptor, and nothing else knows its number.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) })
}

/// The filter, in classic BPF. A jump is the number of instructions that it skips.
fn filter(architecture: u32) -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    // Every architecture here is little-endian, so an argument's low half comes first.
    let argument = |index: usize| offset_of!(seccomp_data, args) + 8 * index;
    let unless_equal = |value, skip| instruction(BPF_JMP | BPF_JEQ, value, 0, skip);
    let end = |action| instruction(BPF_RET, action, 0, 0);
    let fail = |errno: Errno| end(libc::SECCOMP_RET_ERRNO | errno as u32);
    let (allow, notify) = (end(libc::SECCOMP_RET_ALLOW), end(libc::SECCOMP_RET_USER_NOTIF));
    let send = |flags: usize, otherwise: &[sock_filter]| {
        let unless_fast_open = instruction(BPF_JMP | BPF_JSET, libc::MSG_FASTOPEN as u32, 0, 1);
        [&[load(argument(flags)), unless_fast_open, fail(Errno::EOPNOTSUPP)], otherwise].concat()
    };
    // Most sends are on a connected socket, and give an address of length 0.
    let if_addressed = [load(argument(5)), unless_equal(0, 1), allow, notify];

    let mut calls = vec![load(offset_of!(seccomp_data, nr))];
    for (call, steps) in [
        (libc::SYS_connect, vec![notify]),
        (libc::SYS_getpeername, vec![notify]),
        (libc::SYS_sendto, send(3, &if_addressed)),
        (libc::SYS_sendmsg, send(2, &[notify])),
        (libc::SYS_sendmmsg, send(3, &[notify])),
        (libc::SYS_io_uring_setup, vec![fail(Errno::ENOSYS)]),
    ] {
        calls.push(unless_equal(call as u32, steps.len() as u8));
        calls.extend(steps);
    }
    let x86_calls = [
        load(offset_of!(seccomp_data, nr)),
        unless_equal(X86_CONNECT, 1),
        notify,
        unless_equal(X86_SOCKETCALL, 3),
        load(argument(0)),
        unless_equal(SOCKETCALL_CONNECT, 1),
        notify,
    ];
    let mut program = vec![load(offset_of!(seccomp_data, arch))];
    for (architecture, calls) in [(architecture, &calls[..]), (X86, &x86_calls)] {
        program.push(unless_equal(architecture, calls.len() as u8 + 1));
        program.extend(calls.iter().chain([&allow]));
    }
    program.push(allow);
    program
}
