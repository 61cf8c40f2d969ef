//! `limits.robots_fetches`: how many fetches run at once, and whose is next.

use ahash::HashMap;

use super::queue::Ticket;
use super::waiters::Waiters;
use crate::policy::client::ClientId;

#[derive(Default)]
pub struct Fetches {
    pub waiters: Waiters,
    limit: usize,
    /// None of the counts is zero.
    running: HashMap<ClientId, usize>,
    total: usize,
}

impl Fetches {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Starts a fetch if there is room, and no waiting request comes first.
    pub fn try_start(&mut self, client: &ClientId, ticket: Ticket) -> bool {
        let is_first =
            self.next().is_none_or(|next| self.rank((client, ticket)) <= self.rank(next));
        let may_start = is_first && self.has_room(client);
        if may_start {
            *self.running.entry(client.clone()).or_default() += 1;
            self.total += 1;
        }
        may_start
    }

    pub fn finish(&mut self, client: &ClientId) {
        if let Some((client, count @ 2..)) = self.running.remove_entry(client) {
            self.running.insert(client, count - 1);
        }
        self.total -= 1;
        self.wake_next();
    }

    pub fn wake_next(&self) {
        if let Some((client, ticket)) = self.next().filter(|(client, _)| self.has_room(client)) {
            self.waiters.wake(client, ticket);
        }
    }

    /// A client with no fetch gets one beyond the limit. The other way to serve it at once is to
    /// break off another's fetch, which that site would then get twice.
    fn has_room(&self, client: &ClientId) -> bool {
        self.total < self.limit * if self.running.contains_key(client) { 1 } else { 2 }
    }

    fn next(&self) -> Option<(&ClientId, Ticket)> {
        self.waiters.oldest().min_by_key(|&waiting| self.rank(waiting))
    }

    /// The client with the fewest fetches goes first.
    fn rank(&self, (client, ticket): (&ClientId, Ticket)) -> (usize, Ticket) {
        (self.running.get(client).copied().unwrap_or(0), ticket)
    }
}
