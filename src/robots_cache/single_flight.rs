//! One task for each key, however many callers wait for its result.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{Mutex as FairMutex, OwnedSemaphorePermit, Semaphore};

use super::error::Error;
use crate::policy::entry::Key;
use crate::sharded::Sharded;

pub(super) struct SingleFlight<T> {
    flights: Arc<Flights<T>>,
    capacity: Arc<Semaphore>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// This caller's own task ran.
    Leader,
    Follower,
}

type Flights<T> = Sharded<HashMap<Key, Flight<T>>>;

/// Locked by its task. Waiters get the lock, and so the result, in the order in which they came.
/// None means that the task panicked.
type Flight<T> = Arc<FairMutex<Option<T>>>;

impl<T: Clone + Send + 'static> SingleFlight<T> {
    pub fn new(max_tasks: usize) -> Self {
        Self { flights: Arc::default(), capacity: Arc::new(Semaphore::new(max_tasks)) }
    }

    /// Waits for the task that runs for `key`, spawning `task` if there is none, once there is
    /// room for another. No caller can cancel it.
    pub async fn join_or_spawn<F>(
        &self,
        key: &Key,
        task: impl FnOnce() -> F,
    ) -> Result<(T, Role), Error>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let running = self.flights.lock(key).get(key).cloned();
        let (flight, role) = match running {
            Some(flight) => {
                drop(task);
                (flight, Role::Follower)
            }
            None => {
                let permit = self.capacity.clone().acquire_owned().await;
                self.flight(key, task, permit.expect("the semaphore is never closed"))
            }
        };
        let result = flight.lock().await.clone();
        Ok((result.ok_or_else(|| Error::Internal("the fetch ended abnormally".into()))?, role))
    }

    fn flight<F>(
        &self,
        key: &Key,
        task: impl FnOnce() -> F,
        permit: OwnedSemaphorePermit,
    ) -> (Flight<T>, Role)
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut flights = self.flights.lock(key);
        if let Some(flight) = flights.get(key) {
            return (flight.clone(), Role::Follower);
        }
        let flight = Flight::default();
        let mut result = flight.clone().try_lock_owned().expect("nobody else has seen this lock");
        flights.insert(key.clone(), flight.clone());
        drop(flights);

        let (guard, task) = (FlightGuard(self.flights.clone(), key.clone()), Box::pin(task()));
        tokio::spawn(async move {
            *result = Some(task.await);
            drop((guard, permit, result));
        });
        (flight, Role::Leader)
    }
}

/// Removes a flight however its task ends, a panic included.
struct FlightGuard<T>(Arc<Flights<T>>, Key);

impl<T> Drop for FlightGuard<T> {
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
    use crate::policy::entry::Resource;

    fn key(origin: &str) -> Key {
        Key { origin: origin.parse().unwrap(), resource: Resource::Robots }
    }

    async fn slowly(value: u32) -> u32 {
        sleep(Duration::from_secs(2)).await;
        value
    }

    #[tokio::test]
    async fn a_task_that_panics_frees_its_key_and_its_place() {
        let (flights, key) = (SingleFlight::new(1), key("http://a.test"));
        let failed = flights.join_or_spawn(&key, || async { panic!("while loading") }).await;
        assert!(matches!(failed, Err(Error::Internal(_))));
        let next = flights.join_or_spawn(&key, || async { 7 }).await;
        assert_eq!(next.unwrap(), (7, Role::Leader));
    }

    #[tokio::test(start_paused = true)]
    async fn a_cancelled_caller_does_not_cancel_the_task() {
        let (flights, a) = (SingleFlight::new(1), key("http://a.test"));
        let leader = flights.join_or_spawn(&a, || slowly(1));
        assert!(timeout(Duration::from_secs(1), leader).await.is_err());

        assert_eq!(flights.join_or_spawn(&a, || slowly(3)).await.unwrap(), (1, Role::Follower));
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_past_the_limit_waits_for_room() {
        let (flights, start) = (SingleFlight::new(1), tokio::time::Instant::now());
        let (a, b) = (key("http://a.test"), key("http://b.test"));
        let (a, b) =
            (flights.join_or_spawn(&a, || slowly(1)), flights.join_or_spawn(&b, || slowly(2)));
        assert!(matches!(tokio::join!(a, b), (Ok((1, _)), Ok((2, _)))));
        assert_eq!(start.elapsed().as_secs(), 4);
    }
}
