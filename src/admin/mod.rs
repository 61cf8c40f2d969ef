//! What a running gate tells its operator, and the admin listener that serves it: health checks,
//! metrics and the status page.

mod access;
mod activity;
mod explain;
mod gate_status;
mod health;
mod history;
mod metrics;
mod reply;
mod routes;
mod server;
mod state;
mod status;
mod tally;

use std::io;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use self::activity::Activity;
pub use self::explain::{ExplainParams, MAX_URLS, preview_all};
pub use self::gate_status::GateStatus;
use self::state::AdminState;
pub use self::state::Sources;

/// Serves until it is dropped.
pub struct Admin {
    _tasks: JoinSet<()>,
}

impl Admin {
    pub fn serve(
        socket: std::net::TcpListener,
        sources: Arc<Sources>,
        activity: Arc<Activity>,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let state = Arc::new(AdminState::new(sources, activity));
        let mut tasks = JoinSet::new();
        tasks.spawn(server::accept(TcpListener::from_std(socket)?, state.clone()));
        tasks.spawn(async move { state.history.sample(&state.activity).await });
        Ok(Self { _tasks: tasks })
    }
}
