//! Warnings about the way a crawler is set up, each with the setting that would help.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::HeaderValue;
use parking_lot::RwLock;

use crate::policy::client::Client;
use crate::policy::pacing::WaitCause;
use crate::robots;
use crate::target::Host;
use crate::text::{self, clipped, printable};
use crate::throttle::Throttle;

/// How many characters of a User-Agent a warning shows.
const MAX_SHOWN: usize = 200;

/// Hang-ups are throttled separately for each cause of waiting.
static WARNINGS: [Throttle; WaitCause::COUNT] =
    [const { Throttle::new(Duration::from_mins(10)) }; WaitCause::COUNT];

/// A client that hung up while its request was in the queue.
pub struct HangUp {
    pub cause: WaitCause,
    /// A browser asked on behalf of a page.
    pub is_subresource: bool,
    /// A `site slow` sets the host's `delay`.
    pub is_slowed: bool,
    /// The request got no heartbeat, though it could have had one.
    pub lacks_heartbeat: bool,
}

impl HangUp {
    /// Warns, unless there has been a recent warning for the same cause, and returns the hint.
    pub fn report(&self, host: &Host, waited: Duration) -> String {
        let hint = self.hint();
        if WARNINGS[self.cause as usize].allows() {
            let seconds = waited.as_secs_f64();
            let cause = self.cause.as_str();
            tracing::warn!(
                "a client hung up after {seconds:.1} s in the queue for {host}, waiting for {cause}; {hint}"
            );
        }
        hint
    }

    /// The flag or setting that would help.
    fn hint(&self) -> String {
        let setting = match self.cause {
            WaitCause::Delay if self.is_slowed => "end the `site slow` with `crawlgate site lift`",
            WaitCause::Delay | WaitCause::Latency if self.is_subresource => {
                return "this subresource was paced like a page; to let subresources skip the delay, \
                        use `crawlgate run --browser`, or set pace_subresources = \"crawl-delay\""
                    .into();
            }
            WaitCause::CrawlDelay if self.is_subresource => {
                return "the site's Crawl-delay also spaces what a page loads; to let images, style \
                        sheets, scripts and fonts skip it, set pace_subresources = false"
                    .into();
            }
            WaitCause::Delay => "lower pacing.delay",
            WaitCause::Latency => "lower pacing.latency_factor",
            WaitCause::CrawlDelay => "shorten the site's Crawl-delay with pacing.crawl_delay_cap",
            WaitCause::Bandwidth => "raise pacing.bandwidth",
            WaitCause::Rate => "raise the rate in its [[client]]",
            WaitCause::Concurrency => "raise pacing.concurrency",
            WaitCause::Robots => {
                "raise limits.robots_fetches (and pacing.concurrency, if the host is in a group)"
            }
            WaitCause::Learned | WaitCause::Backoff | WaitCause::Connect | WaitCause::PageCache => {
                "lower pacing.max_wait, so that it gets a 429 with Retry-After instead of waiting"
            }
        };
        let heartbeat = match self.lacks_heartbeat {
            true => "set pacing.heartbeat = \"auto\" if it times out only on silence, ",
            false => "",
        };
        format!(
            "raise the crawler's time-out, have it send fewer requests at once, {heartbeat}or \
             {setting}"
        )
    }
}

/// The names of the clients about which [`warn_if_unnamed`] has warned.
static WARNED: LazyLock<RwLock<HashSet<Option<Arc<str>>>>> = LazyLock::new(RwLock::default);

/// Warns, once for each client, if the User-Agent that sites get holds none of the client's
/// `agents`.
pub fn warn_if_unnamed(client: &Client, user_agent: Option<&HeaderValue>) {
    let Some(token) = client.agents.first() else { return };
    let sent = user_agent.map(HeaderValue::as_bytes).unwrap_or_default();
    if client.agents.iter().any(|agent| robots::mentions(sent, agent))
        || WARNED.read().contains(&client.name)
        || !WARNED.write().insert(client.name.clone())
    {
        return;
    }
    let seen = match text::lossy(sent) {
        sent if sent.is_empty() => "no User-Agent".to_owned(),
        sent => format!("the User-Agent \"{}\"", printable(&clipped(&sent, MAX_SHOWN))),
    };
    let from = client.name.as_ref().map(|name| format!(" from the client {name}"));
    tracing::warn!(
        "sites see {seen}{}, so they cannot learn that {token} is the name to write in robots.txt; \
         to send that name, add --user-agent {token}/1.0 to `crawlgate run`, or put \
         user_agent = \"{token}/1.0\" in the settings",
        from.unwrap_or_default()
    );
}
