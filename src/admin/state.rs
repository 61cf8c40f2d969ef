//! What every request to the admin listener shares.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use jiff::Timestamp;
use tokio::sync::Mutex;

use super::activity::Activity;
use super::history::RateHistory;
use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::store::Store;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The parts of a running gate that the listener reports on.
pub struct Sources {
    pub gate: Arc<Gate>,
    pub fleet: Option<Arc<Fleet>>,
    pub store: Store,
    /// Must be observing the gate's audit log.
    pub activity: Arc<Activity>,
    /// Counts the proxy's client connections.
    pub connections: Box<dyn Fn() -> usize + Send + Sync>,
}

pub struct AdminState {
    pub sources: Sources,
    pub history: RateHistory,
    pub started: Timestamp,
    /// `robots.cache_size` as it was at the start, since a reload does not apply it.
    pub cache_limit: u64,
    pub draining: AtomicBool,
    /// Held during a scan of all hosts, so that any number of callers takes one thread at most.
    pub scan_lock: Arc<Mutex<()>>,
}

impl AdminState {
    pub fn new(sources: Sources) -> Self {
        let cache_limit = sources.gate.config.load().settings.robots.cache_size;
        Self {
            sources,
            history: RateHistory::default(),
            started: Timestamp::now(),
            cache_limit,
            draining: AtomicBool::new(false),
            scan_lock: Arc::default(),
        }
    }
}
