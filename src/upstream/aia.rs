//! Fetching the intermediate certificates that a site's chain lacks, from the URLs in its
//! certificates: Authority Information Access (RFC 5280, section 4.2.2.1).
//!
//! Such a URL comes from a certificate that is not verified, so anyone who can answer for a site can
//! choose it. One fetch serves all the connections that need the same URL.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{ACCEPT, USER_AGENT};
use http::{Request, Response, StatusCode};
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout};

use super::body::ResponseBody;
use super::client::Upstream;
use super::connection::SendError;
use super::error::{ErrorKind, UpstreamError};
use super::prepare::{Identification, OWN_USER_AGENT, SiteRequest};
use super::upload::Upload;
use crate::digest::Sha256;
use crate::single_flight::{FlightError, SingleFlight, WhenFull};
use crate::target::{Origin, Target};
use crate::tls::Intermediates;

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SIZE: usize = 64 * 1024;
const MAX_CONCURRENT_FETCHES: usize = 64;
/// How soon a URL that failed, or did not help, is fetched again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const REMEMBERED_ATTEMPTS: usize = 1024;

type Observer = Box<dyn Fn(&AiaFetch) + Send + Sync>;
/// The hash of the fetched file, or why there is none.
type Outcome = Result<Sha256, UpstreamError>;
/// A URL, and whether a public site names it. What is denied to such a site may be open to others.
type AttemptKey = (String, bool);

pub(super) struct AiaRequest {
    pub url: Target,
    /// The site whose chain names the URL.
    pub site: Origin,
    /// The site is not known to be at a non-public address.
    pub site_is_public: bool,
}

/// How a fetch of an issuer's certificate ended.
pub struct AiaFetch {
    pub url: Target,
    pub site: Origin,
    pub status: Option<StatusCode>,
    pub result: Outcome,
}

pub(super) struct AiaFetcher {
    intermediates: Arc<Intermediates>,
    running: SingleFlight<AttemptKey, Outcome>,
    /// The fetches that have ended, with the time at which each began.
    recent: Cache<AttemptKey, (Instant, Outcome)>,
    observer: Arc<OnceLock<Observer>>,
}

impl AiaFetcher {
    pub fn new(intermediates: Arc<Intermediates>, observer: Arc<OnceLock<Observer>>) -> Self {
        let running = SingleFlight::new(MAX_CONCURRENT_FETCHES, WhenFull::Refuse);
        Self { intermediates, running, recent: Cache::new(REMEMBERED_ATTEMPTS), observer }
    }

    /// A fetcher that tries every URL again, as new settings may permit what the old ones denied.
    pub fn without_history(&self) -> Self {
        Self::new(self.intermediates.clone(), self.observer.clone())
    }

    pub fn intermediates(&self) -> Arc<Intermediates> {
        self.intermediates.clone()
    }

    pub fn observe(&self, observer: impl Fn(&AiaFetch) + Send + Sync + 'static) {
        self.observer.get_or_init(|| Box::new(observer));
    }

    /// Adds the certificates at the request's URL to the intermediates, unless that was tried lately.
    /// The fetch ends, and is recorded, even if every caller stops waiting.
    pub async fn fetch(self: &Arc<Self>, upstream: &Arc<Upstream>, request: AiaRequest) -> Outcome {
        let key = (request.url.to_string(), request.site_is_public);
        if let Some(outcome) = self.recent_outcome(&key) {
            return outcome;
        }
        let attempt = || self.clone().attempt(upstream.clone(), key.clone(), request);
        let cause = match self.running.join_or_spawn(&key, attempt).await {
            Ok((outcome, _)) => return outcome,
            Err(FlightError::Full) => "too many certificates are being fetched".into(),
            Err(error) => format!("the fetch {error}"),
        };
        Err(UpstreamError::new(ErrorKind::Exhausted, cause))
    }

    fn recent_outcome(&self, key: &AttemptKey) -> Option<Outcome> {
        let (started, outcome) = self.recent.get(key)?;
        (started.elapsed() < RETRY_INTERVAL).then_some(outcome)
    }

    async fn attempt(
        self: Arc<Self>,
        upstream: Arc<Upstream>,
        key: AttemptKey,
        request: AiaRequest,
    ) -> Outcome {
        if let Some(outcome) = self.recent_outcome(&key) {
            return outcome;
        }
        tracing::debug!("fetching an issuer's certificate from {}", request.url.origin);
        let started = Instant::now();
        let mut status = None;
        let fetch = async {
            let response = get(&upstream, &request).await?;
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
        let fetch = AiaFetch { url: request.url, site: request.site, status, result };
        if let Some(observer) = self.observer.get() {
            observer(&fetch);
        }
        // A shortage at the gate says nothing about the URL, so it is not remembered.
        if !fetch.result.as_ref().is_err_and(|error| error.kind == ErrorKind::Exhausted) {
            self.recent.insert(key, (started, fetch.result.clone()));
        }
        fetch.result
    }

    async fn keep_issuer(&self, url: &Target, mut body: ResponseBody) -> Outcome {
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

async fn get(
    upstream: &Upstream,
    request: &AiaRequest,
) -> Result<Response<ResponseBody>, UpstreamError> {
    let origin = &request.url.origin;
    if upstream.is_blocked(&origin.host, None) {
        return Err(unusable(format!("the operator has blocked {}", origin.host)));
    }
    let from_loopback = false;
    let mut route =
        upstream.route(origin, from_loopback).await.map_err(|denied| match denied.setting() {
            Some(setting) => unusable(format!("{denied}; see {setting}")),
            None => unusable(denied.to_string()),
        })?;
    if request.site_is_public {
        route = route.only_public(&origin.host).ok_or_else(|| {
            unusable("it is not at a public address, and only a private site may name such a URL")
        })?;
    }

    let get = Request::builder().header(USER_AGENT, OWN_USER_AGENT).header(ACCEPT, "*/*");
    let (head, body) =
        get.body(Upload::default()).map_err(|it| unusable(it.to_string()))?.into_parts();
    let mut get = SiteRequest { target: request.url.clone(), head, body };
    let connection = upstream.connect_for_aia(origin, &route).await?;
    connection.send(&mut get, Identification::default()).await.map_err(|error| match error {
        SendError::Site(error) => error,
        SendError::Retry(cause) => unusable(cause.to_string()),
        SendError::Client => unusable("the request broke off"),
    })
}

fn unusable(cause: impl Into<String>) -> UpstreamError {
    UpstreamError::new(ErrorKind::Protocol, cause)
}
