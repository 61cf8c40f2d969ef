//! What all client connections share, and how they are brought to an end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::counter::ConnectionCounter;
use crate::gate::Gate;
use crate::tls::Authority;

const GRACE_PERIOD: Duration = Duration::from_secs(1);

pub struct Proxy {
    pub(super) gate: Arc<Gate>,
    pub(super) authority: Authority,
    pub(super) counter: ConnectionCounter,
    pub(super) next_connection_id: AtomicU64,
    pub(super) tasks: TaskTracker,
    /// No new connections or requests; those under way may finish.
    pub(super) stopping: CancellationToken,
    /// The drain's deadline has passed.
    pub(super) stopped: CancellationToken,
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

    /// Ends a moment after the stop begins. A client that has just been accepted gets that moment to
    /// send its request, so that a restart loses none.
    pub(super) async fn grace_period_over(&self) {
        self.stopping.child_token().cancelled().await;
        sleep(GRACE_PERIOD).await;
    }

    /// Runs an HTTP/2 stream as a task that the drain waits for. It ends with its connection.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }
}
