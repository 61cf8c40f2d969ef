//! `crawlgate run`: starts a private gate, runs the command behind it, and prints a summary.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{self, Path, PathBuf};
use std::process::{Child, ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use http::HeaderValue;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use super::args::{GlobalArgs, PolicyArgs};
use super::env;
use super::output::say;
use crate::config::{self, Settings};
use crate::daemon::{self, BackgroundStderr, Daemon, Listener, Role, Stderr};
use crate::gate::ListenerKind;
use crate::policy::pacing::PaceSubresources;
use crate::policy::usage::Purpose;
use crate::run::isolate::Sandbox;
use crate::run::{self, Counter, RunFolder, SignalForwarder, StatusLine, Trust, Variables, shell};

/// The exit codes that a shell gives for a command that does not start.
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyArgs,
    /// Send this User-Agent in place of the command's own
    #[arg(long, value_name = "UA", value_parser = user_agent)]
    user_agent: Option<HeaderValue>,
    /// Refuse the pages that sites reserve against this use; may be repeated
    #[arg(long = "purpose", value_name = "PURPOSE")]
    purposes: Vec<Purpose>,
    /// Leave the command no way out but the gate, so that it is checked even if it ignores proxies
    #[arg(long)]
    isolate: bool,
    /// With --isolate, take direct connections on this port as well as 80 and 443; may be repeated
    #[arg(long = "port", value_name = "PORT", requires = "isolate")]
    ports: Vec<u16>,
    /// Let all that a page loads skip pacing.delay; it still keeps the site's Crawl-delay
    #[arg(long)]
    browser: bool,
    /// Write the audit log here [default: a new folder under `runs` in the state directory]
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Show no live counts and no summary, only warnings
    #[arg(long, short)]
    quiet: bool,
    /// The crawler and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

enum Ending {
    Exited { status: ExitStatus, connections: u64 },
    NeverStarted { exit_code: u8 },
}

pub fn run(args: Args, global: &GlobalArgs) -> anyhow::Result<ExitCode> {
    let mut settings = args.settings(global)?;
    let neighbour = env::published_gate(global);
    // The sandbox's helper starts before any signal is blocked, since it would inherit the mask.
    let (sandbox, listeners) = if args.isolate {
        let (sandbox, listeners) = Sandbox::prepare(&args.command, &args.ports)?;
        (Some(sandbox), listeners)
    } else {
        let socket = daemon::bind((Ipv4Addr::LOCALHOST, 0).into(), "`crawlgate serve`")?;
        (None, vec![Listener::new(socket, ListenerKind::Proxy)?])
    };
    let mut signals = SignalForwarder::block()?;
    let stderr = BackgroundStderr::start()?;
    let folder = RunFolder::make(&settings.state_dir)?;
    let audit_log = settings.audit.path.get_or_insert_with(|| folder.audit_log()).clone();
    if settings.fleet.url.is_none() {
        warn_of_other_gates(neighbour.map(|(gate, _)| gate.address), &folder, global);
    }

    let counter = Arc::new(Counter::default());
    let ending = daemon::runtime()?.block_on(async {
        let proxy = listeners[0].address.into();
        let daemon = Daemon::start(settings, listeners, Role::Run(counter.clone())).await?;
        let crawl = async {
            let trust = Trust::new(&folder.trust_dir(), daemon.proxy().authority().pem())?;
            let variables = Variables::all(&proxy, &trust)?;
            if let Some(signal) = signals.pending_termination() {
                return Ok(Ending::NeverStarted { exit_code: 128 + signal as u8 });
            }
            let started = match sandbox {
                Some(sandbox) => sandbox.start(&variables),
                None => signals.spawn(variables.command(&args.command)?),
            };
            let child = match started {
                Ok(child) => child,
                Err(error) => return Ok(cannot_start(&args.command[0], &error)),
            };
            // The command must not inherit the raised limit: select() breaks on high descriptors.
            daemon::raise_descriptor_limit(&daemon.settings().limits);
            let status = args.supervise(child, &mut signals, &daemon, &counter).await?;
            anyhow::Ok(Ending::Exited { status, connections: daemon.proxy().accepted() })
        };
        let ending = crawl.await;
        daemon.stop().await;
        ending
    });
    stderr.finish();
    match ending? {
        Ending::Exited { status, connections } => {
            args.print_summary(&counter, &audit_log, connections);
            Ok(run::exit_code(status).into())
        }
        Ending::NeverStarted { exit_code } => {
            folder.discard();
            Ok(exit_code.into())
        }
    }
}

impl Args {
    fn settings(&self, global: &GlobalArgs) -> anyhow::Result<Settings> {
        ensure!(
            self.audit.as_deref() != Some(Path::new("-")),
            "stdout belongs to the command; give --audit a file"
        );
        let mut settings = self.policy.settings(global)?;
        settings.change_clients(|client| {
            if let Some(user_agent) = &self.user_agent {
                client.user_agent = Some(user_agent.clone());
            }
            if !self.purposes.is_empty() {
                client.purposes = self.purposes[..].into();
            }
            if self.browser {
                client.pace_subresources = PaceSubresources::CrawlDelay;
            }
        });
        settings.listen.clear();
        settings.transparent.clear();
        settings.admin.listen = None;
        // An isolated command cannot reach the machine's loopback, and the gate must not offer a way.
        settings.upstream.allow_loopback &= !self.isolate;
        settings.audit.path = self.audit.as_ref().map(path::absolute).transpose()?;
        Ok(settings)
    }

    fn print_summary(&self, counter: &Counter, audit_log: &Path, connections: u64) {
        let counts = &*counter.counts();
        if !self.quiet {
            // The command may have left its last line open, as Ctrl-C does.
            let gap = if io::stderr().is_terminal() { "\n" } else { "" };
            let summary =
                format!("{gap}crawlgate: {counts}Audit log: {}\n", shell::shown(audit_log));
            let _ = Stderr.write_all(summary.as_bytes());
        }
        if !counts.is_empty() {
            return;
        }
        let explanation = if counts.has_failed_handshakes() {
            ", because the command's TLS handshakes with it failed"
        } else if connections > 0 {
            ", though the command connected to it; see the command's own errors"
        } else if self.isolate {
            ", so none left; a client that ignores proxies needs sites by name, and --port for \
             ports other than 80 and 443"
        } else {
            "; if the command fetched anything, it ignored the proxy settings and went \
             unchecked: run it with --isolate"
        };
        tracing::warn!("no request came through the gate{explanation}");
    }

    /// Passes signals on and shows the counts until the command ends.
    async fn supervise(
        &self,
        mut child: Child,
        signals: &mut SignalForwarder,
        daemon: &Daemon,
        counter: &Counter,
    ) -> io::Result<ExitStatus> {
        let pid = Pid::from_raw(child.id().cast_signed());
        let mut ended = spawn_blocking(move || child.wait());
        let mut line = StatusLine::default();
        let mut redraw = interval(REDRAW_INTERVAL);
        redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                status = &mut ended => return status?,
                Some(signal) = signals.forward_next(pid) => {
                    if signal == Signal::SIGTSTP {
                        line.hide();
                        let _ = spawn_blocking(|| Stderr.flush()).await;
                        signals.suspend()?;
                    }
                }
                _ = redraw.tick(), if !self.quiet => {
                    let counts = counter.counts().headline();
                    line.show(&format!(" crawlgate: {counts}, {} waiting ", daemon.waiting_requests()));
                }
            }
        }
    }
}

impl ValueEnum for Purpose {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.as_str().into())
    }
}

fn user_agent(text: &str) -> anyhow::Result<HeaderValue> {
    config::parse_user_agent(text).with_context(|| format!("give {}", config::USER_AGENT_FORM))
}

fn warn_of_other_gates(gate: Option<SocketAddr>, folder: &RunFolder, global: &GlobalArgs) {
    let (other, start) = match gate {
        Some(address) => (format!("the gate at {address}"), ""),
        None if folder.has_other_runs() => {
            ("another `crawlgate run`".into(), "`crawlgate serve` and ")
        }
        None => return,
    };
    tracing::warn!(
        "this run paces alone, beside {other}, so a site that both visit gets both paces; \
         to share one, use {start}{}",
        env::invocation(global)
    );
}

fn cannot_start(program: &OsString, error: &io::Error) -> Ending {
    let (exit_code, hint) = match error.kind() {
        io::ErrorKind::NotFound => (NOT_FOUND, "check its name, PATH and any #! line"),
        _ => (NOT_RUNNABLE, "check that it is a program which this user may run"),
    };
    let program = shell::shown(program);
    say(format_args!("cannot run {program}: {error}; {hint}"));
    Ending::NeverStarted { exit_code }
}
