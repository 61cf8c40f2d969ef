//! The periodic tasks of a running gate.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::overrides::{OVERRIDE_POLL, OverrideFollower};
use super::reload::Reloader;
use crate::admin::Sources;
use crate::fleet::{self, Fleet};
use crate::gate::Gate;
use crate::store::{self, Store};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) fn start(
    Sources { gate, store, fleet, .. }: &Sources,
    reloader: &Arc<Reloader>,
    overrides: &Arc<OverrideFollower>,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(sweep(gate.clone(), reloader.clone()));
    tasks.spawn(follow_clears(gate.clone()));
    tasks.spawn(follow_overrides(overrides.clone()));
    tasks.spawn(prune(gate.clone(), store.clone()));
    if let Some(fleet) = fleet {
        tasks.spawn(follow_fleet(gate.clone(), fleet.clone(), overrides.clone()));
    }
    tasks
}

async fn sweep(gate: Arc<Gate>, reloader: Arc<Reloader>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let gate = gate.clone();
        let reloader = reloader.clone();
        // Each sweep visits every host, which takes too long for a runtime thread.
        let _ = spawn_blocking(move || {
            gate.pacer.sweep();
            gate.cache.sweep();
            gate.config.load().sweep();
            reloader.free_replaced_settings();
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
        // The follower logs its own errors.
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
        // The fleet logs an outage itself.
        let _ = overrides.follow_fleet(&fleet).await;
        gate.cache.evict(fleet.take_cleared()).await;
    }
}
