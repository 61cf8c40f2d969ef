//! Reading a host's state from the fleet, and changing it there.

use std::time::Duration;

use tokio::time::Instant;

use super::fields;
use super::reserve::KEY_LINGER;
use super::state::SharedPace;
use crate::fleet::{Fleet, Outage};
use crate::pacing::clocks::Clocks;
use crate::pacing::group::{GroupState, HostGroup};
use crate::pacing::rules::{Backoff, Counters, Observation};

/// Each is another gate's success, so the fleet as a whole moves on.
const MAX_CONFLICTS: usize = 16;

pub async fn read(fleet: &Fleet, group: &HostGroup) -> Result<SharedPace, Outage> {
    let mut shared = fields::decode(&fleet.read_pace(&group.name).await?, Instant::now());
    if shared.is_from_future {
        // Or every reading would begin its pauses anew.
        update(fleet, group, |_| ()).await?;
    }
    let mut state = group.state.lock();
    // This gate's update for a resume may still be on its way.
    if shared.pace.backoff.began_before(state.schedule.pace.backoff.resumed) {
        shared.pace.backoff = Backoff::default();
    }
    state.schedule.pace.merge_pauses(&shared.pace);
    state.wake_next();
    Ok(shared)
}

/// Applies what the gate has observed, then `change`, and takes over the result. None if other
/// gates came first too often, and nothing was written.
pub async fn update<T>(
    fleet: &Fleet,
    group: &HostGroup,
    change: impl Fn(&mut SharedPace) -> T,
) -> Result<Option<T>, Outage> {
    let _updating = group.updating.lock().await;
    let (unshared, own_counters) = {
        let state = group.state.lock();
        (state.unshared.clone(), state.counters.clone())
    };
    let asked = Instant::now();
    let mut snapshot = fleet.read_pace(&group.name).await?;
    for _ in 0..MAX_CONFLICTS {
        let mut shared = fields::decode(&snapshot, Instant::now());
        shared.observe(&unshared, asked);
        // The gate's own include all that is unshared, and restore a server that has lost its data.
        match (&mut shared.counters, own_counters.as_deref()) {
            (None, Some(own)) => {
                shared.counters = own.current.expires().map(|_| own.current.clone());
            }
            (Some(counters), Some(own)) if own.may_be_ahead => counters.raise_to(&own.current),
            _ => {}
        }
        let outcome = change(&mut shared);
        let writes = fields::changes(&shared, &snapshot);
        if !writes.is_empty()
            && let Some(current) = fleet.write_pace(&group.name, &writes, shared.lifetime()).await?
        {
            snapshot = current;
            continue;
        }
        adopt(&mut group.state.lock(), shared, unshared.len());
        return Ok(Some(outcome));
    }
    Ok(None)
}

/// The fleet's state now includes the first `shared_count` of the gate's observations.
fn adopt(state: &mut GroupState, shared: SharedPace, shared_count: usize) {
    state.unshared.drain(..shared_count);
    state.schedule.pace.merge_pauses(&shared.pace);
    if let (Some(own), Some(counters)) = (&mut state.counters, shared.counters) {
        (own.current, own.may_be_ahead) = (counters, false);
        for observation in &state.unshared {
            observation.apply_to_counters(&mut own.current, shared.now.wall(observation.at));
        }
    }
    state.wake_next();
}

impl SharedPace {
    /// Ages count up to `asked`, when the read began, so that a slow reply shortens no pause.
    fn observe(&mut self, observations: &[Observation], asked: Instant) {
        let server = Clocks { monotonic: asked, wall: self.now.wall };
        for observation in observations {
            let at = server.wall(observation.at);
            observation.apply_to_pace(&mut self.pace, self.now.monotonic(at));
            if let Some(counters) = &mut self.counters {
                observation.apply_to_counters(counters, at);
            }
        }
    }

    fn lifetime(&self) -> Duration {
        let counters = self.counters.as_ref().and_then(Counters::expires);
        let expires = self.pace.expires().max(counters.map(|at| self.now.monotonic(at)));
        expires.map_or(Duration::ZERO, |at| at - self.now.monotonic) + KEY_LINGER
    }
}
