//! Back-off: no requests to a host for a while after it answers 429 or 503.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

pub const MIN_PAUSE: Duration = Duration::from_secs(1);
pub const MAX_PAUSE: Duration = Duration::from_secs(5 * 60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// What a response says about the pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feedback {
    /// With its Retry-After, if it has a usable one.
    SlowDown(Option<Duration>),
    Success,
    /// Another server error: no reason to back off, and no sign of recovery.
    Neither,
}

#[derive(Default)]
pub struct Backoff {
    until: Option<Instant>,
    /// The last pause that the gate chose itself; zero after a success.
    pause: Duration,
}

impl Feedback {
    pub fn of(status: StatusCode, headers: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Self {
        match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Self::SlowDown(retry_after(headers, now()))
            }
            _ if status.is_server_error() => Self::Neither,
            _ => Self::Success,
        }
    }
}

impl Backoff {
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    pub fn extend_to(&mut self, until: Option<Instant>) {
        self.until = self.until.max(until);
    }

    pub fn on_response(&mut self, feedback: Feedback, now: Instant) {
        // Responses that arrive during a back-off are to requests sent before it: they neither
        // double the pause nor end the doubling.
        let is_active = self.until > Some(now);
        match feedback {
            Feedback::SlowDown(Some(wait)) => self.extend_to(Some(now + wait)),
            Feedback::SlowDown(None) => {
                let pause = if is_active { self.pause } else { self.pause * 2 };
                self.pause = pause.clamp(MIN_PAUSE, MAX_PAUSE);
                self.extend_to(Some(now + self.pause));
            }
            Feedback::Success if !is_active => self.pause = Duration::ZERO,
            Feedback::Success | Feedback::Neither => {}
        }
    }
}

/// Reads seconds or any of the three date forms (RFC 9110, section 10.2.3).
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let wait = match text(RETRY_AFTER)?.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
        }
        // A date is on the site's clock, which may not agree with ours.
        _ => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok()?,
    };
    Some(wait.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: &str = "Sun, 06 Nov 1994 12:00:00 GMT";

    fn seconds_for(headers: &[(&'static str, &str)]) -> Option<u64> {
        let headers = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
        let now = httpdate::parse_http_date(NOON).unwrap();
        retry_after(&headers.collect(), now).map(|wait| wait.as_secs())
    }

    #[test]
    fn retry_after_is_read_in_every_form_and_capped() {
        for (value, seconds) in [
            ("3", Some(3)),
            ("0", Some(0)),
            ("Sun, 06 Nov 1994 12:00:30 GMT", Some(30)),
            ("Sunday, 06-Nov-94 12:00:30 GMT", Some(30)),
            ("Sun Nov  6 12:00:30 1994", Some(30)),
            ("31536000", Some(86_400)),
            ("1e99", Some(86_400)),
            ("Fri, 31 Dec 9999 23:59:59 GMT", Some(86_400)),
            ("Sun, 06 Nov 1994 11:00:00 GMT", None),
            ("-1", None),
            ("NaN", None),
            ("soon", None),
        ] {
            assert_eq!(seconds_for(&[("retry-after", value)]), seconds, "{value}");
        }
    }

    #[test]
    fn a_date_is_measured_on_the_sites_own_clock() {
        let headers = [("date", "Sun, 06 Nov 1994 11:59:00 GMT"), ("retry-after", NOON)];
        assert_eq!(seconds_for(&headers), Some(60));
    }

    #[test]
    fn the_pause_doubles_once_per_backoff_until_a_success() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let mut pause_after = |feedback: &[Feedback]| {
            feedback.iter().for_each(|&feedback| backoff.on_response(feedback, now));
            let before = std::mem::replace(&mut now, backoff.until().unwrap());
            (now - before).as_secs()
        };
        let slow = Feedback::SlowDown(None);
        let pauses = [(); 11].map(|()| pause_after(&[slow, slow, Feedback::Success]));
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(pause_after(&[Feedback::Neither, slow]), 300);
        assert_eq!(pause_after(&[Feedback::Success, slow]), 1);
    }
}
