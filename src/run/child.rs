//! The command's process: its start, the signals that it is passed, and its end.
//!
//! It stays in our process group, so that it can use the terminal and job control works.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::{io, iter, thread};

use nix::libc::SI_KERNEL;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgid, getpgrp};
use tokio::sync::mpsc::{self, Receiver};

use super::variables::Variables;

const FORWARDED: [Signal; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
/// The terminal sends these to its whole foreground group.
const KEYBOARD_SIGNALS: [Signal; 3] = [SIGINT, SIGQUIT, SIGTSTP];

/// The signals that are meant for the command. They are blocked and not handled, so that the
/// command inherits what we did, such as the SIGHUP that `nohup` ignores.
pub struct SignalForwarder {
    queue: Receiver<CaughtSignal>,
    inherited_mask: SigSet,
}

pub struct CaughtSignal {
    pub signal: Signal,
    from_keyboard: bool,
}

impl SignalForwarder {
    /// Call it before any thread starts.
    pub fn block() -> io::Result<Self> {
        let set = SigSet::from_iter(FORWARDED);
        let inherited_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let source = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)?;
        let (sender, queue) = mpsc::channel(FORWARDED.len());
        thread::Builder::new().name("signals".into()).spawn(move || {
            source
                .filter_map(|info| CaughtSignal::from_info(&info))
                .try_for_each(|it| sender.blocking_send(it))
        })?;
        Ok(Self { queue, inherited_mask })
    }

    /// Starts a command as if we had blocked nothing. Call it on the main thread: the command is
    /// sent SIGTERM if that ends first, since it would crawl on against a closed port.
    pub fn spawn(&self, words: &[OsString], variables: &Variables) -> io::Result<Child> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        variables.apply_to(&mut command);
        let mask = self.inherited_mask;
        let prepare = move || Ok(set_pdeathsig(SIGTERM).and_then(|()| mask.thread_set_mask())?);
        #[allow(unsafe_code, reason = "only the forked child can set its own mask")]
        // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(prepare)
        };
        command.args(arguments).spawn()
    }

    /// A terminating signal that arrived before the command was started.
    pub fn pending_termination(&mut self) -> Option<Signal> {
        let mut signals = iter::from_fn(|| Some(self.queue.try_recv().ok()?.signal));
        signals.find(|signal| matches!(signal, SIGINT | SIGQUIT | SIGTERM))
    }

    pub async fn next(&mut self) -> Option<CaughtSignal> {
        self.queue.recv().await
    }

    /// Does what SIGTSTP would have done to us, and returns when the job is continued.
    pub fn suspend(&self) -> io::Result<()> {
        let stop = SigSet::from(SIGTSTP);
        raise(SIGTSTP)?;
        stop.thread_unblock()?;
        Ok(stop.thread_block()?)
    }
}

impl CaughtSignal {
    /// Many crawlers stop gracefully at one Ctrl-C and abort at the second, so one that the
    /// terminal has delivered to the command is not sent again.
    pub fn forward_to(&self, command: Pid) {
        if !(self.from_keyboard && getpgid(Some(command)) == Ok(getpgrp())) {
            // The command may just have ended.
            let _ = kill(command, self.signal);
        }
    }

    fn from_info(info: &siginfo) -> Option<Self> {
        let signal = Signal::try_from(info.ssi_signo.cast_signed()).ok()?;
        Some(Self {
            signal,
            from_keyboard: info.ssi_code == SI_KERNEL && KEYBOARD_SIGNALS.contains(&signal),
        })
    }
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}
