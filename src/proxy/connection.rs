//! One client connection: who is at its other end, and the limits that it counts towards.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::state::Proxy;
use super::warn::warn_throttled;
use crate::config::Limits;
use crate::gate::{Caller, ListenerKind, Refusal, RequestContext};
use crate::policy::client::{ClientId, Credentials};

/// Connections past `limits.connections` that are still accepted, to be told so.
const MAX_OVER_LIMIT: usize = 256;

pub struct ClientConnection {
    pub proxy: Arc<Proxy>,
    /// As they were when it was accepted.
    pub limits: Limits,
    /// Without credentials, which come with each request.
    pub caller: Caller,
    /// It was accepted only to be refused.
    over_limit: bool,
    owner: OnceLock<ClientId>,
}

impl ClientConnection {
    /// None if it is so far over the limit that it is only closed.
    pub fn new(proxy: &Arc<Proxy>, peer: SocketAddr, listener: ListenerKind) -> Option<Arc<Self>> {
        let mut limits = proxy.gate.config.load().settings.limits.clone();
        let excess = proxy.counter.open().checked_sub(limits.connections);
        if excess.is_some() {
            warn_throttled!("refusing connections: limits.connections is reached");
            limits.idle_timeout = limits.idle_timeout.min(limits.handshake_timeout);
        }
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let caller = Caller {
            address: peer.ip(),
            peer: peer.to_string().into(),
            connection: proxy.next_connection_id.fetch_add(1, Relaxed),
            listener,
            credentials: None,
        };
        let (over_limit, owner) = (excess.is_some(), OnceLock::new());
        let connection = Self { proxy: proxy.clone(), limits, caller, over_limit, owner };
        (excess < Some(MAX_OVER_LIMIT)).then(|| Arc::new(connection))
    }

    pub fn caller_with(&self, credentials: Option<Credentials>) -> Caller {
        Caller { credentials, ..self.caller.clone() }
    }

    /// Checks that a request comes from a known client, and counts the connection against that.
    pub fn authenticate(&self, request: &RequestContext) -> Result<(), Refusal> {
        let client = request.client()?;
        if self.over_limit {
            return Err(Refusal::TooManyConnections("limits.connections"));
        }
        if self.owner.get().is_some() {
            return Ok(());
        }
        let owner = client.id(self.caller.address);
        let counter = &self.proxy.counter;
        if !counter.assign(&owner, self.limits.connections_per_client) {
            return Err(Refusal::TooManyConnections("limits.connections_per_client"));
        }
        if let Err(twice) = self.owner.set(owner) {
            counter.unassign(twice);
        }
        Ok(())
    }

    /// Records input that never became a request.
    pub fn reject(&self, credentials: Option<Credentials>, why: String) {
        self.proxy.gate.reject(self.caller_with(credentials), None, Refusal::BadRequest(why));
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        self.proxy.counter.close();
        if let Some(owner) = self.owner.take() {
            self.proxy.counter.unassign(owner);
        }
    }
}
