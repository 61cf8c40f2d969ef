//! The wait that a Retry-After header asks for.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

pub const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// The statuses that start a back-off. 430 is not registered, and counts as 429.
pub fn asks_to_slow_down(status: u16) -> bool {
    matches!(status, 429 | 430 | 503)
}

/// Reads seconds or any of the three date forms (RFC 9110, section 10.2.3). As a leniency, the
/// seconds may have a decimal fraction.
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let value = text(RETRY_AFTER)?;
    // Rust's float parser alone would also take "inf", "1e9" and "+5".
    let wait = if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(Duration::MAX)
    } else {
        // A date is on the site's clock, which may not agree with the gate's.
        date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or(now)).ok()?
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
            ("99999999999999999999999", Some(86_400)),
            ("2.5", Some(2)),
            ("Fri, 31 Dec 9999 23:59:59 GMT", Some(86_400)),
            ("Sun, 06 Nov 1994 11:00:00 GMT", None),
        ] {
            assert_eq!(seconds_for(&[("retry-after", value)]), seconds, "{value}");
        }
        for malformed in ["-1", "+5", "1e9", "NaN", "inf", "Infinity", "1.2.3", ".", "", "soon"] {
            assert_eq!(seconds_for(&[("retry-after", malformed)]), None, "{malformed}");
        }
    }

    #[test]
    fn a_date_is_measured_on_the_sites_own_clock() {
        let headers = [("date", "Sun, 06 Nov 1994 11:59:00 GMT"), ("retry-after", NOON)];
        assert_eq!(seconds_for(&headers), Some(60));
    }
}
