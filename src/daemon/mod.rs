//! A running gate: its parts wired together, its reload and its stop.

mod listener;
mod logging;
mod process;
pub mod systemd;
mod upkeep;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use tokio::task::JoinSet;

pub use self::listener::{Listener, bind};
pub use self::logging::log_to_stderr;
pub use self::process::{raise_descriptor_limit, runtime};
use crate::admin::{Activity, Admin, Sources};
use crate::audit::{AuditLog, Lifecycle, Observer};
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::gate::{ConfigSnapshot, Gate};
use crate::pacing::Pacer;
use crate::proxy::Proxy;
use crate::robots_cache::{Backing, RobotsCache};
use crate::store::Store;
use crate::tls::Authority;

pub struct Daemon {
    pub gate: Arc<Gate>,
    pub proxy: Arc<Proxy>,
    pub fleet: Option<Arc<Fleet>>,
    admin: Option<Admin>,
    store: Store,
    started_with: Arc<Settings>,
    own_listeners: Vec<SocketAddr>,
    upkeep: JoinSet<()>,
}

impl Daemon {
    /// Opens the state and serves `listeners`. `observer` is shown every record of the audit log.
    pub async fn start(
        settings: Settings,
        listeners: Vec<Listener>,
        observer: Option<Arc<dyn Observer>>,
    ) -> anyhow::Result<Self> {
        let reachable = listeners.iter().filter(|listener| !listener.isolated);
        let own_listeners: Vec<_> =
            reachable.map(|listener| listener.address).chain(settings.admin.listen).collect();
        let config = ConfigSnapshot::new(settings, &own_listeners)?;
        let settings = &config.settings;

        let store = Store::open(&settings.state_dir)?;
        let mut audit = AuditLog::open(&settings.audit_path(), &settings.audit)?;
        if let Some(observer) = observer {
            audit.observe(observer);
        }
        let audit = Arc::new(audit);
        let fleet = Fleet::new(&settings.fleet)?;
        // Last, so that a start that fails has made no CA.
        let authority = Authority::open(settings)?;
        if let Some(fleet) = &fleet {
            // A server that is away is reported, and tried again from here on.
            let _ = fleet.heartbeat().await;
        }
        let backing = Backing { store: store.clone(), audit: audit.clone(), fleet: fleet.clone() };
        let cache = Arc::new(RobotsCache::new(settings, Some(backing)));
        let pacer = Arc::new(Pacer::new(store.clone(), fleet.clone()));
        pacer.restore(settings.pacing.group_by).await?;
        audit.lifecycle(Lifecycle::Start, &settings.sha256)?;

        let started_with = settings.clone();
        let gate = Arc::new(Gate { config: ArcSwap::from_pointee(config), cache, pacer, audit });
        let proxy = Proxy::new(gate.clone(), authority);
        for Listener { socket, kind, address, .. } in listeners {
            proxy.listen(socket, kind).with_context(|| format!("cannot serve {address}"))?;
        }
        let upkeep = upkeep::start(&gate, &store, fleet.as_ref());
        Ok(Self { gate, proxy, fleet, admin: None, store, started_with, own_listeners, upkeep })
    }

    /// Also serves `admin.listen`, if it is set. The settings in force then hold the address as it
    /// was bound, which is what the proxy must not reach.
    pub async fn start_with_admin(
        mut settings: Settings,
        listeners: Vec<Listener>,
    ) -> anyhow::Result<Self> {
        let Some(address) = settings.admin.listen else {
            return Self::start(settings, listeners, None).await;
        };
        let socket = bind(address, "admin.listen")?;
        settings.admin.listen = Some(socket.local_addr()?);
        let activity = Arc::new(Activity::new(&settings.audit));
        let mut daemon = Self::start(settings, listeners, Some(activity.clone())).await?;
        Arc::make_mut(&mut daemon.started_with).admin.listen = Some(address);

        let (gate, fleet, proxy) =
            (daemon.gate.clone(), daemon.fleet.clone(), daemon.proxy.clone());
        let connections = Box::new(move || proxy.connections());
        let admin = Admin::serve(
            socket,
            Sources { gate, fleet, store: daemon.store.clone(), activity, connections },
        );
        daemon.admin = Some(admin.with_context(|| format!("cannot serve {address}"))?);
        Ok(daemon)
    }

    /// Applies new settings to connections, the cache and the queues as they stand. Gives the keys
    /// that keep their old values until a restart. On an error nothing changes.
    pub fn reload(&self, mut settings: Settings) -> anyhow::Result<Vec<&'static str>> {
        let deferred = self.started_with.needs_restart(&settings);
        // The listeners that are open stay open, so the new settings must be safe for those.
        settings.admin.listen = self.gate.config.load().settings.admin.listen;
        settings.validate()?;
        for &address in self.own_listeners.iter().filter(|&&it| Some(it) != settings.admin.listen) {
            settings.check_listener(address)?;
        }
        let config = ConfigSnapshot::new(settings, &self.own_listeners)?;
        self.gate.audit.reopen()?;
        self.gate.audit.lifecycle(Lifecycle::Reload, &config.settings.sha256)?;
        self.gate.audit.reconfigure(&config.settings.audit);
        if let Some(fleet) = &self.fleet {
            fleet.reconfigure(&config.settings.fleet);
        }
        if let Some(admin) = &self.admin {
            admin.reconfigure(&config.settings);
        }
        self.gate.config.store(Arc::new(config));
        self.gate.pacer.interrupt();
        Ok(deferred)
    }

    /// Turns away what is queued, drains what is under way, and closes the state.
    pub async fn stop(mut self) {
        let Gate { config, pacer, audit, .. } = &*self.gate;
        let settings = &config.load_full().settings;
        if let Some(admin) = &self.admin {
            admin.announce_drain();
        }
        pacer.close();
        self.proxy.drain(settings.limits.drain_timeout).await;
        self.upkeep.shutdown().await;
        if let Err(error) = pacer.save().await {
            tracing::warn!("the pace of recent hosts is not saved: {error}");
        }
        self.store.close().await;
        if let Err(error) = audit.lifecycle(Lifecycle::Stop, &settings.sha256) {
            tracing::warn!("the stop is not on record: {error}");
        }
        audit.close();
    }
}
