//! A pace on the fleet's server, in the hash `PREFIX:v1:{HOST}:pace`.
//!
//! A gate reads the hash as a [`SharedPace`], changes that, and writes back the fields that differ,
//! unless another gate has come first.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::fields::Clocks;
use super::shared::{Claim, ClaimResult, KEY_LINGER, MAX_CONFLICTS, SharedPace};
use crate::fleet::{Fleet, Hold, Outage, PaceWrite};
use crate::pacing::error::PacingError;
use crate::pacing::group::{GroupState, HostGroup};
use crate::pacing::rules::{Order, Pace, PacingParams, Receipt};
use crate::target::Host;

/// The most that a gate keeps the others away from a client's pace, to get an order through.
const MAX_ORDER_HOLD: Duration = Duration::from_secs(2);

pub enum FleetSlot {
    /// Dropping the hold records the send. A request that causes no gap needs none.
    Taken(Option<Hold>),
    /// The request must wait, and the group's schedule has been told until when.
    Later,
}

/// The group's pace in the fleet, and the time on the server. The gate's own pace takes over any
/// back-off.
pub async fn read(fleet: &Fleet, group: &HostGroup) -> Result<(Pace, Timestamp), Outage> {
    read_hash(fleet, group).await.map(SharedPace::into_pace)
}

/// Claims a send for a request that is due at this gate.
pub async fn book(
    fleet: &Arc<Fleet>,
    group: &HostGroup,
    params: &PacingParams,
    arrived: Instant,
) -> Result<FleetSlot, PacingError> {
    let token = fleet.token();
    let own_send = group.lock().schedule.pace.last_send;
    let gate = fleet.gate_id();
    let hold_time = fleet.hold_time();
    let claim = Claim { params, arrived, gate, token: &token, hold_time, own_send };
    let keeps_learned_gap =
        || !group.lock().schedule.pace.learned_gap(params, Instant::now()).is_zero();
    let claiming = |shared: &mut SharedPace| (shared.claim(&claim), shared.is_held_by(&token));
    let must_write = !params.gap().is_zero()
        || params.has_counters()
        || params.bandwidth.is_some()
        || keeps_learned_gap();
    let claimed = match must_write {
        true => update(fleet, group, claiming).await,
        // The reading may bring another gate's learned gap, and the claim must then be written.
        false => (read_hash(fleet, group).await)
            .map(|mut shared| (!keeps_learned_gap()).then(|| claiming(&mut shared))),
    };
    let Some((result, is_held)) = claimed.map_err(PacingError::Fleet)? else {
        return Ok(FleetSlot::Later);
    };
    match result {
        ClaimResult::Granted => {
            let token = (is_held && must_write).then_some(token.as_str());
            let hold = || fleet.hold(group.name(), token, &params.agent, KEY_LINGER);
            let causes_gap = !params.is_unpaced() && !params.is_apart();
            Ok(FleetSlot::Taken((token.is_some() || causes_gap).then(hold)))
        }
        ClaimResult::Wait(due, pace) => {
            group.lock().schedule.wait_for_others(params, due, &pace, Instant::now());
            Ok(FleetSlot::Later)
        }
        ClaimResult::Stopped(stop) => Err(PacingError::Stopped(stop)),
    }
}

/// Applies an order to a client's pace. `None` means that it must be tried again.
pub async fn settle(
    fleet: &Fleet,
    group: &HostGroup,
    order: &Order,
) -> Result<Option<Receipt>, Outage> {
    let gate = fleet.gate_id();
    let own_bucket = group.lock().schedule.pace.bucket;
    let settling = |shared: &mut SharedPace| {
        // The gate's own bucket restores one that the server has lost.
        if !order.waiting.is_empty() {
            shared.pace_mut().bucket = shared.pace_mut().bucket.or(own_bucket);
        }
        (shared.settle(order, gate), shared.pace_mut().bucket)
    };
    if let Some((receipt, bucket)) = update(fleet, group, settling).await? {
        group.lock().schedule.pace.bucket = bucket.or(own_bucket);
        return Ok(receipt);
    }
    // A gate that is far from the server loses every race with busy gates that are near. So it now
    // takes a hold without a race, for long enough to read and write a few times.
    let asked = Instant::now();
    let wall = fleet.read_pace(group.name()).await?.now;
    let now = Clocks { monotonic: Instant::now(), wall };
    let until = now.monotonic + ((now.monotonic - asked) * 8).min(MAX_ORDER_HOLD);
    let writes = [("hold", now.encode(until)), ("holder", gate.into())]
        .map(|(field, value)| PaceWrite { field: field.into(), expected: None, value });
    fleet.write_pace(group.name(), &writes, KEY_LINGER).await.map(|_| None)
}

/// Applies what the gate has observed and then `change`, and takes over the result. `None` means
/// that other gates came first too often, and nothing was written.
pub async fn update<T>(
    fleet: &Fleet,
    group: &HostGroup,
    change: impl Fn(&mut SharedPace) -> T,
) -> Result<Option<T>, Outage> {
    let _syncing = group.lock_for_sync().await;
    let (unshared, own_counters, fleet_has_all_counts) = {
        let state = group.lock();
        let sync = &state.sync;
        (sync.unshared.clone(), state.schedule.pace.counters.clone(), sync.fleet_has_all_counts)
    };
    let asked = Instant::now();
    let mut snapshot = fleet.read_pace(group.name()).await?;
    for _ in 0..MAX_CONFLICTS {
        let mut shared = SharedPace::decode(&snapshot, Instant::now());
        shared.observe(&unshared, asked);
        // The gate's own counters include all that is unshared, and restore a server's lost data.
        match (&mut shared.pace_mut().counters, &own_counters) {
            (counters @ None, Some(own)) => *counters = own.expires().map(|_| own.clone()),
            (Some(counters), Some(own)) if !fleet_has_all_counts => counters.raise_to(own),
            _ => {}
        }
        let outcome = change(&mut shared);
        let writes = shared.changes(&snapshot);
        if !writes.is_empty()
            && let Some(current) =
                fleet.write_pace(group.name(), &writes, shared.lifetime()).await?
        {
            snapshot = current;
            continue;
        }
        shared.copy_to(&mut group.lock(), unshared.len());
        return Ok(Some(outcome));
    }
    Ok(None)
}

/// Takes over what the server has under the `www.` name of the group's host, once. Release 0.2 kept
/// a pace there, and a budget can last for a year.
pub async fn adopt_www(fleet: &Fleet, group: &HostGroup, www: &Host) -> Result<(), Outage> {
    if group.lock().sync.has_www_pace {
        return Ok(());
    }
    let snapshot = fleet.read_pace(www).await?;
    let (pace, _) = SharedPace::decode(&snapshot, Instant::now()).into_pace();
    let GroupState { schedule, sync, .. } = &mut *group.lock();
    schedule.pace.merge(&pace);
    if let Some(counted) = &pace.counters {
        schedule.pace.counters.get_or_insert_default().raise_to(counted);
        sync.fleet_has_all_counts = false;
    }
    sync.has_www_pace = true;
    Ok(())
}

async fn read_hash(fleet: &Fleet, group: &HostGroup) -> Result<SharedPace, Outage> {
    let mut shared = SharedPace::decode(&fleet.read_pace(group.name()).await?, Instant::now());
    // Rewrite a hash from before the clock was set back, or each read would begin its pauses anew.
    if shared.is_from_future() {
        update(fleet, group, |_| ()).await?;
    }
    shared.copy_pauses_to(&mut group.lock());
    Ok(shared)
}
