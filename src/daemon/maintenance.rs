//! The periodic tasks of a running gate.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::overrides::{OVERRIDE_POLL, OverrideFollower};
use super::reload::ReplacedSettings;
use crate::fleet::{self, Fleet};
use crate::gate::Gate;
use crate::store::{self, Store};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) fn start(
    gate: &Arc<Gate>,
    store: &Store,
    fleet: Option<&Arc<Fleet>>,
    replaced: &Arc<ReplacedSettings>,
    overrides: &Arc<OverrideFollower>,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(sweep(gate.clone(), replaced.clone()));
    tasks.spawn(follow_clears(gate.clone()));
    tasks.spawn(follow_overrides(overrides.clone()));
    tasks.spawn(prune(gate.clone(), store.clone()));
    if let Some(fleet) = fleet {
        tasks.spawn(follow_fleet(gate.clone(), fleet.clone(), overrides.clone()));
    }
    tasks
}

async fn sweep(gate: Arc<Gate>, replaced: Arc<ReplacedSettings>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let (gate, replaced) = (gate.clone(), replaced.clone());
        // Each of these visits every host.
        let _ = spawn_blocking(move || {
            gate.pacer.sweep();
            gate.cache.sweep();
            gate.config.load().sweep();
            replaced.free_unused();
        })
        .await;
    }
}

async fn follow_clears(gate: Arc<Gate>) {
    loop {
        sleep(store::CLEAR_POLL).await;
        // A store that fails is reported by the requests that need it; no clear is lost meanwhile.
        let _ = gate.cache.follow_clears().await;
    }
}

async fn follow_overrides(overrides: Arc<OverrideFollower>) {
    loop {
        sleep(OVERRIDE_POLL).await;
        // It reports its own errors.
        let _ = overrides.follow_files().await;
    }
}

async fn prune(gate: Arc<Gate>, store: Store) {
    loop {
        let keep = gate.config.load().settings.audit.keep;
        if let Err(error) = store.prune(keep, Timestamp::now()).await {
            tracing::warn!("cannot prune the store: {error}");
        }
        sleep(PRUNE_INTERVAL).await;
    }
}

async fn follow_fleet(gate: Arc<Gate>, fleet: Arc<Fleet>, overrides: Arc<OverrideFollower>) {
    loop {
        sleep(fleet::HEARTBEAT).await;
        fleet.heartbeat().await;
        // An outage has been reported.
        let _ = overrides.follow_fleet(&fleet).await;
        gate.cache.evict(fleet.take_cleared()).await;
    }
}
