//! The way to sites: resolve a name, guard its addresses, dial those very ones, pool the result.

mod dial;
mod error;
mod link;
mod parent;
mod pool;
mod route;
mod tasks;
mod upload;

use std::net::SocketAddr;
use std::sync::Arc;

use hickory_resolver::TokioResolver;
use http::header::VIA;
use http::{HeaderMap, HeaderValue, Version};
use tokio_rustls::TlsConnector;

pub use self::error::{ErrorKind, UpstreamError};
pub use self::link::{Link, SendError};
use self::pool::Pool;
pub use self::route::{Denied, Route};
pub use self::upload::Upload;
use crate::config::{self, Settings};
use crate::target::Origin;
use crate::tls;

/// Reaches sites under one set of settings. A reload makes a new one, so no connection outlives
/// the guard and the trust roots that admitted it.
pub struct Upstream {
    settings: config::Upstream,
    own_listeners: Vec<SocketAddr>,
    /// Or why the system's resolver settings cannot be used; literals need none.
    resolver: Result<TokioResolver, String>,
    tls: TlsConnector,
    tls_http1: TlsConnector,
    pool: Arc<Pool>,
}

/// What a request needs of its connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    /// An upgrade exists only in HTTP/1.1.
    pub http1: bool,
    /// A pooled connection has just let the request down.
    pub fresh: bool,
}

impl Need {
    pub fn and(self, other: Self) -> Self {
        Self { http1: self.http1 || other.http1, fresh: self.fresh || other.fresh }
    }
}

impl Upstream {
    /// `own_listeners` are the gate's addresses, which are never a destination.
    pub fn new(settings: &Settings, own_listeners: &[SocketAddr]) -> Result<Self, tls::Error> {
        let tls = tls::client_config(tls::trusted_roots(settings.upstream.ca_file.as_deref())?)?;
        let offering = |protocols: &[&[u8]]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(tls))
        };
        Ok(Self {
            settings: settings.upstream.clone(),
            own_listeners: own_listeners.to_vec(),
            resolver: route::system_resolver(),
            tls: offering(&[b"h2", b"http/1.1"]),
            tls_http1: offering(&[b"http/1.1"]),
            pool: Arc::new(Pool::new(settings.limits.idle_upstream)),
        })
    }

    /// Gives a connection on which a request can leave at once.
    pub async fn connect(
        &self,
        origin: &Origin,
        route: &Route,
        need: Need,
    ) -> Result<Link, UpstreamError> {
        if !need.fresh
            && let Some(connection) = self.pool.take(origin, need.http1)
        {
            return Ok(Link::new(connection, self, true));
        }
        // Boxed, or every request's future would be as large as a TLS handshake.
        let connection = Box::pin(self.establish(origin, route, need)).await?;
        Ok(Link::new(connection, self, false))
    }

    /// Names the gate in a message that it received in `version`, if `upstream.via` asks for that.
    pub fn add_via(&self, headers: &mut HeaderMap, version: Version) {
        if self.settings.via {
            let via = match version {
                Version::HTTP_10 => "1.0 crawlgate",
                Version::HTTP_2 => "2 crawlgate",
                _ => "1.1 crawlgate",
            };
            headers.append(VIA, HeaderValue::from_static(via));
        }
    }

    /// Closes connections that have been idle for long.
    pub fn sweep(&self) {
        self.pool.sweep();
    }
}
