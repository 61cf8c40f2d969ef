//! What the operator can say about pacing, and the kinds of request that it tells apart.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::{ACCEPT, REFERER, USER_AGENT};

use super::named::named_enum;

/// The gap between two requests to a host, where the settings give no `delay`.
pub const DEFAULT_DELAY: Duration = Duration::from_secs(1);

/// The values of `Sec-Fetch-Dest` that `pace_subresources = false` is about.
const STATIC_DESTINATIONS: [&str; 4] = ["image", "style", "script", "font"];
const PAGE_DESTINATIONS: [&str; 3] = ["document", "iframe", "frame"];

/// The pacing keys of a `[[site]]`. Where a key is `None`, its value in `[pacing]` applies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SitePacing {
    pub group: Option<Arc<str>>,
    pub delay: Option<Duration>,
    pub concurrency: Option<NonZeroU32>,
    pub latency_factor: Option<f64>,
    pub max_refusals: Option<NonZeroU32>,
    pub max_requests: Option<NonZeroU64>,
    pub max_bytes: Option<NonZeroU64>,
    pub budget_period: Option<Duration>,
    pub bandwidth: Option<NonZeroU64>,
}

/// Which gaps a page's subresources keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PaceSubresources {
    All,
    CrawlDelay,
    None,
}

named_enum! {
    /// What a request waits for. If two waits end together, the cause listed later is reported.
    pub enum WaitCause {
        Connect = "connect",
        Robots = "robots",
        Concurrency = "concurrency",
        Latency = "latency",
        Delay = "delay",
        CrawlDelay = "crawl_delay",
        Bandwidth = "bandwidth",
        Backoff = "backoff",
    }
}

impl SitePacing {
    /// Takes the stricter value of each key that both sides set, and otherwise the one that is set.
    pub fn tighten(&mut self, other: &Self) {
        fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
            one.into_iter().chain(other).min()
        }
        let factors = self.latency_factor.into_iter().chain(other.latency_factor);
        *self = Self {
            group: other.group.clone(),
            delay: self.delay.max(other.delay),
            concurrency: least(self.concurrency, other.concurrency),
            latency_factor: factors.reduce(f64::max),
            max_refusals: least(self.max_refusals, other.max_refusals),
            max_requests: least(self.max_requests, other.max_requests),
            max_bytes: least(self.max_bytes, other.max_bytes),
            budget_period: self.budget_period.max(other.budget_period),
            bandwidth: least(self.bandwidth, other.bandwidth),
        };
    }
}

impl PaceSubresources {
    /// The gaps that a request with these headers keeps. A page keeps all.
    pub fn for_request(self, headers: &HeaderMap) -> Self {
        let is_exempt = match self {
            Self::All => false,
            Self::CrawlDelay => is_subresource(headers),
            Self::None => has_destination(headers, &STATIC_DESTINATIONS) == Some(true),
        };
        if is_exempt { self } else { Self::All }
    }
}

impl WaitCause {
    pub const COUNT: usize = Self::ALL.len();
}

/// Whether a browser asks on behalf of a page. Browsers send no `Sec-Fetch-Dest` over plain HTTP,
/// so without that header the answer is a guess from User-Agent, Referer and Accept.
pub fn is_subresource(headers: &HeaderMap) -> bool {
    if let Some(is_page) = has_destination(headers, &PAGE_DESTINATIONS) {
        return !is_page;
    }
    let mut accepted = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
        && headers.contains_key(REFERER)
        && !accepted.any(|types| types.to_ascii_lowercase().contains("text/html"))
}

fn has_destination(headers: &HeaderMap, names: &[&str]) -> Option<bool> {
    let destination = headers.get("sec-fetch-dest")?;
    Some(names.iter().any(|name| destination == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split(" | ").filter_map(|line| line.split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn each_setting_has_its_own_idea_of_a_subresource() {
        use PaceSubresources::{All, CrawlDelay, None};
        for (lines, under_crawl_delay, under_false) in [
            ("sec-fetch-dest: image", CrawlDelay, None),
            ("sec-fetch-dest: empty", CrawlDelay, All),
            ("sec-fetch-dest: video | accept: text/html", CrawlDelay, All),
            ("sec-fetch-dest: document", All, All),
            ("sec-fetch-dest: frame", All, All),
            ("sec-fetch-dest: iframe | user-agent: Mozilla/5.0 | referer: /", All, All),
            ("user-agent: Mozilla/5.0 | referer: / | accept: image/*", CrawlDelay, All),
            ("user-agent: Mozilla/5.0 | referer: /", CrawlDelay, All),
            ("user-agent: Mozilla/5.0 | referer: / | accept: */*, Text/HTML", All, All),
            ("user-agent: Mozilla/5.0 | accept: image/*", All, All),
            ("user-agent: Wget/1.21 | referer: / | accept: */*", All, All),
        ] {
            let found = [All, CrawlDelay, None].map(|it| it.for_request(&headers(lines)));
            assert_eq!(found, [All, under_crawl_delay, under_false], "{lines}");
        }
    }
}
