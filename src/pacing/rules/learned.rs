//! The gap that a host's answers of "too fast" have taught the gate.
//!
//! A refusal widens the gap at once. Each success then takes it a small part of the way back to the
//! gap that last failed, so the gap spends most of its time just above the site's limit. Once past
//! that point it narrows ever faster, until it is refused again or no longer binds.
//!
//! Not every refusal is about the pace, and three rules keep the others from widening the gap without
//! end. A gap counts as having failed only if a success follows. A 5xx, which a site also gives when
//! it is merely unwell, is not blamed on a gap that the site has long accepted. And a refusal right
//! after the gate's own fetch is mostly put down to that fetch.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::{MAX_PAUSE, MIN_PAUSE};
use super::params::PacingParams;

const MIN_GAP: Duration = Duration::from_millis(125);
pub const MAX_LEARNED_GAP: Duration = Duration::from_secs(60);
/// A gap that has narrowed to this is forgotten, even where there is no `delay`.
const NEGLIGIBLE: Duration = Duration::from_millis(10);
/// A long run of successes. The longer the run before a refusal, the nearer the limit must be, so
/// the gap is doubled after none, and widened by a quarter after a long one.
const LONG_RUN: u32 = 9;
/// The first successes after a refusal leave the gap as it is.
const UNCHANGED_FOR: u32 = 4;
/// Refusals with no success between them can make the gap at most so many times the estimated limit.
const MAX_UNPROVEN: u32 = 4;
/// The site's limit is taken to be this many times the gap that failed.
const MARGIN: f64 = 1.03;
/// The site has lowered its limit if so many refusals in a row come before a long run.
const STRIKES: u32 = 4;
const WIDEN_ACCEPTED: f64 = 1.5;
/// A refusal right after the gate's own fetch adds at most this to the gap.
const MAX_WIDENING_AFTER_FETCH: Duration = Duration::from_secs(1);
/// Such a refusal counts as the failure of only this part of the gap, so the gap soon ends.
const SHARE_AFTER_FETCH: f64 = 0.85;
/// A retry that is refused too is followed by a pause of so many gaps, if the site names no wait. A
/// request has few attempts, so its last must come late enough for a much slower limit.
const GAPS_BEFORE_NEXT_RETRY: u32 = 4;
/// If so many successes came before both refusals, the site probably allows a number of requests a
/// minute, and the pause lasts for most of that minute.
const RUN_OF_A_WINDOW: u32 = 3;
const REST_OF_A_WINDOW: Duration = Duration::from_secs(58);
/// A success narrows the gap by this part of its distance from the limit.
const STEP_OF_DISTANCE: u32 = 24;
/// A success narrows the gap by at least this part of it, so that the gap does pass the limit.
const LEAST_STEP: u32 = 4000;
/// An unused gap lasts unchanged for this long, so that a nightly crawl starts where the last ended.
const FADES_FROM: Duration = Duration::from_hours(2 * 24);
const FADED_AFTER: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LearnedGap {
    /// Zero once the gap has ended. The value stays, so that no older copy can take its place.
    pub gap: Duration,
    /// The best guess at the shortest gap that the site accepts.
    pub limit: Duration,
    pub evidence: Evidence,
    /// The shortest average gap at which the site has served a long run of requests.
    pub accepted: Option<Duration>,
    /// How many refusals in a row have come before a long run of successes.
    pub strikes: u32,
    /// When the gap was last widened. Answers to requests from before then say nothing about it.
    pub widened: Instant,
    /// The time of the last refusal on the wall clock, to compare with the operator's resume.
    pub refused: Timestamp,
    /// Of two copies, the one that changed last counts.
    pub changed: Instant,
}

/// What has happened since the last refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// This gap has been refused, and a success would show that it was too short.
    Refused(Duration),
    /// Like `Refused`, but a retry has been refused as well, so the limit lies well beyond this gap.
    RefusedAgain(Duration),
    /// A request has been refused on every attempt, so the pace may not be the cause.
    Inconclusive,
    /// So many requests have succeeded, counted up to [`LONG_RUN`].
    Successes(u32),
}

/// Which of its request's attempts the site has told "too fast".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// The request cannot be repeated, as a POST cannot.
    Only,
    First,
    Retry,
    /// A retry that no other can follow.
    LastRetry,
}

/// An answer of "too fast".
#[derive(Clone, Copy, Debug)]
pub struct TooFast {
    pub attempt: Attempt,
    pub status: u16,
    /// The longest of `delay`, the Crawl-delay and the learned gap, which the request has kept.
    pub kept: Duration,
    /// The request left right after the gate had fetched a policy file, from which it keeps no gap.
    pub follows_fetch: bool,
    /// How many requests in a row the host had served before it first refused this one.
    pub served_before: u32,
    pub time: Timestamp,
}

impl TooFast {
    /// The back-off after a refused retry, if the site names no wait. `doubled` is the pause after the
    /// request's first refusal. Retries do not double it again, or a few URLs that always fail would
    /// close their host for minutes.
    pub fn pause_after_retry(&self, params: &PacingParams, doubled: Duration) -> Option<Duration> {
        // No browser would wait a minute for an image.
        let is_window =
            self.status < 500 && self.served_before >= RUN_OF_A_WINDOW && !params.subresource;
        let gaps = self.kept.saturating_mul(GAPS_BEFORE_NEXT_RETRY).min(REST_OF_A_WINDOW);
        let doubled = doubled.max(MIN_PAUSE);
        match self.attempt {
            Attempt::Only | Attempt::First => None,
            Attempt::Retry if is_window => Some(doubled.max(REST_OF_A_WINDOW)),
            Attempt::Retry => Some(doubled.saturating_mul(2).min(MAX_PAUSE).max(gaps)),
            Attempt::LastRetry => Some(doubled),
        }
    }
}

impl LearnedGap {
    /// The gap, as far as it has not faded.
    pub fn at(&self, now: Instant) -> Duration {
        self.faded(self.gap, now)
    }

    /// What `known` becomes when a request that was `sent` is refused `now`. `None` if the request
    /// was sent before the last refusal, which has already widened the gap.
    pub fn widened(
        known: Option<&Self>,
        refusal: TooFast,
        params: &PacingParams,
        sent: Instant,
        now: Instant,
    ) -> Option<Self> {
        let TooFast { attempt, status, kept, follows_fetch, time, .. } = refusal;
        let mut learned = match known.filter(|it| !it.at(now).is_zero()) {
            Some(known) if sent < known.widened => return None,
            Some(known) => known.changed_at(now),
            None => Self::new(kept, time, now),
        };
        learned.count_strike();
        let accepted = learned.accepted.filter(|_| status >= 500);
        let mut failed = accepted.map_or(kept, |accepted| accepted.min(kept));
        let run = match learned.evidence {
            _ if accepted.is_some() => LONG_RUN,
            Evidence::Successes(count) => count.min(LONG_RUN),
            _ => 0,
        };
        let mut wider = failed + failed * 3 / (run + 3);
        if follows_fetch {
            wider = wider.min(failed + MAX_WIDENING_AFTER_FETCH);
            failed = failed.mul_f64(SHARE_AFTER_FETCH);
        }
        if matches!(attempt, Attempt::Only | Attempt::First) || learned.gap.is_zero() {
            let most = learned.limit.max(params.gap()).max(MIN_GAP) * MAX_UNPROVEN;
            learned.gap = wider.clamp(MIN_GAP, most).max(learned.gap).min(MAX_LEARNED_GAP);
        }
        let evidence = match (learned.evidence, attempt) {
            (Evidence::Inconclusive, _) | (_, Attempt::LastRetry) => Evidence::Inconclusive,
            (_, Attempt::Only) if status >= 500 => Evidence::Inconclusive,
            (_, Attempt::Retry) => Evidence::RefusedAgain(failed),
            (_, Attempt::Only | Attempt::First) => Evidence::Refused(failed),
        };
        Some(Self { evidence, widened: now, refused: time, ..learned })
    }

    /// Takes the success of a request that was `sent`, and says whether anything has changed.
    pub fn on_success(&mut self, params: &PacingParams, sent: Instant, now: Instant) -> bool {
        // A request that a longer gap has held back says nothing about this one.
        let was_binding = self.at(now) > params.gap();
        let is_settled = matches!(self.evidence, Evidence::Successes(_));
        if self.at(now).is_zero() || sent < self.widened || (is_settled && !was_binding) {
            return false;
        }
        *self = self.changed_at(now);
        let mut successes = 1;
        match self.evidence {
            Evidence::Refused(failed) => self.limit = failed.mul_f64(MARGIN),
            Evidence::RefusedAgain(failed) => {
                self.limit = failed.mul_f64(MARGIN);
                self.gap = self.gap.max(self.limit * 2).min(MAX_LEARNED_GAP);
            }
            Evidence::Inconclusive => {}
            Evidence::Successes(count) => successes = count.saturating_add(1),
        }
        self.evidence = Evidence::Successes(successes.min(LONG_RUN));
        if successes == LONG_RUN {
            // The refusal has shown that no burst was left, so the site has granted all but one of
            // these requests in the time since.
            let accepted = (now - self.widened) / (LONG_RUN - 1);
            self.accepted = Some(self.accepted.map_or(accepted, |known| known.min(accepted)));
        }
        if was_binding && successes > UNCHANGED_FOR {
            let step =
                (self.gap.abs_diff(self.limit) / STEP_OF_DISTANCE).max(self.gap / LEAST_STEP);
            let gap = self.gap.saturating_sub(step);
            self.gap = if gap > params.gap().max(NEGLIGIBLE) { gap } else { Duration::ZERO };
        }
        true
    }

    /// Ends the gap, unless it was widened after the operator `resumed` the host. Says whether it did.
    pub fn resume(&mut self, resumed: Timestamp, now: Instant) -> bool {
        let ends = !self.gap.is_zero() && self.refused <= resumed;
        if ends {
            *self = Self { gap: Duration::ZERO, ..self.changed_at(now) };
        }
        ends
    }

    /// When the gap has faded. `None` if it has ended.
    pub fn expires(&self) -> Option<Instant> {
        (!self.gap.is_zero()).then(|| self.changed + FADED_AFTER)
    }

    /// The state before a first refusal, of a request that has `kept` this gap.
    fn new(kept: Duration, refused: Timestamp, now: Instant) -> Self {
        Self {
            gap: Duration::ZERO,
            limit: kept,
            evidence: Evidence::Refused(kept),
            accepted: None,
            strikes: 0,
            widened: now,
            refused,
            changed: now,
        }
    }

    /// Counts a refusal against the gap that the site used to accept.
    fn count_strike(&mut self) {
        if let Evidence::Successes(count) = self.evidence {
            self.strikes = if count < LONG_RUN { self.strikes.saturating_add(1) } else { 0 };
        }
        if self.strikes >= STRIKES {
            self.accepted = self.accepted.map(|it| it.mul_f64(WIDEN_ACCEPTED).min(MAX_LEARNED_GAP));
            self.strikes = 0;
        }
    }

    fn faded(&self, gap: Duration, now: Instant) -> Duration {
        let left = FADED_AFTER.saturating_sub(now - self.changed);
        let fading = FADED_AFTER - FADES_FROM;
        if left >= fading { gap } else { gap.mul_f64(left.div_duration_f64(fading)) }
    }

    /// This value as far as it has faded, ready for a change `now`. Another gate's answer may be
    /// applied late, and must still count as the latest change.
    fn changed_at(&self, now: Instant) -> Self {
        let changed = now.max(self.changed + Duration::from_micros(1));
        Self { gap: self.at(now), limit: self.faded(self.limit, now), changed, ..*self }
    }
}
