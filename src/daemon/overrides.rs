//! Keeps a gate's overrides the same as those of its state directory and its fleet. An override in
//! any of the three is copied to the others, so it is lost only if all three lose it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::task::spawn_blocking;

use crate::admin::Sources;
use crate::audit::OverrideChange;
use crate::fleet::{Fleet, Outage, OverrideStamps};
use crate::gate::Gate;
use crate::overrides::OverrideSources;
use crate::policy::overrides::{OverrideAction, OverrideSet};

/// How often the files are polled, in case a command cannot reach the control socket.
pub const OVERRIDE_POLL: Duration = Duration::from_millis(200);

pub(super) struct OverrideFollower {
    sources: Arc<Sources>,
    files: Arc<AsyncMutex<OverrideSources>>,
    /// The fleet's stamps and the gate's own overrides, as they were at their last exchange.
    exchanged: Mutex<(OverrideStamps, Arc<OverrideSet>)>,
}

#[derive(PartialEq)]
enum Occasion {
    Start,
    Change,
}

impl OverrideFollower {
    /// Puts the overrides of `files` in force.
    pub async fn start(sources: Arc<Sources>, files: OverrideSources) -> Self {
        let set = files.in_force();
        let gate = sources.gate.clone();
        let _ = spawn_blocking(move || apply(&gate, set, Occasion::Start)).await;
        Self { sources, files: Arc::new(files.into()), exchanged: Mutex::default() }
    }

    /// Applies what has changed in the files, and what has expired.
    pub async fn follow_files(&self) -> anyhow::Result<()> {
        self.update(None).await
    }

    pub async fn follow_fleet(&self, fleet: &Fleet) -> Result<(), Outage> {
        let own = self.files.lock().await.own();
        let (stamps, exchanged) = self.exchanged.lock().clone();
        if Arc::ptr_eq(&own, &exchanged) && !fleet.has_new_overrides(&stamps).await? {
            return Ok(());
        }
        let (merged, stamps) = fleet.exchange_overrides(&own).await?;
        *self.exchanged.lock() = (stamps, own);
        // The overrides take effect even if they cannot be written, which `update` then reports.
        let _ = self.update(Some(merged)).await;
        Ok(())
    }

    async fn update(&self, from_fleet: Option<OverrideSet>) -> anyhow::Result<()> {
        let gate = self.sources.gate.clone();
        let mut files = self.files.clone().lock_owned().await;
        let updated = spawn_blocking(move || {
            let (has_changed, synced) = files.sync(from_fleet);
            if has_changed {
                apply(&gate, files.in_force(), Occasion::Change);
            }
            anyhow::Ok(synced?)
        });
        let result = updated.await.unwrap_or_else(|error| Err(error.into()));
        let message = result.as_ref().err().map(ToString::to_string);
        let earlier = std::mem::replace(&mut *self.sources.overrides_error.lock(), message);
        if let (Err(error), None) = (&result, earlier) {
            tracing::warn!("{error}; the gate keeps the overrides that it has");
        }
        result
    }
}

/// Puts `new` in force, and then records what has changed.
fn apply(gate: &Gate, new: OverrideSet, occasion: Occasion) {
    let config = gate.config.load();
    let old = config.overrides().current();
    config.apply_overrides(new.clone());
    let added = new.without(old.set());
    let removed = old.set().without(&new);
    let resumed = added.iter().filter(|it| it.action == OverrideAction::Resume);
    resumed.for_each(|it| gate.resume(&it.domain));
    gate.pacer.interrupt();

    let now = jiff::Timestamp::now();
    let expired = removed.iter().filter(|it| it.action.is_restriction() && it.has_expired(now));
    // A lift that is found at the start ends nothing in this gate, so it is not recorded.
    let applied = added.iter().filter(|it| {
        occasion == Occasion::Change || !matches!(it.action, OverrideAction::Lift { .. })
    });
    let changes = (applied.map(|it| OverrideChange::applied(it)))
        .chain(expired.map(|it| OverrideChange::expired(it)));
    for change in changes {
        if let Err(error) = gate.audit.override_changed(&change) {
            tracing::warn!("an override is in force, but not yet in the audit log: {error}");
        }
    }
}
