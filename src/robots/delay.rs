//! Crawl-delay and Request-rate, read as nanoseconds between requests.

/// Reads seconds: `10`, `0.5`.
pub fn crawl_delay(value: &[u8]) -> Option<u64> {
    number(str::from_utf8(value).ok()?).map(nanos)
}

/// Reads requests per period: `1/5`, `10/1m`. A time of day after it (`1/5 0600-0845`) is dropped,
/// so the rate holds all day.
pub fn request_rate(value: &[u8]) -> Option<u64> {
    let (requests, period) = str::from_utf8(value).ok()?.split_once('/')?;
    let requests = number(requests.trim_end()).filter(|&count| count > 0.0)?;
    let period = period.split_whitespace().next()?;
    let (count, unit) = period.split_at(period.find(char::is_alphabetic).unwrap_or(period.len()));
    let seconds = match unit {
        "" | "s" | "S" => 1.0,
        "m" | "M" => 60.0,
        "h" | "H" => 3600.0,
        "d" | "D" => 86400.0,
        _ => return None,
    };
    Some(nanos(number(count)? * seconds / requests))
}

/// Stricter than `f64`'s own parser, which takes signs and `inf`.
fn number(text: &str) -> Option<f64> {
    text.starts_with(|c: char| c.is_ascii_digit() || c == '.').then(|| text.parse().ok())?
}

/// The cast saturates.
fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
}
