//! The process that makes the namespaces and then becomes the command. Its arguments are the
//! command, and its stdin is the channel to the gate.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, io};

use anyhow::{Context, anyhow, ensure};
use nix::libc::EINVAL;
use nix::sys::signal::SigSet;

use super::network::GATE_ADDRESS;
use super::{HelperMessage, HiddenFiles, dns};
use crate::daemon::bind;
use crate::run::variables::Variables;
use crate::sys::channel::Channel;
use crate::sys::namespace;
use crate::sys::process::{self, Inheritance};

/// The name under which the program is the helper.
pub const NAME: &str = "crawlgate-isolate";

/// Where nscd and systemd-resolved keep the sockets on which they would answer from outside.
const RESOLVER_SOCKETS: [&str; 3] = ["/run/nscd", "/var/run/nscd", "/run/systemd/resolve"];

/// Returns only if the command does not run. Call this before anything opens a file or a thread.
pub fn main() -> ExitCode {
    // A socket that the gate inherited would still be in the machine's network.
    let closed = Inheritance::list().map(Inheritance::close_descriptors);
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
    let (addresses, _) = channel.receive::<Vec<SocketAddr>>()?.context("the gate has gone")?;
    closed.context("--isolate cannot list its open files")?;
    isolate(&addresses).map_err(with_remedy)?;
    namespace::drop_capabilities().context("--isolate cannot give up its capabilities")?;

    let hand_over = |socket: BorrowedFd| channel.send(&HelperMessage::Socket, Some(socket));
    // The proxy's port is picked last, so that it cannot be one of the others.
    for address in addresses.into_iter().chain([(GATE_ADDRESS, 0).into()]) {
        hand_over(bind(address, "--port or --passthrough")?.as_fd())?;
    }
    let dns = UdpSocket::bind((GATE_ADDRESS, dns::PORT)).context("--isolate cannot serve DNS")?;
    hand_over(dns.as_fd())?;

    let received = channel.receive::<(Variables, HiddenFiles)>()?;
    let ((variables, hidden), stdin) = received.context("the gate has gone")?;
    hide(&hidden)?;
    let mut command = variables.command(&Vec::from_iter(env::args_os().skip(1)))?;
    command.stdin(stdin.context("no stdin was given")?);
    Ok(process::tie_to_parent(&mut command, SigSet::empty()).exec())
}

/// Enters the namespaces, and points every resolver in them at the gate's name server.
fn isolate(addresses: &[SocketAddr]) -> anyhow::Result<()> {
    namespace::enter()?;
    let aliases = BTreeSet::from_iter(addresses.iter().filter_map(|address| match address.ip() {
        IpAddr::V4(ip) if !ip.is_loopback() => Some(ip),
        _ => None,
    }));
    namespace::bring_up_loopback(aliases).context("cannot bring up loopback")?;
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
        namespace::hide_directory(directory.as_ref(), &[])
            .with_context(|| format!("cannot hide {directory}"))?;
    }
    Ok(())
}

fn hide(HiddenFiles { hidden, kept }: &HiddenFiles) -> anyhow::Result<()> {
    let existing = |paths: &[OsString]| -> BTreeSet<PathBuf> {
        paths.iter().filter_map(|path| fs::canonicalize(path).ok()).collect()
    };
    let kept = Vec::from_iter(existing(kept));
    let working_dir = env::current_dir().ok();
    // A directory sorts before what it holds, which is then no longer there to hide.
    for path in existing(hidden) {
        let hidden = if path.is_dir() {
            ensure!(
                !working_dir.as_ref().is_some_and(|dir| dir.starts_with(&path)),
                "--isolate hides the gate's directory {}, which holds the working directory; start \
                 from another directory, or name another --state-dir or page_cache.dir",
                path.display()
            );
            namespace::hide_directory(&path, &kept)
        } else if path.is_file() {
            namespace::hide_file(&path)
        } else {
            continue;
        };
        hidden.with_context(|| format!("--isolate cannot hide {}", path.display()))?;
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
