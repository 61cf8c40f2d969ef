//! The load that fetches a file, and its waits for anything but the site.
//!
//! Other gates wait for a leader only as long as one fetch can take, so that a dead gate holds nobody
//! up for long. A leader that needs longer, because it pauses between two tries or waits for the file
//! to which it was redirected, therefore renews its claim and its lease.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::cache::{Error, RobotsCache};
use super::context::FetchContext;
use super::entry::Entry;
use super::pause::Pause;
use crate::fleet::Lease;
use crate::policy::entry::{Key, RetryAfter};
use crate::store::Claim;
use crate::target::Origin;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

type EntryFuture<'a> = Pin<Box<dyn Future<Output = Result<Option<Arc<Entry>>, Error>> + Send + 'a>>;

pub(super) struct Leader<'a> {
    pub cache: &'a Arc<RobotsCache>,
    pub key: &'a Key,
    pub context: &'a FetchContext,
    pub claim: Option<&'a Claim<'a>>,
    pub lease: Option<&'a Lease>,
    /// Set while the leader waits for another origin's file, which has a time limit of its own.
    pub is_following: AtomicBool,
}

impl Leader<'_> {
    /// Sleeps through `pause`, and lets the requests that wait know of it.
    pub async fn pause(&self, pause: Pause) {
        let until = pause.until;
        let channel = self.cache.pauses(self.key);
        channel.announce(pause);
        while Instant::now() < until {
            self.renew().await;
            sleep_until(until.min(Instant::now() + RENEWAL_INTERVAL)).await;
        }
        self.renew().await;
    }

    /// The entry for the same file at `origin`, from the cache or from that origin's one fetch.
    /// `None` if the leader must follow its redirect by itself.
    ///
    /// The future is boxed, because the load that it may start has a leader of its own.
    pub fn entry_at<'s>(&'s self, origin: &Origin) -> EntryFuture<'s> {
        let key = Key { origin: origin.clone(), resource: self.key.resource };
        Box::pin(async move {
            let Some(context) = self.context.after_redirect(&key.origin) else { return Ok(None) };
            if let Some((entry, _)) = self.cache.get_in_memory(&key, &context) {
                return Ok(Some(entry));
            }
            let Some(_link) = self.cache.aliases().link(self.key, &key) else { return Ok(None) };
            tracing::debug!("sharing the load of {key}");
            self.is_following.store(true, Relaxed);
            self.renew().await;
            let entry = tokio::select! {
                entry = self.load(&key, &context) => entry,
                never = self.pause_with(&key) => match never {},
            };
            self.renew().await;
            self.is_following.store(false, Relaxed);
            entry
        })
    }

    /// The leader's own permit covers the fetch, since the leader sends nothing meanwhile.
    async fn load(&self, key: &Key, context: &FetchContext) -> Result<Option<Arc<Entry>>, Error> {
        loop {
            match self.cache.get(key, context, Some(Box::new(()))).await {
                Err(Error::NoPermit) => {}
                // The block is the other site's, so it must read as a redirect that leads there.
                Err(Error::Blocked(_)) => return Ok(None),
                found => return found.map(|(entry, _)| Some(entry)),
            }
        }
    }

    /// Pauses whenever the fetch of `key` does. The leader does not renew its claim at other times,
    /// so two gates that wait for each other's file take over when the claims run out.
    async fn pause_with(&self, key: &Key) -> Infallible {
        let mut pauses = self.cache.pauses(key);
        let is_own_host = key.origin.host == self.key.origin.host;
        loop {
            let pause = pauses.next().await;
            let for_alias = |it: RetryAfter| RetryAfter {
                from_own_host: it.from_own_host && is_own_host,
                ..it
            };
            self.pause(Pause::new(pause.until, pause.retry_after.map(for_alias))).await;
        }
    }

    async fn renew(&self) {
        if let Some(claim) = self.claim {
            claim.renew();
        }
        if let Some(lease) = self.lease {
            lease.renew().await;
        }
    }
}
