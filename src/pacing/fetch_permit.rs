//! A request's wait for its turn to fetch robots.txt.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, timeout_at};

use super::error::PacingError;
use super::pacer::Pacer;
use super::queue::Ticket;
use super::request::PacingRequest;
use super::reservation::{Reservation, Turn};
use super::robots_waits::RobotsWait;
use crate::policy::client::ClientId;
use crate::target::Host;

/// One of `limits.robots_fetches`, and in a group one of its `concurrency`, until it is dropped.
pub struct FetchPermit {
    pacer: Arc<Pacer>,
    client: ClientId,
    _in_group: Option<Box<Reservation>>,
}

/// Takes a request off the list of those that wait for a fetch, however its wait ends.
struct Registration<'a>(&'a Pacer, &'a ClientId, Ticket);

impl Reservation {
    /// Shows the request as waiting for the host's robots.txt, until the result is dropped.
    pub fn await_robots(&self, host: &Host) -> RobotsWait {
        self.pacer.robots_waits.add(host)
    }

    /// A permit, if one is free and the host is in no group.
    pub fn try_fetch(&self, request: &PacingRequest<'_>) -> Option<FetchPermit> {
        let client = &request.params.client;
        let is_free =
            !request.is_grouped && self.pacer.fetches.lock().try_start(client, self.ticket);
        is_free.then(|| FetchPermit {
            pacer: self.pacer.clone(),
            client: client.clone(),
            _in_group: None,
        })
    }

    /// Waits for a permit. The request gives up any turn that it has, which could be what it would
    /// wait for, and keeps its ticket.
    pub async fn fetch(&mut self, request: &PacingRequest<'_>) -> Result<FetchPermit, PacingError> {
        self.release();
        self.awaits_fetch = true;
        let start = Instant::now();
        let since = self.waiting_since.unwrap_or(start) - self.waited_before;
        let mut in_group = None;
        if request.is_grouped {
            let turn = in_group.insert(Box::new(Self::new(self.pacer.clone(), self.ticket)));
            turn.waiting_since = Some(since);
            while turn.turn(request).await? == Turn::AfterWait {}
            turn.use_turn();
        }
        self.wait_for_fetch(request, since + request.max_wait).await?;
        // The fetch itself is no wait that `max_wait` limits.
        if self.waiting_since.is_none() {
            self.waited_before += start.elapsed();
        }
        self.awaits_fetch = false;
        let client = request.params.client.clone();
        Ok(FetchPermit { pacer: self.pacer.clone(), client, _in_group: in_group })
    }

    async fn wait_for_fetch(
        &self,
        request: &PacingRequest<'_>,
        deadline: Instant,
    ) -> Result<(), PacingError> {
        let (pacer, client) = (&*self.pacer, &request.params.client);
        let waiter = {
            let mut fetches = pacer.fetches.lock();
            if fetches.try_start(client, self.ticket) {
                return Ok(());
            }
            let request = PacingRequest { max_queued_per_host: usize::MAX, ..request.clone() };
            let admitted = pacer.admit_waiter(&mut fetches.waiters, &request, self.ticket);
            admitted.map_err(|_| PacingError::GateFull)?
        };
        let _registration = Registration(pacer, client, self.ticket);
        let _waiting = self.await_robots(&request.origin.host);
        while !pacer.fetches.lock().try_start(client, self.ticket) {
            if pacer.closed.load(Relaxed) {
                return Err(PacingError::Closed);
            }
            if waiter.displaced.get().is_some() {
                return Err(PacingError::GateFull);
            }
            let woken = timeout_at(deadline, waiter.wake.notified()).await;
            woken.map_err(|_| PacingError::FetchesFull)?;
        }
        Ok(())
    }
}

impl Drop for FetchPermit {
    fn drop(&mut self) {
        self.pacer.fetches.lock().finish(&self.client);
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let &mut Self(pacer, client, ticket) = self;
        let mut fetches = pacer.fetches.lock();
        fetches.waiters.remove(client, ticket);
        pacer.waiters.lock().remove(client, ticket);
        fetches.wake_next();
    }
}
