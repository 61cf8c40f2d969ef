//! Numbers and times as the audit commands print them.

use std::time::Duration;

use jiff::Timestamp;

/// `12,345`.
pub fn number(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `1 record`, `2 records`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// `2026-03-01 09:30:00`.
pub fn date_time(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}

/// `1.250 s`.
pub fn seconds(millis: u64) -> String {
    format!("{:.3} s", Duration::from_millis(millis).as_secs_f64())
}
