//! Reads a log back, a record at a time.
//!
//! `log.rs` says which files make up a log, and `lines.rs` gives their lines in order. `reader.rs`
//! parses those into the records of `event.rs`, and `merge.rs` interleaves the logs of several
//! gates, leaving out copies. `join.rs` then puts each decision together with its retries and
//! response, as a [`LoggedRequest`]. `machines.rs` works out which logs share a clock.

mod attempt;
mod event;
mod filter;
mod join;
mod lines;
mod log;
mod machines;
mod merge;
mod parked;
mod reader;
mod request;

pub use self::attempt::{Attempt, Reach};
pub use self::event::{Event, LogRecord};
pub use self::filter::{Filter, VerdictFilter};
pub use self::join::Join;
pub use self::lines::{AtEnd, Location};
pub use self::log::{Log, LogEnd};
pub use self::machines::Machines;
pub use self::merge::{CheckedLog, MergedLogs};
pub use self::reader::{Damage, LogEntry, LogItem, LogReader};
pub use self::request::{Disposition, LoggedRequest, SentRetry};
