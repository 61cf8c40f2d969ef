//! The fetches of issuers' certificates that are under way or ended lately. One fetch serves all
//! the connections that need the same URL.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::error::{ErrorKind, UpstreamError};
use crate::digest::Sha256;
use crate::target::{Origin, Target};

const MAX_CONCURRENT_FETCHES: usize = 64;
/// How soon a URL that failed, or did not help, is fetched again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const REMEMBERED_ATTEMPTS: usize = 1024;

type Observer = Box<dyn Fn(&AiaFetch) + Send + Sync>;

pub(super) struct AiaRequest {
    pub url: Target,
    /// Whose chain names the URL.
    pub site: Origin,
    /// The site is not known to be at a non-public address.
    pub site_is_public: bool,
}

/// How a fetch of an issuer's certificate ended.
pub struct AiaFetch {
    pub url: Target,
    pub site: Origin,
    pub status: Option<StatusCode>,
    /// The hash of the file.
    pub result: Result<Sha256, UpstreamError>,
}

pub(super) struct AiaAttempts {
    /// By URL and [`AiaRequest::site_is_public`], so that what is denied to a public site is not
    /// denied to a private one.
    attempts: Mutex<Cache<(String, bool), Attempt>>,
    capacity: Arc<Semaphore>,
    observer: OnceLock<Observer>,
}

#[derive(Clone)]
pub(super) struct Attempt {
    started: Instant,
    result: watch::Receiver<Option<Result<(), UpstreamError>>>,
}

impl AiaAttempts {
    pub fn new() -> Self {
        Self {
            attempts: Mutex::new(Cache::new(REMEMBERED_ATTEMPTS)),
            capacity: Arc::new(Semaphore::new(MAX_CONCURRENT_FETCHES)),
            observer: OnceLock::new(),
        }
    }

    pub fn observe(&self, observer: Observer) {
        self.observer.get_or_init(|| observer);
    }

    /// The fetch runs in a task, so that it ends, and is recorded, whoever stops waiting.
    pub fn join_or_spawn<F: Future<Output = AiaFetch> + Send + 'static>(
        self: &Arc<Self>,
        request: AiaRequest,
        fetch: impl FnOnce(AiaRequest) -> F,
    ) -> Result<Attempt, UpstreamError> {
        let key = (request.url.to_string(), request.site_is_public);
        let mut attempts = self.attempts.lock();
        if let Some(attempt) = attempts.get(&key).filter(|attempt| attempt.is_current()) {
            return Ok(attempt.clone());
        }
        let permit = self.capacity.clone().try_acquire_owned().map_err(|_| {
            UpstreamError::new(ErrorKind::Exhausted, "too many certificates are being fetched")
        })?;
        let (sender, result) = watch::channel(None);
        let attempt = Attempt { started: Instant::now(), result };
        attempts.insert(key, attempt.clone());
        drop(attempts);

        let (this, fetch) = (self.clone(), fetch(request));
        tokio::spawn(async move {
            let fetch = fetch.await;
            if let Some(observer) = this.observer.get() {
                observer(&fetch);
            }
            drop(permit);
            sender.send_replace(Some(fetch.result.map(drop)));
        });
        Ok(attempt)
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

    pub async fn ended(mut self) -> Result<(), UpstreamError> {
        let result = self.result.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        result.unwrap_or_else(|| {
            Err(UpstreamError::new(ErrorKind::Terminated, "the fetch ended abnormally"))
        })
    }
}
