//! What to tell the operator when a client hangs up in the queue.

use std::time::Duration;

use crate::policy::pacing::WaitCause;
use crate::target::Host;
use crate::throttle::Throttle;

/// One for each cause.
static WARNINGS: [Throttle; WaitCause::COUNT] =
    [const { Throttle::new(Duration::from_mins(10)) }; WaitCause::COUNT];

pub(super) struct HangUp {
    pub cause: WaitCause,
    /// A browser asked on behalf of a page, and the request was paced like one.
    pub is_paced_subresource: bool,
    /// It got no heartbeat, though it could have.
    pub lacks_heartbeat: bool,
}

impl HangUp {
    /// Warns, unless that has just been done for this cause, and gives the hint.
    pub fn report(&self, host: &Host, waited: Duration) -> String {
        let hint = self.hint();
        if WARNINGS[self.cause as usize].allows() {
            let (seconds, cause) = (waited.as_secs_f64(), self.cause.as_str());
            tracing::warn!(
                "a client hung up after {seconds:.1} s in the queue for {host}, waiting for {cause}; {hint}"
            );
        }
        hint
    }

    /// The flag or setting that would help.
    fn hint(&self) -> String {
        let setting = match self.cause {
            WaitCause::Delay | WaitCause::Latency if self.is_paced_subresource => {
                return "a page's subresources are paced like pages: use `crawlgate run --browser`, \
                        or set pace_subresources = \"crawl-delay\""
                    .into();
            }
            WaitCause::Delay => "lower pacing.delay",
            WaitCause::Latency => "lower pacing.latency_factor",
            WaitCause::CrawlDelay => "shorten the site's Crawl-delay with pacing.crawl_delay_cap",
            WaitCause::Bandwidth => "raise pacing.bandwidth",
            WaitCause::Concurrency => "raise pacing.concurrency",
            WaitCause::Robots => "raise limits.robots_fetches, or in a group pacing.concurrency",
            WaitCause::Backoff | WaitCause::Connect => {
                "lower pacing.max_wait, so that it gets a 429 with Retry-After"
            }
        };
        let heartbeat = match self.lacks_heartbeat {
            true => "set pacing.heartbeat = true if its time-out is on silence, ",
            false => "",
        };
        format!(
            "raise the crawler's time-out, have it ask for less at once, {heartbeat}or {setting}"
        )
    }
}
