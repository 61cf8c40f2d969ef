//! One reading of a host's state in the fleet, with its times moved to this gate's clock.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::pacing::clocks::Clocks;
use crate::pacing::rules::{Counters, Pace};

pub struct SharedPace {
    /// The moment of the reading, on this gate's clock and the server's.
    pub now: Clocks,
    pub pace: Pace,
    /// None if no gate has written any.
    pub counters: Option<Counters>,
    /// The server has nothing on the host.
    pub is_new: bool,
    /// It was written before the server's clock was set back, and is read as if that were now.
    pub is_from_future: bool,
    /// Until when a gate that is about to send keeps the others away, and its token.
    pub hold: Option<(Instant, String)>,
    /// The latest time at which a request may have left without being recorded.
    pub unrecorded: Option<Instant>,
    /// The same for all of the shard's hosts, after it has lost data.
    pub emptied: Option<Instant>,
    /// The oldest request that is waiting, by matched agent.
    pub waiting: BTreeMap<String, WaitingRequest>,
}

pub struct WaitingRequest {
    pub gate: String,
    pub arrived: Instant,
    pub due: Instant,
}
