//! Bounds on the memory that large files take on their way into the cache.
//!
//! Downloads share a budget, and are charged only for the bytes that have arrived, so announcing a
//! large file takes nothing from others. While the budget is spent, a download needs one of a few
//! overflow permits to go on. The holder of a permit reads its whole file without waiting again, so
//! partial downloads cannot deadlock, and it loses the permit if its site stalls while others wait.
//!
//! Decoding, parsing and saving are bounded separately, and their permit is never held while a site
//! is waited for. A stored file therefore never waits for any site.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hyper::body::Body;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

use crate::upstream::{ErrorKind, LifoPermit, LifoSemaphore, ResponseBody, UpstreamError};

/// A file up to this size is not counted, and is parsed on the thread that serves the request.
pub(super) const SMALL_FILE: usize = 32 * 1024;
/// What downloads may hold together, beyond [`SMALL_FILE`] each, before they need overflow permits.
const BUDGET: usize = 8 << 20;
/// Files up to this size have a higher budget, so that huge files do not make them wait.
const MEDIUM_FILE: usize = 128 * 1024;
const MEDIUM_BUDGET: usize = 24 << 20;
const OVERFLOW_PERMITS: usize = 16;
/// The holder of an overflow permit counts as stalled if this much takes its site a second.
const OVERFLOW_STEP: usize = 64 * 1024;
/// A file of 500 KB takes about 2 MiB while it is parsed and saved.
const PARSE_PERMITS: usize = 16;

/// Bounds the threads that decode and parse, and the memory that decoders' windows take.
static BLOCKING_TASKS: Semaphore = Semaphore::const_new(4);

pub(super) struct LargeFiles {
    downloaded: AtomicUsize,
    overflow: LifoSemaphore,
    parsing: Arc<Semaphore>,
    uncounted_wait: Duration,
}

/// What one load holds of [`LargeFiles`], until it is released or dropped.
pub(super) struct Room {
    shared: Arc<LargeFiles>,
    downloaded: AtomicUsize,
    overflow: Mutex<Option<LifoPermit>>,
    parsing: Mutex<Option<OwnedSemaphorePermit>>,
    is_waiting: AtomicBool,
    has_waited: AtomicBool,
}

impl LargeFiles {
    /// `uncounted_wait` is how long a download may wait for room before its time limit runs again.
    pub fn new(uncounted_wait: Duration) -> Self {
        Self {
            downloaded: AtomicUsize::new(0),
            overflow: LifoSemaphore::new(OVERFLOW_PERMITS),
            parsing: Arc::new(Semaphore::new(PARSE_PERMITS)),
            uncounted_wait,
        }
    }

    pub fn room(self: &Arc<Self>) -> Room {
        Room {
            shared: self.clone(),
            downloaded: AtomicUsize::new(0),
            overflow: Mutex::default(),
            parsing: Mutex::default(),
            is_waiting: false.into(),
            has_waited: false.into(),
        }
    }
}

impl Room {
    /// Peeks at `body` up to `limit` bytes or its end.
    pub async fn download(
        &self,
        body: &mut ResponseBody,
        limit: usize,
    ) -> Result<(), UpstreamError> {
        let is_done = |body: &ResponseBody| body.has_peeked_all() || body.peeked().len() >= limit;
        loop {
            let held = body.peeked().len();
            let total = self.charge(held.saturating_sub(SMALL_FILE));
            let size = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX).max(held);
            let budget = if size <= MEDIUM_FILE { MEDIUM_BUDGET } else { BUDGET };
            if is_done(body) {
                return Ok(());
            }
            if size > SMALL_FILE && total > budget {
                break;
            }
            body.peek(held + 1).await?;
        }

        let on_wait = || {
            tracing::debug!("waiting for room for a large file");
            self.is_waiting.store(true, Relaxed);
            self.has_waited.store(true, Relaxed);
        };
        let permit = self.shared.overflow.acquire(on_wait).await;
        self.is_waiting.store(false, Relaxed);
        self.charge(0);
        while !is_done(body) {
            let step = body.peek(limit.min(body.peeked().len() + OVERFLOW_STEP));
            permit.unless_stalled(step).await.ok_or_else(no_room)??;
        }
        *self.overflow.lock() = Some(permit);
        Ok(())
    }

    /// Waits until this load may decode, parse and save a large file.
    pub async fn admit_parsing(&self) {
        if self.parsing.lock().is_none() {
            let permit = self.shared.parsing.clone().acquire_owned().await.ok();
            *self.parsing.lock() = permit;
        }
    }

    /// Gives everything back. A load must do so before it waits for a site or for another gate.
    pub fn release(&self) {
        self.charge(0);
        self.overflow.lock().take();
        self.parsing.lock().take();
        self.is_waiting.store(false, Relaxed);
        self.has_waited.store(false, Relaxed);
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    /// Whether the gate has kept the site waiting, which may be why the download then failed.
    pub fn has_waited(&self) -> bool {
        self.has_waited.load(Relaxed)
    }

    pub fn uncounted_wait(&self) -> Duration {
        self.shared.uncounted_wait
    }

    /// Sets this load's share of the budget, and gives what all loads then hold.
    fn charge(&self, bytes: usize) -> usize {
        let change = bytes.wrapping_sub(self.downloaded.swap(bytes, Relaxed));
        self.shared.downloaded.fetch_add(change, Relaxed).wrapping_add(change)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.charge(0);
    }
}

pub(super) fn no_room() -> UpstreamError {
    UpstreamError::new(ErrorKind::Exhausted, "too many large files are being fetched at once")
}

/// Runs `work` off the threads that serve requests. `None` means that it panicked.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let _permit = BLOCKING_TASKS.acquire().await;
    spawn_blocking(work).await.ok()
}
