//! State that several gates share on a Valkey or Redis server. Every step is one atomic script on
//! the server's clock, and no call waits longer than `fleet.timeout`.

mod client;
mod entries;
mod error;
mod overrides;
mod paces;
mod script;

pub use self::client::{Fleet, HEARTBEAT};
pub use self::entries::{Claimed, Lease};
pub use self::error::Outage;
pub use self::paces::{Hold, PaceSnapshot, PaceWrite};
