//! A sequence of HTTP requests on one connection, and what its requests may be for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::connection::ClientConnection;
use crate::gate::{Exchange, Interim};
use crate::policy::client::Credentials;
use crate::target::{Host, Origin};

pub struct Session {
    pub connection: Arc<ClientConnection>,
    pub scope: Scope,
    /// From the CONNECT that led here.
    pub credentials: Option<Credentials>,
    pub state: Mutex<SessionState>,
    /// The request that is being served is owed a `100 Continue`.
    owes_continue: AtomicBool,
}

pub enum Scope {
    /// Requests name their site by an absolute URL.
    Proxy,
    /// Inside a CONNECT, or TLS that was redirected: one site only.
    Origin(Origin),
    /// Plain HTTP that was redirected from this port; Host names the site.
    Port(u16),
}

pub struct SessionState {
    open_requests: usize,
    /// When the last request ended, or the session began.
    idle_since: Instant,
    /// How many requests have come.
    pub requests: u64,
    /// The client may still be sending something that nobody will read.
    pub unread_input: bool,
    /// The client takes the end of the connection for the end of a body.
    pub http10: bool,
    pub handover: Option<Box<Handover>>,
}

/// What becomes of a connection that leaves HTTP.
pub enum Handover {
    Intercept { origin: Origin, credentials: Option<Credentials> },
    Tunnel { host: Host, site: TcpStream, exchange: Box<Exchange> },
    WebSocket { site: OnUpgrade, exchange: Box<Exchange> },
}

/// Keeps a session from counting as idle.
pub struct OpenRequest(Arc<Session>);

impl Session {
    pub fn new(
        connection: &Arc<ClientConnection>,
        scope: Scope,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let state = SessionState {
            open_requests: 0,
            idle_since: Instant::now(),
            requests: 0,
            unread_input: false,
            http10: false,
            handover: None,
        };
        Arc::new(Self {
            connection: connection.clone(),
            scope,
            credentials,
            state: state.into(),
            owes_continue: false.into(),
        })
    }

    pub fn begin_request(self: &Arc<Self>) -> OpenRequest {
        let mut state = self.state.lock();
        state.open_requests += 1;
        state.requests += 1;
        OpenRequest(self.clone())
    }

    /// Whether a `100 Continue` is owed. From here on it is not.
    pub fn take_continue(&self) -> bool {
        self.owes_continue.load(Relaxed) && self.owes_continue.swap(false, Relaxed)
    }

    /// Takes effect once the current response has been written.
    pub fn hand_over(&self, handover: Handover) {
        self.state.lock().handover = Some(Box::new(handover));
    }

    /// Ends once the session has gone without a request for `span`, counted from now at the
    /// earliest. A head that is still arriving is no request.
    pub async fn idle_for(&self, span: Duration) {
        let mut remaining = span;
        while !remaining.is_zero() {
            sleep(remaining).await;
            let state = self.state.lock();
            remaining = match state.open_requests {
                0 => span.saturating_sub(state.idle_since.elapsed()),
                _ => span,
            };
        }
    }
}

impl Interim for Session {
    fn send_continue(&self) {
        self.owes_continue.store(true, Relaxed);
    }
}

impl OpenRequest {
    pub fn session(&self) -> &Arc<Session> {
        &self.0
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.open_requests -= 1;
        state.idle_since = Instant::now();
    }
}
