//! Connections to sites: resolve a name, guard its addresses, dial exactly those, pool the result.

mod addresses;
mod aia;
mod aia_fetch;
mod body;
mod connection;
mod connectors;
mod dial;
mod error;
pub mod hop_by_hop;
mod http1_origins;
mod parent;
mod pool;
mod prepare;
mod request;
mod resolver;
mod retry;
mod route;
mod send;
mod sender;
mod tasks;
mod tcp;
mod tls_stream;
mod upload;

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;

use self::aia::AiaFetches;
pub use self::body::ResponseBody;
pub use self::connection::{CallerId, ConnectOptions};
use self::connectors::Connectors;
pub use self::error::{ErrorKind, UpstreamError};
pub use self::parent::check_not_from_parent;
use self::pool::Pool;
pub use self::pool::PooledConnection;
pub use self::prepare::via;
pub use self::request::SiteRequest;
use self::resolver::Resolver;
pub use self::retry::RetryCause;
pub use self::route::{DestinationDenied, Route};
pub use self::send::SendError;
pub use self::upload::Upload;
use crate::config::{self, Settings};
use crate::policy::site::{Sites, Treatment};
use crate::target::{Origin, Scheme};
use crate::tls::{self, Intermediates, TrustedRoots};

/// Reaches sites under one version of the settings. All versions share the pool and the resolver,
/// which live as long as the process.
pub struct Upstream {
    pool: Arc<Pool>,
    resolver: Arc<Resolver>,
    own_listeners: Arc<[SocketAddr]>,
    settings: config::Upstream,
    sites: Sites,
    connectors: Arc<Connectors>,
    intermediates: Arc<Intermediates>,
    aia: Arc<AiaFetches>,
    /// Goes up with each reload that changes what is dialled or trusted. A connection is reused
    /// only within the generation that made it.
    generation: u64,
}

impl Upstream {
    /// `own_listeners` are the gate's addresses, which are never a destination.
    pub fn new(settings: &Settings, own_listeners: &[SocketAddr]) -> Result<Self, tls::Error> {
        let roots = TrustedRoots::load(settings.upstream.ca_file.as_deref())?;
        let intermediates = Arc::default();
        Ok(Self {
            pool: Arc::new(Pool::new(settings.limits.idle_upstream)),
            resolver: Arc::new(Resolver::new()),
            own_listeners: own_listeners.into(),
            settings: settings.upstream.clone(),
            sites: settings.sites.clone(),
            connectors: Arc::new(Connectors::new(roots, &intermediates)?),
            intermediates,
            aia: Arc::new(AiaFetches::new()),
            generation: 0,
        })
    }

    /// The version for new settings. Nothing changes until [`Upstream::activate`].
    pub fn reconfigured(&self, settings: &Settings) -> Result<Self, tls::Error> {
        let (old, new) = (&self.settings, &settings.upstream);
        let roots = TrustedRoots::load(new.ca_file.as_deref())?;
        let same_trust = self.connectors.trust(&roots) && self.sites.verifies_like(&settings.sites);
        let same_routes = (&old.allow, old.allow_loopback, &old.hosts, &old.parent)
            == (&new.allow, new.allow_loopback, &new.hosts, &new.parent);
        Ok(Self {
            pool: self.pool.clone(),
            resolver: self.resolver.clone(),
            own_listeners: self.own_listeners.clone(),
            settings: new.clone(),
            sites: settings.sites.clone(),
            connectors: match same_trust {
                true => self.connectors.clone(),
                false => Arc::new(Connectors::new(roots, &self.intermediates)?),
            },
            intermediates: self.intermediates.clone(),
            aia: self.aia.clone(),
            generation: self.generation + u64::from(!(same_trust && same_routes)),
        })
    }

    /// Closes the idle connections that `settings` would not have made, and picks up changes to
    /// the system's resolver files.
    pub fn activate(&self, settings: &Settings) {
        let is_blocked = |origin: &Origin| {
            settings.site(&origin.host).is_some_and(|site| site.treatment == Treatment::Block)
        };
        self.pool.set_generation(self.generation, is_blocked);
        self.aia.forget();
        self.resolver.refresh();
    }

    /// Since when the same certificates have been accepted.
    pub fn trusts_since(&self) -> Timestamp {
        self.connectors.created
    }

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

    /// Closes connections that have been idle for long.
    pub fn sweep(&self) {
        self.pool.sweep();
    }
}
