//! Tells the other gates on a cache that this one is fetching a page.
//!
//! A claim is a lock on one byte of the index, chosen by the page's key. The kernel ends it if its
//! gate dies. Every gate also shares a lock on the first byte, so a gate that is alone can see that
//! it need claim nothing.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Buf;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::directory::RECHECK_INTERVAL;
use super::index::Index;
use super::queue::Job;
use super::{Key, Shared};
use crate::digest::Sha256;
use crate::sys::range_lock;

pub const PRESENCE: Range<u64> = 0..1;

/// Whether other gates have the cache open.
#[derive(Default)]
pub struct Presence {
    last_alone: Mutex<Option<Instant>>,
}

pub enum Claimed {
    /// No other gate has the cache open.
    Unneeded,
    Here(Claim),
    Elsewhere,
}

/// Once it is dropped, the claim ends as soon as all that is queued has been written.
pub struct Claim {
    shared: Arc<Shared>,
    lock: Option<ByteLock>,
}

/// Dropping it unlocks the byte.
pub struct ByteLock {
    index: Arc<Index>,
    byte: Range<u64>,
}

impl Presence {
    fn is_alone(&self, index: &Index) -> io::Result<bool> {
        let now = Instant::now();
        if self.last_alone.lock().is_some_and(|then| now < then + RECHECK_INTERVAL) {
            return Ok(true);
        }
        let is_alone = range_lock::locked_length(index.file(), PRESENCE)?.is_none();
        *self.last_alone.lock() = is_alone.then_some(now);
        Ok(is_alone)
    }
}

impl Claimed {
    /// Never waits. Where locks do not work, every gate fetches for itself.
    pub(super) fn take(shared: &Arc<Shared>, key: &Key) -> Self {
        let take = |index: Arc<Index>| -> io::Result<Self> {
            if shared.presence.is_alone(&index)? {
                return Ok(Self::Unneeded);
            }
            let byte = byte_of(key);
            Ok(match range_lock::try_lock(index.file(), byte.clone())? {
                true => Self::Here(Claim {
                    shared: shared.clone(),
                    lock: Some(ByteLock { index, byte }),
                }),
                false => Self::Elsewhere,
            })
        };
        shared.directory.open_index().and_then(|index| take(index).ok()).unwrap_or(Self::Unneeded)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.lock.take().map(|lock| self.shared.queue.push(Job::Unlock(lock)));
    }
}

impl Drop for ByteLock {
    fn drop(&mut self) {
        let _ = range_lock::unlock(self.index.file(), self.byte.clone());
    }
}

pub(super) fn is_held_elsewhere(shared: &Shared, key: &Key) -> bool {
    let is_locked = |index: Arc<Index>| range_lock::locked_length(index.file(), byte_of(key));
    matches!(shared.directory.open_index().map(is_locked), Some(Ok(Some(_))))
}

fn byte_of(key: &Key) -> Range<u64> {
    let digest = Sha256::of(&[&key.scope().0, key.url().as_bytes()].concat());
    let byte = PRESENCE.end + ((&digest.0[..]).get_u64() >> 2);
    byte..byte + 1
}
