//! Idle connections, shared by all clients, under one cap for all hosts.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::link::{Connection, Sender};
use crate::sharded::Sharded;
use crate::target::Origin;

/// Shorter than the keep-alive time of most servers and NAT tables.
const MAX_IDLE: Duration = Duration::from_secs(30);

pub(super) struct Pool {
    /// Oldest first. A shard holds so few that a scan beats a map of lists.
    idle: Sharded<VecDeque<(Box<Connection>, Instant)>>,
    count: AtomicUsize,
    cap: usize,
}

impl Pool {
    pub fn new(cap: usize) -> Self {
        Self { idle: Sharded::default(), count: AtomicUsize::new(0), cap }
    }

    /// Takes the connection to `origin` that was used last.
    pub fn take(&self, origin: &Origin, http1: bool) -> Option<Box<Connection>> {
        let suits = |sender: &Sender| !http1 || matches!(sender, Sender::Http1(_));
        let mut idle = self.idle.lock(origin);
        let index = idle.iter().rposition(|(connection, _)| {
            connection.origin == *origin && suits(&connection.sender) && connection.is_ready()
        })?;
        self.count.fetch_sub(1, Relaxed);
        idle.remove(index).map(|(connection, _)| connection)
    }

    pub fn put(&self, connection: Box<Connection>) {
        let mut idle = self.idle.lock(&connection.origin);
        idle.push_back((connection, Instant::now()));
        if self.count.fetch_add(1, Relaxed) >= self.cap {
            idle.pop_front();
            self.count.fetch_sub(1, Relaxed);
        }
    }

    pub fn sweep(&self) {
        for mut idle in self.idle.each() {
            let before = idle.len();
            idle.retain(|(connection, since)| connection.is_ready() && since.elapsed() < MAX_IDLE);
            self.count.fetch_sub(before - idle.len(), Relaxed);
        }
    }
}
