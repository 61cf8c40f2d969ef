//! A pace in the store. Several gates may write one host's row, so a write merges with what is there.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::Home;
use super::fields::{self, Clocks, Reading, VERSION};
use super::shared::SharedPace;
use crate::pacing::group::{GroupState, HostGroup};
use crate::pacing::rules::{Counters, Pace};
use crate::store::{PaceFields, PaceRow, PaceUpdate, Store};

/// A site chooses how many agents it names, so only the ones that sent last are stored.
const MAX_AGENTS: usize = 64;

/// A pace that moves from the state directory's journal to the store. It replaces the row.
pub struct JournalPace {
    pub group: String,
    pub fields: PaceFields,
}

/// Whether the store can take all that would delay the group's next request.
pub fn fits_store(state: &GroupState, now: Instant) -> bool {
    state.sync.unshared.is_empty()
        && !state.sync.has_reports()
        && !state.schedule.is_deferred(now)
        && state.schedule.pace.sends().count() <= MAX_AGENTS
}

/// The counters in a row of the store, if it has any.
pub fn stored_counters(fields: &PaceFields) -> Option<Counters> {
    Reading::new(fields, Clocks::now()).pace().counters.map(|counters| *counters)
}

/// Makes the stored pace the group's own, merged with what the group has learnt meanwhile.
pub(super) fn adopt(store: &Store, home: &Home, group: &Arc<HostGroup>, fields: &PaceFields) {
    let reading = Reading::new(fields, Clocks::now());
    let mut pace = reading.current_pace();
    let state = &mut *group.lock();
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
        let mut stored = reading.current_pace();
        let mut state = self.lock();
        if self.is_copy() {
            return None;
        }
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
        row(pace, found.get(VERSION), now)
    }
}

impl PaceUpdate for JournalPace {
    fn row_name(&self) -> String {
        self.group.clone()
    }

    fn apply(&self, found: &PaceFields) -> Option<PaceRow> {
        let now = Clocks::now();
        // Another gate may have saved this version or a later one while this gate was suspended. A
        // version that is yet to come is from before the clock was set back.
        let later = fields::version(&self.fields)..=now.wall.as_microsecond();
        if later.contains(&fields::version(found)) {
            return None;
        }
        let shared = SharedPace::decode_local(&Reading::new(&self.fields, now), |_| false, None);
        let mut pace = shared.into_settled_pace();
        // A pace with nothing left in it must still replace an older row.
        pace.expire_at(now.monotonic);
        row(pace, self.fields.get(VERSION), now)
    }
}

/// When the pace stops mattering. `None` if it has never mattered.
pub(super) fn matters_until(pace: &Pace, now: Clocks) -> Option<Timestamp> {
    let counted_until = pace.counters.as_deref().and_then(Counters::expires);
    pace.matters_until().map(|at| now.wall(at)).max(counted_until)
}

fn row(mut pace: Pace, version: Option<&String>, now: Clocks) -> Option<PaceRow> {
    pace.keep_latest_agents(MAX_AGENTS);
    let until = matters_until(&pace, now)?;
    let mut fields = fields::encode(&pace, now);
    fields.extend(version.map(|version| (VERSION.into(), version.clone())));
    Some(PaceRow { fields, until, backoff_until: pace.backoff.until.map(|at| now.wall(at)) })
}
