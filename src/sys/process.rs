//! This process: its streams, descriptors, signals and children.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

use nix::libc::{SI_KERNEL, STDERR_FILENO};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::fstat;
use nix::unistd::close;

/// A path that leads to the running program, even after an upgrade has replaced its file.
pub const EXECUTABLE: &str = "/proc/self/exe";

pub struct CaughtSignal {
    pub signal: Signal,
    /// The kernel sent the signal, as it does for a terminal's keys, rather than another process.
    pub is_from_kernel: bool,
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

/// Closes all descriptors but the standard streams. Call this before anything opens a file.
pub fn close_inherited_descriptors() -> io::Result<()> {
    for descriptor in descriptors()?.into_iter().filter(|&it| it > STDERR_FILENO) {
        // The listing's own descriptor is closed already. Linux frees the others even on an error.
        let _ = close(descriptor);
    }
    Ok(())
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
    let prepare = move || Ok(set_pdeathsig(Signal::SIGTERM).and_then(|()| mask.thread_set_mask())?);
    // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// The value of the sysctl `kernel.NAME`.
pub fn kernel_setting(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().into())
}
