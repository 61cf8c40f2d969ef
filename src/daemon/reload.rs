//! Applying new settings to a running gate. All of it blocks, so none of it runs on a runtime
//! thread.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::audit::Lifecycle;
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::gate::Gate;

#[derive(Clone)]
pub(super) struct Reloader {
    pub gate: Arc<Gate>,
    pub fleet: Option<Arc<Fleet>>,
    pub started_with: Arc<Settings>,
    /// `admin.listen` as it was written. The settings in force hold the address as it was bound.
    pub admin_listen: Option<SocketAddr>,
    pub own_listeners: Vec<SocketAddr>,
    pub replaced: Arc<ReplacedSettings>,
}

/// The error says why the old settings stay.
pub type ReloadOutcome = Result<Reloaded, String>;

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    /// The keys that keep their old values.
    pub needs_restart: Vec<String>,
    pub warnings: Vec<String>,
}

/// Settings that a reload has replaced. Freeing a million hosts takes long, so it is not left to
/// the last request that uses them.
#[derive(Default)]
pub(super) struct ReplacedSettings(Mutex<Vec<Arc<Settings>>>);

impl Reloader {
    /// Also reports the outcome in the service log.
    pub fn reload(&self, settings: anyhow::Result<Settings>) -> ReloadOutcome {
        let outcome = settings.and_then(|settings| {
            let warnings = settings.warnings.iter().map(ToString::to_string).collect();
            let needs_restart = self.apply(settings)?.into_iter().map(Into::into).collect();
            Ok(Reloaded { needs_restart, warnings })
        });
        let outcome = outcome.map_err(|error| format!("the old settings stay: {error:#}"));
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
                // logrotate sends the same signal, and must not depend on the settings file.
                if let Err(error) = self.gate.audit.reopen() {
                    tracing::error!("{error}");
                }
            }
        }
        self.replaced.free_unused();
        outcome
    }

    /// Gives the keys that keep their old values until a restart. On an error nothing changes.
    fn apply(&self, mut settings: Settings) -> anyhow::Result<Vec<&'static str>> {
        let Gate { config, audit, pacer, .. } = &*self.gate;
        let old = config.load_full();
        if settings.admin.listen == self.admin_listen {
            settings.admin.listen = old.settings.admin.listen;
        }
        let deferred = self.started_with.needs_restart(&settings);
        // The listeners that are open stay open, so the new settings must be safe for those.
        settings.admin.listen = old.settings.admin.listen;
        settings.validate()?;
        for &address in self.own_listeners.iter().filter(|&&it| Some(it) != settings.admin.listen) {
            settings.check_listener(address)?;
        }
        let new = Arc::new(old.reconfigured(settings)?);
        audit.reopen()?;
        audit.lifecycle(Lifecycle::Reload, &new.settings.sha256)?;

        // The reload is recorded, so nothing from here on may fail.
        audit.reconfigure(&new.settings.audit);
        if let Some(fleet) = &self.fleet {
            fleet.reconfigure(&new.settings.fleet);
        }
        config.store(new.clone());
        pacer.interrupt();
        new.activate();
        self.replaced.0.lock().push(old.settings.clone());
        Ok(deferred)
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

impl ReplacedSettings {
    pub fn free_unused(&self) {
        self.0.lock().retain(|settings| Arc::strong_count(settings) > 1);
    }
}
