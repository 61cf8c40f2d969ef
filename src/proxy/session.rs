//! A run of HTTP requests on one connection, and what its requests may be for.

use std::sync::Arc;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use crate::gate::Exchange;
use crate::policy::client::Credentials;
use crate::target::{Host, Origin};

pub struct Session {
    pub connection: Arc<Connection>,
    pub scope: Scope,
    /// From the CONNECT that led here.
    pub credentials: Option<Credentials>,
    pub state: Mutex<State>,
}

pub enum Scope {
    /// Requests name their site by an absolute URL.
    Proxy,
    /// Inside a CONNECT, or TLS that was redirected: one site only.
    Origin(Origin),
    /// Plain HTTP that was redirected from this port; Host names the site.
    Port(u16),
}

pub struct State {
    open_requests: usize,
    /// When the last request ended, or the session began.
    idle_since: Instant,
    /// No request has come yet.
    pub fresh: bool,
    /// The client may still be sending something that nobody will read.
    pub unread_input: bool,
    /// The client takes the end of the connection for the end of a body.
    pub http10: bool,
    pub handover: Option<Box<Handover>>,
}

/// What becomes of a connection that leaves HTTP.
pub enum Handover {
    Intercept { host: Host, port: u16, credentials: Option<Credentials> },
    Tunnel { host: Host, site: TcpStream, exchange: Box<Exchange> },
    Upgrade(Upgrade),
}

/// A WebSocket that the site has accepted.
pub struct Upgrade {
    pub site: OnUpgrade,
    pub exchange: Box<Exchange>,
}

/// Keeps a session from counting as idle.
pub struct Busy(Arc<Session>);

impl Session {
    pub fn new(
        connection: &Arc<Connection>,
        scope: Scope,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let state = State {
            open_requests: 0,
            idle_since: Instant::now(),
            fresh: true,
            unread_input: false,
            http10: false,
            handover: None,
        };
        Arc::new(Self { connection: connection.clone(), scope, credentials, state: state.into() })
    }

    pub fn begin_request(self: &Arc<Self>) -> Busy {
        let mut state = self.state.lock();
        state.open_requests += 1;
        state.fresh = false;
        Busy(self.clone())
    }

    /// Ends once the session has gone without a request for `span`, counted from now at the
    /// earliest. A head that is still dripping in is no request.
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

impl Busy {
    pub fn session(&self) -> &Arc<Session> {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.open_requests -= 1;
        state.idle_since = Instant::now();
    }
}
