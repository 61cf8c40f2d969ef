//! Every call that only Linux has. The rest of the program uses these and portable POSIX calls.

pub mod process;
pub mod socket;
pub mod usage;
