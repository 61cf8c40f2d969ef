//! Pacing: when each request may leave.
//!
//! - `rules/` works out every gap, pause and budget. It has no I/O and no clock.
//! - `schedule.rs` and `queue.rs` say whose turn it is at this gate, and are as pure.
//! - `reservation.rs` takes one request through them, and does the waiting.
//! - `groups.rs` finds a host's state, which `summary.rs` shrinks when there are many.
//! - `ledger.rs` reserves, commits and observes: in this gate's state, which `persist.rs` keeps in
//!   the store, and in the fleet's, which `shared/` runs the same rules on.

mod clocks;
mod entry;
mod error;
mod fetch_permit;
mod fetches;
mod group;
mod groups;
mod inspect;
mod ledger;
mod pacer;
mod persist;
mod queue;
mod request;
mod reservation;
mod response;
mod robots_waits;
mod rules;
mod schedule;
mod shared;
mod summary;
#[cfg(test)]
mod tests;
mod waiters;
mod waits;

pub use self::error::{LongWait, PacingError};
pub use self::group::GroupName;
pub use self::inspect::HostState;
pub use self::pacer::Pacer;
pub use self::queue::Ticket;
pub use self::request::PacingRequest;
pub use self::reservation::{Reservation, Turn};
pub use self::response::Answer;
pub use self::rules::{
    BackoffCause, Budget, BudgetUse, Feedback, MAX_GAP, PacingParams, RefusalLimit, Stop,
};
