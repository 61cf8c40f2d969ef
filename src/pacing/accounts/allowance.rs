//! One request's dealings with its client's account.
//!
//! ```text
//! check ─ (the host's turn) ─ wait_for_token ─ (the dial) ─ charge ─ (the slot) ─ on_send ─ on_end
//! ```
//!
//! A token is good only at its own time, so requests that have waited for their hosts cannot leave
//! in a burst. A request asks for one when it has its host's turn. If the wait is more than a moment
//! it gives the turn up, so that one client's rate does not hold up the others on that host, and
//! comes back to the host with the token.
//!
//! Each of the client's requests for that host then gets the turn and does the same. If the host is
//! slower than the rate, most of them would find it busy when their token is due, and waste the token.
//! So a request for such a host stays parked in the host's queue, and keeps the others behind it.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::account::{Account, Charge, Token};
use crate::pacing::error::{LongWait, PacingError};
use crate::pacing::group::Dial;
use crate::pacing::queue::Ticket;
use crate::pacing::request::PacingRequest;
use crate::pacing::reservation::{Reservation, Turn};
use crate::policy::pacing::WaitCause;

/// Whatever a request has not spent by [`Self::on_send`] goes back to the account.
pub struct Allowance {
    account: Arc<Account>,
    token: Option<Token>,
    /// The time of the last token for which the request has given up its turn.
    awaited_token: Option<Instant>,
    charge: Option<Charge>,
    /// Whether an attempt has left whose bytes are still to be counted.
    is_sent: bool,
}

impl Allowance {
    pub(super) fn new(account: Arc<Account>) -> Self {
        Self { account, token: None, awaited_token: None, charge: None, is_sent: false }
    }

    /// Takes over the token that the request has waited for in its last pass through the decision. A
    /// request that was connected has lost its slot, and gives its token and its charge back.
    pub fn follow(&mut self, earlier: Self) {
        if Arc::ptr_eq(&self.account, &earlier.account) {
            self.token = earlier.token.filter(|token| !token.is_connected);
            self.awaited_token = earlier.awaited_token;
        }
    }

    /// Fails if the quota is spent, so that the request need not wait to learn that. The ledger is
    /// asked only to confirm a refusal.
    pub async fn check(&self) -> Result<(), PacingError> {
        if self.account.stop().is_some() {
            self.account.settled().await?;
        }
        self.account.stop().map_or(Ok(()), |stop| Err(PacingError::Stopped(stop)))
    }

    /// How long a request would wait for the rate if it came now. Asking takes nothing.
    pub async fn preview(&self, max_wait: Duration) -> Result<Option<Duration>, PacingError> {
        self.account.settled().await?;
        self.check().await?;
        let (Some((_, horizon)), now) = (self.account.rate(), Instant::now()) else {
            return Ok(None);
        };
        match self.account.expected_wait(Ticket::new(now), now) {
            wait if wait > max_wait + horizon => Err(too_long(wait)),
            wait => Ok(Some(wait).filter(|wait| !wait.is_zero())),
        }
    }

    /// Waits until the rate lets the request leave, and returns true if it may dial at once. Before
    /// a longer wait this calls `give_way`, which hands over the request's turn and frees all else
    /// that others may be waiting for. The request must then be evaluated again. `takes_turns` is
    /// false if it has no host to wait for.
    pub async fn wait_for_token(
        &mut self,
        reservation: &mut Reservation,
        request: &PacingRequest<'_>,
        takes_turns: bool,
        give_way: impl FnOnce() -> Option<Turn>,
    ) -> Result<bool, PacingError> {
        let Some((interval, horizon)) = self.account.rate() else { return Ok(true) };
        let now = Instant::now();
        self.token.take_if(|token| now > token.time + horizon);
        if self.token.is_some() {
            return Ok(true);
        }
        // A request that has missed a token by waiting for its host may keep the turn for as long in
        // return. Otherwise a busy host and a busy rate could send it back and forth for ever.
        let missed_by = self.awaited_token.map_or(Duration::ZERO, |time| now - time);
        let keep_turn_until = now + horizon + missed_by.min(interval);
        let mut give_way = Some(give_way);
        reservation.start_rate_wait();
        let token = self.queue(reservation, request, horizon, keep_turn_until, &mut give_way).await;
        if let Ok(Some(token)) = &token {
            wait_until(token.time).await;
        }
        let has_turn = give_way.is_some();
        let is_due = reservation.unpark();
        if let Some(token) = token? {
            if !has_turn {
                self.awaited_token = Some(token.time);
            }
            // The host is looked at only now, since the token before may have gone to the same one.
            let is_ready = has_turn || is_due || !takes_turns;
            if is_ready || is_free_within(reservation, request, interval).await {
                self.token = Some(token);
            }
        }
        reservation.end_rate_wait();
        Ok(has_turn && self.token.is_some())
    }

    /// Counts the request now that its dial has ended. A dial that has failed spends no quota.
    pub async fn charge(
        &mut self,
        reservation: &mut Reservation,
        dial: Dial,
    ) -> Result<(), PacingError> {
        if dial == Dial::Failed {
            return Ok(());
        }
        let now = Instant::now();
        if let Some(token) = &mut self.token
            && let time = token.on_connected(now)
            && time > now
        {
            reservation.start_rate_wait();
            sleep_until(time).await;
            reservation.end_rate_wait();
        }
        if self.account.has_quota() {
            self.charge = Some(self.account.charge().await?);
        }
        Ok(())
    }

    /// The attempt leaves now.
    pub fn on_send(&mut self) {
        self.token.take().into_iter().for_each(Token::spend);
        self.charge.take().into_iter().for_each(Charge::spend);
        self.is_sent = true;
    }

    /// The attempt has ended, and the site has sent `bytes` for it.
    pub fn on_end(self, bytes: u64) {
        if self.is_sent {
            self.account.count_bytes(bytes);
        }
    }

    /// Whether the host takes requests more slowly than the rate gives tokens. Its gaps may show that,
    /// or else the request has already had a token that it could not use.
    fn is_host_slower(&self, request: &PacingRequest<'_>) -> bool {
        let gap = request.params.gap();
        self.awaited_token.is_some() || self.account.rate().is_some_and(|(each, _)| gap > each)
    }

    /// Waits in the line for a token. `None` means that a reload, a stop or a spent quota has
    /// interrupted the wait.
    async fn queue(
        &self,
        reservation: &mut Reservation,
        request: &PacingRequest<'_>,
        horizon: Duration,
        keep_turn_until: Instant,
        give_way: &mut Option<impl FnOnce() -> Option<Turn>>,
    ) -> Result<Option<Token>, PacingError> {
        let interruptions = reservation.pacer().waiting_room().interruptions();
        let mut in_line = self.account.join_line(reservation.ticket());
        loop {
            let now = Instant::now();
            let wait = in_line.expected_wait(now);
            if let Some(give_way) = give_way.take_if(|_| now + wait >= keep_turn_until)
                && let Some(turn) = give_way()
                && self.is_host_slower(request)
            {
                reservation.park(turn);
            }
            let mut until = now + horizon;
            let mut waiter = None;
            if wait > horizon {
                let deadline = reservation.deadline(request.max_wait, now);
                let room = reservation.pacer().waiting_room();
                if wait > (deadline - now) + horizon {
                    tracing::debug!("the wait for rate would pass max_wait");
                    return Err(too_long(wait));
                }
                if room.closes().is_some_and(|closes| wait > closes - now) {
                    return Err(PacingError::Closed);
                }
                waiter = Some(in_line.waiter(request)?);
                if room.interruptions() != interruptions {
                    return Ok(None);
                }
                if in_line.is_wait_known() {
                    tracing::debug!("waiting at least {wait:.3?} for rate");
                    until = until.max(room.closes().map_or(deadline, |it| it.min(deadline)));
                }
            }
            if give_way.is_some() {
                until = until.min(keep_turn_until);
            }
            let woken = async {
                match &waiter {
                    Some(waiter) => waiter.woken().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                token = in_line.token() => return token.map(Some),
                () = woken => {}
                () = sleep_until(until) => {}
            }
        }
    }
}

/// Whether the request's host can be expected to give it a turn in `time`. A request that holds on to
/// a token for longer only keeps it from the client's requests for other hosts.
async fn is_free_within(
    reservation: &Reservation,
    request: &PacingRequest<'_>,
    time: Duration,
) -> bool {
    match reservation.pacer().preview(request).await {
        Ok(None) => true,
        // Nobody knows when a response will end, and the guess is that it takes a second.
        Ok(Some((_, WaitCause::Concurrency))) => time >= Duration::from_secs(1),
        Ok(Some((wait, _))) => wait <= time,
        Err(_) => false,
    }
}

/// Sleeps only if `time` is still ahead, because a timer takes a millisecond even for a time that
/// has come.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

fn too_long(wait: Duration) -> PacingError {
    PacingError::TooLong(LongWait { wait, cause: WaitCause::Rate, backoff: None })
}
