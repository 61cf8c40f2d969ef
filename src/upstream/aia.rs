//! Completing a site's chain from the URLs in its certificates: Authority Information Access (RFC
//! 5280, section 4.2.2.1).

use std::sync::Arc;

use rustls::pki_types::UnixTime;
use tokio::time::{Instant, timeout_at};

use super::aia_attempts::{AiaFetch, AiaRequest};
use super::connection::{ConnectOptions, Connection};
use super::dial::DialError;
use super::error::{ErrorKind, UpstreamError};
use super::route::Route;
use super::state::Upstream;
use crate::target::Origin;
use crate::tls::{self, IncompleteChain};

const MAX_FETCHES_PER_HANDSHAKE: usize = 5;

impl Upstream {
    /// Shows `observer` the end of every fetch of a certificate, under these settings and all later
    /// ones. Only the first observer counts.
    pub fn observe_aia(&self, observer: impl Fn(&AiaFetch) + Send + Sync + 'static) {
        self.aia.observe(Box::new(observer));
    }

    /// A handshake cannot wait for a fetch, so one that lacks an intermediate fails, and is
    /// repeated once that is at hand.
    pub(super) async fn establish_with_aia(
        self: &Arc<Self>,
        origin: &Origin,
        route: &Route,
        options: &ConnectOptions,
    ) -> Result<Box<Connection>, UpstreamError> {
        let (chain, site_is_public) = match self.establish(origin, route, options).await {
            Err(DialError::IncompleteChain { chain, site_is_public, .. }) => {
                (chain, site_is_public)
            }
            established => return Ok(established?),
        };
        self.complete_chain(origin, chain, site_is_public).await?;
        Ok(self.establish(origin, route, options).await?)
    }

    async fn complete_chain(
        self: &Arc<Self>,
        site: &Origin,
        mut chain: Box<IncompleteChain>,
        site_is_public: bool,
    ) -> Result<(), UpstreamError> {
        let deadline = Instant::now() + self.settings.connect_timeout;
        let (mut tried, mut failure) = (Vec::new(), None);
        while tried.len() < MAX_FETCHES_PER_HANDSHAKE
            && Instant::now() < deadline
            && let Some(url) = chain.urls.iter().find(|url| !tried.contains(*url)).cloned()
        {
            let request = AiaRequest { url: url.clone(), site: site.clone(), site_is_public };
            let attempt = self.aia.join_or_spawn(request, |it| self.clone().fetch_issuer(it))?;
            let cause = match timeout_at(deadline, attempt.ended()).await {
                Ok(Ok(())) => None,
                Ok(Err(error)) if error.kind == ErrorKind::Exhausted => return Err(error),
                Ok(Err(error)) => Some(error.cause),
                Err(_) => Some("upstream.connect_timeout has passed".into()),
            };
            if self.connectors.verifier.completes(&mut chain, UnixTime::now()) {
                return Ok(());
            }
            failure = failure
                .or(cause.map(|cause| format!("cannot fetch an issuer from {url} ({cause}), so ")));
            tried.push(url);
        }
        let (failure, cause) = (failure.unwrap_or_default(), tls::explain(&chain.cause));
        let cause = format!("TLS handshake with {}: {failure}{cause}", site.host);
        Err(UpstreamError::new(ErrorKind::Certificate, cause))
    }
}
