//! Which of the gates on a state directory fetches a file.
//!
//! A claim is a lock on a range of `.fetches`, at an offset that the file's URL gives. Nothing is
//! ever written there. A gate that is killed loses its locks at once. A gate that is alive makes its
//! lock one byte longer at each heartbeat, so a waiter can tell a suspended gate from a slow site.
//! It shrinks the lock to renew its claim, and the waiters then count their patience anew.
//!
//! A suspended gate's lock cannot be broken, so each URL has a row of ranges. The waiters move on
//! to the next range, and again only one of them gets it.

use std::fs::{File, OpenOptions};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::sleep;

use super::error::Error;
use crate::digest::Sha256;
use crate::state;
use crate::sys::range_lock;

const FILE_NAME: &str = ".fetches";
/// The length of a range, which is room for an hour of heartbeats.
const RANGE_LENGTH: u64 = 1 << 14;
const RANGES_PER_URL: u64 = 1 << 6;
/// So many rows of ranges fit into the offsets that a file can have.
const ROWS: u64 = 1 << 42;

const HEARTBEAT: Duration = Duration::from_millis(250);
/// A holder whose lock has not grown for this long counts as suspended.
const MAX_SILENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

pub struct Claims(File);

/// One load's place in the contest for a URL. A gate must have only one for a URL at a time,
/// because its own locks do not exclude each other.
pub struct Claimant<'a> {
    file: &'a File,
    start: u64,
    /// Where the URL's last range ends.
    end: u64,
    /// How long a holder that is alive is waited for.
    patience: Duration,
    /// What is left of the time for all holders together.
    time_left: Duration,
}

/// The right to fetch, until the value is dropped.
pub struct Claim<'a> {
    file: &'a File,
    range: Range<u64>,
    /// How much of the range is locked.
    length: AtomicU64,
}

impl Claims {
    pub(super) fn open(state_dir: &Path) -> Result<Self, Error> {
        let path = state_dir.join(FILE_NAME);
        let file = state::open(OpenOptions::new().write(true).mode(state::PRIVATE), &path);
        file.map(Self).map_err(|error| Error::from_io(&path, &error))
    }

    /// The claimant waits up to `patience` for each holder, and up to `limit` for all.
    pub fn claimant(&self, url: &str, patience: Duration, limit: Duration) -> Claimant<'_> {
        let hash = Sha256::of(url.as_bytes()).0;
        let row = hash[..8].iter().fold(0, |number, &byte| number << 8 | u64::from(byte)) % ROWS;
        let start = row * RANGES_PER_URL * RANGE_LENGTH;
        let end = start + RANGES_PER_URL * RANGE_LENGTH;
        Claimant { file: &self.0, start, end, patience, time_left: limit }
    }
}

impl<'a> Claimant<'a> {
    /// `None` if another gate has the claim. A claimant that has waited long enough, or whose file
    /// system has no locks, is given a claim that excludes nobody: a second fetch costs no page.
    pub fn try_claim(&self) -> Option<Claim<'a>> {
        let is_taken = range_lock::try_lock(self.file, self.start..self.start + 1)
            .is_ok_and(|is_locked| !is_locked);
        let must_wait = is_taken && !self.time_left.is_zero();
        (!must_wait).then(|| Claim { file: self.file, range: self.range(), length: 1.into() })
    }

    /// Waits until the holder has let go, is suspended or is overdue. Time is counted in polls, so
    /// that the waiter's own suspension is not held against the holder.
    pub async fn wait(&mut self) {
        let (mut waited, mut silence, mut last_length) = (Duration::ZERO, Duration::ZERO, 0);
        while waited < self.patience && silence < MAX_SILENCE {
            sleep(POLL).await;
            self.time_left = self.time_left.saturating_sub(POLL);
            let Ok(Some(length)) = range_lock::locked_length(self.file, self.range()) else {
                return;
            };
            waited += POLL;
            if length < last_length {
                self.time_left += mem::take(&mut waited);
            }
            silence = if length == last_length { silence + POLL } else { Duration::ZERO };
            last_length = length;
        }
        if self.range().end < self.end {
            self.start += RANGE_LENGTH;
        }
    }

    fn range(&self) -> Range<u64> {
        self.start..self.start + RANGE_LENGTH
    }
}

impl Claim<'_> {
    /// Shows the waiters that this gate is alive, for as long as the future is polled.
    pub async fn keep_alive(&self) -> std::convert::Infallible {
        loop {
            sleep(HEARTBEAT).await;
            let length = RANGE_LENGTH.min(self.length.fetch_add(1, Relaxed) + 1);
            let _ = range_lock::try_lock(self.file, self.range.start..self.range.start + length);
        }
    }

    /// Asks the waiters for as much time again as they gave at first.
    pub fn renew(&self) {
        self.length.store(1, Relaxed);
        let _ = range_lock::unlock(self.file, self.range.start + 1..self.range.end);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = range_lock::unlock(self.file, self.range.clone());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    fn gates() -> [Claims; 3] {
        let dir = tempfile::tempdir().unwrap();
        [(); 3].map(|()| Claims::open(dir.path()).unwrap())
    }

    fn claimant(gate: &Claims) -> Claimant<'_> {
        gate.claimant("http://a.test/robots.txt", PATIENCE, PATIENCE * 3)
    }

    #[tokio::test(start_paused = true)]
    async fn only_one_waiter_takes_over_from_a_silent_holder() {
        let gates = gates();
        let [holder, mut second, mut third] = gates.each_ref().map(claimant);
        let _held = holder.try_claim().unwrap();
        assert!(second.try_claim().is_none());
        assert!(gates[1].claimant("http://b.test/", PATIENCE, PATIENCE).try_claim().is_some());

        let start = Instant::now();
        tokio::join!(second.wait(), third.wait());
        assert!((MAX_SILENCE..MAX_SILENCE * 2).contains(&start.elapsed()));
        let taken_over = second.try_claim().unwrap();
        assert!(third.try_claim().is_none());
        drop(taken_over);
        assert!(third.try_claim().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_that_renews_its_claim_is_waited_for_anew() {
        let gates = gates();
        let [holder, mut waiter, _] = gates.each_ref().map(claimant);
        let (held, start) = (holder.try_claim().unwrap(), Instant::now());
        let renewing = async {
            for _ in 0..8 {
                sleep(PATIENCE / 2).await;
                held.renew();
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            never = held.keep_alive() => match never {},
            () = renewing => {}
            () = waiter.wait() => assert!(start.elapsed() >= PATIENCE * 5),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_that_is_alive_is_waited_for_until_it_is_overdue() {
        let gates = gates();
        let [holder, mut waiter, _] = gates.each_ref().map(claimant);
        let (held, start) = (holder.try_claim().unwrap(), Instant::now());
        tokio::select! {
            never = held.keep_alive() => match never {},
            () = waiter.wait() => assert!(start.elapsed() >= PATIENCE),
        }
        assert!(waiter.try_claim().is_some());
    }
}
