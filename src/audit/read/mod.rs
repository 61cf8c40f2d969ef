//! Reads a log back, a record at a time.

mod event;
mod filter;
mod join;
mod lines;
mod merge;
mod reader;
mod request;

pub use self::event::{Event, LogRecord};
pub use self::filter::{Filter, VerdictFilter};
pub use self::join::Join;
pub use self::lines::{Location, Log};
pub use self::merge::MergedLogs;
pub use self::reader::{LogEntry, LogItem, LogReader};
pub use self::request::{Disposition, LoggedRequest, SentRetry};
