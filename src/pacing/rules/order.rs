//! A client's quota and `rate`, as changes to the pace that holds them.
//!
//! The quota is that pace's budget, and the rate is its bucket. All of a client's requests meet in
//! this one pace, so a gate asks for many at once, in an [`Order`].

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::counters::Counters;
use super::pace::Pace;
use super::params::PacingParams;
use super::rate_limit::Bucket;

pub struct Order {
    /// The quota is the `budget` of these, and the rate's interval is their `delay`.
    pub params: Arc<PacingParams>,
    /// How many requests are about to leave, and must be counted.
    pub requests: usize,
    /// When each of the requests that want a token arrived, oldest first.
    pub waiting: Vec<Instant>,
    /// The times of the tokens that have turned out not to be needed.
    pub returned: Vec<Instant>,
    /// No token is wanted for an earlier time.
    pub earliest: Instant,
    /// How far ahead tokens are given out.
    pub horizon: Duration,
}

pub struct Receipt {
    /// How many of the requests the quota had room for.
    pub counted: usize,
    pub counters: Counters,
    /// The time on the clock of the counters.
    pub time: Timestamp,
    /// When each of the oldest waiting requests may leave.
    pub tokens: Vec<Instant>,
    /// The time of the first token that is still to be had.
    pub next_token: Instant,
    /// Whether that token has been left for an older request at another gate.
    pub has_yielded: bool,
}

impl Order {
    /// `rival` is when the oldest request that waits at another gate arrived. It is left any token
    /// that is still to come, but not one that is due, in case its gate has gone.
    pub fn apply(
        &self,
        pace: &mut Pace,
        now: Instant,
        time: Timestamp,
        rival: Option<Instant>,
    ) -> Receipt {
        let counted = self.count(pace, time);
        let mut bucket = self.bucket(pace, now);
        let mut tokens = Vec::new();
        let (mut next_token, mut taken) = bucket.reserve(self.earliest.max(now));
        let mut has_yielded = false;
        for &arrived in &self.waiting {
            if next_token > now + self.horizon {
                break;
            }
            // A rival that is older by less than the horizon is not yielded to, or gates could take
            // only one token at a time.
            has_yielded = next_token > now && rival.is_some_and(|it| it + self.horizon < arrived);
            if has_yielded {
                break;
            }
            tokens.push(next_token);
            bucket = taken;
            (next_token, taken) = bucket.reserve(next_token);
        }
        if !tokens.is_empty() || !self.returned.is_empty() {
            pace.bucket = Some(bucket);
            pace.last_send = Some(now);
            pace.keep_until(bucket.full);
        }
        let counters = pace.counters.as_deref().cloned().unwrap_or_default();
        Receipt { counted, counters, time, tokens, next_token, has_yielded }
    }

    fn count(&self, pace: &mut Pace, time: Timestamp) -> usize {
        for counted in 0..self.requests {
            let counters = pace.counters.get_or_insert_default();
            if counters.check(&self.params, time).is_err() {
                return counted;
            }
            counters.count_request(&self.params, time);
        }
        self.requests
    }

    /// The pace's bucket at the present rate, with the returned tokens in it. A token is lost once a
    /// much later one has been given out, since using it then would make a burst.
    fn bucket(&self, pace: &Pace, now: Instant) -> Bucket {
        let delay = self.params.delay;
        let burst = NonZeroU32::MIN;
        let mut last_token = pace.bucket.and_then(|it| it.full.checked_sub(it.delay));
        for &returned in &self.returned {
            if last_token <= Some(returned + self.horizon * 2) {
                last_token = last_token.and_then(|it| it.checked_sub(delay));
            }
        }
        Bucket { delay, burst, full: last_token.map_or(now, |it| it + delay) }
    }
}
