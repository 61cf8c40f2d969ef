//! `/status`: what the page shows, as JSON.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::health::Health;
use super::state::{AdminState, VERSION};
use crate::pacing::BusyHost;

const MAX_HOSTS: usize = 50;

pub fn snapshot(state: &AdminState) -> Value {
    let (gate, activity) = (&state.sources.gate, &state.sources.activity);
    let (config, tally, busy) = (gate.config.load_full(), activity.tally(), gate.pacer.busy());
    let clients: Vec<_> =
        config.settings.clients.iter().filter_map(|it| it.name.as_ref()).collect();
    let decisions = tally.decision_counts().map(|(client, kind, count)| {
        let client = Some(client).filter(|name| !name.is_empty());
        json!({ "client": client, "fate": kind.disposition, "reason": kind.reason, "count": count })
    });
    json!({
        "version": VERSION,
        "uptime_s": Timestamp::now().duration_since(state.started).as_secs(),
        "health": Health::of(state),
        "clients": clients,
        "connections": (state.sources.connections)(),
        "queued": gate.pacer.queued(),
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
        "busy_hosts": busy.len(),
        "hosts": busiest(busy),
        "refusals": activity.refusals(),
    })
}

/// Ties go by name, so that rows keep their places from one refresh to the next.
fn busiest(mut hosts: Vec<BusyHost>) -> Value {
    hosts.sort_by_cached_key(|it| (Reverse((it.waiting, it.backoff)), it.host.to_string()));
    let shown = hosts.iter().take(MAX_HOSTS).map(|it| {
        json!({
            "host": it.host.to_string(),
            "waiting": it.waiting,
            "in_flight": it.in_flight,
            "rest_s": it.backoff.as_secs_f64(),
        })
    });
    shown.collect()
}
