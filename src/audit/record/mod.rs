//! The records of the log. Each is declared once, for writing and for reading: it borrows when it
//! is written, and owns its text when it is read. Fields are logged in the order of declaration.
//!
//! Times are `Duration`s, because the metrics need more precision than the log's milliseconds.

mod decision;
mod fetch;
mod fields;
mod handshake;
mod lifecycle;
mod overrides;
mod response;

pub use self::decision::*;
pub use self::fetch::*;
pub use self::fields::millis;
pub use self::handshake::*;
pub use self::lifecycle::*;
pub use self::overrides::*;
pub use self::response::*;
pub use crate::policy::verdict::{Reason, Verdict};
