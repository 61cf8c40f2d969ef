//! The Crawl-delays that a host's origins ask for. Each scheme and port has its own robots.txt, but
//! all are one host, with or without `www.`, so the slowest delay applies.

use std::time::Duration;

use tokio::time::Instant;

use super::params::{LINGER, MAX_GAP};
use crate::policy::domain::without_www;
use crate::target::{Host, Origin};

/// Every request scans a group's delays, so they are bounded. Any further origin still keeps its own.
const MAX_DELAYS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CrawlDelays(Vec<OriginDelay>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct OriginDelay {
    origin: Origin,
    agent: String,
    delay: Duration,
    /// Each request to the origin moves this time on.
    expires: Instant,
}

impl CrawlDelays {
    /// Records the current `delay` of `origin` for `agent`, and returns the longest on its host.
    pub fn slowest(
        &mut self,
        origin: &Origin,
        agent: &str,
        delay: Duration,
        now: Instant,
    ) -> Duration {
        let delay = delay.min(MAX_GAP);
        self.0.retain(|it| it.expires > now && (&it.origin, &*it.agent) != (origin, agent));
        if !delay.is_zero() && self.0.len() < MAX_DELAYS {
            let (origin, agent) = (origin.clone(), agent.to_owned());
            self.0.reserve_exact(1);
            self.0.push(OriginDelay { origin, agent, delay, expires: now + delay + LINGER });
        }
        delay.max(self.on_host(&origin.host, agent))
    }

    /// The longest that any of the host's origins is known to ask of `agent`.
    pub fn on_host(&self, host: &Host, agent: &str) -> Duration {
        let is_same = |other: &Host| other == host || without_www(other) == without_www(host);
        let same_host = self.0.iter().filter(|it| is_same(&it.origin.host) && it.agent == agent);
        same_host.map(|it| it.delay).max().unwrap_or_default()
    }

    /// Each origin's delay for each agent.
    pub fn iter(&self) -> impl Iterator<Item = (&Origin, &str, Duration)> {
        self.0.iter().map(|it| (&it.origin, &*it.agent, it.delay))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_applies_to_the_same_agent_on_the_same_host_until_it_changes_or_expires() {
        let (mut delays, start) = (CrawlDelays::default(), Instant::now());
        let mut slowest = |url: &str, agent, delay, at| {
            let [delay, at] = [delay, at].map(Duration::from_secs);
            delays.slowest(&url.parse().unwrap(), agent, delay, start + at).as_secs()
        };
        assert_eq!(slowest("https://a.test", "*", 60, 0), 60);
        assert_eq!(slowest("http://a.test", "*", 0, 1), 60);
        assert_eq!(slowest("http://a.test", "otter", 0, 1), 0);
        assert_eq!(slowest("http://www.a.test", "*", 0, 1), 60);
        assert_eq!(slowest("http://b.test", "*", 0, 1), 0);
        assert_eq!(slowest("https://a.test", "*", 5, 2), 5);
        assert_eq!(slowest("http://a.test", "*", 0, 3), 5);
        assert_eq!(slowest("http://a.test", "*", 0, 30), 0);
    }
}
