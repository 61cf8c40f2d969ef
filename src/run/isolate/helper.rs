//! The process that makes the namespaces and then becomes the command. Its arguments are the
//! command, and its stdin is the channel to the gate.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use anyhow::{Context, anyhow};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{close, getegid, geteuid};
use socket2::{Domain, Socket, Type};

use super::channel::{Channel, HelperMessage};
use super::loopback::{self, GATE_ADDRESS, WEB_ADDRESSES};
use super::{dns, mounts};
use crate::run::variables::Variables;

/// The name under which the program is the helper. A hidden subcommand would show in completions.
pub(super) const NAME: &str = "crawlgate-isolate";

/// Crawlers open connections in bursts. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 8192;

/// Whether this process was started as the helper.
pub fn is_called() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

/// Returns only if the command does not run. Call it before anything opens a file or a thread.
pub fn main() -> ExitCode {
    let closed = close_inherited();
    let Ok(channel) = io::stdin().as_fd().try_clone_to_owned().map(Channel) else {
        return ExitCode::FAILURE;
    };
    let message = match run(&channel, closed) {
        Ok(error) => {
            HelperMessage::CannotRun { errno: error.raw_os_error().unwrap_or(libc::EINVAL) }
        }
        Err(error) => HelperMessage::Failed(format!("{error:#}")),
    };
    // If the gate has gone, it has said why.
    let _ = channel.send(&message, None);
    ExitCode::FAILURE
}

/// Returns only on failure. The `Ok` value is the error of `exec`.
fn run(channel: &Channel, closed: io::Result<()>) -> anyhow::Result<io::Error> {
    let (ports, _) = channel.receive::<Vec<u16>>()?.context("the gate has gone")?;
    closed.context("--isolate cannot list its open files")?;
    enter_namespaces().map_err(with_hint)?;
    drop_capabilities().context("--isolate cannot give up its capabilities")?;

    let hand_over = |socket: OwnedFd| channel.send(&HelperMessage::Socket, Some(socket.as_fd()));
    let web = ports.into_iter().flat_map(|port| WEB_ADDRESSES.map(|ip| (ip, port)));
    // The proxy's port is picked last, so that it cannot be one of the others.
    for address in web.chain([(GATE_ADDRESS, 0)]).map(SocketAddr::from) {
        hand_over(
            listen(address).with_context(|| format!("--isolate cannot listen on {address}"))?,
        )?;
    }
    hand_over(
        UdpSocket::bind((GATE_ADDRESS, dns::PORT)).context("--isolate cannot serve DNS")?.into(),
    )?;

    let (variables, stdin) = channel.receive::<Variables>()?.context("the gate has gone")?;
    let mut words = env::args_os().skip(1);
    let mut command = Command::new(words.next().context("no command was given")?);
    command.args(words).stdin(stdin.context("no stdin was given")?);
    variables.apply_to(&mut command);
    // Without the gate the command would crawl on against closed ports.
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    // The gate blocks the signals that it passes on, and a mask is inherited.
    SigSet::empty().thread_set_mask()?;
    Ok(command.exec())
}

fn listen(address: SocketAddr) -> io::Result<OwnedFd> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// A socket that the gate inherited would still be in the machine's network.
fn close_inherited() -> io::Result<()> {
    let entries: Vec<_> =
        fs::read_dir("/proc/self/fd")?.map(|it| Ok(it?.file_name())).collect::<io::Result<_>>()?;
    let descriptors = entries.iter().filter_map(|name| name.to_str()?.parse::<RawFd>().ok());
    for descriptor in descriptors.filter(|&it| it > libc::STDERR_FILENO) {
        // The listing's own is closed already, and Linux frees the others whatever it answers.
        let _ = close(descriptor);
    }
    Ok(())
}

fn enter_namespaces() -> anyhow::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .map_err(io::Error::from)
        .context("cannot make namespaces")?;
    // Each id stands for itself. The kernel takes a group only once setgroups is denied.
    for (file, text) in [
        ("uid_map", format!("{uid} {uid} 1")),
        ("setgroups", "deny".into()),
        ("gid_map", format!("{gid} {gid} 1")),
    ] {
        fs::write(format!("/proc/self/{file}"), text)
            .with_context(|| format!("cannot write {file}"))?;
    }
    loopback::bring_up().context("cannot bring up loopback")?;
    mounts::point_resolvers_at_the_gate()
}

/// Adds the fix. AppArmor lets the namespaces be made and refuses a later step, so any step counts.
fn with_hint(error: anyhow::Error) -> anyhow::Error {
    let errno = error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/kernel/{setting}")).is_ok_and(|it| it.trim() == value)
    };
    let hint = match errno.map(Errno::from_raw) {
        Some(Errno::ENOSPC) => {
            "raise the sysctls user.max_user_namespaces, user.max_net_namespaces and \
             user.max_mnt_namespaces"
        }
        Some(Errno::EPERM | Errno::EACCES) if is("unprivileged_userns_clone", "0") => {
            "set the sysctl kernel.unprivileged_userns_clone to 1"
        }
        Some(Errno::EPERM | Errno::EACCES) if is("apparmor_restrict_unprivileged_userns", "1") => {
            "give crawlgate an AppArmor profile that allows userns"
        }
        Some(Errno::EPERM | Errno::EACCES | Errno::ENOSYS) => {
            "allow user namespaces in the container or service that crawlgate runs in"
        }
        _ => return anyhow!("--isolate {error:#}"),
    };
    anyhow!("--isolate is not permitted here: {error:#}; {hint}, or leave out --isolate")
}

/// Makes the next `exec` leave no capability, even to root, and no way to gain one.
#[expect(unsafe_code, reason = "nix does not wrap PR_CAPBSET_DROP")]
fn drop_capabilities() -> nix::Result<()> {
    for capability in 0..libc::c_ulong::MAX {
        // SAFETY: the call takes a number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            // It is past the last one that this kernel knows.
            Err(Errno::EINVAL) if capability > 0 => break,
            dropped => dropped?,
        };
    }
    prctl::set_no_new_privs()
}
