//! One client connection: who is at its other end, and the limits that it counts towards.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::incoming::Incoming;
use super::server::Proxy;
use crate::config::Limits;
use crate::gate::{self, Caller, Refusal, RequestContext};
use crate::policy::client::{ClientId, Credentials};

/// How many connections beyond `limits.connections` are served a refusal. Further ones are closed.
const MAX_OVER_LIMIT: usize = 256;

pub struct ClientConnection {
    proxy: Arc<Proxy>,
    limits: Limits,
    caller: Caller,
    /// The address that the client dialled, if it took the gate for a site.
    dialled: Option<SocketAddr>,
    /// The connection was accepted only so that its request can be refused.
    is_over_limit: bool,
    /// The client that the connection counts against, known from its first request.
    owner: OnceLock<ClientId>,
}

impl ClientConnection {
    /// Returns `None` if the gate is so far over its limit that the connection is simply closed.
    pub fn new(
        proxy: &Arc<Proxy>,
        incoming: &Incoming,
        id: u64,
        already_open: usize,
    ) -> Option<Arc<Self>> {
        let mut limits = proxy.gate().config.load().settings.limits.clone();
        let excess = already_open.checked_sub(limits.connections);
        let is_over_limit = excess.is_some();
        if is_over_limit {
            warn_throttled!(
                "the gate has reached limits.connections, and refuses new connections; raise that \
                 limit, or have the crawlers open fewer"
            );
            limits.idle_timeout = limits.idle_timeout.min(limits.handshake_timeout);
        }
        // Built even if it is closed at once, because dropping it takes it off the proxy's count.
        let connection = Self {
            proxy: proxy.clone(),
            limits,
            caller: incoming.caller(id),
            dialled: incoming.dialled(),
            is_over_limit,
            owner: OnceLock::new(),
        };
        (excess < Some(MAX_OVER_LIMIT)).then(|| Arc::new(connection))
    }

    pub fn proxy(&self) -> &Arc<Proxy> {
        &self.proxy
    }

    /// The limits that were in force when the connection was accepted.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The caller without credentials, which come with each request.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn caller_with(&self, credentials: Option<Credentials>) -> Caller {
        Caller { credentials, ..self.caller.clone() }
    }

    /// Checks that a request comes from a known client, and counts the connection against the
    /// client.
    pub fn authenticate(&self, request: &RequestContext) -> Result<(), Refusal> {
        let client = request.client()?;
        if self.is_over_limit {
            return Err(Refusal::limit_reached("limits.connections").closing_connection());
        }
        if self.owner.get().is_some() {
            return Ok(());
        }
        let owner = client.id(self.caller.address);
        if !self.proxy.assign(&owner, self.limits.connections_per_client) {
            return Err(
                Refusal::limit_reached("limits.connections_per_client").closing_connection()
            );
        }
        if let Err(twice) = self.owner.set(owner) {
            self.proxy.unassign(twice);
        }
        Ok(())
    }

    /// Tells the operator of a direct connection that was not a request for a site, since its
    /// record has no host to go by.
    pub fn warn_if_direct(&self) {
        if let Some(dialled) = self.dialled {
            warn_throttled!(
                "refused a direct connection to {dialled}, which carried no request for a site. \
                 If that address is the crawler's own service, name it with `run --passthrough` or \
                 with passthrough in a [[site]]. If it is a proxy, give it to the gate as \
                 http_proxy or upstream.parent"
            );
        }
    }

    /// Records input that never became a request.
    pub async fn reject(&self, credentials: Option<Credentials>, why: String) {
        self.warn_if_direct();
        let caller = self.caller_with(credentials);
        gate::reject(self.proxy.gate(), caller, None, None, Refusal::bad_request(why));
        self.proxy.gate().audit.flushed().await;
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        self.proxy.on_connection_closed();
        if let Some(owner) = self.owner.take() {
            self.proxy.unassign(owner);
        }
    }
}
