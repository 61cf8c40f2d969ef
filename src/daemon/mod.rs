//! A running gate: its parts wired together, its reload and its stop.

mod command;
mod control;
mod listener;
mod logging;
mod maintenance;
mod overrides;
mod process;
mod reload;
mod stderr;
pub mod systemd;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::interval;

pub use self::command::{Command, forward_signals};
pub use self::control::{ControlClient, GateKind};
use self::control::{ControlServer, Controls};
pub use self::listener::{Listener, bind};
pub use self::logging::{LogFilter, log_to_stderr};
pub use self::overrides::OVERRIDE_POLL;
use self::overrides::OverrideFollower;
pub use self::process::{raise_descriptor_limit, runtime};
use self::reload::Reloader;
pub use self::stderr::{BackgroundStderr, Stderr};
use crate::admin::{Activity, Admin, Sources};
use crate::audit::{AuditLog, Lifecycle, Observer};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::gate::{ConfigSnapshot, Gate};
use crate::overrides::OverrideSources;
use crate::pacing::Pacer;
use crate::proxy::Proxy;
use crate::robots_cache::{Backing, RobotsCache};
use crate::store::Store;
use crate::tls::Authority;

pub struct Daemon {
    pub gate: Arc<Gate>,
    pub proxy: Arc<Proxy>,
    sources: Arc<Sources>,
    admin: Option<Admin>,
    control: Option<ControlServer>,
    reloader: Reloader,
    maintenance: JoinSet<()>,
}

impl Daemon {
    /// Opens the state and serves `listeners`. `observer` is shown every record of the audit log.
    /// `crawlgate reload` goes to `commands`.
    pub async fn start(
        settings: Settings,
        listeners: Vec<Listener>,
        observer: Option<Arc<dyn Observer>>,
        commands: Option<Sender<Command>>,
    ) -> anyhow::Result<Self> {
        let reachable = listeners.iter().filter(|listener| !listener.isolated);
        let own_listeners: Vec<_> =
            reachable.map(|listener| listener.address).chain(settings.admin.listen).collect();
        let config = ConfigSnapshot::new(settings, &own_listeners)?;
        let settings = &config.settings;
        settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let store = Store::open(&settings.state_dir)?;
        let overrides =
            OverrideSources::read(&settings.state_dir, settings.file_state_dir.as_deref())?;
        let mut audit = AuditLog::open(&settings.audit_path(), &settings.audit)?;
        if let Some(observer) = observer {
            audit.observe(observer);
        }
        let audit = Arc::new(audit);
        config.record_aia_in(audit.clone());
        let fleet = Fleet::new(&settings.fleet)?;
        // Last, so that a start that fails has made no CA.
        let authority = Authority::open(settings)?;
        if let Some(fleet) = &fleet {
            // A server that is unavailable is reported, and tried again from here on.
            fleet.heartbeat().await;
        }
        let backing = Backing { store: store.clone(), audit: audit.clone(), fleet: fleet.clone() };
        let cache = Arc::new(RobotsCache::new(settings, Some(backing)));
        let pacer = Pacer::new(settings.limits.robots_fetches, Some(store.clone()), fleet.clone());
        pacer.restore().await?;
        audit.lifecycle(Lifecycle::Start, &settings.sha256)?;

        let started_with = settings.clone();
        let gate = Arc::new(Gate { config: ArcSwap::from_pointee(config), cache, pacer, audit });
        let overrides = OverrideFollower::start(gate.clone(), overrides).await;
        if let Some(fleet) = &fleet {
            let _ = overrides.follow_fleet(fleet).await;
        }
        let proxy = Proxy::new(gate.clone(), authority);
        for Listener { socket, kind, address, .. } in listeners {
            proxy.listen(socket, kind).with_context(|| format!("cannot serve {address}"))?;
        }
        let replaced = Arc::default();
        let maintenance = maintenance::start(&gate, &store, fleet.as_ref(), &replaced, &overrides);
        let counted = proxy.clone();
        let sources = Arc::new(Sources {
            gate: gate.clone(),
            fleet: fleet.clone(),
            store,
            connections: Box::new(move || counted.connections()),
            started: Timestamp::now(),
            draining: false.into(),
            overrides_error: overrides.error.clone(),
        });
        let controls = Controls { sources: sources.clone(), overrides, commands };
        let control = ControlServer::start(&started_with.state_dir, controls).inspect_err(|error| {
            tracing::warn!(
                "`status`, `reload` and `check --live` cannot reach this gate, for want of a socket in {}: {error}",
                started_with.state_dir.display()
            );
        });
        let reloader = Reloader {
            gate: gate.clone(),
            fleet,
            started_with,
            admin_listen: None,
            own_listeners,
            replaced,
        };
        Ok(Self { gate, proxy, sources, admin: None, control: control.ok(), reloader, maintenance })
    }

    /// Also serves `admin.listen`, if it is set. The settings in force then hold the address as it
    /// was bound, which is what the proxy must not reach.
    pub async fn start_with_admin(
        mut settings: Settings,
        listeners: Vec<Listener>,
        commands: Sender<Command>,
    ) -> anyhow::Result<Self> {
        let Some(address) = settings.admin.listen else {
            return Self::start(settings, listeners, None, Some(commands)).await;
        };
        let socket = bind(address, "admin.listen")?;
        settings.admin.listen = Some(socket.local_addr()?);
        let activity = Arc::new(Activity::default());
        let mut daemon =
            Self::start(settings, listeners, Some(activity.clone()), Some(commands)).await?;
        daemon.reloader.admin_listen = Some(address);
        let admin = Admin::serve(socket, daemon.sources.clone(), activity);
        daemon.admin = Some(admin.with_context(|| format!("cannot serve {address}"))?);
        Ok(daemon)
    }

    /// Carries out commands until one says to stop, and keeps the service manager informed.
    pub async fn run(
        &self,
        mut commands: Receiver<Command>,
        read_settings: impl Fn() -> anyhow::Result<Settings> + Clone + Send + 'static,
    ) {
        let obey = async {
            systemd::ready(&self.status());
            while let Some(Command::Reload(reply)) = commands.recv().await {
                systemd::reloading();
                let (reloader, read_settings) = (self.reloader.clone(), read_settings.clone());
                // A panic has been reported by the time it shows here.
                let outcome = spawn_blocking(move || reloader.reload(read_settings())).await;
                systemd::ready(&self.status());
                if let Some((reply, outcome)) = reply.zip(outcome.ok()) {
                    let _ = reply.send(outcome);
                }
            }
        };
        let feed_watchdog = async {
            let mut due = interval(systemd::watchdog_interval());
            loop {
                due.tick().await;
                systemd::alive(&self.status());
            }
        };
        tokio::select! {
            biased;
            () = obey => systemd::stopping(),
            never = feed_watchdog => never,
        }
    }

    /// Refuses what is queued, drains what is under way, and closes the state.
    pub async fn stop(mut self) {
        let Gate { config, pacer, audit, .. } = &*self.gate;
        let settings = config.load().settings.clone();
        self.sources.draining.store(true, Relaxed);
        pacer.close();
        self.proxy.drain(settings.limits.drain_timeout).await;
        drop(self.control);
        self.maintenance.shutdown().await;
        if let Err(error) = pacer.save().await {
            tracing::warn!("the pace of recent hosts is not saved: {error}");
        }
        self.sources.store.close().await;
        let audit = audit.clone();
        let _ = spawn_blocking(move || {
            if let Err(error) = audit.lifecycle(Lifecycle::Stop, &settings.sha256) {
                tracing::warn!("the stop is not on record: {error}");
            }
            audit.close();
        })
        .await;
    }

    /// The line that `systemctl status` shows.
    fn status(&self) -> String {
        let state = if !self.gate.audit.is_healthy() {
            "The audit log cannot be written"
        } else if self.sources.store.write_error().is_some() {
            "The store cannot be written"
        } else if self.reloader.fleet.as_ref().is_some_and(|fleet| !fleet.is_up()) {
            "The fleet's server is unavailable"
        } else {
            "Serving"
        };
        format!(
            "{state}: {} connections, {} requests waiting, {} cache entries",
            self.proxy.connections(),
            self.gate.pacer.queued(),
            self.gate.cache.entry_count()
        )
    }
}
