//! Tells those who wait for a file that its fetch pauses before another try.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::policy::entry::{Key, RetryAfter};
use crate::sharded::Sharded;

pub struct Pause {
    pub(super) until: Instant,
    pub(super) retry_after: Option<RetryAfter>,
    backoff_taken: AtomicBool,
}

type Channel = watch::Sender<Option<Arc<Pause>>>;

/// A file has a channel for as long as anyone holds its [`PauseChannel`].
#[derive(Default)]
pub(super) struct Pauses(Sharded<HashMap<Key, Weak<Channel>>>);

/// The pauses of one file's fetch.
pub struct PauseChannel {
    sender: Arc<Channel>,
    receiver: watch::Receiver<Option<Arc<Pause>>>,
}

impl Pause {
    pub(super) fn new(until: Instant, retry_after: Option<RetryAfter>) -> Self {
        Self { until, retry_after, backoff_taken: false.into() }
    }

    pub fn remaining(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }

    /// The Retry-After that the file's own host gave. Only one caller gets it, to pass it on to the
    /// pacer.
    pub fn take_backoff(&self) -> Option<RetryAfter> {
        self.retry_after.filter(|it| it.from_own_host && !self.backoff_taken.swap(true, Relaxed))
    }
}

impl Pauses {
    pub fn channel(&self, key: &Key) -> PauseChannel {
        let mut channels = self.0.lock(key);
        let sender = channels.get(key).and_then(Weak::upgrade).unwrap_or_default();
        channels.insert(key.clone(), Arc::downgrade(&sender));
        let mut receiver = sender.subscribe();
        receiver.mark_changed();
        PauseChannel { sender, receiver }
    }

    pub fn sweep(&self) {
        self.0.each().for_each(|mut channels| channels.retain(|_, it| it.strong_count() > 0));
    }
}

impl PauseChannel {
    pub(super) fn announce(&self, pause: Pause) {
        self.sender.send_replace(Some(Arc::new(pause)));
    }

    /// Waits for a pause that is under way, and that this channel has not given before.
    pub async fn next(&mut self) -> Arc<Pause> {
        loop {
            self.receiver.changed().await.expect("`self` holds the sender");
            let pause = self.receiver.borrow_and_update().clone();
            if let Some(pause) = pause.filter(|pause| !pause.remaining().is_zero()) {
                return pause;
            }
        }
    }
}
