//! What the end of a request says about the site.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

use super::backoff::MIN_PAUSE;
use crate::policy::retry_after::{asks_to_slow_down, retry_after};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feedback {
    /// With its status, and its Retry-After if that is usable.
    SlowDown(u16, Option<Duration>),
    /// Any other server error.
    Failure(u16),
    Timeout,
    Success,
}

impl Feedback {
    pub fn of(status: StatusCode, headers: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Self {
        match status.as_u16() {
            // Less would let a site that repeats `Retry-After: 0` be asked without a pause.
            code if asks_to_slow_down(code) => {
                Self::SlowDown(code, retry_after(headers, now()).filter(|&wait| wait >= MIN_PAUSE))
            }
            code if status.is_server_error() => Self::Failure(code),
            _ => Self::Success,
        }
    }

    /// Of anything but a success.
    pub fn status(self) -> Option<u16> {
        match self {
            Self::SlowDown(status, _) | Self::Failure(status) => Some(status),
            Self::Timeout | Self::Success => None,
        }
    }
}
