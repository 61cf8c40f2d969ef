//! The gap that a host's answers of "too fast" have taught the gate.
//!
//! A refusal widens the gap at once. Each success then takes it a small part of the way back to the
//! gap that last failed, so the gap spends most of its time just above the site's limit. Once past
//! that point it narrows ever faster, until it is refused again or no longer binds.
//!
//! Some URLs answer 429 or 503 however slowly they are asked for. So a gap counts as having failed
//! only if waiting has helped, and a refusal alone can widen the gap only so far.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::params::PacingParams;

const MIN_GAP: Duration = Duration::from_millis(125);
pub const MAX_LEARNED_GAP: Duration = Duration::from_secs(60);
/// A gap that has narrowed to this is forgotten, even where there is no `delay`.
const NEGLIGIBLE: Duration = Duration::from_millis(10);
/// A gap that is refused after so many successes is near the limit, and is widened only a little.
const NEAR_LIMIT: u32 = 8;
const WIDEN_NEAR: f64 = 1.25;
const WIDEN_FAR: f64 = 2.0;
/// Refusals take the gap to at most so many times the limit, until a success shows that they were
/// about the pace.
const MAX_UNPROVEN: u32 = 4;
/// The site's limit is taken to be this many times the gap that failed.
const MARGIN: f64 = 1.05;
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
    /// Whether a subresource has been refused. Many sites limit only their pages.
    pub binds_subresources: bool,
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
    /// So many requests have succeeded, counted up to [`NEAR_LIMIT`].
    Successes(u32),
}

/// Which of its request's attempts the site has told "too fast".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    /// The first, which may also be the only one.
    First,
    Retry,
    /// A retry that no other can follow.
    LastRetry,
}

/// An answer of "too fast".
#[derive(Clone, Copy, Debug)]
pub struct TooFast {
    pub attempt: Attempt,
    /// The longest gap that the request has kept, the learned one included.
    pub kept: Duration,
    pub time: Timestamp,
}

impl LearnedGap {
    /// The gap that a request with these params keeps to the host's last request.
    pub fn gap_for(&self, params: &PacingParams, now: Instant) -> Duration {
        if params.subresource && !self.binds_subresources { Duration::ZERO } else { self.at(now) }
    }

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
        let TooFast { attempt, kept, time } = refusal;
        let known = known.filter(|it| !it.at(now).is_zero());
        if known.is_some_and(|it| sent < it.widened) {
            return None;
        }
        let before = known.map(|it| it.evidence);
        let limit = known.map_or(kept, |it| it.faded(it.limit, now));
        let mut gap = known.map_or(Duration::ZERO, |it| it.at(now));
        if attempt == Attempt::First || known.is_none() {
            let is_near = before == Some(Evidence::Successes(NEAR_LIMIT));
            let wider = kept.mul_f64(if is_near { WIDEN_NEAR } else { WIDEN_FAR }).max(MIN_GAP);
            let most = limit.max(params.gap()).max(MIN_GAP) * MAX_UNPROVEN;
            gap = gap.max(wider.min(most)).min(MAX_LEARNED_GAP);
        }
        let evidence = match (before, attempt) {
            (Some(Evidence::Inconclusive), _) | (_, Attempt::LastRetry) => Evidence::Inconclusive,
            (_, Attempt::Retry) => Evidence::RefusedAgain(kept),
            (_, Attempt::First) => Evidence::Refused(kept),
        };
        Some(Self {
            gap,
            limit,
            evidence,
            binds_subresources: params.subresource || known.is_some_and(|it| it.binds_subresources),
            widened: now,
            refused: time,
            changed: known.map_or(now, |it| it.next_change(now)),
        })
    }

    /// Takes the success of a request that was `sent`, and says whether anything has changed.
    pub fn on_success(&mut self, params: &PacingParams, sent: Instant, now: Instant) -> bool {
        let mut gap = self.gap_for(params, now);
        // A request that a longer gap has held back says nothing about this one.
        let was_binding = gap > params.gap();
        let is_settled = matches!(self.evidence, Evidence::Successes(_));
        if gap.is_zero() || sent < self.widened || (is_settled && !was_binding) {
            return false;
        }
        let (mut limit, mut successes) = (self.faded(self.limit, now), 1);
        match self.evidence {
            Evidence::Refused(failed) => limit = failed.mul_f64(MARGIN),
            Evidence::RefusedAgain(failed) => {
                limit = failed.mul_f64(MARGIN);
                gap = gap.max(limit.mul_f64(WIDEN_FAR)).min(MAX_LEARNED_GAP);
            }
            Evidence::Inconclusive => {}
            Evidence::Successes(count) => successes = count.saturating_add(1).min(NEAR_LIMIT),
        }
        if was_binding {
            let step = (gap.abs_diff(limit) / STEP_OF_DISTANCE).max(gap / LEAST_STEP);
            gap = gap.saturating_sub(step);
            // A gap that is shorter than a page's `delay` may still matter to subresources.
            let is_last_bound = params.subresource || !self.binds_subresources;
            if gap <= NEGLIGIBLE || (gap <= params.gap() && is_last_bound) {
                gap = Duration::ZERO;
            }
        }
        let (evidence, changed) = (Evidence::Successes(successes), self.next_change(now));
        *self = Self { gap, limit, evidence, changed, ..*self };
        true
    }

    /// Ends the gap, unless it was widened after the operator `resumed` the host. Says whether it did.
    pub fn resume(&mut self, resumed: Timestamp, now: Instant) -> bool {
        let ends = !self.gap.is_zero() && self.refused <= resumed;
        if ends {
            (self.gap, self.changed) = (Duration::ZERO, self.next_change(now));
        }
        ends
    }

    /// When the gap has faded. `None` if it has ended.
    pub fn expires(&self) -> Option<Instant> {
        (!self.gap.is_zero()).then(|| self.changed + FADED_AFTER)
    }

    fn faded(&self, gap: Duration, now: Instant) -> Duration {
        let left = FADED_AFTER.saturating_sub(now - self.changed);
        let fading = FADED_AFTER - FADES_FROM;
        if left >= fading { gap } else { gap.mul_f64(left.div_duration_f64(fading)) }
    }

    /// Another gate's answer may be applied late, and must still count as the latest change.
    fn next_change(&self, now: Instant) -> Instant {
        now.max(self.changed + Duration::from_micros(1))
    }
}
