//! The process that starts the command under the filter, and answers its calls. Its arguments are
//! the command, its environment is the command's, and its stdin is the channel to the run.
//!
//! One thread takes the filter, starts the command and collects every descendant that ends. The main
//! thread answers the calls. Others wait for runs to register and to end.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, io, thread};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::loopback::Loopback;
use super::{CommandEvent, Message, Rules};
use crate::sys::channel::{Channel, ChannelListener};
use crate::sys::other_process::{ForeignSocket, Protocol, lineage};
use crate::sys::process::{
    Inheritance, adopt_orphans, has_children, prefer_low_latency, raise_descriptor_limit,
    reap_child, tie_to_parent,
};
use crate::sys::seccomp::{Answer, Call, CallKind, Interceptor};

/// The name under which the program is the supervisor.
pub const NAME: &str = "crawlgate-capture";
/// How long all calls wait for a run that has fallen behind, before it counts as stalled.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_INNER_RUNS: usize = 4096;
/// Lookups over TCP are not worth a line in the summary.
const DNS_PORT: u16 = 53;
/// Programs learn their own address by connecting a UDP socket to this port, and send nothing.
const PROBED_PORT: u16 = 80;

struct Supervisor {
    outermost: Arc<Run>,
    /// The runs that have been started inside the outermost one.
    inner: Mutex<Vec<Arc<Run>>>,
    /// The command, for as long as it lives.
    command: Mutex<Option<Pid>>,
}

struct Run {
    pid: Pid,
    rules: Rules,
    channel: Channel,
    has_ended: AtomicBool,
    /// The run has stopped reading its channel, as when it is suspended.
    is_stalled: AtomicBool,
}

/// The name at which the supervisor with this id takes registrations.
pub(super) fn address(supervisor: Pid) -> String {
    format!("{NAME}-{supervisor}")
}

/// Linux takes the unspecified address for loopback too.
pub(super) fn is_this_machine(address: &SocketAddr) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified()
}

/// Returns only if the run has gone. Call this before anything opens a file or starts a thread.
pub fn main() -> ExitCode {
    let Err(_) = serve();
    ExitCode::FAILURE
}

fn serve() -> anyhow::Result<Infallible> {
    // Signals for the process group are the command's. This process ends when its last child has.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let inheritance = Inheritance::list()?;
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Some((rules, Some(stdin))) = channel.receive()? else { anyhow::bail!("the run has gone") };
    let supervisor = Arc::new(Supervisor {
        outermost: Run::new(Pid::parent(), rules, channel),
        inner: Mutex::default(),
        command: Mutex::default(),
    });
    let mut loopback = match adopt_orphans().and_then(|()| Loopback::bind()) {
        Ok(loopback) => loopback,
        Err(error) => supervisor.give_up(CommandEvent::Forbidden(error.to_string())),
    };
    // Without the name, a run inside this one goes without a capture of its own.
    if let Ok(listener) = ChannelListener::bind(&address(Pid::this())) {
        let supervisor = supervisor.clone();
        thread::Builder::new().spawn(move || supervisor.take_registrations(&listener))?;
    }

    let (sender, installed) = mpsc::channel();
    let parent = supervisor.clone();
    thread::Builder::new().spawn(move || {
        let installed = Interceptor::install();
        let may_start = installed.is_ok();
        // The main thread reports an error, since this one may have a filter that nobody answers.
        if sender.send(installed).is_ok() && may_start {
            parent.run_command(stdin, mask, inheritance);
        }
    })?;
    let interceptor = match installed.recv()? {
        Ok(interceptor) => interceptor,
        Err(why) => supervisor.give_up(CommandEvent::Forbidden(why.to_string())),
    };
    // Until a call has been received here, a signal to its caller can make it fail with EINTR.
    prefer_low_latency();
    loop {
        let call = interceptor.next()?;
        let socket = ForeignSocket { thread: call.thread(), descriptor: call.socket() };
        let answer = match call.kind() {
            CallKind::PeerName => match loopback.dialled(&socket) {
                Some(site) if interceptor.is_waiting(&call) && call.write_peer(site).is_ok() => {
                    Answer::Succeed
                }
                _ => Answer::Continue,
            },
            CallKind::Connect | CallKind::Send => {
                supervisor.judge(&interceptor, &mut loopback, &call, &socket)
            }
        };
        interceptor.answer(call, answer);
    }
}

impl Supervisor {
    /// Decides a connect or a send.
    fn judge(
        &self,
        interceptor: &Interceptor,
        loopback: &mut Loopback,
        call: &Call,
        socket: &ForeignSocket,
    ) -> Answer {
        let is_connect = call.kind() == CallKind::Connect;
        let destinations = call.destinations();
        if destinations.as_ref().is_ok_and(Vec::is_empty) {
            return Answer::Continue;
        }
        // The gate of an inner run makes its own checks.
        let Some(run) = self.run_of(call.thread()) else { return Answer::Continue };
        let Ok(destinations) = destinations else {
            if is_connect && interceptor.is_waiting(call) && run.is_listening() {
                run.tell(&Message::Unseen);
            }
            return Answer::Continue;
        };
        let for_site = destinations.iter().copied().find(|it| run.captures(it));
        if for_site.is_none() && !is_connect {
            return Answer::Continue;
        }
        match (socket.protocol(), for_site) {
            (Ok(Protocol::Udp), Some(site)) if is_connect && site.port() == PROBED_PORT => {}
            // The gate cannot read QUIC. Its clients fall back to TCP.
            (Ok(Protocol::Udp), Some(_)) => return Answer::Fail(Errno::ENETUNREACH),
            (Ok(Protocol::Tcp), _) if !is_connect => {}
            (Ok(Protocol::Tcp), Some(site)) if socket.is_in_our_network() => {
                let redirect = || loopback.redirect(interceptor, call, socket, site);
                return run.take_connection(site, redirect);
            }
            (Ok(Protocol::Tcp), _) => run.note_unchecked(destinations[0]),
            // The descriptor may be no socket, but a site must not be reached on a guess.
            (Err(_), Some(_)) => return Answer::Fail(Errno::ECONNREFUSED),
            _ => {}
        }
        Answer::Continue
    }

    /// The innermost run above the thread, or `None` if the thread is an inner run's own.
    fn run_of(&self, thread: Pid) -> Option<Arc<Run>> {
        let inner = self.inner.lock();
        if !inner.is_empty() {
            let below_this = lineage(thread).take_while(|&process| process != Pid::this());
            for (depth, process) in below_this.enumerate() {
                if let Some(run) = inner.iter().find(|run| run.pid == process) {
                    return (depth > 0).then(|| run.clone());
                }
            }
        }
        Some(self.outermost.clone())
    }

    /// Runs on the thread that has the filter. Ends the process once no descendant is left.
    fn run_command(self: Arc<Self>, stdin: OwnedFd, mask: SigSet, inheritance: Inheritance) -> ! {
        let mut words = env::args_os().skip(1);
        let mut command = Command::new(words.next().unwrap_or_default());
        let started = tie_to_parent(command.args(words).stdin(stdin), mask).spawn();
        drop(command);
        let pid = match started {
            Ok(child) => child.id().cast_signed(),
            Err(error) => {
                let errno = error.raw_os_error().unwrap_or(Errno::EINVAL as i32);
                self.give_up(CommandEvent::CannotRun { errno })
            }
        };
        // Whoever reads the command's pipes must see them close when the command ends.
        inheritance.release();
        raise_descriptor_limit();
        *self.command.lock() = Some(Pid::from_raw(pid));
        self.outermost.tell(&Message::Command(CommandEvent::Started { pid }));
        let watcher = self.clone();
        let _ = thread::Builder::new().spawn(move || watcher.outlive_run());

        while let Some((child, status)) = reap_child() {
            if self.command.lock().take_if(|command| *command == child).is_some() {
                let exited = CommandEvent::Exited { status, has_survivors: has_children() };
                self.outermost.tell(&Message::Command(exited));
            }
        }
        process::exit(0)
    }

    /// If the run is killed, the command is told to end: it would crawl on against a closed port.
    fn outlive_run(&self) {
        self.outermost.wait_for_end();
        if let Some(command) = *self.command.lock() {
            let _ = kill(command, Signal::SIGTERM);
        }
    }

    fn take_registrations(self: Arc<Self>, listener: &ChannelListener) {
        while let Ok(channel) = listener.accept() {
            // Any process can connect, so one that is not below this one is turned away.
            let is_descendant = |&pid: &Pid| lineage(pid).any(|ancestor| ancestor == Pid::this());
            if let Some(pid) = channel.peer().ok().filter(is_descendant)
                && self.inner.lock().len() < MAX_INNER_RUNS
            {
                let supervisor = self.clone();
                let _ = thread::Builder::new().spawn(move || supervisor.serve_inner(pid, channel));
            }
        }
    }

    fn serve_inner(&self, pid: Pid, channel: Channel) {
        let Ok(Some((mut rules, _))) = channel.receive::<Rules>() else { return };
        rules.ports.extend(self.run_of(pid).iter().flat_map(|outer| &outer.rules.ports));
        let run = Run::new(pid, rules, channel);
        self.inner.lock().push(run.clone());
        run.tell(&Message::Registered);
        run.wait_for_end();
        self.inner.lock().retain(|other| !Arc::ptr_eq(other, &run));
    }

    fn give_up(&self, why: CommandEvent) -> ! {
        self.outermost.tell(&Message::Command(why));
        process::exit(1)
    }
}

impl Run {
    fn new(pid: Pid, rules: Rules, channel: Channel) -> Arc<Self> {
        Arc::new(Self { pid, rules, channel, has_ended: false.into(), is_stalled: false.into() })
    }

    fn captures(&self, address: &SocketAddr) -> bool {
        self.rules.ports.contains(&address.port())
            && !is_this_machine(address)
            && *address != self.rules.proxy
    }

    /// Hands the run a connection that was meant for `site`. `redirect` makes that connection.
    fn take_connection(
        &self,
        site: SocketAddr,
        redirect: impl FnOnce() -> io::Result<Option<TcpStream>>,
    ) -> Answer {
        let handed_over = || match redirect()? {
            Some(stream) => self.channel.send(&Message::Captured(site), Some(stream.as_fd())),
            None => Ok(()),
        };
        match !self.has_ended.load(Relaxed) && self.is_listening() && handed_over().is_ok() {
            true => Answer::Succeed,
            false => Answer::Fail(Errno::ECONNREFUSED),
        }
    }

    fn note_unchecked(&self, address: SocketAddr) {
        if address != self.rules.proxy && address.port() != DNS_PORT && self.is_listening() {
            self.tell(&Message::Unchecked(address));
        }
    }

    /// Whether the run can be told of a connection. A stalled run must not hold up other calls, so
    /// until it reads again its web connections are refused and the rest go uncounted.
    fn is_listening(&self) -> bool {
        let patience = if self.is_stalled.load(Relaxed) { Duration::ZERO } else { PATIENCE };
        let has_room = self.channel.has_room(patience);
        self.is_stalled.store(!has_room, Relaxed);
        has_room
    }

    /// An error is ignored, since it means that the run has ended.
    fn tell(&self, message: &Message) {
        let _ = self.channel.send(message, None);
    }

    /// A run sends nothing after its rules, so the next read ends when the run does.
    fn wait_for_end(&self) {
        let _ = self.channel.receive::<()>();
        self.has_ended.store(true, Relaxed);
    }
}
