//! Pages that are stored, so that a site is not asked for them again.
//!
//! The gate judges a request first, and only then begins a [`Transaction`] for it:
//!
//! 1. [`Transaction::look_up`] asks the [`store`] for a page that can be served as it is. What may be
//!    served, and to whom, is decided in `policy::caching`.
//! 2. Failing that, the request follows another's fetch of the same page, or waits for its own turn
//!    and then leads the fetch (`flights`).
//! 3. [`Transaction::on_response`] turns a 304 back into the stored page, or starts a [`Fill`], which
//!    stores the body while it streams to the client.
//!
//! Nothing here reaches a site or refuses a request. Whatever goes wrong in the cache is a miss.

mod fill;
mod flights;
pub mod store;
mod transaction;

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use ahash::RandomState;
use http::header::CACHE_STATUS;
use http::{HeaderMap, HeaderValue};

pub use self::fill::Fill;
use self::flights::Flights;
use self::store::{PageStore, UrlHash};
pub use self::store::{StoredBody, Usage};
pub use self::transaction::{Answered, Transaction};
use crate::target::Target;

/// URLs share this many counts of invalidations. A shared count can only keep a page from being stored.
const INVALIDATION_COUNTS: usize = 16_384;

pub struct PageCache {
    store: PageStore,
    flights: Flights,
    /// A fetch that was under way while its URL was invalidated may bring the outdated page.
    invalidations: Box<[AtomicU32]>,
    hasher: RandomState,
}

impl PageCache {
    /// Opening the cache blocks.
    pub fn open(dir: &Path, size: u64) -> Result<Self, store::Error> {
        Ok(Self {
            store: PageStore::open(dir, size)?,
            flights: Flights::new(),
            invalidations: (0..INVALIDATION_COUNTS).map(|_| AtomicU32::new(0)).collect(),
            hasher: RandomState::new(),
        })
    }

    pub fn resize(&self, size: u64) {
        self.store.resize(size);
    }

    /// Removes the pages of a URL, for every client.
    pub fn invalidate(&self, target: &Target) {
        let url = UrlHash::of(&target.url());
        self.invalidations_of(url).fetch_add(1, SeqCst);
        self.store.invalidate(url);
    }

    pub fn usage(&self) -> Usage {
        self.store.usage()
    }

    /// Writes out the pages that are complete.
    pub async fn close(&self) {
        self.store.close().await;
    }

    fn invalidations_of(&self, url: UrlHash) -> &AtomicU32 {
        &self.invalidations[self.hasher.hash_one(url) as usize % INVALIDATION_COUNTS]
    }
}

/// Adds the gate's member to Cache-Status (RFC 9211), after those of the caches before it. Its
/// `parameters` are given in pieces.
pub fn add_cache_status(headers: &mut HeaderMap, parameters: &[&str]) {
    let pieces = || ["crawlgate; "].iter().chain(parameters).copied();
    let mut member = String::with_capacity(pieces().map(str::len).sum());
    member.extend(pieces());
    if let Ok(member) = HeaderValue::try_from(member) {
        let _ = headers.try_append(CACHE_STATUS, member);
    }
}
