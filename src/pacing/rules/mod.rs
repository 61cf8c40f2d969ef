//! The rules of pacing. They are handed the time, and do no I/O.

mod backoff;
mod counters;
mod crawl_delays;
mod feedback;
mod health;
mod observation;
mod pace;
mod params;
mod rate_limit;

pub use self::backoff::{Backoff, BackoffCause, MAX_PAUSE};
pub use self::counters::{BudgetUse, Counters, Stop};
pub use self::crawl_delays::CrawlDelays;
pub use self::feedback::Feedback;
pub use self::health::Health;
pub use self::observation::{Event, Observation};
pub use self::pace::{Due, Pace};
pub use self::params::{Budget, MAX_GAP, PacingParams, RefusalLimit};
pub use self::rate_limit::Bucket;
