//! Who may fetch what, and for how long an answer holds. No I/O, no clock.

pub mod address;
pub mod challenge;
pub mod client;
pub mod domain;
pub mod entry;
pub mod evaluate;
pub mod file;
pub mod host_index;
pub mod identity;
pub mod loopback;
pub mod media_type;
pub mod overrides;
pub mod pacing;
pub mod pattern;
pub mod restriction;
pub mod retry_after;
pub mod secrets;
pub mod site;
pub mod sniff;
pub mod usage;
pub mod verdict;
