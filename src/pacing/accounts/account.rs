//! One client's account at this gate.
//!
//! Requests leave their wishes here, and a task settles them with the ledger in rounds, for as long
//! as there are any. What a round grants is a [`Charge`] or a [`Token`]. Dropping either of these
//! unused gives it back, so a request may be refused or hang up at any point.

use std::collections::BTreeMap;
use std::mem::take;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::Books;
use crate::pacing::error::PacingError;
use crate::pacing::group::HostGroup;
use crate::pacing::queue::Ticket;
use crate::pacing::request::{GroupName, PacingRequest};
use crate::pacing::rules::{
    Bucket, Budget, BudgetUse, Counters, Event, Observation, Order, PacingParams, Receipt, Stop,
};
use crate::pacing::waiters::{Waiter, Waiters};

/// Tokens are taken at least this far ahead, so that late timers cost the client none of its rate.
/// Where a round takes long, they are taken two rounds ahead.
const MIN_HORIZON: Duration = Duration::from_millis(50);
const MAX_HORIZON: Duration = Duration::from_secs(2);
/// Dials differ in length, so requests may bunch by one request and this much time.
const DIAL_TOLERANCE: Duration = Duration::from_millis(100);

type Reply<T> = oneshot::Sender<Result<T, PacingError>>;

pub struct Account {
    group: GroupName,
    books: Books,
    state: Mutex<State>,
    has_work: Notify,
}

struct State {
    /// The quota is the `budget` of these, and the rate's interval is their `delay`.
    params: Arc<PacingParams>,
    wishes: Wishes,
    /// The requests that wait for a token, oldest first.
    line: BTreeMap<Ticket, Reply<Token>>,
    /// Those of them that count towards `limits.queued`.
    waiters: Waiters,
    /// The counters as of the last round, and how far their clock is ahead of this machine's.
    counters: Option<(Counters, SignedDuration)>,
    next_token: Instant,
    /// When to ask for the line's next tokens. `None` means now, since `next_token` may be out of date.
    next_round: Option<Instant>,
    horizon: Duration,
    /// The requests that have left this gate, which spaces those whose dials end together.
    departures: Option<Bucket>,
    is_settling: bool,
}

/// What has come up since the last round began.
#[derive(Default)]
struct Wishes {
    charges: Vec<Reply<Charge>>,
    /// Those who only want the round to have been made.
    readers: Vec<Reply<()>>,
    bytes: u64,
    /// When each request was counted that has not left after all.
    refunds: Vec<Instant>,
    returned_tokens: Vec<Instant>,
}

/// One request in the client's quota.
pub struct Charge {
    unused_by: Option<Arc<Account>>,
    counted: Instant,
}

/// The right to send one request at a certain time.
pub struct Token {
    unused_by: Option<Arc<Account>>,
    pub time: Instant,
    /// Whether the request is among the account's departures.
    pub is_connected: bool,
}

/// A request's place in the line for tokens. Dropping it frees the place.
pub struct InLine {
    account: Arc<Account>,
    ticket: Ticket,
    token: oneshot::Receiver<Result<Token, PacingError>>,
    waiter: Option<Arc<Waiter>>,
}

impl Account {
    pub(super) fn new(name: Arc<str>, params: PacingParams, books: Books) -> Arc<Self> {
        let state = Mutex::new(State {
            params: params.into(),
            wishes: Wishes::default(),
            line: BTreeMap::new(),
            waiters: Waiters::default(),
            counters: None,
            next_token: Instant::now(),
            next_round: None,
            horizon: MIN_HORIZON,
            departures: None,
            is_settling: false,
        });
        Arc::new(Self { group: GroupName::Client(name), books, state, has_work: Notify::new() })
    }

    pub fn set_limits(&self, params: PacingParams) {
        let mut state = self.state.lock();
        if *state.params != params {
            state.params = params.into();
            state.next_round = None;
            state.departures = None;
            state.next_token = Instant::now();
            self.has_work.notify_one();
        }
    }

    pub fn has_quota(&self) -> bool {
        self.state.lock().params.budget.is_some()
    }

    /// The time from one token to the next, and how far ahead they are taken, if there is a rate.
    pub fn rate(&self) -> Option<(Duration, Duration)> {
        let state = self.state.lock();
        (!state.params.delay.is_zero()).then(|| (state.params.delay, state.horizon))
    }

    pub fn use_of(&self, quota: &Budget) -> Option<BudgetUse> {
        let state = self.state.lock();
        let (counters, now) = state.counters()?;
        Some(counters.use_of(quota, now))
    }

    /// Why the quota allows no request, as of the last round.
    pub fn stop(&self) -> Option<Stop> {
        self.state.lock().stop()
    }

    /// How many requests wait for more than a moment.
    pub fn queued(&self) -> usize {
        self.state.lock().waiters.len()
    }

    /// Starts a round, if there is a quota to read.
    pub fn refresh(self: &Arc<Self>) {
        if self.has_quota() {
            self.wish(|state| state.wishes.readers.push(oneshot::channel().0));
        }
    }

    /// Returns after a round that has begun since the call.
    pub async fn settled(self: &Arc<Self>) -> Result<(), PacingError> {
        let (reply, settled) = oneshot::channel();
        self.wish(|state| state.wishes.readers.push(reply));
        settled.await.unwrap_or(Err(PacingError::Closed))
    }

    /// Counts a request, unless the quota is spent.
    pub async fn charge(self: &Arc<Self>) -> Result<Charge, PacingError> {
        let (reply, charge) = oneshot::channel();
        self.wish(|state| state.wishes.charges.push(reply));
        charge.await.unwrap_or(Err(PacingError::Closed))
    }

    pub fn count_bytes(self: &Arc<Self>, bytes: u64) {
        if bytes > 0 && self.state.lock().params.counts_bytes() {
            self.wish(|state| state.wishes.bytes = state.wishes.bytes.saturating_add(bytes));
        }
    }

    pub fn join_line(self: &Arc<Self>, ticket: Ticket) -> InLine {
        let (reply, token) = oneshot::channel();
        self.wish(|state| {
            state.next_round.take_if(|_| state.line.is_empty());
            state.line.insert(ticket, reply);
        });
        InLine { account: self.clone(), ticket, token, waiter: None }
    }

    /// The least that a request with this ticket waits for its token if nobody ahead hangs up.
    pub fn expected_wait(&self, ticket: Ticket, now: Instant) -> Duration {
        self.state.lock().expected_wait(ticket, now)
    }

    /// Changes the state, and sees to it that a task is settling.
    fn wish(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if std::mem::replace(&mut state.is_settling, true) {
            return self.has_work.notify_one();
        }
        // A runtime that is stopping drops the task at once, so the lock must be free.
        drop(state);
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(self.clone().settle_all());
        }
    }

    async fn settle_all(self: Arc<Self>) {
        loop {
            let sleep_until = {
                let mut state = self.state.lock();
                if state.wishes.is_empty() && state.line.is_empty() {
                    state.is_settling = false;
                    return;
                }
                state.next_round.filter(|&at| state.wishes.is_empty() && at > Instant::now())
            };
            match sleep_until {
                Some(time) => _ = timeout_at(time, self.has_work.notified()).await,
                None => self.round().await,
            }
        }
    }

    async fn round(self: &Arc<Self>) {
        let began = Instant::now();
        let (order, mut wishes) = self.state.lock().order(began);
        let settled = async {
            let group = self.load().await?;
            let refunds = take(&mut wishes.refunds).into_iter().map(|at| (Event::NotSent, at));
            let received = Event::Received { bytes: wishes.bytes, duration: Duration::ZERO };
            for (event, at) in refunds.chain((wishes.bytes > 0).then_some((received, began))) {
                let params = order.params.clone();
                self.books.ledger.observe(&group, Observation { event, params, at });
            }
            self.books.ledger.settle(&group, &order).await
        };
        match settled.await {
            Ok(receipt) => self.hand_out(&order, wishes, receipt, began),
            Err(error) => {
                let line = (!order.waiting.is_empty()).then(|| take(&mut self.state.lock().line));
                refuse(line.into_iter().flat_map(BTreeMap::into_values), &error);
                refuse(wishes.charges, &error);
                refuse(wishes.readers, &error);
            }
        }
    }

    /// The client's group, with its pace read from the store and safe from the next sweeps.
    async fn load(&self) -> Result<Arc<HostGroup>, PacingError> {
        loop {
            let group = self.books.groups.named(&self.group);
            self.books.ledger.load(&group).await?;
            if group.keep(Instant::now()) {
                group.lock().schedule.pace.counters.get_or_insert_default();
                return Ok(group);
            }
        }
    }

    fn hand_out(self: &Arc<Self>, order: &Order, wishes: Wishes, receipt: Receipt, began: Instant) {
        let Receipt { counted, counters, time, tokens, next_token, has_yielded } = receipt;
        let stop = counters.check(&order.params, time).err();
        let mut state = self.state.lock();
        let has_run_out = stop.is_some() && state.stop().is_none();
        state.counters = Some((counters, time.duration_since(Timestamp::now())));
        state.horizon = (began.elapsed() * 2).clamp(MIN_HORIZON, MAX_HORIZON);
        let served = Vec::from_iter(tokens.iter().map(|_| state.line.pop_first()));
        if state.params == order.params {
            let returned = state.wishes.returned_tokens.iter().copied();
            state.next_token = returned.fold(next_token, Ord::min);
            // A line that has formed during the round has not been asked for yet.
            let lead = if has_yielded { Duration::ZERO } else { state.horizon / 2 };
            state.next_round = next_token.checked_sub(lead).filter(|_| !order.waiting.is_empty());
        }
        // A token or a charge that nobody takes gives itself back, which needs the lock.
        drop(state);

        for (time, request) in tokens.into_iter().zip(served) {
            let token = Token { unused_by: Some(self.clone()), time, is_connected: false };
            request.map(|(_, reply)| reply.send(Ok(token)));
        }
        let mut charges = wishes.charges.into_iter();
        for reply in charges.by_ref().take(counted) {
            let _ = reply.send(Ok(Charge { unused_by: Some(self.clone()), counted: began }));
        }
        stop.into_iter().for_each(|stop| refuse(charges.by_ref(), &PacingError::Stopped(stop)));
        wishes.readers.into_iter().for_each(|reply| _ = reply.send(Ok(())));
        if has_run_out {
            self.books.room.interrupt_client(&order.params.client);
        }
    }
}

impl State {
    fn counters(&self) -> Option<(&Counters, Timestamp)> {
        let (counters, ahead) = self.counters.as_ref()?;
        Some((counters, Timestamp::now().checked_add(*ahead).ok()?))
    }

    fn stop(&self) -> Option<Stop> {
        let (counters, now) = self.counters()?;
        counters.check(&self.params, now).err()
    }

    fn expected_wait(&self, ticket: Ticket, now: Instant) -> Duration {
        let ahead = self.line.len() - self.line.range(ticket..).count();
        let for_those_ahead = self.params.delay * u32::try_from(ahead).unwrap_or(u32::MAX);
        (self.next_token - now) + for_those_ahead
    }

    fn departures(&self, now: Instant) -> Bucket {
        let delay = self.params.delay;
        let tolerated = DIAL_TOLERANCE.as_nanos().checked_div(delay.as_nanos()).unwrap_or(0);
        let burst = NonZeroU32::MIN.saturating_add(1 + tolerated as u32);
        self.departures.unwrap_or(Bucket { delay, burst, full: now })
    }

    /// Takes the wishes for a round. The order names one request more than can get a token, so that
    /// other gates learn the age of the oldest that is left.
    fn order(&mut self, now: Instant) -> (Order, Wishes) {
        let mut wishes = take(&mut self.wishes);
        wishes.charges.retain(|reply| !reply.is_closed());
        let within_horizon = self.horizon.as_nanos().checked_div(self.params.delay.as_nanos());
        let most = within_horizon.map_or(usize::MAX, |tokens| tokens as usize + 2);
        let order = Order {
            params: self.params.clone(),
            requests: wishes.charges.len(),
            waiting: self.line.keys().take(most).map(|ticket| ticket.arrived()).collect(),
            returned: take(&mut wishes.returned_tokens),
            earliest: self.departures(now).reserve(now).0,
            horizon: self.horizon,
        };
        (order, wishes)
    }
}

impl Wishes {
    fn is_empty(&self) -> bool {
        self.charges.is_empty()
            && self.readers.is_empty()
            && self.bytes == 0
            && self.refunds.is_empty()
            && self.returned_tokens.is_empty()
    }
}

impl InLine {
    pub async fn token(&mut self) -> Result<Token, PacingError> {
        (&mut self.token).await.unwrap_or(Err(PacingError::Closed))
    }

    /// Like [`Account::expected_wait`], but zero once a round has served the request. The account's
    /// next token is then the one after the request's own.
    pub fn expected_wait(&self, now: Instant) -> Duration {
        let state = self.account.state.lock();
        match state.line.contains_key(&self.ticket) {
            true => state.expected_wait(self.ticket, now),
            false => Duration::ZERO,
        }
    }

    /// Whether the account has learnt when the next token is due since the line formed.
    pub fn is_wait_known(&self) -> bool {
        self.account.state.lock().next_round.is_some()
    }

    /// Counts the request towards `limits.queued`, and gives what wakes it for a reload or a stop.
    pub fn waiter(&mut self, request: &PacingRequest<'_>) -> Result<Arc<Waiter>, PacingError> {
        if self.waiter.is_none() {
            let room = &self.account.books.room;
            let own = &mut self.account.state.lock().waiters;
            self.waiter = room.admit(own, usize::MAX, request, self.ticket).ok();
        }
        self.waiter.clone().filter(|it| it.displaced_by().is_none()).ok_or(PacingError::GateFull)
    }
}

impl Drop for InLine {
    fn drop(&mut self) {
        let State { line, waiters, params, .. } = &mut *self.account.state.lock();
        line.remove(&self.ticket);
        if self.waiter.is_some() {
            self.account.books.room.leave(waiters, &params.client, self.ticket);
        }
    }
}

impl Charge {
    pub fn spend(mut self) {
        self.unused_by = None;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(account) = self.unused_by.take() {
            account.wish(|state| state.wishes.refunds.push(self.counted));
        }
    }
}

impl Token {
    /// Enters the request among the departures, and says when it may leave.
    pub fn on_connected(&mut self, now: Instant) -> Instant {
        let Some(account) = &self.unused_by else { return now };
        let mut state = account.state.lock();
        let (time, departures) = state.departures(now).reserve(now);
        state.departures = Some(departures);
        self.is_connected = true;
        time
    }

    pub fn spend(mut self) {
        self.unused_by = None;
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        if let Some(account) = self.unused_by.take() {
            account.wish(|state| {
                state.wishes.returned_tokens.push(self.time);
                // Until a round has taken the token back, nobody may be refused for want of it.
                state.next_token = state.next_token.min(self.time);
                if let Some(Bucket { delay, full, .. }) = &mut state.departures
                    && self.is_connected
                {
                    *full = full.checked_sub(*delay).unwrap_or(*full);
                }
            });
        }
    }
}

fn refuse<T>(replies: impl IntoIterator<Item = Reply<T>>, error: &PacingError) {
    replies.into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::Pacer;
    use crate::policy::client::ClientId;

    const HOUR: Duration = Duration::from_hours(1);

    fn hourly_account() -> Arc<Account> {
        let params = PacingParams::unpaced(ClientId::Name("a".into()), NonZeroU32::MAX);
        let books = Pacer::new(2, None, None).accounts().books.clone();
        Account::new("a".into(), PacingParams { delay: HOUR, ..params }, books)
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_has_been_served_expects_no_wait_for_the_token_after_its_own() {
        let (account, now) = (hourly_account(), Instant::now());
        let in_line = account.join_line(Ticket::new(now));
        account.settled().await.unwrap();
        assert_eq!(account.expected_wait(Ticket::new(now), now), HOUR);
        assert_eq!(in_line.expected_wait(now), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_that_is_given_back_counts_as_free_before_the_next_round() {
        let (account, now) = (hourly_account(), Instant::now());
        drop(account.join_line(Ticket::new(now)).token().await.unwrap());
        let mut in_line = account.join_line(Ticket::new(now));
        assert_eq!(in_line.expected_wait(now), Duration::ZERO);
        assert_eq!(in_line.token().await.unwrap().time, now);
    }
}
