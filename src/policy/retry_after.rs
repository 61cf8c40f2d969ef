//! The wait that a Retry-After header asks for.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{AsHeaderName, DATE, RETRY_AFTER};
use jiff::SignedDuration;
use jiff::fmt::rfc2822::DateTimeParser;

pub const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
/// No site asks for a wait of 31 years, so a number from here on is a Unix time.
const UNIX_SECONDS: f64 = 1e9;
const UNIX_MILLISECONDS: f64 = 1e12;

/// The statuses that mean "too fast" by themselves. 430 is not registered, and counts as 429.
pub fn asks_to_slow_down(status: u16) -> bool {
    matches!(status, 429 | 430 | 503)
}

pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = header_text(headers, RETRY_AFTER)?;
    // Where two servers in a row have each added the header, a third may join the values.
    let first = || wait_in(value.split_once(',')?.0, headers, now);
    Some(wait_in(value, headers, now).or_else(first)?.min(MAX_RETRY_AFTER))
}

/// Reads seconds or any of the three date forms (RFC 9110, section 10.2.3). As leniencies, it also
/// reads a decimal fraction, a Unix time in seconds or milliseconds, a time as e-mail or RFC 3339
/// writes it, and a duration such as `6m0s`.
pub(super) fn wait_in(value: &str, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = value.trim();
    // Rust's float parser alone would also take "inf", "1e9" and "+5".
    if !value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return match time_in(value) {
            Some(time) => wait_until(time, headers, now),
            None => value.parse::<SignedDuration>().ok()?.try_into().ok(),
        };
    }
    let number: f64 = value.parse().ok()?;
    if number < UNIX_SECONDS {
        return Some(Duration::from_secs_f64(number));
    }
    let seconds = if number < UNIX_MILLISECONDS { number } else { number / 1000.0 };
    let since_epoch = Duration::from_secs_f64(seconds.min(UNIX_MILLISECONDS));
    wait_until(SystemTime::UNIX_EPOCH + since_epoch, headers, now)
}

fn time_in(value: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(value).ok().or_else(|| {
        let time = DateTimeParser::new().parse_timestamp(value).or_else(|_| value.parse()).ok()?;
        Some(SystemTime::UNIX_EPOCH + Duration::try_from(time.as_duration()).ok()?)
    })
}

/// A time is on the site's clock, which may not agree with the gate's. `None` if it has passed.
fn wait_until(time: SystemTime, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let date = header_text(headers, DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    time.duration_since(date.unwrap_or(now)).ok()
}

pub(super) fn header_text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// 1798718400 in Unix time.
    pub fn noon() -> SystemTime {
        httpdate::parse_http_date("Thu, 31 Dec 2026 12:00:00 GMT").unwrap()
    }

    /// Reads headers such as `a: 1 | b: 2`.
    pub fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split(" | ").filter_map(|line| line.split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    fn seconds_for(value: &str) -> Option<u64> {
        retry_after(&headers(&format!("retry-after: {value}")), noon()).map(|wait| wait.as_secs())
    }

    #[test]
    fn retry_after_is_read_in_every_form_and_capped() {
        for (value, seconds) in [
            ("3", Some(3)),
            ("0", Some(0)),
            ("Thu, 31 Dec 2026 12:00:30 GMT", Some(30)),
            ("Thursday, 31-Dec-26 12:00:30 GMT", Some(30)),
            ("Thu Dec 31 12:00:30 2026", Some(30)),
            ("Thu, 31 Dec 2026 12:00:30 -0000", Some(30)),
            ("2026-12-31T12:00:30Z", Some(30)),
            ("8s", Some(8)),
            ("8, 8", Some(8)),
            ("1798718405", Some(5)),
            ("1798718405000", Some(5)),
            ("1798718399", None),
            ("31536000", Some(86_400)),
            ("99999999999999999999999", Some(86_400)),
            ("2.5", Some(2)),
            ("Fri, 31 Dec 9999 23:59:59 GMT", Some(86_400)),
            ("Thu, 31 Dec 2026 11:00:00 GMT", None),
        ] {
            assert_eq!(seconds_for(value), seconds, "{value}");
        }
        for malformed in ["-1", "+5", "1e9", "NaN", "inf", "Infinity", "1.2.3", ".", "", "soon"] {
            assert_eq!(seconds_for(malformed), None, "{malformed}");
        }
    }

    #[test]
    fn a_time_is_measured_on_the_sites_own_clock() {
        for time in ["Thu, 31 Dec 2026 12:00:00 GMT", "1798718400"] {
            assert_eq!(
                seconds_for(&format!("{time} | date: Thu, 31 Dec 2026 11:59:00 GMT")),
                Some(60)
            );
        }
    }
}
