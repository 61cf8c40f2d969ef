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
mod state;
mod status;
mod tally;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use self::activity::Activity;
use self::state::AdminState;
pub use self::state::Sources;

/// Serves until it is dropped.
pub struct Admin {
    state: Arc<AdminState>,
    _tasks: JoinSet<()>,
}

impl Admin {
    pub fn serve(socket: std::net::TcpListener, sources: Sources) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let state = Arc::new(AdminState::new(sources));
        let mut tasks = JoinSet::new();
        tasks.spawn(server::accept(TcpListener::from_std(socket)?, state.clone()));
        let sampled = state.clone();
        tasks.spawn(async move { sampled.history.sample(&sampled.sources.activity).await });
        Ok(Self { state, _tasks: tasks })
    }

    /// From now on the gate is not ready. Everything else is still served.
    pub fn announce_drain(&self) {
        self.state.draining.store(true, Relaxed);
    }
}
