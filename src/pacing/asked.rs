//! The Crawl-delays that a host's origins ask for. Each scheme and port has its own robots.txt, but
//! they are one host, which gets the slowest.

use std::time::Duration;

use tokio::time::Instant;

use super::schedule::{LINGER, LONGEST_GAP};
use crate::target::Origin;

/// Every request scans them. An origin past this still keeps its own delay.
const MAX_ASKS: usize = 256;

#[derive(Default)]
pub struct Asked(Vec<Ask>);

struct Ask {
    origin: Origin,
    agent: String,
    delay: Duration,
    /// It lapses once its origin is no longer being crawled.
    until: Instant,
}

impl Asked {
    /// Notes that `origin` now asks `delay` of `agent`, and gives the most that its host asks.
    pub fn slowest(
        &mut self,
        origin: &Origin,
        agent: &str,
        delay: Duration,
        now: Instant,
    ) -> Duration {
        let delay = delay.min(LONGEST_GAP);
        self.0.retain(|ask| ask.until > now && (&ask.origin, &*ask.agent) != (origin, agent));
        if !delay.is_zero() && self.0.len() < MAX_ASKS {
            let (origin, agent) = (origin.clone(), agent.to_owned());
            self.0.reserve_exact(1);
            self.0.push(Ask { origin, agent, delay, until: now + delay + LINGER });
        }
        let same_host =
            self.0.iter().filter(|ask| ask.origin.host == origin.host && ask.agent == agent);
        same_host.map(|ask| ask.delay).fold(delay, Duration::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_binds_the_same_agent_on_the_same_host_until_it_changes_or_lapses() {
        let (mut asked, start) = (Asked::default(), Instant::now());
        let mut slowest = |url: &str, agent, delay, at| {
            let [delay, at] = [delay, at].map(Duration::from_secs);
            asked.slowest(&url.parse().unwrap(), agent, delay, start + at).as_secs()
        };
        assert_eq!(slowest("https://a.test", "*", 60, 0), 60);
        assert_eq!(slowest("http://a.test", "*", 0, 1), 60);
        assert_eq!(slowest("http://a.test", "otter", 0, 1), 0);
        assert_eq!(slowest("http://b.test", "*", 0, 1), 0);
        assert_eq!(slowest("https://a.test", "*", 5, 2), 5);
        assert_eq!(slowest("http://a.test", "*", 0, 3), 5);
        assert_eq!(slowest("http://a.test", "*", 0, 30), 0);
    }
}
