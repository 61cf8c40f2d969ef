//! Bounds on the memory that large files take on their way into the cache.
//!
//! Downloads share a budget, and are charged only for the bytes that have arrived, so announcing a
//! large file takes nothing from others. While the budget is spent, a download needs one of a few
//! overflow permits to go on. The holder of a permit reads its whole file without waiting again, so
//! partial downloads cannot deadlock, and it loses the permit if its site stalls while others wait.
//!
//! Decoding, parsing and saving are bounded separately, and their permit is never held while a site
//! is waited for. A stored file therefore never waits for any site.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hyper::body::Body;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use crate::upstream::{ErrorKind, LifoPermit, LifoSemaphore, ResponseBody, UpstreamError};

/// A file up to this size is not counted, and is parsed on the thread that serves the request.
pub(super) const SMALL_FILE: usize = 32 * 1024;
/// What downloads may hold together, beyond [`SMALL_FILE`] each, before they need overflow permits.
const BUDGET: usize = 8 << 20;
/// Files up to this size have a higher budget, so that huge files do not make them wait.
const MEDIUM_FILE: usize = 128 * 1024;
const MEDIUM_BUDGET: usize = 24 << 20;
/// The holder of an overflow permit counts as stalled if this much takes its site a second.
const OVERFLOW_STEP: usize = 64 * 1024;

/// The bytes that count against the budget.
static DOWNLOADED: AtomicUsize = AtomicUsize::new(0);
static OVERFLOW: LazyLock<LifoSemaphore> = LazyLock::new(|| LifoSemaphore::new(16));
/// A file of 500 KB takes about 2 MiB while it is parsed and saved.
static PARSING: Semaphore = Semaphore::const_new(16);
/// Bounds the threads that decode and parse, and the memory that decoders' windows take.
static BLOCKING_TASKS: Semaphore = Semaphore::const_new(4);

/// One load's share of these bounds, until it is released or dropped.
#[derive(Default)]
pub(super) struct Room(Mutex<Share>);

#[derive(Default)]
struct Share {
    downloaded: usize,
    overflow: Option<LifoPermit>,
    parsing: Option<SemaphorePermit<'static>>,
    has_waited: bool,
    is_waiting: bool,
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
            let total = self.0.lock().charge(held.saturating_sub(SMALL_FILE));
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
            let mut share = self.0.lock();
            share.is_waiting = true;
            share.has_waited = true;
        };
        let permit = OVERFLOW.acquire(on_wait).await;
        self.0.lock().is_waiting = false;
        self.0.lock().charge(0);
        while !is_done(body) {
            let step = body.peek(limit.min(body.peeked().len() + OVERFLOW_STEP));
            permit.unless_stalled(step).await.ok_or_else(no_room)??;
        }
        self.0.lock().overflow = Some(permit);
        Ok(())
    }

    /// Waits until this load may decode, parse and save a large file.
    pub async fn admit_parsing(&self) {
        if self.0.lock().parsing.is_none() {
            let permit = PARSING.acquire().await.ok();
            self.0.lock().parsing = permit;
        }
    }

    /// Gives everything back. A load must do so before it waits for a site or for another gate.
    pub fn release(&self) {
        *self.0.lock() = Share::default();
    }

    pub fn is_waiting(&self) -> bool {
        self.0.lock().is_waiting
    }

    /// Whether the gate has kept the site waiting, which may be why the download then failed.
    pub fn has_waited(&self) -> bool {
        self.0.lock().has_waited
    }
}

impl Share {
    /// Sets this load's part of the budget, and gives what all loads then hold.
    fn charge(&mut self, bytes: usize) -> usize {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.downloaded, bytes));
        DOWNLOADED.fetch_add(change, Relaxed).wrapping_add(change)
    }
}

impl Drop for Share {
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
