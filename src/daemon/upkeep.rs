//! The chores that a running gate does on a timer.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::fleet::{self, Fleet};
use crate::gate::Gate;
use crate::store::{self, Store};

const SWEEP: Duration = Duration::from_secs(5);
const PRUNE: Duration = Duration::from_secs(3600);

pub fn start(gate: &Arc<Gate>, store: &Store, fleet: Option<&Arc<Fleet>>) -> JoinSet<()> {
    let mut chores = JoinSet::new();
    chores.spawn(sweep(gate.clone()));
    chores.spawn(follow_clears(gate.clone()));
    chores.spawn(prune(gate.clone(), store.clone()));
    if let Some(fleet) = fleet {
        chores.spawn(follow_fleet(gate.clone(), fleet.clone()));
    }
    chores
}

async fn sweep(gate: Arc<Gate>) {
    loop {
        sleep(SWEEP).await;
        gate.pacer.sweep();
        gate.cache.sweep();
        gate.config.load().upstream.sweep();
    }
}

async fn follow_clears(gate: Arc<Gate>) {
    loop {
        sleep(store::CLEAR_POLL).await;
        // A store that fails is reported by the requests that need it; no clear is lost meanwhile.
        let _ = gate.cache.follow_clears().await;
    }
}

async fn prune(gate: Arc<Gate>, store: Store) {
    loop {
        let keep = gate.config.load().settings.audit.keep;
        if let Err(error) = store.prune(keep, Timestamp::now()).await {
            tracing::warn!("cannot prune the store: {error}");
        }
        sleep(PRUNE).await;
    }
}

async fn follow_fleet(gate: Arc<Gate>, fleet: Arc<Fleet>) {
    loop {
        sleep(fleet::HEARTBEAT).await;
        for origin in fleet.heartbeat().await.unwrap_or_default() {
            gate.cache.forget(origin.as_ref());
        }
    }
}
