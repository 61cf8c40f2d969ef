//! The requests that sleep, and the limits on their number.
//!
//! A sleeping request is listed twice: with the group or the fetch that it waits for, and in the
//! gate's [`WaitingRoom`]. At either limit, the client that holds the most requests gives way.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::queue::Ticket;
use super::request::PacingRequest;
use crate::policy::client::ClientId;

/// Every request of the gate that waits for a turn or a fetch.
#[derive(Default)]
pub struct WaitingRoom {
    /// This lock is always taken after that of a group or of the fetches.
    all: Mutex<Waiters>,
    interruptions: AtomicU64,
    /// Set when the gate stops: the last moment at which a waiting request may leave.
    closes: SetOnce<Instant>,
}

#[derive(Default)]
pub struct Waiters {
    /// A client with no waiting request has no entry.
    by_client: HashMap<ClientId, BTreeMap<Ticket, Arc<Waiter>>>,
    len: usize,
}

#[derive(Default)]
pub struct Waiter {
    wake: Notify,
    displaced_by: OnceLock<QueueLimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLimit {
    Host,
    Gate,
}

impl WaitingRoom {
    /// Lists a request here and in `own`, which may hold `max_own`, if both have room for it.
    pub fn admit(
        &self,
        own: &mut Waiters,
        max_own: usize,
        request: &PacingRequest<'_>,
        ticket: Ticket,
    ) -> Result<Arc<Waiter>, QueueLimit> {
        let client = &request.params.client;
        let mut all = self.all.lock();
        if let Some((other, ticket)) = own.make_room(client, max_own, QueueLimit::Host)? {
            all.remove(&other, ticket);
        }
        all.make_room(client, request.max_queued, QueueLimit::Gate)?;
        let waiter = Arc::<Waiter>::default();
        own.insert(client, ticket, waiter.clone());
        all.insert(client, ticket, waiter.clone());
        Ok(waiter)
    }

    /// The limit at which [`Self::admit`] would refuse a request that waits in its host's queue.
    pub fn limit_for(&self, own: &Waiters, request: &PacingRequest<'_>) -> Option<QueueLimit> {
        let client = &request.params.client;
        let all = self.all.lock();
        let (host, gate) = (request.max_queued_per_host, request.max_queued);
        match own.to_displace(client, host, QueueLimit::Host) {
            Ok(None) => all.to_displace(client, gate, QueueLimit::Gate).err(),
            displaced => displaced.err(),
        }
    }

    pub fn leave(&self, own: &mut Waiters, client: &ClientId, ticket: Ticket) {
        own.remove(client, ticket);
        self.all.lock().remove(client, ticket);
    }

    /// Sends every waiting request back to be evaluated again. Each keeps its place.
    pub fn interrupt(&self) {
        self.interruptions.fetch_add(1, Relaxed);
        self.all.lock().wake_all();
    }

    /// Like [`Self::interrupt`], but only this client's requests are woken for it.
    pub fn interrupt_client(&self, client: &ClientId) {
        self.interruptions.fetch_add(1, Relaxed);
        let all = self.all.lock();
        let held = all.by_client.get(client).into_iter().flat_map(BTreeMap::values);
        held.for_each(|it| it.wake.notify_one());
    }

    pub fn interruptions(&self) -> u64 {
        self.interruptions.load(Relaxed)
    }

    pub fn close_at(&self, at: Instant) {
        let _ = self.closes.set(at);
        self.interrupt();
    }

    /// Waits for the gate to stop, and gives [`Self::closes`].
    pub async fn closing(&self) -> Instant {
        *self.closes.wait().await
    }

    pub fn closes(&self) -> Option<Instant> {
        self.closes.get().copied()
    }

    pub fn len(&self) -> usize {
        self.all.lock().len
    }
}

impl Waiters {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn wake(&self, client: &ClientId, ticket: Ticket) {
        if let Some(waiter) = self.by_client.get(client).and_then(|held| held.get(&ticket)) {
            waiter.wake.notify_one();
        }
    }

    pub fn wake_all(&self) {
        self.by_client.values().flat_map(BTreeMap::values).for_each(|it| it.wake.notify_one());
    }

    /// The oldest request of each client.
    pub fn oldest(&self) -> impl Iterator<Item = (&ClientId, Ticket)> {
        self.by_client
            .iter()
            .filter_map(|(client, held)| Some((client, *held.first_key_value()?.0)))
    }

    /// Makes room for one more request of `client`. At the limit, this displaces the newest request
    /// of a client that holds more, and returns which request that was.
    fn make_room(
        &mut self,
        client: &ClientId,
        max: usize,
        limit: QueueLimit,
    ) -> Result<Option<(ClientId, Ticket)>, QueueLimit> {
        let Some((other, ticket)) = self.to_displace(client, max, limit)? else { return Ok(None) };
        let waiter = self.remove(&other, ticket).ok_or(limit)?;
        let _ = waiter.displaced_by.set(limit);
        waiter.wake.notify_one();
        Ok(Some((other, ticket)))
    }

    fn to_displace(
        &self,
        client: &ClientId,
        max: usize,
        limit: QueueLimit,
    ) -> Result<Option<(ClientId, Ticket)>, QueueLimit> {
        if self.len < max {
            return Ok(None);
        }
        let own = self.by_client.get(client).map_or(0, BTreeMap::len);
        let largest = self.by_client.iter().max_by_key(|(_, held)| held.len());
        let (other, held) = largest.filter(|(_, held)| held.len() > own).ok_or(limit)?;
        Ok(Some((other.clone(), *held.keys().next_back().ok_or(limit)?)))
    }

    fn insert(&mut self, client: &ClientId, ticket: Ticket, waiter: Arc<Waiter>) {
        let replaced = self.by_client.entry(client.clone()).or_default().insert(ticket, waiter);
        self.len += usize::from(replaced.is_none());
    }

    fn remove(&mut self, client: &ClientId, ticket: Ticket) -> Option<Arc<Waiter>> {
        let held = self.by_client.get_mut(client)?;
        let waiter = held.remove(&ticket)?;
        if held.is_empty() {
            self.by_client.remove(client);
        }
        self.len -= 1;
        Some(waiter)
    }
}

impl Waiter {
    pub async fn woken(&self) {
        self.wake.notified().await;
    }

    /// The limit at which this request has had to make room for another client's, if it has.
    pub fn displaced_by(&self) -> Option<QueueLimit> {
        self.displaced_by.get().copied()
    }
}
