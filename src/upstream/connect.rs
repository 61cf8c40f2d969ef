//! A connection for a request: from the pool, or else a new one.

use std::sync::Arc;

use super::connection::ConnectOptions;
use super::error::UpstreamError;
use super::pool::PooledConnection;
use super::route::Route;
use super::state::Upstream;
use crate::target::{Origin, Scheme};

impl Upstream {
    /// Gives a connection on which a request can leave at once.
    pub async fn connect(
        self: &Arc<Self>,
        origin: &Origin,
        route: &Route,
        options: &ConnectOptions,
    ) -> Result<PooledConnection, UpstreamError> {
        let mut options = options.clone();
        options.http1_only |=
            origin.scheme == Scheme::Https && self.pool.http1_origins.contains(origin);
        let pooled = self.pool.take(origin, route.scope, self.generation, &options).await;
        let (connection, reused) = match pooled {
            Some(connection) => (connection, true),
            None => {
                // Boxed, or every request's future would be as large as a TLS handshake.
                let established = Box::pin(self.establish_with_aia(origin, route, &options)).await;
                (established.inspect_err(|_| self.pool.http1_origins.remove(origin))?, false)
            }
        };
        Ok(PooledConnection::new(connection, &self.pool, reused, options, &self.settings))
    }
}
