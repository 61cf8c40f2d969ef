//! One piece of work for each key, shared by everyone who asks for it while it runs.
//!
//! The first caller for a key spawns a task, and later callers wait for that task's result. The task
//! runs to its end even if every caller leaves, so a caller may put its own time limit on the wait.
//! No result is kept. A task that fills a cache should look into that cache first, because another
//! task may have ended since its caller looked.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use tokio::sync::{Mutex as FairMutex, OwnedSemaphorePermit, Semaphore};
use tracing::Instrument;

use crate::sharded::Sharded;

pub struct SingleFlight<K, T> {
    flights: Arc<Flights<K, T>>,
    capacity: Arc<Semaphore>,
    when_full: WhenFull,
}

/// What happens to a caller who needs a new task while the most tasks are running.
#[derive(Clone, Copy)]
pub enum WhenFull {
    Wait,
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// This caller's own task ran.
    Leader,
    Follower,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlightError {
    #[error("too many are under way")]
    Full,
    #[error("ended abnormally")]
    Panicked,
}

type Flights<K, T> = Sharded<HashMap<K, Flight<T>>>;

/// The task holds this lock while it runs. Waiters get the lock, and so the result, in the order in
/// which they came. `None` means that the task panicked.
type Flight<T> = Arc<FairMutex<Option<T>>>;

impl<K: Clone + Eq + Hash + Send + 'static, T: Clone + Send + 'static> SingleFlight<K, T> {
    pub fn new(max_tasks: usize, when_full: WhenFull) -> Self {
        Self { flights: Arc::default(), capacity: Arc::new(Semaphore::new(max_tasks)), when_full }
    }

    /// Waits for the task that runs for `key`, and spawns `task` if there is none. A follower drops
    /// `task`, with whatever it has captured, before it waits.
    pub async fn join_or_spawn<F: Future<Output = T> + Send + 'static>(
        &self,
        key: &K,
        task: impl FnOnce() -> F,
    ) -> Result<(T, Role), FlightError> {
        let running = self.flights.lock(key).get(key).cloned();
        let (flight, role) = match running {
            Some(flight) => {
                drop(task);
                (flight, Role::Follower)
            }
            None => {
                let permit = match self.when_full {
                    WhenFull::Wait => self.capacity.clone().acquire_owned().await.ok(),
                    WhenFull::Refuse => self.capacity.clone().try_acquire_owned().ok(),
                };
                self.spawn_unless_running(key, task, permit)?
            }
        };
        let result = flight.lock().await.clone();
        Ok((result.ok_or(FlightError::Panicked)?, role))
    }

    fn spawn_unless_running<F: Future<Output = T> + Send + 'static>(
        &self,
        key: &K,
        task: impl FnOnce() -> F,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<(Flight<T>, Role), FlightError> {
        let mut flights = self.flights.lock(key);
        if let Some(flight) = flights.get(key) {
            return Ok((flight.clone(), Role::Follower));
        }
        let permit = permit.ok_or(FlightError::Full)?;
        let flight = Flight::default();
        let mut result = flight.clone().try_lock_owned().expect("nobody else has seen this lock");
        flights.insert(key.clone(), flight.clone());
        drop(flights);

        let guard = FlightGuard(self.flights.clone(), key.clone());
        let task = Box::pin(task());
        let run = async move {
            *result = Some(task.await);
            drop((guard, permit, result));
        };
        tokio::spawn(run.in_current_span());
        Ok((flight, Role::Leader))
    }
}

/// Removes a flight however its task ends, a panic included.
struct FlightGuard<K: Eq + Hash, T>(Arc<Flights<K, T>>, K);

impl<K: Eq + Hash, T> Drop for FlightGuard<K, T> {
    fn drop(&mut self) {
        let Self(flights, key) = self;
        flights.lock(key).remove(key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    async fn slowly(value: u32) -> u32 {
        sleep(Duration::from_secs(2)).await;
        value
    }

    #[tokio::test]
    async fn a_task_that_panics_frees_its_key_and_its_place() {
        let flights = SingleFlight::new(1, WhenFull::Wait);
        let failed = flights.join_or_spawn(&'a', || async { panic!("while loading") }).await;
        assert_eq!(failed, Err(FlightError::Panicked));
        assert_eq!(flights.join_or_spawn(&'a', || async { 7 }).await, Ok((7, Role::Leader)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_cancelled_caller_does_not_cancel_the_task() {
        let flights = SingleFlight::new(1, WhenFull::Refuse);
        let leader = flights.join_or_spawn(&'a', || slowly(1));
        assert!(timeout(Duration::from_secs(1), leader).await.is_err());

        assert_eq!(flights.join_or_spawn(&'b', || slowly(2)).await, Err(FlightError::Full));
        assert_eq!(flights.join_or_spawn(&'a', || slowly(3)).await, Ok((1, Role::Follower)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_past_the_limit_waits_for_room() {
        let flights = SingleFlight::new(1, WhenFull::Wait);
        let start = tokio::time::Instant::now();
        let a = flights.join_or_spawn(&'a', || slowly(1));
        let b = flights.join_or_spawn(&'b', || slowly(2));
        assert!(matches!(tokio::join!(a, b), (Ok((1, _)), Ok((2, _)))));
        assert_eq!(start.elapsed().as_secs(), 4);
    }
}
