//! Lets requests for one page wait for a single fetch of it.
//!
//! Every request that may use a page has an [`Interest`] in it. A request becomes the leader only
//! once its turn has come, so nobody ever follows a request that is still far back in the queue.
//! The leader's fetch is its own client's request, and is not a task apart as a robots.txt fetch is.
//! It can end in four ways:
//!
//! | The leader | Its followers |
//! |---|---|
//! | stores the page | look it up. Those that it does not match go on alone |
//! | gets an answer that is of no use to them | go on alone, all at once |
//! | fails, or its client hangs up | choose a new leader |
//! | is held up by its own client, or is overdue | go on alone |

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use ahash::{HashMap, RandomState};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::store::{Claim, Key};
use crate::sharded::Sharded;

/// How many uncacheable pages are remembered. One that is forgotten costs its requests one wait.
const MAX_UNCACHEABLE: usize = 32_768;
/// Followers look this often at what the leader is waiting for.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Followers go on alone once they have found this often that it waits for its own client.
const MAX_CLIENT_CHECKS: u32 = 10;

type ByKey = Sharded<HashMap<Key, Arc<Flight>>>;

pub struct Flights {
    by_key: Arc<ByKey>,
    /// Hashes of the keys whose last answer could not be shared.
    uncacheable: Cache<u64, ()>,
    hasher: RandomState,
}

/// One request's part in the fetches of a page. Dropping it ends any fetch that it leads.
pub struct Interest {
    by_key: Arc<ByKey>,
    key: Key,
    /// Only the drop takes the flight out.
    flight: Option<Arc<Flight>>,
    /// The count of changes at the last lookup.
    seen: u64,
    /// How many fetches had been answered when the request arrived.
    answers_before: u64,
    is_leader: bool,
    /// Makes other gates wait for the fetch too.
    claim: Option<Claim>,
}

#[derive(Default)]
struct Flight {
    state: Mutex<State>,
    on_change: Notify,
    /// The leader has more of the body than its client has read.
    awaits_client: AtomicBool,
}

#[derive(Clone, Copy, Default)]
struct State {
    /// When the fetch that is under way began.
    fetch: Option<SystemTime>,
    /// How many fetches have ended with the site's answer, stored or not.
    answers: u64,
    /// How often a fetch has begun or ended.
    changes: u64,
}

impl Flights {
    pub fn new() -> Self {
        let uncacheable = Cache::new(MAX_UNCACHEABLE);
        Self { by_key: Arc::default(), uncacheable, hasher: RandomState::new() }
    }

    pub fn join(&self, key: Key) -> Interest {
        let flight = self.by_key.lock(&key).entry(key.clone()).or_default().clone();
        let State { answers: answers_before, changes: seen, .. } = *flight.state.lock();
        let (by_key, flight) = (self.by_key.clone(), Some(flight));
        Interest { by_key, key, flight, seen, answers_before, is_leader: false, claim: None }
    }

    pub fn is_uncacheable(&self, key: &Key) -> bool {
        self.uncacheable.contains_key(&self.hasher.hash_one(key))
    }

    pub fn set_uncacheable(&self, key: &Key, is_uncacheable: bool) {
        let hash = self.hasher.hash_one(key);
        match is_uncacheable {
            true => self.uncacheable.insert(hash, ()),
            false => drop(self.uncacheable.remove(&hash)),
        }
    }
}

impl Interest {
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// Gives up any lead, and notes the state of things before a lookup. Returns when the fetch that
    /// is under way began, and whether a fetch has been answered since the request arrived.
    pub fn catch_up(&mut self) -> (Option<SystemTime>, bool) {
        self.step_down();
        let State { fetch, answers, changes } = *self.flight().state.lock();
        self.seen = changes;
        (fetch, answers > self.answers_before)
    }

    /// Ends once a fetch has begun or ended since [`Self::catch_up`].
    pub async fn changed(&self) {
        let notified = self.flight().on_change.notified();
        if self.flight().state.lock().changes == self.seen {
            notified.await;
        }
    }

    /// Waits for the leader's fetch to end. Returns false if the leader is not worth more waiting.
    pub async fn follow(&self, deadline: Instant) -> bool {
        let mut client_checks = 0;
        while client_checks < MAX_CLIENT_CHECKS && Instant::now() < deadline {
            let next_check = deadline.min(Instant::now() + CHECK_INTERVAL);
            if timeout_at(next_check, self.changed()).await.is_ok() {
                return true;
            }
            client_checks += u32::from(self.flight().awaits_client.load(Relaxed));
        }
        false
    }

    /// Fails if a fetch has begun or ended since [`Self::catch_up`], which outdates the lookup.
    pub fn try_lead(&mut self) -> bool {
        let mut state = self.flight().state.lock();
        if state.fetch.is_some() || state.changes != self.seen {
            return false;
        }
        state.fetch = Some(SystemTime::now());
        state.changes += 1;
        drop(state);
        self.flight().on_change.notify_waiters();
        self.is_leader = true;
        true
    }

    /// Keeps `claim` until the lead ends.
    pub fn hold(&mut self, claim: Claim) {
        self.claim = Some(claim);
    }

    pub fn set_awaits_client(&self, awaits_client: bool) {
        if self.is_leader {
            self.flight().awaits_client.store(awaits_client, Relaxed);
        }
    }

    /// Ends the lead with the site's answer, which is in the store if it is of any use to others.
    pub fn on_answer(&mut self) {
        self.end_lead(1);
    }

    pub fn step_down(&mut self) {
        self.end_lead(0);
    }

    fn end_lead(&mut self, answers: u64) {
        self.set_awaits_client(false);
        if std::mem::take(&mut self.is_leader) {
            self.claim = None;
            let mut state = self.flight().state.lock();
            state.fetch = None;
            state.answers += answers;
            state.changes += 1;
            drop(state);
            self.flight().on_change.notify_waiters();
        }
    }

    fn flight(&self) -> &Flight {
        self.flight.as_ref().expect("present until the drop")
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.step_down();
        // References are taken and given up only under this lock, so their count is exact.
        let mut flights = self.by_key.lock(&self.key);
        if self.flight.take().is_some_and(|flight| Arc::strong_count(&flight) == 2) {
            flights.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leader_and_follower(flights: &Flights) -> (Interest, Interest) {
        let key = Key::new("http://a.test/", Default::default());
        let [mut leader, mut follower] = [(); 2].map(|()| flights.join(key.clone()));
        assert!(leader.try_lead() && !follower.try_lead());
        assert!(follower.catch_up().0.is_some());
        (leader, follower)
    }

    fn in_a_minute() -> Instant {
        Instant::now() + Duration::from_secs(60)
    }

    #[tokio::test(start_paused = true)]
    async fn a_follower_takes_over_from_a_leader_that_is_dropped() {
        let flights = Flights::new();
        let (leader, mut follower) = leader_and_follower(&flights);
        drop(leader);
        assert!(!follower.try_lead(), "its lookup came before the end of the fetch");
        assert!(follower.follow(in_a_minute()).await);
        assert_eq!(follower.catch_up(), (None, false));
        assert!(follower.try_lead());
        drop(follower);
        assert!(flights.by_key.each().all(|shard| shard.is_empty()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_follower_waits_long_for_a_site_but_only_a_second_for_the_leaders_client() {
        let flights = Flights::new();
        let (leader, follower) = leader_and_follower(&flights);
        for (awaits_client, seconds) in [(false, 60), (true, 1)] {
            leader.set_awaits_client(awaits_client);
            let start = Instant::now();
            assert!(!follower.follow(in_a_minute()).await);
            assert_eq!(start.elapsed().as_secs(), seconds);
        }
    }
}
