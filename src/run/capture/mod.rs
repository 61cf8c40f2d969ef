//! Capture: a connection that the command opens directly to a web port goes to the gate instead.
//!
//! The command runs below a [`supervisor`], which is this program run again, and which sees every
//! `connect` of the command and its children. For a web port, it connects the caller's socket to
//! itself over loopback, and sends the other end to the run with the address that was dialled. It
//! lets all other connections go on, and only tells the run of them for the summary.
//!
//! The supervisor is a process of its own because a filter cannot be taken off. It stays for as long
//! as any process under the filter, so that a database stays within reach even after the run has
//! gone. A process can have only one such filter, so a run inside another registers with the
//! supervisor that is there.

mod loopback;
pub mod supervisor;
mod unchecked;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub use self::unchecked::Unchecked;
use super::child::{Process, SignalForwarder};
use super::entrances::Entrances;
use super::variables::Variables;
use crate::sys::channel::Channel;
use crate::sys::other_process::lineage;
use crate::sys::process::EXECUTABLE;

/// A run's link to the supervisor.
pub struct Capture {
    channel: Arc<Channel>,
    reader: JoinHandle<Unchecked>,
}

/// What a run asks of the supervisor.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub ports: BTreeSet<u16>,
    /// The address in the proxy variables, to which connections are neither captured nor counted.
    pub proxy: SocketAddr,
}

pub enum NotStarted {
    /// The system forbids capture, for this reason.
    Forbidden(String),
    /// The command itself cannot be run.
    CannotRun(io::Error),
}

/// What the supervisor tells a run.
#[derive(Serialize, Deserialize)]
enum Message {
    /// Carries the gate's end of a connection that was meant for this address.
    Captured(SocketAddr),
    Unchecked(SocketAddr),
    /// A process made a connection, and the supervisor was not allowed to see where to.
    Unseen,
    Command(CommandEvent),
    /// The rules of a run inside another are in force.
    Registered,
}

#[derive(Serialize, Deserialize)]
enum CommandEvent {
    Forbidden(String),
    CannotRun {
        errno: i32,
    },
    Started {
        pid: i32,
    },
    /// `has_survivors` says that other processes are left, for which the supervisor stays.
    Exited {
        status: i32,
        has_survivors: bool,
    },
}

impl Capture {
    /// Starts the command below a new supervisor. Call this on the main thread.
    pub fn start(
        command: &[OsString],
        variables: &Variables,
        rules: &Rules,
        signals: &SignalForwarder,
        entrances: &Entrances,
    ) -> io::Result<Result<(Self, Process), NotStarted>> {
        let (channel, far_end) = Channel::pair()?;
        let mut supervisor = variables.command(&[&[EXECUTABLE.into()], command].concat())?;
        supervisor.arg0(supervisor::NAME).stdin(far_end);
        let mut supervisor = match signals.spawn(supervisor) {
            Ok(supervisor) => supervisor,
            Err(error) => {
                return Ok(Err(NotStarted::Forbidden(format!(
                    "{EXECUTABLE} cannot be run: {error}"
                ))));
            }
        };
        channel.send(rules, Some(io::stdin().as_fd()))?;
        let (capture, events) = Self::listen(channel, entrances)?;

        let lost = || io::Error::other("the process that captures connections was killed");
        let not_started = match events.recv().map_err(|_| lost())? {
            CommandEvent::Started { pid } => {
                let wait = move || {
                    let Ok(CommandEvent::Exited { status, has_survivors }) = events.recv() else {
                        return Err(lost());
                    };
                    if !has_survivors {
                        supervisor.wait()?;
                    }
                    Ok(ExitStatus::from_raw(status))
                };
                return Ok(Ok((capture, Process::new(Pid::from_raw(pid), wait))));
            }
            CommandEvent::Forbidden(why) => NotStarted::Forbidden(why),
            CommandEvent::CannotRun { errno } => {
                NotStarted::CannotRun(io::Error::from_raw_os_error(errno))
            }
            CommandEvent::Exited { .. } => return Err(io::ErrorKind::InvalidData.into()),
        };
        supervisor.wait()?;
        Ok(Err(not_started))
    }

    /// Registers with the supervisor of an enclosing run, if there is one. From then on it captures
    /// for this run's children, and leaves this run's own connections alone.
    pub fn register(rules: &Rules, entrances: &Entrances) -> io::Result<Option<Self>> {
        let found = lineage(Pid::parent()).find_map(|ancestor| {
            let channel = Channel::connect(&supervisor::address(ancestor)).ok()?;
            (channel.peer().ok()? == ancestor).then_some(channel)
        });
        let Some(channel) = found else { return Ok(None) };
        channel.send(rules, None)?;
        match channel.receive()? {
            Some((Message::Registered, _)) => Ok(Some(Self::listen(channel, entrances)?.0)),
            _ => Err(io::Error::other("the enclosing run takes no more runs; start fewer at once")),
        }
    }

    /// Ends the capture, after which connections to web ports are refused.
    pub fn finish(self) -> Unchecked {
        self.channel.shut_down();
        self.reader.join().unwrap_or_default()
    }

    fn listen(
        channel: Channel,
        entrances: &Entrances,
    ) -> io::Result<(Self, mpsc::Receiver<CommandEvent>)> {
        let channel = Arc::new(channel);
        let entrances = entrances.clone();
        let (events, receiver) = mpsc::channel();
        let source = channel.clone();
        let read = move || {
            let mut unchecked = Unchecked::default();
            while let Ok(Some((message, socket))) = source.receive() {
                match (message, socket) {
                    (Message::Captured(dialled), Some(socket)) => {
                        entrances.add_captured(TcpStream::from(socket), dialled);
                    }
                    (Message::Unchecked(address), _) => unchecked.add(address),
                    (Message::Unseen, _) => unchecked.add_unseen(),
                    (Message::Command(event), _) => drop(events.send(event)),
                    // A socket is missing if the gate is out of descriptors. Its client is reset.
                    (Message::Captured(_), None) | (Message::Registered, _) => {}
                }
            }
            unchecked
        };
        let reader = thread::Builder::new().name("capture".into()).spawn(read)?;
        Ok((Self { channel, reader }, receiver))
    }
}
