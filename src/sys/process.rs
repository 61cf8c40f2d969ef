//! This process: its streams, descriptors, signals and children.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io, mem};

use nix::libc::{self, SI_KERNEL, STDERR_FILENO, waitpid};
use nix::sys::prctl::{set_child_subreaper, set_pdeathsig, set_thp_disable};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::fstat;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, close, dup2_stderr, dup2_stdin, dup2_stdout};

/// A path that leads to the running program, even after an upgrade has replaced its file.
pub const EXECUTABLE: &str = "/proc/self/exe";

pub struct CaughtSignal {
    pub signal: Signal,
    /// The kernel sent the signal, as it does for a terminal's keys, rather than another process.
    pub is_from_kernel: bool,
}

/// What a process holds only because its parent did: descriptors, streams and a working directory.
pub struct Inheritance(Vec<RawFd>);

impl Inheritance {
    /// Call this before anything opens a file.
    pub fn list() -> io::Result<Self> {
        let others = descriptors()?.into_iter().filter(|&it| it > STDERR_FILENO);
        // The listing's own descriptor is closed already, and its number will be used again.
        let is_open = |it: &RawFd| fs::symlink_metadata(descriptor_path(it)).is_ok();
        Ok(Self(others.filter(is_open).collect()))
    }

    /// Closes all descriptors but the standard streams.
    pub fn close_descriptors(self) {
        // Linux frees a descriptor even on an error.
        self.0.into_iter().for_each(|descriptor| _ = close(descriptor));
    }

    /// Lets go of everything, for a process that may outlive its parent.
    pub fn release(self) {
        self.close_descriptors();
        let _ = env::set_current_dir("/");
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ = (dup2_stdin(&null), dup2_stdout(&null), dup2_stderr(&null));
        }
    }
}

/// A short path to an open file or directory, however long its real path is.
pub fn descriptor_path(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

pub(super) fn descriptors() -> io::Result<Vec<RawFd>> {
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
}

/// The random id that the kernel took at boot, which its containers share.
pub fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Raises the limit on descriptors as far as is allowed.
pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// What to append to the message of `error`: the fix if descriptors have run out, or else nothing.
pub fn descriptor_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n, or LimitNOFILE)",
        _ => "",
    }
}

/// Asks for the shortest time slice, which makes Linux 6.12 and later run this thread sooner after
/// it wakes. Threads and processes that it starts afterwards inherit that.
pub fn prefer_low_latency() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: the structure holds only integers, and both calls stay within the size that they are
    // given.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Makes this process the parent of any descendant whose own parent ends.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(true)?)
}

/// Waits for a child to end, and returns its id and raw status. Returns `None` if there is no child.
pub fn reap_child() -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: the call writes one integer. nix's wrapper fails for a real-time signal's status.
    let child = unsafe { waitpid(-1, &raw mut status, 0) };
    (child > 0).then(|| (Pid::from_raw(child), status))
}

pub fn has_children() -> bool {
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT).is_ok()
}

/// Whether stderr leads to systemd's journal. Programs whose stderr leads elsewhere inherit
/// `JOURNAL_STREAM` too, so the variable names the stream's device and inode.
pub fn stderr_is_journal() -> bool {
    let stream = fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}

/// A blocking iterator over the signals in `set`, which every thread must have blocked.
pub fn blocked_signals(set: &SigSet) -> io::Result<impl Iterator<Item = CaughtSignal> + use<>> {
    Ok(SignalFd::with_flags(set, SfdFlags::SFD_CLOEXEC)?.filter_map(|info| {
        let signal = Signal::try_from(info.ssi_signo.cast_signed()).ok()?;
        Some(CaughtSignal { signal, is_from_kernel: info.ssi_code == SI_KERNEL })
    }))
}

/// Makes `command` begin with the signal mask `mask`, and get SIGTERM when the thread that started
/// its process ends.
pub fn tie_to_parent(command: &mut Command, mask: SigSet) -> &mut Command {
    let prepare = move || {
        // The gate's allocator turns transparent huge pages off, which the command would inherit. It
        // does so before `main`, so what the gate itself inherited is unknown.
        let _ = set_thp_disable(false);
        Ok(set_pdeathsig(Signal::SIGTERM).and_then(|()| mask.thread_set_mask())?)
    };
    // SAFETY: `prepare` makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// The value of the sysctl `kernel.NAME`.
pub fn kernel_setting(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().into())
}
