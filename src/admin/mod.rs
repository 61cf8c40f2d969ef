//! The admin listener: health checks, metrics and the status page.

mod access;
mod activity;
mod explain;
mod health;
mod history;
mod metrics;
mod process;
mod reply;
mod routes;
mod server;
mod status;
mod tally;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

pub use self::activity::Activity;
use self::history::History;
use crate::config::Settings;
use crate::fleet::Fleet;
use crate::gate::Gate;
use crate::store::Store;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Serves until it is dropped.
pub struct Admin {
    view: Arc<View>,
    _tasks: JoinSet<()>,
}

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

/// All that a request to the listener can see.
struct View {
    sources: Sources,
    history: History,
    started: Timestamp,
    /// `robots.cache_size` as it was at the start, since a reload does not apply it.
    cache_limit: u64,
    draining: AtomicBool,
    /// Held while every host is looked at, so that no number of callers takes more than a thread.
    surveying: Arc<Mutex<()>>,
}

impl Admin {
    pub fn serve(socket: std::net::TcpListener, sources: Sources) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let cache_limit = sources.gate.config.load().settings.robots.cache_size;
        let view = Arc::new(View {
            sources,
            history: History::default(),
            started: Timestamp::now(),
            cache_limit,
            draining: AtomicBool::new(false),
            surveying: Arc::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(server::accept(TcpListener::from_std(socket)?, view.clone()));
        let sampled = view.clone();
        tasks.spawn(async move { sampled.history.follow(&sampled.sources.activity).await });
        Ok(Self { view, _tasks: tasks })
    }

    pub fn reconfigure(&self, settings: &Settings) {
        self.view.sources.activity.reconfigure(&settings.audit);
    }

    /// From now on the gate is not ready. Everything else is still served.
    pub fn announce_drain(&self) {
        self.view.draining.store(true, Relaxed);
    }
}
