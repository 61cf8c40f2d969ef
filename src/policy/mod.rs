//! Who may fetch what, and for how long an answer holds. No I/O, no clock.

pub mod entry;
pub mod usage;
