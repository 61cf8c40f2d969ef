//! Pacing: every host's schedule, and the requests that wait on them.

mod backoff;
mod crawl_delays;
mod group;
mod pacer;
mod persist;
mod rate_limit;
mod reservation;
mod schedule;
#[cfg(test)]
mod tests;

pub use self::backoff::Feedback;
pub use self::pacer::{BusyHost, Pacer};
pub use self::reservation::{PacingError, PacingRequest, Reservation, Turn};
pub use self::schedule::{PacingParams, Ticket};
