//! A group's state in the store, so that restarting is no way round a gap, a pause or a budget.
//!
//! A store that is slow or failing does not stop the crawl, and reports that itself.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::clocks::Clocks;
use super::group::{GroupState, HostGroup, StoredCounters};
use super::groups::{Groups, MAX_WHOLE};
use super::rules::{Backoff, BackoffCause, Counters, Pace, PacingParams};
use crate::policy::retry_after::MAX_RETRY_AFTER;
use crate::store::{self, CounterUpdate, PaceRow, Store};

/// How long a request waits for its send to be saved.
const SAVE_TIMEOUT: Duration = Duration::from_millis(250);
/// A `delay` up to this has passed by the time a crashed gate is back, so it is not saved.
const MAX_UNSAVED_DELAY: Duration = Duration::from_secs(1);

pub async fn restore(store: &Store, groups: &Groups) -> Result<(), store::Error> {
    let now = Clocks::now();
    for (count, row) in (1..).zip(store.paces(now.wall).await?) {
        if count % MAX_WHOLE == 0 {
            groups.sweep(now.monotonic);
        }
        let Ok(name) = row.group.parse() else { continue };
        let (group, is_from_future) = (groups.named(&name), row.written() > Some(now.wall));
        let state = &mut group.state.lock();
        read_row(row, state, now);
        // Or every restart would begin its pauses anew.
        if is_from_future {
            note_pace(store, &group, state);
        }
    }
    Ok(())
}

pub async fn save_all(store: &Store, groups: &[Arc<HostGroup>]) -> Result<(), store::Error> {
    let rows = groups.iter().filter_map(|group| {
        let state = group.state.lock();
        row(group, &state, &state.schedule.pace)
    });
    store.save_paces(rows.collect()).await
}

pub fn must_save_send(params: &PacingParams) -> bool {
    !params.crawl_delay.is_zero() || params.delay > MAX_UNSAVED_DELAY
}

/// Saves a send that is about to happen, so that not even a crash straight after it loses the gap.
pub async fn save_send(store: &Store, group: &HostGroup, params: &PacingParams) {
    let row = {
        let state = group.state.lock();
        let mut pace = state.schedule.pace.clone();
        pace.commit(params, Instant::now());
        row(group, &state, &pace)
    };
    match (row, store.write_error()) {
        (Some(row), None) => drop(timeout(SAVE_TIMEOUT, store.save_paces(vec![row])).await),
        (Some(row), Some(_)) => store.note_pace(row),
        (None, _) => {}
    }
}

/// Saves in the background, in case the process gets no chance to stop cleanly.
pub fn note_pace(store: &Store, group: &HostGroup, state: &GroupState) {
    if let Some(row) = row(group, state, &state.schedule.pace) {
        store.note_pace(row);
    }
}

pub async fn load_counters(store: &Store, group: &HostGroup) -> Result<Counters, store::Error> {
    Ok(store.counters(group.name.to_string()).await?.unwrap_or_default())
}

pub async fn save_counters(store: &Store, group: &Arc<HostGroup>) {
    if store.write_error().is_some() {
        return note_counters(store, group);
    }
    let saved = store.save_counters(group.name.to_string(), merge_counters(group.clone()));
    let _ = timeout(SAVE_TIMEOUT, saved).await;
}

pub fn note_counters(store: &Store, group: &Arc<HostGroup>) {
    store.note_counters(group.name.to_string(), merge_counters(group.clone()));
}

/// It runs on the store's thread, so it writes the latest counts in whatever order it was queued.
fn merge_counters(group: Arc<HostGroup>) -> impl CounterUpdate<Counters> {
    move |found: Option<Counters>| {
        let mut counters = found.unwrap_or_default();
        if let Some(StoredCounters { current, stored, .. }) =
            group.state.lock().counters.as_deref_mut()
        {
            if let Some(stored) = stored {
                current.add_changes(stored, &counters);
                stored.clone_from(current);
            }
            counters.clone_from(current);
        }
        let until = counters.expires().unwrap_or(Timestamp::UNIX_EPOCH);
        (counters, until)
    }
}

fn row(group: &HostGroup, state: &GroupState, pace: &Pace) -> Option<PaceRow> {
    let now = Clocks::now();
    let wall = |at| now.wall(at);
    let delays = state.crawl_delays.iter();
    Some(PaceRow {
        group: group.name.to_string(),
        until: wall(pace.expires()?),
        saved: Some(now.wall),
        last_send: pace.last_send.map(wall),
        agents: pace.sends().map(|(agent, sent)| (agent.into(), wall(sent))).collect(),
        backoff_until: pace.backoff.until.map(wall),
        pause: Some(pace.backoff.pause),
        backoff_cause: pace.backoff.cause.as_ref().map(|cause| (cause.status, cause.url.clone())),
        backoff_began: pace.backoff.cause.as_ref().map(|cause| cause.time),
        resumed: pace.backoff.resumed,
        bandwidth_until: pace.bandwidth_until.map(wall),
        crawl_delays: delays.map(|(at, agent, gap)| (at.to_string(), agent.into(), gap)).collect(),
    })
}

fn read_row(row: PaceRow, state: &mut GroupState, now: Clocks) {
    let clocks = now.for_reading(row.written());
    let monotonic = |at| clocks.monotonic(at);
    let (pace, expires) = (&mut state.schedule.pace, monotonic(row.until));
    pace.last_send = row.last_send.map(monotonic);
    pace.bandwidth_until = row.bandwidth_until.map(monotonic);
    let time = row.backoff_began.unwrap_or_default();
    pace.backoff = Backoff {
        until: row.backoff_until.map(|until| monotonic(until).min(now.monotonic + MAX_RETRY_AFTER)),
        pause: row.pause.unwrap_or_default(),
        cause: row.backoff_cause.map(|(status, url)| BackoffCause { status, url, time }.into()),
        resumed: row.resumed,
    };
    pace.expire_at(expires);
    for (agent, sent) in row.agents {
        pace.note_send(&agent, monotonic(sent), expires);
    }
    for (origin, agent, delay) in row.crawl_delays {
        if let Ok(origin) = origin.parse() {
            state.crawl_delays.slowest(&origin, &agent, delay, now.monotonic);
        }
    }
}
