//! A pace that the gates on one state directory share.
//!
//! While a gate is alone, its own paces decide and are saved in the store. When another gate joins,
//! the first puts them into the [`Journal`], and its own become copies. From then on a pace is the
//! journal's if that has one, and otherwise the store's. Each gate reads it as a [`SharedPace`],
//! changes that, and puts it back unless another gate has come first.
//!
//! Idle paces move from the journal to the store, which keeps the journal small. A gate that is left
//! alone moves them all, takes over, and reads each back before it lets its own decide again.
//!
//! A request that is let through gets a [`Clearance`], which lasts for a second unless it is renewed.
//! Other gates wait longer than that before they go on without a suspended gate.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::fields::{self, Clocks, Reading, VERSION};
use super::reports::{Grant, Listing, Reports};
use super::shared::{Claim, ClaimResult, MAX_CONFLICTS, SharedPace};
use super::stored::{self, JournalPace};
use super::{SAVE_TIMEOUT, unreadable};
use crate::pacing::error::PacingError;
use crate::pacing::group::HostGroup;
use crate::pacing::groups::Groups;
use crate::pacing::journal::{Change, GateId, Journal, JournalError, Member, Position, Term};
use crate::pacing::rules::{Order, Pace, PacingParams, Receipt};
use crate::store::{PaceFields, Store, WWW_FIELDS};

/// How long a gate that is about to send keeps the others away.
const HOLD_TIME: Duration = Duration::from_secs(1);
/// The part of a hold that is left for writing the request.
pub const HOLD_MARGIN: Duration = Duration::from_millis(100);
/// How often a newcomer looks for the paces of the gate that was alone.
const HAND_OVER_POLL: Duration = Duration::from_millis(10);
/// How long the store may take over a batch of paces. They stay in the journal if it is slower.
const MOVE_TIMEOUT: Duration = Duration::from_secs(1);
const MOVE_BATCH: usize = 256;

pub struct Directory {
    journal: Journal,
    store: Store,
    groups: Arc<Groups>,
    /// The gate's id, as a pace's fields have it.
    gate: String,
    serial: AtomicU64,
    /// Updates share this, and a take-over has it alone, so that it finds the journal at rest.
    updating: RwLock<()>,
    /// How far the journal had got at the last [`Self::tidy`], and whether the gate was the only one.
    tidied: AtomicU64,
    was_only_gate: AtomicBool,
}

/// Why a request may leave, for as long as no other gate can have gone on without it.
pub enum Clearance {
    Alone(Term),
    Shared { grant: Box<Grant>, until: Instant, terms_ended: u64 },
}

pub enum LocalSlot {
    /// The gate's own pace decides after all.
    Alone(Clearance),
    Taken(Clearance),
    /// The request must queue again. Any wait is in the group's schedule.
    Later,
}

/// A group's pace as the journal or else the store has it.
struct Snapshot {
    fields: PaceFields,
    position: Position,
    gates: Vec<GateId>,
}

/// Which paces to move to the store.
#[derive(Clone, Copy)]
enum Moving {
    /// Those that no request is using, and that have not changed after this position.
    Idle(Position),
    All,
}

impl Directory {
    pub fn join(dir: &Path, store: Store, groups: Arc<Groups>) -> Result<Arc<Self>, JournalError> {
        let own = groups.clone();
        let journal = Journal::join(dir, Box::new(move |gate| give_up_paces(&own, gate)))?;
        let gate = journal.gate().to_string();
        Ok(Arc::new(Self {
            journal,
            store,
            groups,
            gate,
            serial: AtomicU64::new(0),
            updating: RwLock::default(),
            tidied: AtomicU64::new(0),
            was_only_gate: AtomicBool::new(false),
        }))
    }

    /// The time for which the gate has been alone, if it is.
    pub fn term(&self) -> Option<Term> {
        self.journal.lease().term()
    }

    /// Whether the gate's own pace of the group is the one that counts.
    pub fn decides(&self, group: &HostGroup) -> bool {
        group.is_loaded() && !group.is_copy()
    }

    pub fn must_load(&self, group: &HostGroup) -> bool {
        !group.is_loaded() || (group.is_copy() && self.term().is_some())
    }

    pub async fn load(&self, group: &Arc<HostGroup>) -> Result<(), PacingError> {
        let _syncing = group.lock_for_sync().await;
        while self.must_load(group) {
            if let Some(term) = self.term() {
                self.adopt(group, &self.read_store(group).await?, Some(term));
            } else if let Some(snapshot) = self.read(group).await? {
                self.adopt(group, &snapshot.fields, None);
            }
        }
        Ok(())
    }

    /// Merges `fields` into the group's own pace. That pace decides from now on if they were read from
    /// the store in `term`, and the gate has been alone ever since.
    pub fn adopt(&self, group: &Arc<HostGroup>, fields: &PaceFields, term: Option<Term>) {
        let reading = Reading::new(fields, Clocks::now());
        let mut pace = reading.current_pace();
        let state = &mut *group.lock();
        let (own, sync) = (&mut state.schedule.pace, &mut state.sync);
        pace.merge(own);
        if group.is_loaded() {
            (pace.health, pace.crawl_delays) = (own.health.clone(), own.crawl_delays.clone());
        }
        let decides = term.is_some() && term == self.term();
        sync.stored_counters = decides.then(|| pace.counters.clone().unwrap_or_default());
        if own.counters.is_some() {
            pace.counters.get_or_insert_default();
        }
        for observation in &sync.unshared {
            observation.apply_to_counters(&mut pace, reading.now().wall(observation.at));
        }
        // A row from before the clock was set back is rewritten, or each load would begin its pauses anew.
        if decides && (!sync.unshared.is_empty() || reading.is_from_future()) {
            pace.keep_until(reading.now().monotonic);
            self.store.note_pace(group.clone());
        }
        if decides {
            sync.unshared = Vec::new();
            sync.reports = None;
        }
        *own = pace;
        group.set_copy(!decides);
        group.set_loaded();
        state.wake_next();
    }

    /// The shared pace and the time. The gate's own pace takes over any back-off.
    pub async fn read_pace(&self, group: &HostGroup) -> Option<(Pace, Timestamp)> {
        let mut shared = self.decode(&self.read(group).await.ok()??, Clocks::now());
        shared.copy_pauses_to(&mut group.lock());
        Some(shared.into_pace())
    }

    /// False if the request must wait because a gate that was alone has just been killed or suspended.
    pub fn is_past_unsaved(&self, group: &HostGroup, params: &PacingParams) -> bool {
        let Some(at) = self.journal.lease().unsaved() else { return true };
        let schedule = &mut group.lock().schedule;
        let now = Instant::now();
        let Some(due) = schedule.pace.allow_for_unsaved(params, at, now) else { return true };
        if due.0 > now && schedule.is_due(params, now) {
            schedule.defer(due);
        }
        schedule.is_due(params, now)
    }

    /// Whether the request could leave now, as far as the other gates go. Nothing is taken.
    pub async fn is_clear(
        self: Arc<Self>,
        listing: Arc<Listing>,
        params: Arc<PacingParams>,
        arrived: Instant,
    ) -> Result<bool, PacingError> {
        let claim = self.claim(&params, arrived, "");
        match self.update(listing.group(), |shared| shared.check(&claim).err()).await?.flatten() {
            Some(result) => settle(&listing, &params, result),
            None => Ok(true),
        }
    }

    /// A clearance by which the gate books in its memory, if that is how the group is decided.
    pub fn clearance_alone(&self, group: &HostGroup, now: Instant) -> Option<Clearance> {
        let term = self.journal.lease().term_at(now)?;
        self.decides(group).then_some(Clearance::Alone(term))
    }

    /// Claims a send for a request that is due at this gate.
    pub async fn book(
        &self,
        listing: &Arc<Listing>,
        params: &PacingParams,
        arrived: Instant,
    ) -> Result<LocalSlot, PacingError> {
        let group = listing.group();
        // The lease of a gate that is alone runs out if the machine is too busy to renew it in time.
        if self.decides(group) {
            self.journal.call(|_| Ok(())).await.map_err(|error| unreadable(group, &error))?;
            let clearance = self.clearance_alone(group, Instant::now());
            return Ok(clearance.map_or(LocalSlot::Later, LocalSlot::Alone));
        }
        let token = format!("{}-{}", self.gate, self.serial.fetch_add(1, Relaxed));
        let claim = self.claim(params, arrived, &token);
        let terms_ended = self.journal.lease().terms_ended();
        let claiming = |shared: &mut SharedPace| {
            (shared.claim(&claim), shared.is_held_by(&token), hold_end(shared))
        };
        let Some((result, has_hold, until)) = self.update(group, claiming).await? else {
            return Ok(LocalSlot::Later);
        };
        if !settle(listing, params, result)? {
            return Ok(LocalSlot::Later);
        }
        let grant = Box::new(Grant::new(listing, has_hold.then_some(token)));
        Ok(LocalSlot::Taken(Clearance::Shared { grant, until, terms_ended }))
    }

    /// Applies an order to a client's pace. `None` means that it must be tried again, because other
    /// gates came first, or the gate's own pace decides after all.
    pub async fn settle(
        &self,
        group: &Arc<HostGroup>,
        order: &Order,
    ) -> Result<Option<Receipt>, PacingError> {
        self.load(group).await?;
        if self.decides(group) {
            self.journal.call(|_| Ok(())).await.map_err(|error| unreadable(group, &error))?;
            return Ok(None);
        }
        Ok(self.update(group, |shared| shared.settle(order, &self.gate)).await?.flatten())
    }

    pub fn is_valid(&self, clearance: &Clearance, now: Instant) -> bool {
        let lease = self.journal.lease();
        match *clearance {
            Clearance::Alone(term) => lease.term_at(now) == Some(term),
            Clearance::Shared { until, terms_ended, .. } => {
                now < until && lease.terms_ended() == terms_ended
            }
        }
    }

    /// Extends a clearance that has run out, and says whether it is valid again. It is not if
    /// another gate has gone on meanwhile.
    pub async fn renew(self: &Arc<Self>, clearance: &mut Clearance) -> bool {
        match clearance {
            Clearance::Alone(_) => _ = self.journal.call(|_| Ok(())).await,
            Clearance::Shared { grant, until, .. } => {
                let (directory, group) = (self.clone(), grant.group().clone());
                let token = grant.token().cloned();
                // A task does this, because an update that is cancelled halfway would be made twice.
                let renewing = tokio::spawn(async move {
                    let renew = |shared: &mut SharedPace| {
                        shared.renew(token.as_deref(), HOLD_TIME).then(|| hold_end(shared))
                    };
                    directory.update(&group, renew).await.ok()??
                });
                *until = renewing.await.ok().flatten().unwrap_or(*until);
            }
        }
        self.is_valid(clearance, Instant::now())
    }

    /// Whether the request is sure to be in the budget that now decides. A gate that was expelled
    /// while alone cannot tell whether its last counts were saved.
    pub fn has_counted(&self, clearance: &Clearance) -> bool {
        match *clearance {
            Clearance::Alone(term) => {
                self.term() == Some(term) || self.journal.lease().was_handed_over(term)
            }
            Clearance::Shared { .. } => true,
        }
    }

    pub fn has_news(&self, group: &HostGroup) -> bool {
        !self.decides(group) && {
            let state = group.lock();
            let sent = state.schedule.sent();
            !state.sync.unshared.is_empty()
                || state.sync.reports.as_ref().map_or(sent > 0, |reports| reports.has_news(sent))
        }
    }

    /// Brings the pace that decides up to date. What cannot be written is kept for the next sweep.
    pub async fn send_news(&self, group: &Arc<HostGroup>) {
        for _ in 0..MAX_CONFLICTS {
            let is_done = !self.has_news(group)
                || match self.term() {
                    Some(_) => self.load(group).await.is_err(),
                    None => !matches!(self.update(group, |_| ()).await, Ok(None)),
                };
            if is_done {
                return;
            }
        }
    }

    /// Moves the paces that have been idle since the last call to the store. A gate that was already
    /// the only one then takes over, so that runs which follow each other cost it no hand-over.
    pub async fn tidy(&self) {
        if self.term().is_some() {
            return;
        }
        let look = |member: &mut Member| Ok((member.contents().position(), member.is_only_gate()));
        let Ok((position, is_only_gate)) = self.journal.call(look).await else { return };
        self.move_to_store(Moving::Idle(self.tidied.swap(position, Relaxed))).await;
        if self.was_only_gate.swap(is_only_gate, Relaxed) && is_only_gate {
            self.was_only_gate.store(false, Relaxed);
            self.take_over().await;
        }
    }

    /// Lets the gate decide in its memory, if it is the only one and the store takes every pace.
    pub async fn take_over(&self) {
        if self.store.write_error().is_some() {
            return;
        }
        let is_only_gate = self.journal.call(|member| Ok(member.is_only_gate())).await;
        // Requests go on during the first move, which leaves little for the second.
        if is_only_gate.unwrap_or(false) && self.move_to_store(Moving::Idle(Position::MAX)).await {
            let _at_rest = self.updating.write().await;
            if self.move_to_store(Moving::All).await {
                let _ = self.journal.call(Member::take_over).await;
            }
        }
        // Only a pace that decides is handed over, and the next newcomer must learn of long downloads.
        for group in self.groups.all() {
            let is_busy = group.lock().schedule.in_flight() > 0;
            if is_busy && self.term().is_some() {
                let _ = self.load(&group).await;
            }
        }
    }

    /// Moves every pace that is not in use to the store, if that can be written.
    pub async fn empty_journal(&self) {
        self.move_to_store(Moving::Idle(Position::MAX)).await;
    }

    pub async fn sync(&self) {
        if self.term().is_none()
            && let Ok(Some(file)) = self.journal.call(Member::take_unsynced).await
        {
            // A disk that fails is reported by the requests that need it.
            let _ = spawn_blocking(move || file.sync_data()).await;
        }
    }

    pub async fn leave(&self) {
        self.journal.leave().await;
    }

    #[cfg(test)]
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    fn claim<'a>(
        &'a self,
        params: &'a PacingParams,
        arrived: Instant,
        token: &'a str,
    ) -> Claim<'a> {
        Claim { params, arrived, gate: &self.gate, token, hold_time: HOLD_TIME, own_send: None }
    }

    /// Applies the gate's news and then `change`, and takes over the result. `None` means that
    /// nothing was written, because the gate is alone or other gates came first too often.
    async fn update<T>(
        &self,
        group: &HostGroup,
        change: impl Fn(&mut SharedPace) -> T,
    ) -> Result<Option<T>, PacingError> {
        let _syncing = group.lock_for_sync().await;
        let _updating = self.updating.read().await;
        for _ in 0..MAX_CONFLICTS {
            let Some(snapshot) = self.read(group).await? else { return Ok(None) };
            let (mut shared, now, observed, reported) = {
                let state = &mut *group.lock();
                let now = Clocks::now();
                let mut shared = self.decode(&snapshot, now);
                let sync = &mut state.sync;
                if state.schedule.pace.counters.is_some() {
                    shared.pace_mut().counters.get_or_insert_default();
                }
                shared.observe(&sync.unshared, now.monotonic);
                let reports = sync.reports.get_or_insert_default();
                let reported = reports.apply(&mut shared, &self.gate, state.schedule.sent());
                shared.take_measures(&state.schedule.pace);
                (shared, now, sync.unshared.len(), reported)
            };
            let before = shared.in_flight_of(&self.gate);
            let outcome = change(&mut shared);
            let fields = shared.encode();
            if shared.is_from_future() || differs(&fields, &snapshot.fields) {
                let fields = versioned(fields, fields::version(&snapshot.fields), now);
                let put = Change::Put { group: group.name().to_string(), fields };
                match self.journal.call(move |member| member.write(snapshot.position, put)).await {
                    Ok(true) => {}
                    Ok(false) => continue,
                    Err(error) => {
                        group.lock().sync.reports.get_or_insert_default().on_write_failed();
                        return Err(unreadable(group, &error));
                    }
                }
            }
            let state = &mut *group.lock();
            let after = shared.in_flight_of(&self.gate);
            state.sync.reports.get_or_insert_default().on_written(reported, after, after - before);
            shared.copy_to(state, observed);
            return Ok(Some(outcome));
        }
        Ok(None)
    }

    /// `None` means that the gate is alone. If another gate is, this waits until that has handed its
    /// paces over or has been expelled, which the journal's thread sees to within seconds.
    async fn read(&self, group: &HostGroup) -> Result<Option<Snapshot>, PacingError> {
        loop {
            let name = group.name().to_string();
            let reading = self.journal.call(move |member| {
                let contents = member.contents();
                let gates = Vec::from_iter(contents.gates().keys().copied());
                Ok((contents.alone(), contents.pace(&name).cloned(), contents.position(), gates))
            });
            let (alone, fields, position, gates) =
                reading.await.map_err(|error| unreadable(group, &error))?;
            let fields = match (alone, fields) {
                (Some(gate), _) if gate == self.journal.gate() => return Ok(None),
                (Some(_), _) => {
                    sleep(HAND_OVER_POLL).await;
                    continue;
                }
                (None, Some(fields)) => fields,
                (None, None) => self.read_store(group).await?,
            };
            return Ok(Some(Snapshot { fields, position, gates }));
        }
    }

    async fn read_store(&self, group: &HostGroup) -> Result<PaceFields, PacingError> {
        let fields = self.store.pace(group.name().to_string()).await;
        let mut fields = fields.map_err(|error| unreadable(group, &error))?;
        // A send is saved a moment before it leaves, and a gate that was killed has not corrected that.
        if let Some(unsaved) = self.journal.lease().unsaved().filter(|_| !fields.is_empty()) {
            let reading = Reading::new(&fields, Clocks::now());
            let mut pace = reading.pace();
            let now = reading.now();
            if let Some(last) =
                pace.last_send.filter(|&it| it < unsaved && !reading.is_from_future())
            {
                pace.postpone_last_send(unsaved.min(last + SAVE_TIMEOUT));
                fields.retain(|name, _| !name.starts_with(WWW_FIELDS));
                fields.extend(fields::encode(&pace, now));
            }
        }
        Ok(fields)
    }

    fn decode(&self, snapshot: &Snapshot, now: Clocks) -> SharedPace {
        let is_living = |gate: &str| gate.parse().is_ok_and(|gate| snapshot.gates.contains(&gate));
        let unsaved = self.journal.lease().unsaved();
        SharedPace::decode_local(&Reading::new(&snapshot.fields, now), is_living, unsaved)
    }

    /// Saves paces in the store and drops them from the journal. False if that has failed for any.
    async fn move_to_store(&self, moving: Moving) -> bool {
        let selecting = self.journal.call(move |member| Ok(select(member, moving)));
        let Ok((seen, mut paces, mut done)) = selecting.await else { return false };
        let mut is_saved = true;
        while is_saved && !paces.is_empty() {
            let batch = paces.split_off(paces.len().saturating_sub(MOVE_BATCH));
            let groups = Vec::from_iter(batch.iter().map(|it| it.group.clone()));
            is_saved = self.store.write_error().is_none()
                && matches!(timeout(MOVE_TIMEOUT, self.store.save_paces(batch)).await, Ok(Ok(())));
            done.extend(groups.into_iter().filter(|_| is_saved));
        }
        if done.is_empty() {
            return is_saved;
        }
        let forgetting = self.journal.call(move |member| member.write(seen, Change::Forget(done)));
        forgetting.await.unwrap_or(false) && is_saved
    }
}

/// Says whether the request may go on, and otherwise tells its schedule how long to wait.
fn settle(
    listing: &Listing,
    params: &PacingParams,
    result: ClaimResult,
) -> Result<bool, PacingError> {
    match result {
        ClaimResult::Granted => Ok(true),
        ClaimResult::Stopped(stop) => Err(PacingError::Stopped(stop)),
        ClaimResult::Wait(due, pace) => {
            listing.on_wait();
            listing.group().lock().schedule.wait_for_others(params, due, &pace, Instant::now());
            Ok(false)
        }
    }
}

/// The last moment at which to write a request that is granted on this reading.
fn hold_end(shared: &SharedPace) -> Instant {
    shared.read_at() + HOLD_TIME - HOLD_MARGIN
}

/// Whether the other gates need `new`. They do not need one gate's measures, or a longer memory.
fn differs(new: &PaceFields, old: &PaceFields) -> bool {
    let matters = |(name, _): &(&String, &String)| {
        !matches!(name.as_str(), "at" | "expires" | "latency" | "failures" | VERSION)
            && !name.starts_with("delay:")
    };
    !new.iter().filter(matters).eq(old.iter().filter(matters))
}

fn versioned(mut fields: PaceFields, previous: i64, now: Clocks) -> PaceFields {
    let version = now.wall.as_microsecond().max(previous.saturating_add(1));
    fields.insert(VERSION.into(), version.to_string());
    fields
}

/// The journal's position, the paces to save, and the groups whose paces no longer matter at all.
fn select(member: &Member, moving: Moving) -> (Position, Vec<JournalPace>, Vec<String>) {
    let contents = member.contents();
    let now = Clocks::now();
    let is_living = |gate: &str| gate.parse().is_ok_and(|gate| contents.has_gate(gate));
    let (mut paces, mut expired) = (Vec::new(), Vec::new());
    let up_to = if let Moving::Idle(position) = moving { position } else { Position::MAX };
    for (group, fields) in contents.paces_up_to(up_to) {
        let shared = SharedPace::decode_local(&Reading::new(fields, now), is_living, None);
        if matches!(moving, Moving::Idle(_)) && shared.is_in_use() {
            continue;
        }
        // Counters are saved even when they are empty, since the store may have an ended pause.
        let pace = shared.into_settled_pace();
        match pace.counters.is_some() || stored::matters_until(&pace, now) > Some(now.wall) {
            true => paces.push(JournalPace { group: group.clone(), fields: fields.clone() }),
            false => expired.push(group.clone()),
        }
    }
    (contents.position(), paces, expired)
}

/// Turns the gate's own paces into copies, and gives those that decided and still matter.
fn give_up_paces(groups: &Groups, gate: GateId) -> Vec<(String, PaceFields)> {
    let gate = gate.to_string();
    let mut paces = Vec::new();
    for group in groups.all() {
        let state = &mut *group.lock();
        let now = Clocks::now();
        if group.is_copy() {
            state.sync.reports.as_deref_mut().map(Reports::on_expelled);
        } else if group.is_loaded() {
            group.set_copy(true);
            if !state.is_expired(now.monotonic) {
                let fields = SharedPace::of_own(state, &gate, now).encode();
                paces.push((group.name().to_string(), versioned(fields, 0, now)));
                state.sync.reports = Some(Reports::handed_over(state.schedule.sent()).into());
            }
        }
    }
    paces
}
