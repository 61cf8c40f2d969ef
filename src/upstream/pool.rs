//! Idle connections, shared by all clients, under one cap for all hosts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::connection::{ConnectOptions, Connection, Peer};
use super::http1_origins::Http1Origins;
use super::resolver::NameScope;
use super::upload::{UploadProgress, timeout_unless_uploading};
use crate::config;
use crate::sharded::Sharded;
use crate::target::Origin;

/// Shorter than the keep-alive time of most servers and NAT tables.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// How long a connection may take to get ready for the next request after a response has ended.
/// If it has a task, that may be a step behind the body's reader.
const READY_TIMEOUT: Duration = Duration::from_secs(1);
/// So many idle connections may keep their buffers, which saves growing them for each response.
const MAX_LARGE_BUFFERS: usize = 96;

pub(super) struct Pool {
    /// Oldest first. A shard holds so few that a scan beats a map of lists.
    idle: Sharded<VecDeque<(Box<Connection>, Instant)>>,
    count: AtomicUsize,
    cap: usize,
    /// Connections of other generations are not taken back.
    generation: AtomicU64,
    pub http1_origins: Http1Origins,
}

/// A connection that is lent to one request, and goes back to the pool when it is dropped.
///
/// HTTP/2 connections too carry one request at a time: no request queues behind a stream limit
/// after taking its pacing slot, and no slow reader fills a window that another client needs.
pub struct PooledConnection {
    /// Present until the drop.
    connection: Option<Box<Connection>>,
    pool: Arc<Pool>,
    /// It has carried a request before, so the site may have closed it since.
    pub(super) reused: bool,
    /// No response is under way, so it can carry another request.
    pub(super) reusable: bool,
    pub(super) options: ConnectOptions,
    pub(super) upload: Option<UploadProgress>,
    pub(super) read_timeout: Duration,
    pub(super) via: bool,
}

impl Pool {
    pub fn new(cap: usize) -> Self {
        Self {
            idle: Sharded::default(),
            count: 0.into(),
            cap,
            generation: 0.into(),
            http1_origins: Http1Origins::new(),
        }
    }

    /// Takes the caller's own connection to `origin`, or else the shared one that was used last.
    pub async fn take(
        &self,
        origin: &Origin,
        scope: NameScope,
        generation: u64,
        options: &ConnectOptions,
    ) -> Option<Box<Connection>> {
        if options.fresh {
            return None;
        }
        let suits = |it: &Connection| {
            (&it.origin, it.scope, it.generation) == (origin, scope, generation)
                && !(options.http1_only && it.sender.is_http2())
        };
        let is_own = |it: &Connection| it.owner.is_some() && it.owner == options.caller;
        let is_free = |it: &Connection| it.owner.is_none() && it.sender.was_ready();
        let take_next = || {
            let mut idle = self.idle.lock(origin);
            let own = idle.iter().rposition(|(it, _)| is_own(it) && suits(it));
            let index =
                own.or_else(|| idle.iter().rposition(|(it, _)| suits(it) && is_free(it)))?;
            self.count.fetch_sub(1, Relaxed);
            idle.remove(index)
        };
        loop {
            let (mut connection, _) = take_next()?;
            let sender = &mut connection.sender;
            if sender.is_ready()
                || Box::pin(timeout(READY_TIMEOUT, sender.becomes_ready())).await == Ok(true)
            {
                return Some(connection);
            }
        }
    }

    /// Closes the connections of other generations.
    pub fn set_generation(&self, generation: u64) {
        self.generation.store(generation, Relaxed);
        self.retain(|it, _| it.generation == generation);
    }

    pub fn close(&self, is_unwanted: impl Fn(&Origin) -> bool) {
        self.retain(|it, _| !is_unwanted(&it.origin));
    }

    pub fn sweep(&self) {
        self.retain(|it, idle| idle < if it.sender.is_ready() { MAX_IDLE } else { READY_TIMEOUT });
    }

    fn put(&self, mut connection: Box<Connection>) {
        if self.count.load(Relaxed) >= MAX_LARGE_BUFFERS {
            connection.sender.shrink();
        }
        let mut idle = self.idle.lock(&connection.origin);
        if connection.generation != self.generation.load(Relaxed) {
            return;
        }
        idle.push_back((connection, Instant::now()));
        if self.count.fetch_add(1, Relaxed) >= self.cap {
            let oldest = idle.pop_front();
            self.count.fetch_sub(1, Relaxed);
            // It is closed outside the lock.
            drop((idle, oldest));
        }
    }

    /// `keep` is also told how long the connection has been idle.
    fn retain(&self, keep: impl Fn(&mut Connection, Duration) -> bool) {
        for mut idle in self.idle.each() {
            let before = idle.len();
            idle.retain_mut(|(connection, since)| keep(connection, since.elapsed()));
            self.count.fetch_sub(before - idle.len(), Relaxed);
        }
    }
}

impl PooledConnection {
    pub(super) fn new(
        connection: Box<Connection>,
        pool: &Arc<Pool>,
        reused: bool,
        options: ConnectOptions,
        settings: &config::Upstream,
    ) -> Self {
        Self {
            connection: Some(connection),
            pool: pool.clone(),
            reused,
            reusable: true,
            options,
            upload: None,
            read_timeout: settings.read_timeout,
            via: settings.via,
        }
    }

    /// Whether an HTTP parent proxy reads the request, and so could answer it itself.
    pub fn ends_at_parent(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| matches!(it.peer, Peer::Parent { .. }))
    }

    /// Sets whether the origin is spoken to in HTTP/1.1 for a while.
    pub(super) fn set_http1_only(&self, http1_only: bool) {
        match (&self.connection, http1_only) {
            (Some(connection), true) => self.pool.http1_origins.insert(&connection.origin),
            (Some(connection), false) => self.pool.http1_origins.remove(&connection.origin),
            (None, _) => {}
        }
    }

    pub(super) fn get_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("present until the drop")
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take().filter(|_| self.reusable) else { return };
        let upload = self.upload.take();
        // An owner's next request must find its connection, so `take` is left to wait for that.
        let is_idle = connection.sender.was_ready()
            || connection.sender.is_ready()
            || connection.owner.is_some();
        if is_idle && upload.as_ref().is_none_or(UploadProgress::has_ended) {
            return self.pool.put(connection);
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let pool = self.pool.clone();
        // A site may answer first, and read the rest of an upload afterwards.
        let limit = if upload.is_some() { self.read_timeout } else { READY_TIMEOUT };
        runtime.spawn(async move {
            let ready = async {
                if let Some(upload) = &upload {
                    upload.ended().await;
                }
                connection.sender.becomes_ready().await
            };
            if timeout_unless_uploading(limit, upload.as_ref(), ready).await == Some(true) {
                pool.put(connection);
            }
        });
    }
}
