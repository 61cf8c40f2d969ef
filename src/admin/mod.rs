//! What a running gate tells its operator, and the admin listener that serves it.
//!
//! There are two sources of figures. [`Sources`] gives the gate's present state, from which
//! `health.rs` and `gate_status.rs` are made; the control socket uses those too. [`Activity`]
//! counts the audit log's records as they are written, by client in `clients.rs`. `server.rs` accepts
//! connections, checks `access.rs`, and answers with the status page, `metrics.rs` or `explain.rs`.

mod access;
mod activity;
mod clients;
mod explain;
mod gate_status;
mod health;
mod metrics;
mod quotas;
mod recent;
mod reply;
mod server;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use self::activity::Activity;
pub use self::explain::{ExplainParams, MAX_URLS, preview_all};
pub use self::gate_status::{GateStatus, PageCacheStatus};
pub use self::quotas::{QuotaLeft, QuotaUnit};
use self::server::Server;
use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::store::Store;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The parts of a running gate that the listener and the control socket report on.
pub struct Sources {
    pub gate: Arc<Gate>,
    pub fleet: Option<Arc<Fleet>>,
    pub store: Store,
    /// Counts the proxy's client connections.
    pub connections: Box<dyn Fn() -> usize + Send + Sync>,
    pub started: Timestamp,
    pub draining: AtomicBool,
    /// Set while the overrides on disk cannot be read or written.
    pub overrides_error: parking_lot::Mutex<Option<String>>,
}

/// The admin listener, which serves until it is dropped.
pub struct Admin {
    _tasks: JoinSet<()>,
}

impl Sources {
    /// An offline gate has no use for its fleet, so it does not report on it.
    pub fn fleet_in_use(&self) -> Option<&Arc<Fleet>> {
        self.fleet.as_ref().filter(|fleet| !fleet.is_offline())
    }
}

impl Admin {
    /// `activity` must be observing the gate's audit log.
    pub fn serve(
        socket: std::net::TcpListener,
        sources: Arc<Sources>,
        activity: Arc<Activity>,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let mut tasks = JoinSet::new();
        tasks.spawn(Server::new(sources, activity.clone()).accept(TcpListener::from_std(socket)?));
        tasks.spawn(async move { activity.sample_rates().await });
        Ok(Self { _tasks: tasks })
    }
}
