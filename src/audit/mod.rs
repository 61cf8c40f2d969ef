//! The audit log: its records, the one writer, and the tools that read it back.

pub mod chain;
mod files;
mod id;
mod link;
pub mod read;
mod record;
mod redact;
pub mod replay;
pub mod report;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod write;

pub use files::{has_files, is_log, log_in, saved_head};
pub use id::Id;
pub use link::Head;
pub use record::*;
pub use redact::redact;
pub use write::{AuditLog, Error, Observer};
