//! What the command sees in place of the machine's resolver settings. The kernel passes no mount
//! from a less privileged namespace back to the machine's.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;

use super::loopback::GATE_ADDRESS;

/// Where nscd and systemd-resolved keep the sockets on which they would answer from outside.
const RESOLVER_SOCKETS: [&str; 3] = ["/run/nscd", "/var/run/nscd", "/run/systemd/resolve"];
/// Mounted over for a moment, to hold the new files. Any directory that is sure to exist would do.
const STAGING_DIR: &str = "/dev";
const NONE: Option<&str> = None;

pub fn point_resolvers_at_the_gate() -> anyhow::Result<()> {
    let nsswitch = fs::read("/etc/nsswitch.conf").unwrap_or_default();
    let files = [
        ("resolv.conf", format!("nameserver {GATE_ADDRESS}\n")),
        ("hosts", "127.0.0.1 localhost\n".into()),
        ("nsswitch.conf", hosts_from_dns(&String::from_utf8_lossy(&nsswitch))),
    ];
    replace_in_etc(&files).context("cannot replace the resolver's files in /etc")?;
    for directory in RESOLVER_SOCKETS.into_iter().filter(|it| Path::new(it).is_dir()) {
        mount_tmpfs(directory, MsFlags::MS_RDONLY)
            .with_context(|| format!("cannot hide {directory}"))?;
    }
    Ok(())
}

fn replace_in_etc(files: &[(&str, String)]) -> io::Result<()> {
    mount_tmpfs(STAGING_DIR, MsFlags::empty())?;
    for (name, text) in files {
        let staged = Path::new(STAGING_DIR).join(name);
        fs::write(&staged, text)?;
        // The mount goes on a symlink itself: its target may be missing, hidden or replaced.
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let original = match open(&Path::new("/etc").join(name), flags, Mode::empty()) {
            // What a resolver does without the file is what ours would tell it.
            Err(Errno::ENOENT) => continue,
            original => original?,
        };
        let target = format!("/proc/self/fd/{}", original.as_raw_fd());
        mount(Some(&staged), target.as_str(), NONE, MsFlags::MS_BIND, NONE)?;
    }
    mount(NONE, STAGING_DIR, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?;
    Ok(umount2(STAGING_DIR, MntFlags::MNT_DETACH)?)
}

fn mount_tmpfs(directory: &str, flags: MsFlags) -> io::Result<()> {
    Ok(mount(Some("crawlgate"), directory, Some("tmpfs"), flags, NONE)?)
}

/// The other databases stay, since the user's own name may come from one of them.
fn hosts_from_dns(nsswitch: &str) -> String {
    let database = |line: &str| line.split(':').next().unwrap_or_default().trim().to_owned();
    let others = nsswitch.lines().filter(|line| database(line) != "hosts");
    others.chain(["hosts: files dns", ""]).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_database_changes() {
        let nsswitch = "passwd: files sss\n hosts :\tresolve [!UNAVAIL=return] dns\r\nrpc: db";
        assert_eq!(hosts_from_dns(nsswitch), "passwd: files sss\nrpc: db\nhosts: files dns\n");
        assert_eq!(hosts_from_dns(""), "hosts: files dns\n");
    }
}
