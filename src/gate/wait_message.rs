//! Why the pacer has refused a request, in words.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};

use crate::pacing::{BackoffCause, LongWait};
use crate::policy::pacing::WaitCause;

/// Names the cause as `waited_for` does, and tells of a back-off if there is one. The URL that
/// started the back-off is left out, since it may be another caller's.
pub fn long_wait(LongWait { cause, backoff, .. }: &LongWait) -> String {
    let waits = format!("it waits for {} ({})", awaited(*cause), cause.as_str());
    let Some((left, cause)) = backoff else { return waits };
    let since = match cause.as_deref().map(|cause| cause.status) {
        Some(Some(status)) => format!(", since a request was answered {status}"),
        Some(None) => ", since a request timed out".into(),
        None => String::new(),
    };
    format!("{waits}; {}{since}", backing_off(*left, None))
}

pub fn awaited(cause: WaitCause) -> &'static str {
    match cause {
        WaitCause::Connect => "connections to the site",
        WaitCause::Robots => "the site's robots.txt",
        WaitCause::Concurrency => "the requests in flight",
        WaitCause::Latency => "a gap as long as the site's slow responses",
        WaitCause::Delay => "the gap between requests",
        WaitCause::CrawlDelay => "the site's Crawl-delay",
        WaitCause::Bandwidth => "the bytes already received",
        WaitCause::Backoff => "the end of a back-off",
    }
}

/// With a `cause`, this is for the operator alone.
pub fn backing_off(left: Duration, cause: Option<&BackoffCause>) -> String {
    let since = match cause {
        Some(BackoffCause { status: Some(status), url, .. }) => {
            format!(", since the site answered {status} for {url}")
        }
        Some(BackoffCause { status: None, url, .. }) => format!(", since {url} timed out"),
        None => String::new(),
    };
    format!("the gate is backing off until {}{since}", end_of(left))
}

pub fn requests_spent(max: u64, period: Duration) -> String {
    let unit = if max == 1 { "request" } else { "requests" };
    format!("the site's budget of {max} {unit} in {} is spent", in_hours(period))
}

pub fn bytes_spent(max: u64, period: Duration) -> String {
    format!("the site's budget of {} in {} is spent", ByteSize(max), in_hours(period))
}

pub fn site_refusing(refusals: u32, left: Duration) -> String {
    format!(
        "the site has turned this crawler away {refusals} times in a row, and is left alone until {}",
        end_of(left)
    )
}

fn in_hours(period: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(period).unwrap_or(SignedDuration::MAX))
}

/// Rounded up to the second.
fn end_of(left: Duration) -> String {
    let end = Timestamp::now().checked_add(left + Duration::from_millis(999));
    format!("{:.0}", end.unwrap_or(Timestamp::MAX))
}
