//! Holds a response back until its page has been scanned, so that a reservation gives a clean 403.
//!
//! A page is read to its end and scanned once. A slow page is also scanned now and then as far
//! as it has come, so that a tag near its top is refused early. A page that is too large or too
//! slow to hold is released with a [`StreamScan`], which cuts it at a reservation. A page that
//! finds no room for any of this is refused.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::body::{PeekBody, PeekEnd};
use super::scan_room::{BLOCKING_SCANS, HELD, Owner, RESERVE, Room, STREAMS};
use super::stream_scan::StreamScan;
use crate::policy::usage::{Page, Scan, ScanEnd};
use crate::policy::verdict::{Reason, Refusal};

/// How many bytes of a body are held, before decoding.
const MAX_HELD: usize = 8 << 20;
/// How many bytes are held without taking room, since any connection may buffer as many.
const FREE_SIZE: usize = 32 << 10;
/// How long a site has to send a page that is held. The page may wait as long again for room.
const MAX_HOLD_TIME: Duration = Duration::from_secs(30);
/// When a page that has not ended is first scanned. Each later scan waits four times as long.
const FIRST_SCAN: Duration = Duration::from_secs(1);

/// What a page says as far as it was held, and the scan of its rest if it was not held to its end.
pub type Scanned = (Scan, Option<StreamScan>);

pub struct HeldPage<'a, B> {
    page: Arc<Page>,
    body: &'a mut B,
    owner: Owner,
    started: Instant,
    hold_time: Duration,
    /// The time spent waiting for room, which does not count against the site.
    waited: Duration,
    rooms: Vec<Room>,
    /// How many bytes those rooms allow.
    allowed: usize,
}

impl<'a, B: PeekBody> HeldPage<'a, B> {
    /// The client's `max_wait` shortens the time for which the page is held.
    pub fn new(page: Page, body: &'a mut B, owner: Owner, max_wait: Duration) -> Self {
        Self {
            page: page.into(),
            body,
            owner,
            started: Instant::now(),
            hold_time: max_wait.clamp(FIRST_SCAN, MAX_HOLD_TIME),
            waited: Duration::ZERO,
            rooms: Vec::new(),
            allowed: FREE_SIZE,
        }
    }

    pub async fn scan(mut self) -> Result<Scanned, Refusal> {
        let mut is_undecided = self.page.must_sniff();
        let mut next_scan = FIRST_SCAN;
        let scanned = loop {
            let length = self.body.peeked().len();
            let wanted = if is_undecided { MAX_HELD.min(2 * length + 1) } else { MAX_HELD };
            self.read(wanted, next_scan.min(self.hold_time)).await?;
            let mut scan = self.scan_held().await?;
            let is_full = self.body.peeked().len() >= MAX_HELD;
            let is_settled = match scan.end {
                _ if self.has_ended() || scan.has_reservation() => true,
                ScanEnd::NotHtml | ScanEnd::SizeLimit => true,
                // A decoder also fails on a body that has only begun, so wait for more of it.
                ScanEnd::Unreadable => is_full,
                _ => false,
            };
            if is_settled {
                break (scan, None);
            }
            if is_full || self.site_time() >= self.hold_time {
                scan.end = ScanEnd::Input;
                let mib = 1 + self.page.decoder_mib();
                let room = self.wait_for(STREAMS.take(self.owner, mib)).await?;
                break (scan, Some(StreamScan::start(self.page.clone(), room)));
            }
            is_undecided &= scan.end == ScanEnd::Undecided;
            if self.site_time() >= next_scan {
                next_scan *= 4;
            }
        };
        if !self.rooms.is_empty() {
            self.body.keep_with_peeked(self.rooms);
        }
        Ok(scanned)
    }

    /// Reads until `wanted` bytes are held, the body ends, or the site has had `site_time` in all.
    async fn read(&mut self, wanted: usize, site_time: Duration) -> Result<(), Refusal> {
        while self.body.peeked().len() < wanted && !self.has_ended() {
            if self.body.peeked().len() >= self.allowed {
                self.grow().await?;
            }
            let deadline = self.started + self.waited + site_time;
            if timeout_at(deadline, self.body.read_ahead(wanted.min(self.allowed))).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Takes room for a quarter more than is held, so a site that stalls keeps little that it has
    /// not filled.
    async fn grow(&mut self) -> Result<(), Refusal> {
        let length = self.body.peeked().len();
        let owner = self.owner;
        let wanted = length + FREE_SIZE.max(length / 4);
        let kib = (wanted - self.allowed).div_ceil(1024) as u32;
        let taking = async {
            tokio::select! {
                biased;
                room = HELD.take(owner, kib) => (room, wanted),
                room = RESERVE.take(owner, 1) => (room, MAX_HELD),
            }
        };
        let (room, allowed) = self.wait_for(taking).await?;
        self.rooms.push(room);
        self.allowed = allowed;
        Ok(())
    }

    async fn scan_held(&mut self) -> Result<Scan, Refusal> {
        if let Some(scan) = self.page.scan_quickly(self.body.peeked()) {
            return Ok(scan);
        }
        let room = self.wait_for(BLOCKING_SCANS.take(self.owner, 1)).await?;
        let page = self.page.clone();
        let bytes = self.body.peeked().clone();
        // The task keeps the room, since it runs on if the client hangs up.
        let scanning = spawn_blocking(move || {
            let _room = room;
            page.scan(&bytes)
        });
        scanning.await.map_err(|_| {
            Refusal::new(Reason::Overloaded, "the gate failed to scan the page for opt-outs")
        })
    }

    async fn wait_for<T>(&mut self, room: impl Future<Output = T>) -> Result<T, Refusal> {
        let start = Instant::now();
        let room = timeout(self.hold_time.saturating_sub(self.waited), room).await;
        self.waited += start.elapsed();
        let why = "too many large or slow pages are being scanned for opt-outs";
        room.map_err(|_| Refusal::new(Reason::Overloaded, why).governed_by("page_signals"))
    }

    fn has_ended(&self) -> bool {
        self.body.peek_end() != PeekEnd::More
    }

    fn site_time(&self) -> Duration {
        self.started.elapsed().saturating_sub(self.waited)
    }
}
