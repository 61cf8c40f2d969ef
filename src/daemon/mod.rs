//! A running gate: its parts wired together, its reload and its stop.
//!
//! [`Daemon::start`] opens the state, builds the gate, and begins to serve the listeners, the control
//! socket and the periodic tasks. [`Daemon::run`] then carries out each [`Command`], whether a signal
//! or the control socket sent it, and [`Daemon::stop`] drains and closes. The private gate of
//! `crawlgate run` skips the middle step. The service log is also here, in `logging` and `stderr`.

mod control;
mod listener;
mod logging;
mod maintenance;
mod overrides;
mod process;
mod reload;
mod stderr;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use jiff::Timestamp;
use sd_notify::NotifyState::{self, Ready, Reloading, Status, Stopping, Watchdog};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};

use self::control::ControlServer;
pub use self::control::{ControlClient, GateKind};
pub use self::listener::{Listener, bind, listen};
pub use self::logging::log_to_stderr;
pub use self::overrides::OVERRIDE_POLL;
use self::overrides::OverrideFollower;
pub use self::process::{forward_signals, raise_descriptor_limit, runtime};
use self::reload::{Reloaded, Reloader};
pub use self::stderr::{BackgroundStderr, Stderr};
use crate::admin::{Activity, Admin, Sources};
use crate::audit::{AuditLog, Head, Lifecycle, Observer};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::gate::{ConfigSnapshot, Gate, LateVerdicts, PauseReview};
use crate::overrides::OverrideSources;
use crate::pacing::Pacer;
use crate::proxy::Proxy;
use crate::robots_cache::{Backing, RobotsCache};
use crate::store::Store;
use crate::tls::Authority;

/// How often systemd's status line is refreshed, unless the watchdog needs a shorter interval.
const STATUS_INTERVAL: Duration = Duration::from_secs(10);
/// No request leaves in this last part of a drain, since its response would be cut off.
const LAST_RESPONSE_TIME: Duration = Duration::from_secs(1);

pub struct Daemon {
    proxy: Arc<Proxy>,
    parts: Arc<Parts>,
    /// The periodic tasks, and the task that answers on the control socket.
    tasks: JoinSet<()>,
    _admin: Option<Admin>,
}

/// What the daemon shares with its periodic tasks and its control socket.
struct Parts {
    sources: Arc<Sources>,
    reloader: Reloader,
    overrides: OverrideFollower,
    /// `None` for the private gate of a `run`, whose settings are fixed.
    commands: Option<mpsc::Sender<Command>>,
}

pub enum Role {
    /// The gate of `serve`, whose control socket sends `crawlgate reload` to this channel.
    Serve(mpsc::Sender<Command>),
    /// The private gate of `run`, which shows every record of its audit log to `observer`. The run
    /// accepts the gate's connections itself, at `port` unless its command is isolated.
    Run { observer: Arc<dyn Observer>, port: Option<SocketAddr> },
}

pub enum Command {
    /// Read the settings again. The outcome goes to the service log, and to the sender, if any.
    Reload(Option<oneshot::Sender<anyhow::Result<Reloaded>>>),
    Stop,
}

impl Daemon {
    /// Opens the state, and serves `listeners` and `admin.listen`.
    pub async fn start(
        mut settings: Settings,
        listeners: Vec<Listener>,
        role: Role,
    ) -> anyhow::Result<Self> {
        let admin_listen = settings.admin.listen;
        let admin_socket = admin_listen.map(|it| bind(it, "admin.listen")).transpose()?;
        // The settings in force hold the address as it was bound, which the proxy must not reach.
        settings.admin.listen = admin_socket.as_ref().map(TcpListener::local_addr).transpose()?;
        let reachable = listeners.iter().filter(|listener| !listener.isolated);
        let mut own_listeners: Vec<_> =
            reachable.map(|listener| listener.address).chain(settings.admin.listen).collect();
        if let Role::Run { port, .. } = &role {
            own_listeners.extend(port);
        }
        let config = ConfigSnapshot::new(settings, &own_listeners)?.with_certificate(None)?;
        let settings = &config.settings.clone();
        settings.warnings().for_each(|warning| tracing::warn!("{warning}"));

        let store = Store::open(&settings.state_dir)?;
        let config = config.with_page_cache(None)?;
        let overrides =
            OverrideSources::read(&settings.state_dir, settings.file_state_dir.as_deref())?;
        let mut audit = AuditLog::open(&settings.audit_path(), &settings.audit)?;
        let admin = admin_socket.map(|socket| (socket, Arc::new(Activity::default())));
        let (kind, commands) = match role {
            Role::Serve(commands) => {
                admin.iter().for_each(|(_, activity)| audit.observe(activity.clone()));
                (GateKind::Serve, Some(commands))
            }
            Role::Run { observer, .. } => {
                audit.observe(observer);
                (GateKind::Run, None)
            }
        };
        let audit = Arc::new(audit);
        config.record_aia_in(audit.clone());
        let fleet = Fleet::new(&settings.fleet)?;
        // The CA is opened late, so that a start that fails on its settings has not made one.
        let authority = Authority::open(settings)?;
        if let Some(fleet) = &fleet {
            fleet.set_offline(settings.is_offline());
            // The heartbeat reports an unavailable server, and later heartbeats try again.
            fleet.heartbeat().await;
        }
        let backing = Backing { store: store.clone(), audit: audit.clone(), fleet: fleet.clone() };
        let cache = Arc::new(RobotsCache::new(settings, Some(backing)));
        let max_fetches = settings.limits.robots_fetches;
        let pacer = match &fleet {
            Some(_) => Pacer::new(max_fetches, Some(store.clone()), fleet.clone()),
            None => Pacer::in_directory(max_fetches, store.clone(), &settings.state_dir)?,
        };
        pacer.restore().await?;
        audit.lifecycle(Lifecycle::Start, &settings.sha256)?;

        let config = ArcSwap::from_pointee(config);
        let late_verdicts = LateVerdicts::default();
        let gate = Arc::new(Gate { config, cache, pacer, audit, late_verdicts });
        let proxy = Proxy::new(gate.clone(), authority);
        let counted = proxy.clone();
        let sources = Arc::new(Sources {
            gate,
            fleet,
            store,
            connections: Box::new(move || counted.connections()),
            started: Timestamp::now(),
            draining: false.into(),
            overrides_error: None.into(),
        });
        let overrides = OverrideFollower::start(sources.clone(), overrides).await;
        if let Some(fleet) = &sources.fleet {
            let _ = overrides.follow_fleet(fleet).await;
        }
        let pauses = PauseReview::start(sources.gate.clone(), sources.store.clone()).await;

        for Listener { socket, kind, address, .. } in listeners {
            proxy.listen(socket, kind).with_context(|| format!("cannot serve {address}"))?;
        }
        let admin = admin.map(|(socket, activity)| Admin::serve(socket, sources.clone(), activity));
        let _admin = admin.transpose().context("cannot serve admin.listen")?;
        let reloader = Reloader::new(sources.clone(), admin_listen, own_listeners);
        let parts = Arc::new(Parts { sources, reloader, overrides, commands });
        let mut tasks = maintenance::start(&parts);
        tasks.spawn(pauses.follow_settings());
        match ControlServer::bind(&settings.state_dir, kind) {
            Ok(server) => drop(tasks.spawn(server.serve(parts.clone()))),
            Err(error) => tracing::warn!(
                "`status`, `reload` and `check --live` will not reach this gate, since it cannot \
                 make a socket in {}: {error}",
                settings.state_dir.display()
            ),
        }
        Ok(Self { proxy, parts, tasks, _admin })
    }

    pub fn proxy(&self) -> &Arc<Proxy> {
        &self.proxy
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.parts.sources.gate.config.load().settings.clone()
    }

    pub fn waiting_requests(&self) -> usize {
        self.parts.sources.gate.pacer.queued()
    }

    /// Carries out commands until one says to stop, and keeps the service manager informed.
    pub async fn run(
        &self,
        mut commands: mpsc::Receiver<Command>,
        read_settings: impl Fn() -> anyhow::Result<Settings> + Clone + Send + 'static,
    ) {
        let obey = async {
            notify(&[Ready, Status(&self.status())]);
            while let Some(Command::Reload(reply)) = commands.recv().await {
                let now = NotifyState::monotonic_usec_now();
                notify(&Vec::from_iter([Reloading].into_iter().chain(now)));
                let parts = self.parts.clone();
                let read_settings = read_settings.clone();
                let outcome = spawn_blocking(move || parts.reloader.reload(read_settings())).await;
                self.proxy.on_reload();
                notify(&[Ready, Status(&self.status())]);
                if let Some((reply, outcome)) = reply.zip(outcome.ok()) {
                    let _ = reply.send(outcome);
                }
            }
        };
        let feed_watchdog = async {
            let limit = sd_notify::watchdog_enabled().unwrap_or(Duration::MAX);
            let mut due = tokio::time::interval(STATUS_INTERVAL.min(limit / 3));
            loop {
                due.tick().await;
                notify(&[Watchdog, Status(&self.status())]);
            }
        };
        tokio::select! {
            biased;
            () = obey => notify(&[Stopping, Status("Draining")]),
            never = feed_watchdog => never,
        }
    }

    /// Serves the queue and what is under way until `drain_timeout`, and closes the state. Gives the
    /// head of the audit log.
    pub async fn stop(mut self) -> Head {
        let Gate { pacer, audit, late_verdicts, .. } = &*self.parts.sources.gate;
        let settings = self.settings();
        self.parts.sources.draining.store(true, Relaxed);
        let timeout = settings.limits.drain_timeout;
        pacer.close_after(timeout - LAST_RESPONSE_TIME.min(timeout / 10));
        let began = tokio::time::Instant::now();
        self.proxy.drain(timeout).await;
        late_verdicts.finish(timeout.saturating_sub(began.elapsed())).await;
        self.tasks.shutdown().await;
        match pacer.save().await {
            Ok(()) => pacer.leave().await,
            Err(error) => tracing::warn!("the pace of recent hosts is not saved: {error}"),
        }
        self.parts.sources.store.close().await;
        self.parts.sources.gate.config.load_full().close_page_cache().await;
        let audit = audit.clone();
        let _ = spawn_blocking(move || {
            if let Err(error) = audit.lifecycle(Lifecycle::Stop, &settings.sha256) {
                tracing::warn!("cannot record the stop in the audit log: {error}");
            }
            audit.close();
        })
        .await;
        self.parts.sources.gate.audit.head()
    }

    /// The line that `systemctl status` shows.
    fn status(&self) -> String {
        let sources @ Sources { gate, store, .. } = &*self.parts.sources;
        let state = if !gate.audit.is_healthy() {
            "The audit log cannot be written"
        } else if store.write_error().is_some() {
            "The store cannot be written"
        } else if sources.fleet_in_use().is_some_and(|fleet| !fleet.is_up()) {
            "The fleet's server is unavailable"
        } else {
            "Serving"
        };
        format!(
            "{state}: {} connections, {} requests waiting, {} cache entries",
            self.proxy.connections(),
            gate.pacer.queued(),
            gate.cache.entry_count()
        )
    }
}

/// Tells systemd of `state`. Without a service manager, this has no effect.
fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
