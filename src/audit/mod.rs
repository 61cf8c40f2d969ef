//! The audit log: its records, the one writer, and the tools that read it back.

mod record;

pub use record::*;
