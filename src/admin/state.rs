//! What every request to the admin listener shares.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use jiff::Timestamp;
use tokio::sync::{Mutex, Semaphore};

use super::activity::Activity;
use super::history::RateHistory;
use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::store::Store;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_LARGE_BODIES: usize = 2;

/// The parts of a running gate that the listener and the control socket report on.
pub struct Sources {
    pub gate: Arc<Gate>,
    pub fleet: Option<Arc<Fleet>>,
    pub store: Store,
    /// Counts the proxy's client connections.
    pub connections: Box<dyn Fn() -> usize + Send + Sync>,
    pub started: Timestamp,
    pub draining: AtomicBool,
    /// Why the overrides on disk cannot be read or written, while that is so.
    pub overrides_error: Arc<parking_lot::Mutex<Option<String>>>,
}

pub struct AdminState {
    pub sources: Arc<Sources>,
    /// Must be observing the gate's audit log.
    pub activity: Arc<Activity>,
    pub history: RateHistory,
    /// `robots.cache_size` as it was at the start, since a reload does not apply it.
    pub cache_limit: u64,
    /// Each large body is read and answered under one of these.
    pub large_bodies: Semaphore,
    /// Held during a scan of all hosts, so that any number of callers takes one thread at most.
    pub scan_lock: Arc<Mutex<()>>,
}

impl AdminState {
    pub fn new(sources: Arc<Sources>, activity: Arc<Activity>) -> Self {
        let cache_limit = sources.gate.config.load().settings.robots.cache_size;
        Self {
            sources,
            history: RateHistory::default(),
            activity,
            cache_limit,
            large_bodies: Semaphore::new(MAX_LARGE_BODIES),
            scan_lock: Arc::default(),
        }
    }
}
