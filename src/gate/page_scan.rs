//! Holds a response back while the head of its page arrives, within bounds of time and memory.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use crate::policy::usage::{Extent, Page, Scan, ScanEnd, Unscanned};
use crate::upstream::ResponseBody;

/// How long a site has to send the head.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a page may wait for its turns, in all. That time is not the site's.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(10);

/// A page takes a small slot, and changes it for a large one if its head does not fit. So pages
/// that drip or never end must come in thousands before an ordinary one waits. Each pool is 64 MiB.
static POOLS: [SlotPool; 2] = [
    SlotPool { slot_size: 32 * 1024, slots: Semaphore::const_new(2048) },
    SlotPool { slot_size: Page::MAX_BODY, slots: Semaphore::const_new(128) },
];
/// Bounds the threads that scan, and the memory that their decoders' windows take.
static BLOCKING_SCANS: Semaphore = Semaphore::const_new(4);

struct SlotPool {
    slot_size: usize,
    slots: Semaphore,
}

/// Gives what the page says, as far as it could be read, and why that was not all of its head.
pub async fn scan(page: Page, body: &mut ResponseBody) -> (Scan, Option<Unscanned>) {
    let now = Instant::now();
    let mut held = HeldPage {
        page: Arc::new(page),
        body,
        scan: Scan::default(),
        started: now,
        next_scan: now,
        waited: Duration::ZERO,
    };
    let unscanned = held.run().await.err();
    (held.scan, unscanned)
}

struct HeldPage<'a> {
    page: Arc<Page>,
    body: &'a mut ResponseBody,
    /// The latest.
    scan: Scan,
    started: Instant,
    next_scan: Instant,
    /// For turns.
    waited: Duration,
}

impl HeldPage<'_> {
    async fn run(&mut self) -> Result<(), Unscanned> {
        if self.page.extent == Extent::LaterRange {
            return Err(Unscanned::Range);
        }
        let mut _slot;
        for pool in &POOLS {
            _slot = self.take_turn(&pool.slots).await?;
            while self.body.peeked().len() < pool.slot_size {
                self.read_more(pool.slot_size).await;
                self.scan = self.scan_again().await?;
                if let Some(result) = self.result() {
                    return result;
                }
            }
        }
        Err(Unscanned::TooLong)
    }

    /// Each scan starts from the top. To keep their number small however the bytes are spread, the
    /// next one waits until they have doubled, or the time so far has grown by a quarter.
    async fn read_more(&mut self, limit: usize) {
        let (length, deadline) = (self.body.peeked().len(), self.deadline());
        // The body keeps its error, and `result` reads the clock.
        let _ = timeout_at(deadline, self.body.peek(length + 1)).await;
        let _ =
            timeout_at(deadline.min(self.next_scan), self.body.peek(limit.min(2 * length))).await;
        let now = Instant::now();
        self.next_scan = now + MIN_SCAN_INTERVAL.max((now - self.started - self.waited) / 4);
    }

    async fn scan_again(&mut self) -> Result<Scan, Unscanned> {
        if let Some(scan) = self.page.scan_quickly(self.body.peeked()) {
            return Ok(scan);
        }
        let permit = self.take_turn(&BLOCKING_SCANS).await?;
        let (page, bytes) = (self.page.clone(), self.body.peeked().clone());
        let is_whole = self.body.has_peeked_all();
        // The task keeps the permit, since it runs on if the client hangs up.
        let scanning = spawn_blocking(move || {
            let _permit = permit;
            page.scan(&bytes, is_whole)
        });
        scanning.await.map_err(|_| Unscanned::Undecodable)
    }

    /// `None` while more of the page may come and change it.
    fn result(&self) -> Option<Result<(), Unscanned>> {
        let is_reserved = self.scan.signals.iter().any(|signal| !signal.reserves.is_empty());
        let has_all = self.body.has_peeked_all();
        Some(match self.scan.end {
            ScanEnd::BodyTag => Ok(()),
            // Nothing further on could lift it.
            _ if is_reserved => Ok(()),
            ScanEnd::SizeLimit => Err(Unscanned::TooLong),
            _ if has_all && self.page.extent == Extent::FirstRange => Err(Unscanned::Range),
            ScanEnd::Undecodable if has_all => Err(Unscanned::Undecodable),
            ScanEnd::Input if has_all => Ok(()),
            _ if self.body.has_peeked_error() => Err(Unscanned::CutShort),
            _ if Instant::now() >= self.deadline() => Err(Unscanned::Timeout),
            _ => return None,
        })
    }

    async fn take_turn(
        &mut self,
        permits: &'static Semaphore,
    ) -> Result<SemaphorePermit<'static>, Unscanned> {
        let start = Instant::now();
        let permit = timeout(TURN_TIMEOUT.saturating_sub(self.waited), permits.acquire()).await;
        self.waited += start.elapsed();
        permit.ok().and_then(Result::ok).ok_or(Unscanned::Busy)
    }

    fn deadline(&self) -> Instant {
        self.started + self.waited + HEAD_TIMEOUT
    }
}
