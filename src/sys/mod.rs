//! Every call that only Linux has, behind small safe functions. The rest of the program uses these
//! and portable POSIX calls. Nothing here knows about gates, crawlers or settings.

#![allow(unsafe_code, reason = "some system calls have no safe wrapper")]

pub mod channel;
pub mod file;
pub mod memory;
pub mod namespace;
pub mod other_process;
pub mod process;
pub mod range_lock;
pub mod seccomp;
pub mod socket;
pub mod socket_owner;
pub mod usage;
