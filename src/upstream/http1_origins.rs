//! Origins whose HTTP/2 has failed. HTTP/2 is the gate's own choice, so it must not cost a page.

use std::time::Duration;

use ahash::RandomState;
use quick_cache::UnitWeighter;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::target::Origin;

const LIFETIME: Duration = Duration::from_hours(1);
/// An origin that is evicted early costs one more retry.
const MAX_ORIGINS: usize = 16_384;

pub(super) struct Http1Origins(Cache<Origin, Instant, UnitWeighter, RandomState>);

impl Http1Origins {
    pub fn new() -> Self {
        Self(Cache::with(
            MAX_ORIGINS,
            MAX_ORIGINS as u64,
            UnitWeighter,
            RandomState::new(),
            Default::default(),
        ))
    }

    pub fn insert(&self, origin: &Origin) {
        self.0.insert(origin.clone(), Instant::now());
    }

    /// For an origin that does no better in HTTP/1.1, and may speak nothing but HTTP/2.
    pub fn remove(&self, origin: &Origin) {
        self.0.remove(origin);
    }

    pub fn contains(&self, origin: &Origin) -> bool {
        self.0.get(origin).is_some_and(|since| since.elapsed() < LIFETIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn http2_is_tried_again_after_an_hour() {
        let (origins, origin) = (Http1Origins::new(), "https://a.test".parse().unwrap());
        origins.insert(&origin);
        tokio::time::advance(Duration::from_mins(59)).await;
        assert!(origins.contains(&origin));
        assert!(!origins.contains(&"https://a.test:8443".parse().unwrap()));
        tokio::time::advance(Duration::from_mins(1)).await;
        assert!(!origins.contains(&origin));
    }
}
