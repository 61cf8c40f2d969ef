//! The listeners, and HTTP between a client and the gate. Plain, intercepted and transparent
//! traffic differ only in how a session starts; from there they share one request path.

mod body;
mod connection;
mod counter;
mod dispatch;
mod handshake;
mod hello;
mod local;
mod parse;
mod rejected_streams;
mod request;
mod serve;
mod session;
mod stream;
mod tunnel;
mod warn;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::ClientConnection;
use self::counter::ConnectionCounter;
use self::warn::warn_throttled;
use crate::gate::{Gate, ListenerKind};
use crate::tls::Authority;

/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const GRACE_PERIOD: Duration = Duration::from_secs(1);

pub struct Proxy {
    gate: Arc<Gate>,
    authority: Authority,
    counter: ConnectionCounter,
    next_connection_id: AtomicU64,
    tasks: TaskTracker,
    /// No new connections or requests; those under way may finish.
    stopping: CancellationToken,
    /// The drain's deadline has passed.
    stopped: CancellationToken,
}

impl Proxy {
    pub fn new(gate: Arc<Gate>, authority: Authority) -> Arc<Self> {
        Arc::new(Self {
            gate,
            authority,
            counter: ConnectionCounter::default(),
            next_connection_id: AtomicU64::new(0),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        })
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Client connections that are open now.
    pub fn connections(&self) -> usize {
        self.counter.total()
    }

    /// Client connections that have been accepted since the start.
    pub fn accepted(&self) -> u64 {
        self.next_connection_id.load(Ordering::Relaxed)
    }

    /// Serves `socket` until the drain.
    pub fn listen(
        self: &Arc<Self>,
        socket: std::net::TcpListener,
        kind: ListenerKind,
    ) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        self.tasks.spawn(self.clone().accept(TcpListener::from_std(socket)?, kind));
        Ok(())
    }

    /// Stops accepting, gives requests and tunnels until `deadline` to finish, and ends the rest.
    pub async fn drain(&self, deadline: Duration) {
        self.stopping.cancel();
        self.tasks.close();
        if timeout(deadline, self.tasks.wait()).await.is_err() {
            let open = self.connections();
            tracing::warn!("limits.drain_timeout has passed; closing {open} connections");
            self.stopped.cancel();
            // Long enough for what is cut off to be recorded.
            let _ = timeout(GRACE_PERIOD, self.tasks.wait()).await;
        }
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, kind: ListenerKind) {
        let mut connections = JoinSet::new();
        let mut stopping = pin!(self.stopping.cancelled());
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut stopping => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((tcp, peer)) => {
                    if let Some(connection) = ClientConnection::new(&self, peer, kind) {
                        connections.spawn(dispatch::serve_connection(connection, tcp));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_throttled!("cannot accept connections for now: {error}");
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
        drop(listener);
        let drained = async { while connections.join_next().await.is_some() {} };
        self.stopped.run_until_cancelled(drained).await;
        connections.shutdown().await;
    }

    /// Ends a moment after the stop begins. A client that has just been accepted gets that moment to
    /// send its request, so that a restart loses none.
    async fn grace_period_over(&self) {
        self.stopping.child_token().cancelled().await;
        sleep(GRACE_PERIOD).await;
    }

    /// Runs an HTTP/2 stream as a task that the drain waits for. It ends with its connection.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }
}
