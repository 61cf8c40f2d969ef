//! A bound on work that a remote peer can stall, such that stalled work cannot starve the rest.
//!
//! With an ordinary semaphore, a healthy peer waits until every stalled one before it has timed
//! out. Here the newest waiter is served first, and a holder that stalls while others wait gives
//! up. Older waiters can be overtaken indefinitely, so callers put a time limit on the wait.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

/// How long one step of a holder's work may take while others wait.
const MAX_STALL: Duration = Duration::from_secs(1);

pub struct LifoSemaphore(Arc<Mutex<Permits>>);

/// A permit is empty only if it was offered to a waiter that had left.
pub struct LifoPermit(Option<Arc<Mutex<Permits>>>);

struct Permits {
    free: usize,
    /// Oldest first. The sender of a waiter that has left is closed.
    waiters: VecDeque<oneshot::Sender<LifoPermit>>,
}

impl LifoSemaphore {
    pub fn new(permits: usize) -> Self {
        Self(Arc::new(Mutex::new(Permits { free: permits, waiters: VecDeque::new() })))
    }

    /// Takes a permit. If none is free, it calls `on_wait` and waits for one.
    pub async fn acquire(&self, on_wait: impl FnOnce()) -> LifoPermit {
        let (waiter, permit) = oneshot::channel();
        {
            let mut permits = self.0.lock();
            if permits.free > 0 {
                permits.free -= 1;
                return LifoPermit(Some(self.0.clone()));
            }
            while permits.waiters.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            permits.waiters.push_back(waiter);
        }
        on_wait();
        permit.await.expect("a waiter is removed only to be given a permit")
    }
}

impl LifoPermit {
    /// Runs one step of the holder's work. `None` means that the step has stalled while others wait,
    /// and that the holder must give up its permit.
    pub async fn unless_stalled<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        let mut step = pin!(step);
        loop {
            if let Ok(output) = timeout(MAX_STALL, &mut step).await {
                return Some(output);
            }
            if self.0.as_ref()?.lock().waiters.iter().rev().any(|waiter| !waiter.is_closed()) {
                return None;
            }
        }
    }
}

impl Drop for LifoPermit {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        let mut permits = shared.lock();
        while let Some(waiter) = permits.waiters.pop_back() {
            match waiter.send(Self(Some(shared.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => drop(unwanted.0.take()),
            }
        }
        permits.free += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_holder_yields_only_to_a_waiter_and_the_newest_goes_first() {
        let semaphore = LifoSemaphore::new(1);
        let held = semaphore.acquire(|| panic!("a permit is free")).await;
        assert!(timeout(MAX_STALL, semaphore.acquire(|| ())).await.is_err());
        assert!(timeout(MAX_STALL * 5, held.unless_stalled(pending::<()>())).await.is_err());

        let order = Mutex::new(Vec::new());
        let wait = async |name| {
            let _permit = semaphore.acquire(|| ()).await;
            order.lock().push(name);
        };
        let stall = async move { held.unless_stalled(pending::<()>()).await };
        tokio::join!(wait("older"), wait("newer"), stall);
        assert_eq!(*order.lock(), ["newer", "older"]);
        semaphore.acquire(|| panic!("the permit has come back")).await;
    }
}
