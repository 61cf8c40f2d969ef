//! Accepting client connections, counting them, and bringing them to an end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::ClientConnection;
use super::dispatch;
use super::incoming::{Incoming, PortKind, Source};
use crate::gate::{Caller, Gate};
use crate::policy::client::ClientId;
use crate::sharded::Sharded;
use crate::sys::process::descriptor_hint;
use crate::tls::Authority;

const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What all client connections share.
pub struct Proxy {
    gate: Arc<Gate>,
    authority: Authority,
    accepted: AtomicU64,
    open: AtomicUsize,
    open_by_client: Sharded<HashMap<ClientId, usize>>,
    tasks: TaskTracker,
    reloads: watch::Sender<()>,
    /// Cancelled when the drain begins. Requests under way may finish, but no new ones start.
    stopping: CancellationToken,
    /// Cancelled when the drain's deadline has passed.
    stopped: CancellationToken,
}

impl Proxy {
    pub fn new(gate: Arc<Gate>, authority: Authority) -> Arc<Self> {
        Arc::new(Self {
            gate,
            authority,
            accepted: AtomicU64::new(0),
            open: AtomicUsize::new(0),
            open_by_client: Sharded::default(),
            tasks: TaskTracker::new(),
            reloads: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        })
    }

    /// Serves `socket` until the drain.
    pub fn listen(
        self: &Arc<Self>,
        socket: std::net::TcpListener,
        kind: PortKind,
    ) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        self.tasks.spawn(self.clone().accept(Source::Socket(TcpListener::from_std(socket)?, kind)));
        Ok(())
    }

    /// Serves connections that were accepted elsewhere, until the drain.
    pub fn serve(self: &Arc<Self>, connections: mpsc::Receiver<Incoming>) {
        self.tasks.spawn(self.clone().accept(Source::Channel(connections)));
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// How many client connections are open.
    pub fn connections(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// How many client connections have been accepted since the start.
    pub fn accepted(&self) -> u64 {
        self.accepted.load(Relaxed)
    }

    /// Closes the tunnels and WebSockets of callers whom the new settings do not admit. Any other
    /// connection needs no such care, because each of its requests is authenticated.
    pub fn on_reload(&self) {
        self.reloads.send_replace(());
    }

    /// Stops accepting, gives requests and tunnels until `deadline` to finish, and ends the rest.
    pub async fn drain(&self, deadline: Duration) {
        self.stopping.cancel();
        self.tasks.close();
        if timeout(deadline, self.tasks.wait()).await.is_err() {
            let open = self.connections();
            tracing::warn!("limits.drain_timeout has passed; closing {open} connections");
            self.stopped.cancel();
            // Give the requests that were cut off time to write their records.
            let _ = timeout(GRACE_PERIOD, self.tasks.wait()).await;
        }
    }

    pub(super) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// Ends when the drain begins.
    pub(super) async fn stopping(&self) {
        self.stopping.child_token().cancelled().await;
    }

    /// Ends a moment after the drain begins. A client that has just been accepted gets that moment
    /// to send its request, so that a restart loses no request.
    pub(super) async fn grace_period_over(&self) {
        self.stopping().await;
        sleep(GRACE_PERIOD).await;
    }

    /// Ends when the settings in force no longer admit `caller`.
    pub(super) async fn revoked(&self, caller: Caller) {
        let mut reloads = self.reloads.subscribe();
        while caller.identify(&self.gate.config.load().settings).is_ok() {
            // The sender is a field of `self`, so this cannot fail.
            let _ = reloads.changed().await;
        }
    }

    /// Runs a task that the drain waits for. The task must end when its connection does.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Counts an open connection against `client`. Returns false if it has `limit` already.
    pub(super) fn assign(&self, client: &ClientId, limit: usize) -> bool {
        let mut counts = self.open_by_client.lock(client);
        let count = counts.entry(client.clone()).or_default();
        let has_room = *count < limit;
        *count += usize::from(has_room);
        has_room
    }

    pub(super) fn unassign(&self, client: ClientId) {
        if let Entry::Occupied(mut count) = self.open_by_client.lock(&client).entry(client) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub(super) fn on_connection_closed(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    async fn accept(self: Arc<Self>, mut source: Source) {
        let mut connections = JoinSet::new();
        let mut stopping = pin!(self.stopping.cancelled());
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(_) = connections.join_next() => continue,
                accepted = source.next() => accepted,
            };
            match accepted {
                Ok(incoming) => {
                    let id = self.accepted.fetch_add(1, Relaxed);
                    let already_open = self.open.fetch_add(1, Relaxed);
                    if let Some(connection) =
                        ClientConnection::new(&self, &incoming, id, already_open)
                    {
                        connections.spawn(dispatch::serve_connection(connection, incoming));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_of_failed_accept(&error);
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
        drop(source);
        let drained = async { while connections.join_next().await.is_some() {} };
        self.stopped.run_until_cancelled(drained).await;
        connections.shutdown().await;
    }
}

pub fn warn_of_failed_accept(error: &io::Error) {
    warn_throttled!("cannot accept connections for now: {error}{}", descriptor_hint(error));
}
