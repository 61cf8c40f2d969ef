//! The command's process: its start, the signals that are passed on to it, and its end.
//!
//! The command stays in the gate's process group, so that it can use the terminal and job control
//! works.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::{io, iter, thread};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, SigmaskHow, kill, raise};
use nix::unistd::{Pid, getpgid, getpgrp};
use tokio::sync::mpsc::{self, Receiver};

use crate::sys::process::{CaughtSignal, blocked_signals, tie_to_parent};

const FORWARDED: [Signal; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
/// The terminal sends these to its whole foreground group.
const KEYBOARD_SIGNALS: [Signal; 3] = [SIGINT, SIGQUIT, SIGTSTP];

/// The signals that are meant for the command. They are blocked rather than handled, so that the
/// command inherits the gate's dispositions, such as the SIGHUP that `nohup` ignores.
pub struct SignalForwarder {
    queue: Receiver<CaughtSignal>,
    inherited_mask: SigSet,
}

/// The command's process, which need not be a child of this one.
pub struct Process {
    pid: Pid,
    wait: Box<dyn FnOnce() -> io::Result<ExitStatus> + Send>,
}

impl Process {
    pub fn new(pid: Pid, wait: impl FnOnce() -> io::Result<ExitStatus> + Send + 'static) -> Self {
        Self { pid, wait: Box::new(wait) }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn wait(self) -> io::Result<ExitStatus> {
        (self.wait)()
    }
}

impl From<Child> for Process {
    fn from(mut child: Child) -> Self {
        Self::new(Pid::from_raw(child.id().cast_signed()), move || child.wait())
    }
}

impl SignalForwarder {
    /// Blocks the signals. Call this before any thread starts, so that all inherit the mask.
    pub fn block() -> io::Result<Self> {
        let set = SigSet::from_iter(FORWARDED);
        let inherited_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let mut signals = blocked_signals(&set)?;
        let (sender, queue) = mpsc::channel(FORWARDED.len());
        let pass_on = move || signals.try_for_each(|it| sender.blocking_send(it));
        thread::Builder::new().name("signals".into()).spawn(pass_on)?;
        Ok(Self { queue, inherited_mask })
    }

    /// Starts a command with the mask that the gate inherited. Call this on the main thread, whose
    /// end sends the command SIGTERM: without the gate it would crawl on against a closed port.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        tie_to_parent(&mut command, self.inherited_mask).spawn()
    }

    /// A terminating signal that arrived before the command was started.
    pub fn pending_termination(&mut self) -> Option<Signal> {
        let mut signals = iter::from_fn(|| Some(self.queue.try_recv().ok()?.signal));
        signals.find(|signal| matches!(signal, SIGINT | SIGQUIT | SIGTERM))
    }

    /// Waits for a signal, and passes it on to `command`.
    pub async fn forward_next(&mut self, command: Pid) -> Option<Signal> {
        let CaughtSignal { signal, is_from_kernel } = self.queue.recv().await?;
        // Many crawlers stop gracefully at one Ctrl-C and abort at the second, so a signal that the
        // terminal has delivered to the command is not sent again.
        let is_from_keyboard = is_from_kernel && KEYBOARD_SIGNALS.contains(&signal);
        if !(is_from_keyboard && getpgid(Some(command)) == Ok(getpgrp())) {
            // The command may just have ended.
            let _ = kill(command, signal);
        }
        Some(signal)
    }

    /// Stops the gate as an unblocked SIGTSTP would, and returns when the job is continued.
    pub fn suspend(&self) -> io::Result<()> {
        let stop = SigSet::from(SIGTSTP);
        raise(SIGTSTP)?;
        stop.thread_unblock()?;
        Ok(stop.thread_block()?)
    }
}

/// The exit code that a shell would report for the command.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8
}
