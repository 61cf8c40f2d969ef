//! One fetch of an issuer's certificate. Its URL comes from a certificate that is not verified, so
//! anyone who can answer for a site can choose it.

use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, USER_AGENT};
use http::{Request, Response, StatusCode};
use tokio::time::timeout;

use super::aia_attempts::{AiaFetch, AiaRequest};
use super::body::ResponseBody;
use super::connection::ConnectOptions;
use super::error::{ErrorKind, UpstreamError};
use super::pool::PooledConnection;
use super::prepare::Identification;
use super::request::{OWN_USER_AGENT, SiteRequest};
use super::route::{Hop, Route};
use super::send::SendError;
use super::state::Upstream;
use super::upload::Upload;
use crate::digest::Sha256;
use crate::policy::address::may_be_public;
use crate::target::{Host, Target};

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SIZE: usize = 64 * 1024;

impl Upstream {
    /// Adds what it finds to the intermediates.
    pub(super) async fn fetch_issuer(self: Arc<Self>, request: AiaRequest) -> AiaFetch {
        let mut status = None;
        let fetch = async {
            let response = self.get_issuer(&request).await?;
            match *status.insert(response.status()) {
                StatusCode::OK => self.keep_issuer(&request.url, response.into_body()).await,
                status if status.is_redirection() => Err(unusable(
                    "it redirects, and the gate follows no redirect for a certificate",
                )),
                status => Err(unusable(format!("the server answered {}", status.as_u16()))),
            }
        };
        let result = timeout(FETCH_TIMEOUT, fetch).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(FETCH_TIMEOUT);
            Err(unusable(format!("no complete answer in {limit}")))
        });
        AiaFetch { url: request.url, site: request.site, status, result }
    }

    async fn get_issuer(
        &self,
        AiaRequest { url, site_is_public, .. }: &AiaRequest,
    ) -> Result<Response<ResponseBody>, UpstreamError> {
        let origin = &url.origin;
        if self.is_blocked(&origin.host) {
            return Err(unusable(format!("the operator has blocked {}", origin.host)));
        }
        let mut route =
            self.route(origin, false).await.map_err(|denied| match denied.setting() {
                Some(setting) => unusable(format!("{denied}; see {setting}")),
                None => unusable(denied.to_string()),
            })?;
        if *site_is_public {
            route = public_part(route, &origin.host).ok_or_else(|| {
                unusable("it is not at a public address, and the site may be at one")
            })?;
        }

        let request = Request::builder().header(USER_AGENT, OWN_USER_AGENT).header(ACCEPT, "*/*");
        let request = request.body(Upload::default()).map_err(|it| unusable(it.to_string()))?;
        let (head, body) = request.into_parts();
        let options = ConnectOptions { http1_only: true, ..ConnectOptions::default() };
        // An `https` URL gets no fetches for its own chain.
        let connection = self.establish(origin, &route, &options).await?;
        let connection =
            PooledConnection::new(connection, &self.pool, false, options, &self.settings);
        let mut request = SiteRequest { target: url.clone(), head, body };
        connection.send(&mut request, Identification::default()).await.map_err(
            |error| match error {
                SendError::Site(error) => error,
                SendError::Retry(cause) => unusable(cause.to_string()),
                SendError::Client => unusable("the request broke off"),
            },
        )
    }

    async fn keep_issuer(
        &self,
        url: &Target,
        mut body: ResponseBody,
    ) -> Result<Sha256, UpstreamError> {
        let file = body.peek(MAX_SIZE + 1).await?;
        if file.len() > MAX_SIZE {
            return Err(unusable(format!("the file is larger than {} KiB", MAX_SIZE / 1024)));
        }
        match self.intermediates.insert(url, file) {
            0 => Err(unusable("the file holds no certificate")),
            _ => Ok(Sha256::of(file)),
        }
    }
}

/// `route` without the addresses that only `upstream.allow` opens. None if nothing is left.
fn public_part(route: Route, host: &Host) -> Option<Route> {
    let hop = match route.hop {
        Hop::Direct(addresses) => Hop::Direct(addresses.only_public()?),
        Hop::Parent if !may_be_public(host) => return None,
        hop @ (Hop::Parent | Hop::Unresolved(_)) => hop,
    };
    Some(Route { hop, ..route })
}

fn unusable(cause: impl Into<String>) -> UpstreamError {
    UpstreamError::new(ErrorKind::Protocol, cause)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn route(hop: Hop) -> Route {
        Route { hop, scope: Default::default() }
    }

    #[test]
    fn a_public_site_can_direct_a_fetch_only_to_public_addresses() {
        let left = |addresses: &[&str]| {
            let addresses: Vec<_> = addresses.iter().map(|it| it.parse().unwrap()).collect();
            match public_part(route(Hop::Direct(addresses.into())), &"ca.test".parse().unwrap())?
                .hop
            {
                Hop::Direct(left) => Some(left.known.iter().map(SocketAddr::to_string).collect()),
                _ => Some(Vec::new()),
            }
        };
        assert_eq!(left(&["10.0.0.1:80", "[::1]:80", "[::ffff:10.0.0.1]:80"]), None);
        assert_eq!(left(&["10.0.0.1:80", "11.0.0.1:80"]), Some(vec!["11.0.0.1:80".to_owned()]));
    }

    #[test]
    fn behind_a_parent_it_is_judged_by_how_the_url_spells_the_host() {
        for (host, passes) in
            [("ca.test", true), ("11.0.0.1", true), ("0xa.1", false), ("localhost", false)]
        {
            let route = public_part(route(Hop::Parent), &host.parse().unwrap());
            assert_eq!(route.is_some(), passes, "{host}");
        }
    }
}
