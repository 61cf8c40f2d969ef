//! Private user, network and mount namespaces. The kernel passes no mount from a less privileged
//! namespace back to the machine's.

use std::fs::{self, File, Permissions};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{array, io, mem};

use anyhow::Context;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc::{self, __c_anonymous_ifr_ifru as Value, c_char, c_short, ifreq};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::socket::SockaddrIn;
use nix::sys::stat::Mode;
use nix::unistd::{getegid, geteuid};
use socket2::{Domain, Socket, Type};

use super::process::{descriptor_path, kernel_setting};

/// Mounted over for a moment, to hold a new file. Any directory that is sure to exist would do.
const STAGING_DIR: &str = "/dev";
const NONE: Option<&str> = None;

nix::ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, ifreq);
nix::ioctl_write_ptr_bad!(set_address, libc::SIOCSIFADDR, ifreq);
nix::ioctl_write_ptr_bad!(set_netmask, libc::SIOCSIFNETMASK, ifreq);

/// Moves this process, which must have one thread, into new namespaces. It keeps its user and group.
pub fn enter() -> anyhow::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .map_err(io::Error::from)
        .context("cannot make namespaces")?;
    let write = |file, text: &str| {
        fs::write(format!("/proc/self/{file}"), text).context(format!("cannot write {file}"))
    };
    write("uid_map", &format!("{uid} {uid} 1"))?;
    // The kernel accepts a map of groups only once setgroups is denied.
    write("setgroups", "deny")?;
    write("gid_map", &format!("{gid} {gid} 1"))
}

/// What an administrator must change, if `error` means that the system forbids namespaces.
pub fn remedy(error: &io::Error) -> Option<&'static str> {
    let is = |setting, value| kernel_setting(setting).is_some_and(|it| it == value);
    Some(match Errno::from_raw(error.raw_os_error()?) {
        Errno::ENOSPC => {
            "raise the sysctls user.max_user_namespaces, user.max_net_namespaces and \
             user.max_mnt_namespaces"
        }
        Errno::EPERM | Errno::EACCES if is("unprivileged_userns_clone", "0") => {
            "set the sysctl kernel.unprivileged_userns_clone to 1"
        }
        Errno::EPERM | Errno::EACCES if is("apparmor_restrict_unprivileged_userns", "1") => {
            "give crawlgate an AppArmor profile that allows userns"
        }
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => {
            "allow user namespaces in the container or service that crawlgate runs in"
        }
        _ => return None,
    })
}

/// Makes the next `exec` leave no capability, even to root, and no way to gain one.
pub fn drop_capabilities() -> nix::Result<()> {
    for capability in 0..libc::c_ulong::MAX {
        // SAFETY: the call takes a number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            // The number is past the last capability that this kernel knows.
            Err(Errno::EINVAL) if capability > 0 => break,
            dropped => dropped?,
        };
    }
    prctl::set_no_new_privs()
}

/// Brings up the one interface of a new network namespace, with `aliases` as further addresses.
pub fn bring_up_loopback(aliases: impl IntoIterator<Item = Ipv4Addr>) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let up = request(b"lo", Value { ifru_flags: libc::IFF_UP as c_short });
    // SAFETY: the call only reads the `ifreq`, whose union holds the member for that call.
    unsafe { set_flags(socket.as_raw_fd(), &up) }?;
    for (alias, number) in aliases.into_iter().zip(1..) {
        let label = format!("lo:{number}").into_bytes();
        let address = request(&label, Value { ifru_addr: sockaddr(alias) });
        // A loopback interface answers for its whole subnet, which would be a /24.
        let netmask = request(&label, Value { ifru_netmask: sockaddr(Ipv4Addr::BROADCAST) });
        // SAFETY: as above.
        unsafe {
            set_address(socket.as_raw_fd(), &address)?;
            set_netmask(socket.as_raw_fd(), &netmask)?;
        }
    }
    Ok(())
}

/// Shows read-only text in place of each named file of `directory`. A missing file stays missing.
pub fn replace_files(directory: &str, files: &[(&str, &str)]) -> io::Result<()> {
    files.iter().try_for_each(|(name, text)| cover(&Path::new(directory).join(name), text, 0o644))
}

/// Shows a file that nobody can open in place of `path`.
pub fn hide_file(path: &Path) -> io::Result<()> {
    cover(path, "", 0)
}

/// Shows a read-only directory in place of `directory`, which holds only those of the paths in
/// `kept` that are inside it. A kept file is a copy, and a kept directory is the real one.
pub fn hide_directory(directory: &Path, kept: &[PathBuf]) -> io::Result<()> {
    let kept = kept.iter().filter(|path| path.starts_with(directory));
    let kept: Vec<_> = kept.map(|path| Ok((path, File::open(path)?))).collect::<io::Result<_>>()?;
    mount_tmpfs(directory)?;
    for (path, mut original) in kept {
        if original.metadata()?.is_dir() {
            fs::create_dir_all(path)?;
            mount(Some(&descriptor_path(&original)), path, NONE, MsFlags::MS_BIND, NONE)?;
        } else {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            io::copy(&mut original, &mut File::create(path)?)?;
        }
    }
    make_read_only(directory)
}

/// Mounts a read-only file with this text and mode over `path`, unless `path` is missing.
fn cover(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    // The mount goes on a symlink itself: its target may be missing, hidden or replaced.
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let original = match open(path, flags, Mode::empty()) {
        Err(Errno::ENOENT) => return Ok(()),
        original => original?,
    };
    let staging = Path::new(STAGING_DIR);
    let staged = staging.join("file");
    mount_tmpfs(staging)?;
    fs::write(&staged, text)?;
    fs::set_permissions(&staged, Permissions::from_mode(mode))?;
    mount(Some(&staged), &descriptor_path(&original), NONE, MsFlags::MS_BIND, NONE)?;
    make_read_only(staging)?;
    Ok(umount2(staging, MntFlags::MNT_DETACH)?)
}

fn mount_tmpfs(directory: &Path) -> io::Result<()> {
    Ok(mount(Some("crawlgate"), directory, Some("tmpfs"), MsFlags::empty(), NONE)?)
}

fn make_read_only(directory: &Path) -> io::Result<()> {
    Ok(mount(NONE, directory, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?)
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
