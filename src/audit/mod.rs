//! The audit log: its records, the one writer, and the tools that read it back.

mod files;
mod link;
mod record;
mod write;

pub use link::Head;
pub use record::*;
pub use write::{AuditLog, Error, Observer};
