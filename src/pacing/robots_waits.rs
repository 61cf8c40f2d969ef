//! How many requests wait for each host's robots.txt, for the status.

use std::sync::Arc;

use ahash::HashMap;

use crate::sharded::Sharded;
use crate::target::Host;

/// None of the counts is zero.
#[derive(Default)]
pub struct RobotsWaits(Sharded<HashMap<Host, usize>>);

/// Counts one request until it is dropped.
pub struct RobotsWait(Arc<RobotsWaits>, Host);

impl RobotsWaits {
    pub fn add(self: &Arc<Self>, host: &Host) -> RobotsWait {
        *self.0.lock(host).entry(host.clone()).or_default() += 1;
        RobotsWait(self.clone(), host.clone())
    }

    pub fn of(&self, host: &Host) -> usize {
        self.0.lock(host).get(host).copied().unwrap_or(0)
    }

    pub fn all(&self) -> HashMap<Host, usize> {
        self.0.each().flat_map(|counts| counts.clone()).collect()
    }
}

impl Drop for RobotsWait {
    fn drop(&mut self) {
        let Self(waits, host) = self;
        let mut counts = waits.0.lock(host);
        if let Some((host, count @ 2..)) = counts.remove_entry(host) {
            counts.insert(host, count - 1);
        }
    }
}
