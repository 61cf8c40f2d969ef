//! State that several gates share on Valkey or Redis: one server, a Cluster, or a primary that
//! sentinels name. Every step is one atomic script on a server's clock, and no call waits longer
//! than `fleet.timeout`.

mod clears;
mod client;
mod discovery;
mod entries;
mod error;
mod heartbeat;
mod overrides;
mod paces;
mod script;
mod servers;
mod shard;
mod shard_map;

pub use self::client::{Fleet, FleetHealth};
pub use self::entries::{Claimed, Lease};
pub use self::error::Outage;
pub use self::heartbeat::{FAILOVER_OVERLAP, HEARTBEAT};
pub use self::overrides::OverrideStamps;
pub use self::paces::{Hold, PaceSnapshot, PaceWrite};
