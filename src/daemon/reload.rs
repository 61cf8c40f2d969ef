//! Applying new settings to a running gate. A reload blocks, so it never runs on a runtime thread.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::anyhow;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::process::descriptor_warning;
use crate::admin::Sources;
use crate::audit::Lifecycle;
use crate::config::Settings;
use crate::gate::Gate;

pub(super) struct Reloader {
    sources: Arc<Sources>,
    started_with: Arc<Settings>,
    /// `admin.listen` as it was written. The settings in force hold the address as it was bound.
    admin_listen: Option<SocketAddr>,
    own_listeners: Vec<SocketAddr>,
    /// Settings that a reload has replaced. Freeing a million hosts takes long, so the work is not
    /// left to the last request that uses them.
    replaced: Mutex<Vec<Arc<Settings>>>,
}

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    /// The keys that keep their old values.
    pub needs_restart: Vec<String>,
    pub warnings: Vec<String>,
}

impl Reloader {
    pub fn new(
        sources: Arc<Sources>,
        admin_listen: Option<SocketAddr>,
        own_listeners: Vec<SocketAddr>,
    ) -> Self {
        let started_with = sources.gate.config.load().settings.clone();
        Self { sources, started_with, admin_listen, own_listeners, replaced: Mutex::default() }
    }

    /// Applies `settings`, and reports the outcome in the service log.
    pub fn reload(&self, settings: anyhow::Result<Settings>) -> anyhow::Result<Reloaded> {
        let outcome = settings.and_then(|settings| self.apply(settings));
        let outcome = outcome.map_err(|error| anyhow!("the old settings stay: {error:#}"));
        match &outcome {
            Ok(reloaded) => {
                reloaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                match reloaded.needs_restart.is_empty() {
                    true => tracing::info!("{reloaded}"),
                    false => tracing::warn!("{reloaded}"),
                }
            }
            Err(error) => {
                tracing::error!("{error}");
                // logrotate sends SIGHUP too, and needs the log reopened even if the settings are bad.
                if let Err(error) = self.sources.gate.audit.reopen() {
                    tracing::error!("{error}");
                }
            }
        }
        self.free_replaced_settings();
        outcome
    }

    /// Frees the replaced settings that no request uses any more.
    pub fn free_replaced_settings(&self) {
        self.replaced.lock().retain(|settings| Arc::strong_count(settings) > 1);
    }

    /// Puts `settings` in force, or changes nothing.
    fn apply(&self, mut settings: Settings) -> anyhow::Result<Reloaded> {
        let Gate { config, audit, pacer, .. } = &*self.sources.gate;
        let old = config.load_full();
        if settings.admin.listen == self.admin_listen {
            settings.admin.listen = old.settings.admin.listen;
        }
        let keys = self.started_with.needs_restart(&settings);
        let needs_restart = keys.into_iter().map(Into::into).collect();
        let warnings = settings.warnings().map(|warning| warning.to_string());
        let warnings = warnings.chain(descriptor_warning(&settings.limits)).collect();
        // The listeners that are open stay open, so the new settings must be safe for those.
        settings.admin.listen = old.settings.admin.listen;
        settings.page_cache.dir = Some(self.started_with.page_cache_dir());
        settings.validate()?;
        for &address in self.own_listeners.iter().filter(|&&it| Some(it) != settings.admin.listen) {
            settings.check_listener(address)?;
        }
        let new = old.reconfigured(settings)?.with_certificate(Some(&old))?;
        let new = Arc::new(new.with_page_cache(Some(&old))?);
        audit.reopen()?;
        audit.lifecycle(Lifecycle::Reload, &new.settings.sha256)?;

        // The reload is recorded, so nothing from here on may fail.
        audit.reconfigure(&new.settings.audit);
        if let Some(fleet) = &self.sources.fleet {
            fleet.reconfigure(&new.settings.fleet);
            if fleet.is_offline() != new.settings.is_offline() {
                fleet.set_offline(new.settings.is_offline());
                Handle::current().block_on(fleet.heartbeat());
            }
        }
        config.store(new.clone());
        pacer.interrupt();
        new.activate();
        self.replaced.lock().push(old.settings.clone());
        Ok(Reloaded { needs_restart, warnings })
    }
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("reloaded the settings")?;
        match self.needs_restart.is_empty() {
            true => Ok(()),
            false => write!(f, "; these need a restart: {}", self.needs_restart.join(", ")),
        }
    }
}
