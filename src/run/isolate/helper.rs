//! The process that makes the namespaces and then becomes the command. Its arguments are the
//! command, and its stdin is the channel to the gate.

use std::net::UdpSocket;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, io};

use anyhow::{Context, anyhow};
use nix::libc::EINVAL;
use nix::sys::signal::SigSet;

use super::{GATE_ADDRESS, HelperMessage, WEB_ADDRESSES, dns};
use crate::daemon::bind;
use crate::policy::address::ISOLATED_SITES;
use crate::run::variables::Variables;
use crate::sys::channel::Channel;
use crate::sys::{namespace, process};

/// The name under which the program is the helper. A hidden subcommand would show in completions.
pub(super) const NAME: &str = "crawlgate-isolate";

/// Where nscd and systemd-resolved keep the sockets on which they would answer from outside.
const RESOLVER_SOCKETS: [&str; 3] = ["/run/nscd", "/var/run/nscd", "/run/systemd/resolve"];

/// Whether this process was started as the helper.
pub fn is_called() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

/// Returns only if the command does not run. Call this before anything opens a file or a thread.
pub fn main() -> ExitCode {
    // A socket that the gate inherited would still be in the machine's network.
    let closed = process::close_inherited_descriptors();
    let Ok(channel) = io::stdin().as_fd().try_clone_to_owned().map(Channel::from) else {
        return ExitCode::FAILURE;
    };
    let message = match become_command(&channel, closed) {
        Ok(error) => HelperMessage::CannotRun { errno: error.raw_os_error().unwrap_or(EINVAL) },
        Err(error) => HelperMessage::Failed(format!("{error:#}")),
    };
    // A gate that has gone has already told the user why.
    let _ = channel.send(&message, None);
    ExitCode::FAILURE
}

/// Returns only on failure. The `Ok` value is the error of `exec`.
fn become_command(channel: &Channel, closed: io::Result<()>) -> anyhow::Result<io::Error> {
    let (ports, _) = channel.receive::<Vec<u16>>()?.context("the gate has gone")?;
    closed.context("--isolate cannot list its open files")?;
    isolate().map_err(with_remedy)?;
    namespace::drop_capabilities().context("--isolate cannot give up its capabilities")?;

    let hand_over = |socket: BorrowedFd| channel.send(&HelperMessage::Socket, Some(socket));
    let web = ports.into_iter().flat_map(|port| WEB_ADDRESSES.map(|ip| (ip, port)));
    // The proxy's port is picked last, so that it cannot be one of the others.
    for address in web.chain([(GATE_ADDRESS, 0)]) {
        hand_over(bind(address.into(), "--port")?.as_fd())?;
    }
    let dns = UdpSocket::bind((GATE_ADDRESS, dns::PORT)).context("--isolate cannot serve DNS")?;
    hand_over(dns.as_fd())?;

    let (variables, stdin) = channel.receive::<Variables>()?.context("the gate has gone")?;
    let mut command = variables.command(&Vec::from_iter(env::args_os().skip(1)))?;
    command.stdin(stdin.context("no stdin was given")?);
    Ok(process::tie_to_parent(&mut command, SigSet::empty()).exec())
}

/// Enters the namespaces, and points every resolver in them at the gate's name server.
fn isolate() -> anyhow::Result<()> {
    namespace::enter()?;
    namespace::bring_up_loopback(ISOLATED_SITES).context("cannot bring up loopback")?;
    let nsswitch = fs::read("/etc/nsswitch.conf").unwrap_or_default();
    // A resolver whose file is missing already does what the replacement would tell it.
    let files = [
        ("resolv.conf", &*format!("nameserver {GATE_ADDRESS}\n")),
        ("hosts", "127.0.0.1 localhost\n"),
        ("nsswitch.conf", &*hosts_from_dns(&String::from_utf8_lossy(&nsswitch))),
    ];
    namespace::replace_files("/etc", &files)
        .context("cannot replace the resolver's files in /etc")?;
    for directory in RESOLVER_SOCKETS.into_iter().filter(|it| Path::new(it).is_dir()) {
        namespace::hide(directory).with_context(|| format!("cannot hide {directory}"))?;
    }
    Ok(())
}

/// AppArmor lets the namespaces be made and refuses a later step, so any step's error may need this.
fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().and_then(namespace::remedy) {
        Some(remedy) => {
            anyhow!("--isolate is not permitted here: {error:#}; {remedy}, or leave out --isolate")
        }
        None => anyhow!("--isolate {error:#}"),
    }
}

/// Rewrites nsswitch.conf. The other databases stay, since the user's name may come from one.
fn hosts_from_dns(nsswitch: &str) -> String {
    let is_hosts = |line: &str| line.split(':').next().is_some_and(|it| it.trim() == "hosts");
    let others = nsswitch.lines().filter(|line| !is_hosts(line));
    others.chain(["hosts: files dns", ""]).collect::<Vec<_>>().join("\n")
}

#[test]
fn only_the_hosts_database_changes() {
    let nsswitch = "passwd: files sss\n hosts :\tresolve [!UNAVAIL=return] dns\r\nrpc: db";
    assert_eq!(hosts_from_dns(nsswitch), "passwd: files sss\nrpc: db\nhosts: files dns\n");
    assert_eq!(hosts_from_dns(""), "hosts: files dns\n");
}
