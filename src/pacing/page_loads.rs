//! Which callers have just been given a document, and how much their browsers may still load for it.
//!
//! A page loads from many hosts, so its allowance belongs to the caller and not to a host.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::USER_AGENT;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::policy::browser::PageState;
use crate::policy::client::ClientId;

/// Each document lets so many subresources skip `delay`, for [`LOAD_TIME`].
const MAX_SUBRESOURCES: u32 = 200;
const LOAD_TIME: Duration = Duration::from_secs(30);
/// A page counts as closed once its caller has asked for nothing that it loads for this long.
const CLOSED_AFTER: Duration = Duration::from_mins(10);
/// How many documents of one caller can be loading at once. The oldest makes room for a new one.
const MAX_DOCUMENTS: usize = 64;
/// A caller that is forgotten beyond so many has its subresources paced like pages.
const MAX_CALLERS: usize = 4096;

/// One browser, as far as the gate can tell it from other crawlers on its machine.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PageCaller {
    client: ClientId,
    address: IpAddr,
    /// A hash, since a User-Agent can be long.
    user_agent: u64,
}

pub struct PageLoads(Cache<PageCaller, Arc<Mutex<Pages>>>);

struct Pages {
    /// When each document's allowance ends, and what is left of it. The oldest is first.
    loading: VecDeque<(Instant, u32)>,
    last_used: Instant,
}

impl PageCaller {
    pub fn new(client: ClientId, address: IpAddr, headers: &HeaderMap) -> Self {
        let user_agent =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(headers.get(USER_AGENT));
        Self { client, address, user_agent }
    }
}

impl PageLoads {
    pub fn on_document(&self, caller: PageCaller, now: Instant) {
        let pages = self.0.get(&caller).unwrap_or_else(|| {
            let pages = Arc::new(Mutex::new(Pages { loading: VecDeque::new(), last_used: now }));
            self.0.insert(caller, pages.clone());
            pages
        });
        let mut pages = pages.lock();
        if pages.loading.len() == MAX_DOCUMENTS {
            pages.loading.pop_front();
        }
        pages.loading.push_back((now + LOAD_TIME, MAX_SUBRESOURCES));
        pages.last_used = now;
    }

    /// Counts a subresource against the oldest document that is still loading.
    pub fn on_subresource(&self, caller: &PageCaller, now: Instant) -> PageState {
        let Some(pages) = self.0.get(caller) else { return PageState::Closed };
        let Pages { loading, last_used } = &mut *pages.lock();
        if now - *last_used > CLOSED_AFTER {
            return PageState::Closed;
        }
        *last_used = now;
        loading.retain(|&(until, left)| until > now && left > 0);
        let Some((_, left)) = loading.front_mut() else { return PageState::Open };
        *left -= 1;
        PageState::Loading
    }
}

impl Default for PageLoads {
    fn default() -> Self {
        Self(Cache::new(MAX_CALLERS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_allows_its_own_caller_a_bounded_number_for_a_bounded_time() {
        let (loads, start) = (PageLoads::default(), Instant::now());
        let [own, other] = [1, 2].map(|it| {
            PageCaller::new(ClientId::Name("a".into()), [10, 0, 0, it].into(), &HeaderMap::new())
        });
        let at = |seconds| start + Duration::from_secs(seconds);
        let loading = |seconds| {
            let states = std::iter::repeat_with(|| loads.on_subresource(&own, at(seconds)));
            states.take(1000).filter(|it| *it == PageState::Loading).count()
        };
        assert_eq!(loads.on_subresource(&own, start), PageState::Closed);
        loads.on_document(own.clone(), start);
        loads.on_document(own.clone(), start);
        assert_eq!(loads.on_subresource(&other, start), PageState::Closed);
        assert_eq!(loading(29), 400);

        loads.on_document(own.clone(), at(40));
        assert_eq!(loading(70), 0);
        assert_eq!(loads.on_subresource(&own, at(600)), PageState::Open);
        assert_eq!(loads.on_subresource(&own, at(1201)), PageState::Closed);
    }
}
