//! Sleeping requests, within a limit at which the client that holds the most gives way.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::queue::Ticket;
use crate::policy::client::ClientId;

#[derive(Default)]
pub struct Waiters {
    /// None of them is empty.
    by_client: HashMap<ClientId, BTreeMap<Ticket, Arc<Waiter>>>,
    len: usize,
}

#[derive(Default)]
pub struct Waiter {
    pub wake: Notify,
    /// Set if it has had to make room for another client's request.
    pub displaced: OnceLock<QueueLimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLimit {
    Host,
    Gate,
}

impl Waiters {
    /// Makes room for one more of the client's, if need be by displacing the newest request of a
    /// client that holds more, which it names.
    pub fn make_room(
        &mut self,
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
        let (other, ticket) = (other.clone(), *held.keys().next_back().ok_or(limit)?);
        let waiter = self.remove(&other, ticket).ok_or(limit)?;
        let _ = waiter.displaced.set(limit);
        waiter.wake.notify_one();
        Ok(Some((other, ticket)))
    }

    pub fn insert(&mut self, client: &ClientId, ticket: Ticket, waiter: Arc<Waiter>) {
        let replaced = self.by_client.entry(client.clone()).or_default().insert(ticket, waiter);
        self.len += usize::from(replaced.is_none());
    }

    pub fn remove(&mut self, client: &ClientId, ticket: Ticket) -> Option<Arc<Waiter>> {
        let held = self.by_client.get_mut(client)?;
        let waiter = held.remove(&ticket)?;
        if held.is_empty() {
            self.by_client.remove(client);
        }
        self.len -= 1;
        Some(waiter)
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

    pub fn len(&self) -> usize {
        self.len
    }
}
