//! The listeners, and HTTP between a client and the gate. Plain, intercepted and transparent
//! traffic differ only in how a session comes about; from there they share one request path.

mod answer;
mod body;
mod census;
mod connection;
mod headers;
mod hello;
mod request;
mod resets;
mod serve;
mod session;
mod splice;
mod stream;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::census::Census;
use self::connection::Connection;
use crate::gate::{Gate, ListenerKind};
use crate::tls::Authority;

/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const LAST_CALL: Duration = Duration::from_secs(1);

pub struct Proxy {
    gate: Arc<Gate>,
    authority: Authority,
    census: Census,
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
            census: Census::default(),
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
        self.census.total()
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
            // Long enough for what is cut off to go on record.
            let _ = timeout(LAST_CALL, self.tasks.wait()).await;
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
                    if let Some(connection) = Connection::admit(&self, peer, kind) {
                        connections.spawn(connection.serve(tcp));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn_now_and_then!("cannot accept connections for now: {error}");
                    sleep(ACCEPT_PAUSE).await;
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
    async fn last_call(&self) {
        self.stopping.child_token().cancelled().await;
        sleep(LAST_CALL).await;
    }

    /// Runs an HTTP/2 stream as a task that the drain waits for. It ends with its connection.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }
}

/// Warns at most once in ten seconds per call site, since the network decides how often it is hit.
macro_rules! warn_now_and_then {
    ($($message:tt)*) => {{
        static LAST: parking_lot::Mutex<Option<tokio::time::Instant>> = parking_lot::Mutex::new(None);
        let mut last = LAST.lock();
        if last.is_none_or(|last| last.elapsed().as_secs() >= 10) {
            *last = Some(tokio::time::Instant::now());
            tracing::warn!($($message)*);
        }
    }};
}
use warn_now_and_then;
