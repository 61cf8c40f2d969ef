//! Why a request gets no turn.

use std::sync::Arc;
use std::time::Duration;

use super::rules::{BackoffCause, Stop};
use crate::fleet::Outage;
use crate::policy::pacing::WaitCause;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PacingError {
    /// The wait would pass `max_wait`, or has passed it.
    TooLong(LongWait),
    HostFull(LongWait),
    GateFull,
    /// No fetch of robots.txt could start within `max_wait`.
    FetchesFull,
    Stopped(Stop),
    /// The gate is stopping, and the request could not leave before the drain ends.
    Closed,
    Fleet(Outage),
    /// The host's pace cannot be read from the store, or shared with other gates. The service log has the cause.
    StoreUnreadable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LongWait {
    /// The least that the request would still have to wait.
    pub wait: Duration,
    pub cause: WaitCause,
    /// What is left of the host's back-off, if it is in one, and the answer that started it.
    pub backoff: Option<(Duration, Option<Arc<BackoffCause>>)>,
}
