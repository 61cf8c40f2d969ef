//! A pace in the store. Several gates may write one host's row, so a write merges with what is there.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::Home;
use super::fields::{self, Clocks, Reading};
use crate::pacing::group::{GroupState, HostGroup};
use crate::pacing::rules::{Counters, Pace};
use crate::store::{PaceFields, PaceRow, PaceUpdate, Store};

/// A site chooses how many agents it names, so only the ones that sent last are stored.
const MAX_AGENTS: usize = 64;

/// Whether the store can take all that would delay the group's next request.
pub fn fits_store(state: &GroupState, now: Instant) -> bool {
    state.sync.unshared.is_empty()
        && !state.schedule.is_deferred(now)
        && state.schedule.pace.sends().count() <= MAX_AGENTS
}

/// Makes the stored pace the group's own, merged with what the group has learnt meanwhile.
pub(super) fn adopt(store: &Store, home: &Home, group: &Arc<HostGroup>, fields: &PaceFields) {
    let reading = Reading::new(fields, Clocks::now());
    let (mut pace, state) = (current_pace(&reading), &mut *group.lock());
    if let Home::Memory = home {
        state.sync.stored_counters = Some(pace.counters.clone().unwrap_or_default());
    }
    pace.merge(&state.schedule.pace);
    state.schedule.pace = pace;
    group.set_loaded();
    // Rewrite a row from before the clock was set back, or each load would begin its pauses anew.
    if reading.is_from_future() {
        store.note_pace(group.clone());
    }
}

/// The store's thread runs these, so it writes the latest pace in whatever order writes were queued.
impl PaceUpdate for Arc<HostGroup> {
    fn row_name(&self) -> String {
        self.name().to_string()
    }

    fn apply(&self, found: &PaceFields) -> Option<PaceRow> {
        let now = Clocks::now();
        let reading = Reading::new(found, now);
        let (mut stored, mut state) = (current_pace(&reading), self.lock());
        let GroupState { schedule, sync, .. } = &mut *state;
        if let (Some(own), Some(base)) = (&mut schedule.pace.counters, &mut sync.stored_counters) {
            own.add_changes(base, &stored.counters.take().unwrap_or_default());
            base.clone_from(own);
        }
        let mut pace = schedule.pace_once_connected(now.monotonic);
        drop(state);

        pace.counters = pace.counters.or(stored.counters.take());
        if !self.is_loaded() {
            // The group has yet to learn what the row holds, so it only adds to that.
            stored.merge(&pace);
            stored.counters = pace.counters;
            pace = stored;
        } else if !reading.is_from_future() {
            pace.merge_stored(stored);
        }
        pace.keep_latest_agents(MAX_AGENTS);
        let counted_until = pace.counters.as_deref().and_then(Counters::expires);
        let until: Timestamp = pace.expires().map(|at| now.wall(at)).max(counted_until)?;
        let backoff_until = pace.backoff.until.map(|at| now.wall(at));
        Some(PaceRow { fields: fields::encode(&pace, now), until, backoff_until })
    }
}

/// A row can outlive its gaps for the sake of its counters, and then only those count.
fn current_pace(reading: &Reading<'_>) -> Pace {
    let mut pace = reading.pace();
    if pace.expires() <= Some(reading.now().monotonic) {
        let counters = pace.counters.take();
        pace = Pace::default();
        pace.counters = counters;
    }
    pace
}
