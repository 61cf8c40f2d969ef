//! Bounds on the memory that large files take on their way into the cache.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

/// A file up to this size needs no slot, and is parsed on the thread that serves the request.
pub(super) const SMALL_FILE: usize = 32 * 1024;

/// A file of 500 KB takes about 2 MiB, with its buffers or its parsed form.
static SLOTS: Semaphore = Semaphore::const_new(24);
/// Bounds the threads that decode and parse, and the memory that decoders' windows take.
static BLOCKING_TASKS: Semaphore = Semaphore::const_new(4);

/// Room for one load's file. It is taken only if that turns out to be large, and kept to the end.
#[derive(Default)]
pub(super) struct Slot {
    permit: OnceCell<Option<SemaphorePermit<'static>>>,
    is_wanted: AtomicBool,
}

impl Slot {
    /// Waits for room, unless this load has it.
    pub async fn acquire(&self) {
        self.is_wanted.store(true, Relaxed);
        self.permit.get_or_init(async || SLOTS.acquire().await.ok()).await;
    }

    pub fn is_waiting(&self) -> bool {
        self.is_wanted.load(Relaxed) && !self.permit.initialized()
    }
}

/// Runs `work` off the threads that serve requests. None if it panicked.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let _permit = BLOCKING_TASKS.acquire().await;
    spawn_blocking(work).await.ok()
}
