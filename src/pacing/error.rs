//! Why a request gets no turn.

use std::sync::Arc;
use std::time::Duration;

use super::rules::{BackoffCause, Stop};
use crate::fleet::Outage;
use crate::policy::pacing::WaitCause;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PacingError {
    /// The wait would pass `max_wait`, or has.
    TooLong(LongWait),
    HostFull(LongWait),
    GateFull,
    /// No fetch of robots.txt could start within `max_wait`.
    FetchesFull,
    Stopped(Stop),
    Closed,
    Fleet(Outage),
    /// The host's counters cannot be read.
    Store(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LongWait {
    /// The least that is still to come.
    pub wait: Duration,
    pub cause: WaitCause,
    /// What is left of the host's back-off, if it is in one, and what started that.
    pub backoff: Option<(Duration, Option<Arc<BackoffCause>>)>,
}
