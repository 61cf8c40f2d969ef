//! Completing a site's chain from the URLs in its certificates: Authority Information Access (RFC
//! 5280, section 4.2.2.1). One fetch serves all the connections that need the same URL.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use rustls::pki_types::UnixTime;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};

use super::Upstream;
use super::aia_fetch::{AiaFetch, AiaRequest};
use super::connection::{ConnectOptions, Connection};
use super::dial::DialError;
use super::error::{ErrorKind, UpstreamError};
use super::route::Route;
use crate::target::Origin;
use crate::tls::{self, IncompleteChain};

const MAX_FETCHES_PER_HANDSHAKE: usize = 5;
const MAX_CONCURRENT_FETCHES: usize = 64;
/// How soon a URL that failed, or did not help, is fetched again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const REMEMBERED_ATTEMPTS: usize = 1024;

type Observer = Box<dyn Fn(&AiaFetch<'_>) + Send + Sync>;

/// The fetches that are under way or ended lately.
pub(super) struct AiaFetches {
    /// By URL and [`AiaRequest::site_is_public`], so that what is denied to a public site is not
    /// denied to a private one.
    attempts: Mutex<Cache<(String, bool), Attempt>>,
    capacity: Arc<Semaphore>,
    observer: OnceLock<Observer>,
}

#[derive(Clone)]
struct Attempt {
    started: Instant,
    result: watch::Receiver<Option<Result<(), UpstreamError>>>,
}

impl Upstream {
    /// Shows `observer` the end of every fetch of a certificate, under these settings and all later
    /// ones. Only the first observer counts.
    pub fn observe_aia(&self, observer: impl Fn(&AiaFetch<'_>) + Send + Sync + 'static) {
        self.aia.observer.get_or_init(|| Box::new(observer));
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
            let cause = match timeout_at(deadline, self.join_or_spawn(request)?.ended()).await {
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

    /// The fetch runs in a task, so that it ends, and is recorded, whoever stops waiting.
    fn join_or_spawn(self: &Arc<Self>, request: AiaRequest) -> Result<Attempt, UpstreamError> {
        let key = (request.url.to_string(), request.site_is_public);
        let mut attempts = self.aia.attempts.lock();
        if let Some(attempt) = attempts.get(&key).filter(|attempt| attempt.is_current()) {
            return Ok(attempt.clone());
        }
        let permit = self.aia.capacity.clone().try_acquire_owned().map_err(|_| {
            UpstreamError::new(ErrorKind::Exhausted, "too many certificates are being fetched")
        })?;
        let (sender, result) = watch::channel(None);
        let attempt = Attempt { started: Instant::now(), result };
        attempts.insert(key, attempt.clone());
        drop(attempts);

        let upstream = self.clone();
        tokio::spawn(async move {
            let fetch = upstream.fetch_issuer(&request).await;
            if let Some(observer) = upstream.aia.observer.get() {
                observer(&fetch);
            }
            drop(permit);
            sender.send_replace(Some(fetch.result.map(drop)));
        });
        Ok(attempt)
    }
}

impl AiaFetches {
    pub fn new() -> Self {
        Self {
            attempts: Mutex::new(Cache::new(REMEMBERED_ATTEMPTS)),
            capacity: Arc::new(Semaphore::new(MAX_CONCURRENT_FETCHES)),
            observer: OnceLock::new(),
        }
    }

    /// Lets every URL be tried again, as new settings may permit what the old ones denied.
    pub fn forget(&self) {
        self.attempts.lock().clear();
    }
}

impl Attempt {
    /// The gate's own shortage says nothing about the URL, so it is not remembered.
    fn is_current(&self) -> bool {
        self.started.elapsed() < RETRY_INTERVAL
            && !matches!(&*self.result.borrow(), Some(Err(it)) if it.kind == ErrorKind::Exhausted)
    }

    async fn ended(mut self) -> Result<(), UpstreamError> {
        let result = self.result.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        result.unwrap_or_else(|| {
            Err(UpstreamError::new(ErrorKind::Terminated, "the fetch ended abnormally"))
        })
    }
}
