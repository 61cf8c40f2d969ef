//! `/status`: what the page shows, as JSON.

use serde::Serialize;
use serde_json::{Value, json};

use super::gate_status::GateStatus;
use super::state::AdminState;

const MAX_HOSTS: usize = 50;

#[derive(Serialize)]
pub struct PageStatus {
    #[serde(flatten)]
    gate: GateStatus,
    #[serde(flatten)]
    activity: Value,
}

pub fn snapshot(state: &AdminState) -> PageStatus {
    let (gate, activity) = (&state.sources.gate, &state.activity);
    let (config, tally) = (gate.config.load_full(), activity.tally());
    let clients: Vec<_> =
        config.settings.clients.iter().filter_map(|it| it.name.as_ref()).collect();
    let decisions = tally.decision_counts().map(|(client, kind, count)| {
        let client = Some(client).filter(|name| !name.is_empty());
        json!({ "client": client, "fate": kind.effect, "reason": kind.reason, "count": count })
    });
    let activity = json!({
        "clients": clients,
        "cache": {
            "entries": gate.cache.entry_count(),
            "bytes": gate.cache.size(),
            "lookups": tally.cache,
        },
        "retries": tally.retries,
        "handshakes_failed": tally.handshakes_failed.values().sum::<u64>(),
        "last_handshake_failed": activity.last_handshake_failed(),
        "rates": state.history.rates(),
        "decisions": decisions.collect::<Value>(),
        "refusals": activity.refusals(),
        "failure_counts": tally.failures,
        "failures": activity.failures(),
    });
    PageStatus { gate: GateStatus::of(&state.sources, MAX_HOSTS), activity }
}
