//! Keeps a gate's overrides the same as those of its state directory and its fleet. What any of
//! them has, the others get, so none is lost while one of them still has it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::task::spawn_blocking;

use crate::audit::OverrideChange;
use crate::fleet::{Fleet, Outage, OverrideStamps};
use crate::gate::Gate;
use crate::overrides::OverrideSources;
use crate::policy::overrides::{OverrideAction, OverrideSet};

/// How often the files are looked at, for a command that cannot reach the control socket.
pub const OVERRIDE_POLL: Duration = Duration::from_millis(200);

pub(super) struct OverrideFollower {
    gate: Arc<Gate>,
    sources: Arc<AsyncMutex<OverrideSources>>,
    /// Why the last attempt to read or write a file failed, if it did.
    pub error: Arc<Mutex<Option<String>>>,
    /// The fleet's stamps and the gate's own overrides, as they were at their last exchange.
    exchanged: Mutex<(OverrideStamps, Arc<OverrideSet>)>,
}

impl OverrideFollower {
    /// Applies what `sources` hold.
    pub async fn start(gate: Arc<Gate>, sources: OverrideSources) -> Arc<Self> {
        let (set, applier) = (sources.in_force(), gate.clone());
        let _ = spawn_blocking(move || apply(&applier, set, true)).await;
        let sources = Arc::new(sources.into());
        Arc::new(Self { gate, sources, error: Arc::default(), exchanged: Mutex::default() })
    }

    /// Applies what has changed in the files, and what has expired.
    pub async fn follow_files(&self) -> Result<(), String> {
        self.update(None).await
    }

    pub async fn follow_fleet(&self, fleet: &Fleet) -> Result<(), Outage> {
        let own = self.sources.lock().await.own();
        let (stamps, exchanged) = self.exchanged.lock().clone();
        if Arc::ptr_eq(&own, &exchanged) && !fleet.has_new_overrides(&stamps).await? {
            return Ok(());
        }
        let (merged, stamps) = fleet.exchange_overrides(&own).await?;
        *self.exchanged.lock() = (stamps, own);
        // They are in force even if they cannot be written, which `error` shows.
        let _ = self.update(Some(merged)).await;
        Ok(())
    }

    async fn update(&self, from_fleet: Option<OverrideSet>) -> Result<(), String> {
        let (gate, mut sources) = (self.gate.clone(), self.sources.clone().lock_owned().await);
        let updated = spawn_blocking(move || {
            let (has_changed, synced) = sources.sync(from_fleet);
            if has_changed {
                apply(&gate, sources.in_force(), false);
            }
            synced.map_err(|error| error.to_string())
        });
        let result = updated.await.unwrap_or_else(|error| Err(error.to_string()));
        let earlier = std::mem::replace(&mut *self.error.lock(), result.clone().err());
        if let (Err(error), None) = (&result, earlier) {
            tracing::warn!("{error}; the gate keeps the overrides that it has");
        }
        result
    }
}

/// Puts `new` in force, then on record. At the start, lifts end nothing, and are not recorded.
fn apply(gate: &Gate, new: OverrideSet, is_start: bool) {
    let config = gate.config.load();
    let old = config.overrides().current();
    config.apply_overrides(new.clone());
    let (added, removed) = (new.without(old.set()), old.set().without(&new));
    let resumed = added.iter().filter(|it| it.action == OverrideAction::Resume);
    resumed.for_each(|it| gate.resume(&it.domain));
    gate.pacer.interrupt();

    let now = jiff::Timestamp::now();
    let expired = removed.iter().filter(|it| it.action.is_restriction() && it.has_expired(now));
    let applied =
        added.iter().filter(|it| !(is_start && matches!(it.action, OverrideAction::Lift { .. })));
    let changes = (applied.map(|it| OverrideChange::applied(it)))
        .chain(expired.map(|it| OverrideChange::expired(it)));
    for change in changes {
        if let Err(error) = gate.audit.override_changed(&change) {
            tracing::warn!("an override is in force, but not yet on record: {error}");
        }
    }
}
