//! The command of a `run`: how it is kept behind the gate, its start, and its time until it ends.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::anyhow;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use super::capture::{Capture, NotStarted, Rules, Unchecked};
use super::child::{Process, SignalForwarder};
use super::entrances::{Entrances, Port};
use super::isolate::{HiddenFiles, Sandbox};
use super::shell;
use super::status_line::StatusLine;
use super::variables::Variables;
use crate::daemon::{self, Stderr};
use crate::policy::pattern::OriginPattern;
use crate::proxy::Incoming;

pub(super) const WEB_PORTS: [u16; 2] = [80, 443];
/// The exit codes that a shell gives for a command that does not start.
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// What becomes of the connections that a command makes without the proxy variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Confinement {
    /// They are left alone.
    None,
    /// Those to web ports go to the gate, and the rest are left alone.
    Capture,
    /// Those to web ports go to the gate, and the rest fail.
    Isolate,
}

/// What the user has asked for.
pub struct Plan<'a> {
    pub command: &'a [OsString],
    pub confinement: Confinement,
    /// The web ports beside 80 and 443.
    pub ports: &'a [u16],
    pub passthrough: &'a [OriginPattern],
}

/// A command that is ready to start.
pub struct Crawler<'a> {
    plan: Plan<'a>,
    rules: Rules,
    ports: Vec<Port>,
    sandbox: Option<Sandbox>,
    signals: SignalForwarder,
}

/// A command that has started.
pub struct Running {
    process: Process,
    signals: SignalForwarder,
    capture: Option<Capture>,
    confinement: Confinement,
    capture_forbidden: Option<String>,
}

/// Why a command did not start, and the exit code that a shell would give for that.
pub struct NeverStarted {
    pub exit_code: u8,
    pub message: Option<String>,
}

pub struct Ended {
    pub status: ExitStatus,
    /// The confinement that was in force, which may be less than was asked for.
    pub confinement: Confinement,
    /// Why the system did not allow capture, if it did not.
    pub capture_forbidden: Option<String>,
    pub unchecked: Unchecked,
}

impl<'a> Crawler<'a> {
    /// `running_gate` is a gate that the command may connect to by itself. Call this on the main
    /// thread, before any other thread starts.
    pub fn prepare(plan: Plan<'a>, running_gate: Option<SocketAddr>) -> anyhow::Result<Self> {
        let web_ports: BTreeSet<_> = WEB_PORTS.iter().chain(plan.ports).copied().collect();
        // The sandbox's helper starts before any signal is blocked, since it would inherit the mask.
        let (sandbox, proxy, ports) = match (plan.confinement, running_gate) {
            (Confinement::Isolate, _) => {
                let (sandbox, ports) =
                    Sandbox::prepare(plan.command, &web_ports, plan.passthrough)?;
                let proxy = sandbox.proxy();
                (Some(sandbox), proxy, ports)
            }
            (_, Some(gate)) => (None, gate, Vec::new()),
            (_, None) => {
                let socket = daemon::listen((Ipv4Addr::LOCALHOST, 0).into()).map_err(|error| {
                    anyhow!("cannot open a port on 127.0.0.1: {error}; check that loopback is up")
                })?;
                (None, socket.local_addr()?, vec![Port::Shared(socket)])
            }
        };
        let rules = Rules { ports: web_ports, proxy };
        Ok(Self { plan, rules, ports, sandbox, signals: SignalForwarder::block()? })
    }

    /// The address at which the command finds the proxy.
    pub fn proxy(&self) -> SocketAddr {
        self.rules.proxy
    }

    /// Starts the command. `serve` is first given the channel on which its connections will come.
    pub fn start(
        mut self,
        variables: &Variables,
        hidden: &HiddenFiles,
        serve: impl FnOnce(mpsc::Receiver<Incoming>),
    ) -> anyhow::Result<Result<Running, NeverStarted>> {
        let Plan { command, mut confinement, .. } = self.plan;
        let (entrances, connections) = Entrances::open(mem::take(&mut self.ports))?;
        serve(connections);
        if let Some(signal) = self.signals.pending_termination() {
            return Ok(Err(NeverStarted { exit_code: 128 + signal as u8, message: None }));
        }
        let mut capture = Capture::register(&self.rules, &entrances)?;
        let mut capture_forbidden = None;
        let spawn = || self.signals.spawn(variables.command(command)?).map(Process::from);
        let started = match (self.sandbox, confinement) {
            (Some(sandbox), _) => sandbox.start(variables, hidden)?.map(Process::from),
            // An enclosing run's capture applies already, and cannot be taken off.
            _ if capture.is_some() => {
                confinement = Confinement::Capture;
                spawn()
            }
            (None, Confinement::Capture) => {
                match Capture::start(command, variables, &self.rules, &self.signals, &entrances)? {
                    Ok((started, process)) => {
                        capture = Some(started);
                        Ok(process)
                    }
                    Err(NotStarted::CannotRun(error)) => Err(error),
                    Err(NotStarted::Forbidden(why)) => {
                        tracing::warn!(
                            "capture is not possible here, since {why}; a crawler that ignores \
                             the proxy variables goes unchecked, unless you use --isolate"
                        );
                        let _ = Stderr.flush();
                        (confinement, capture_forbidden) = (Confinement::None, Some(why));
                        spawn()
                    }
                }
            }
            (None, _) => spawn(),
        };
        let signals = self.signals;
        Ok(started
            .map(|process| Running { process, signals, capture, confinement, capture_forbidden })
            .map_err(|error| NeverStarted::cannot_run(&command[0], &error)))
    }
}

impl Running {
    /// Passes signals on until the command ends. Meanwhile a terminal shows what `status` gives.
    pub async fn wait(mut self, status: impl Fn() -> Option<String>) -> io::Result<Ended> {
        let pid = self.process.pid();
        let mut ended = spawn_blocking(move || self.process.wait());
        let mut line = StatusLine::default();
        let mut redraw = interval(REDRAW_INTERVAL);
        redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let status = loop {
            tokio::select! {
                biased;
                status = &mut ended => break status?,
                Some(signal) = self.signals.forward_next(pid) => {
                    if signal == Signal::SIGTSTP {
                        line.hide();
                        let _ = spawn_blocking(|| Stderr.flush()).await;
                        self.signals.suspend()?;
                    }
                }
                _ = redraw.tick() => status().iter().for_each(|text| line.show(text)),
            }
        };
        let Self { capture, confinement, capture_forbidden, .. } = self;
        let unchecked = spawn_blocking(|| capture.map(Capture::finish)).await?;
        // An enclosing run's capture also reports an isolated command, whose connections go nowhere.
        let unchecked = unchecked.filter(|_| confinement == Confinement::Capture);
        let unchecked = unchecked.unwrap_or_default();
        Ok(Ended { status: status?, confinement, capture_forbidden, unchecked })
    }
}

impl NeverStarted {
    fn cannot_run(program: &OsString, error: &io::Error) -> Self {
        let (exit_code, hint) = match error.kind() {
            ErrorKind::NotFound => (NOT_FOUND, "check its name, PATH and any #! line"),
            _ => (NOT_RUNNABLE, "check that it is a program which this user may run"),
        };
        let message = format!("cannot run {}: {error}; {hint}", shell::shown(program));
        Self { exit_code, message: Some(message) }
    }
}
