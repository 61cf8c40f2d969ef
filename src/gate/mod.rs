//! Every request goes through [`Gate::admit`], in `decision.rs`, and only the permit that it
//! gives can send one.

mod arrival;
mod body;
mod caller;
mod context;
mod decision;
mod exchange;
mod explain;
mod hang_up;
mod heartbeat;
mod hosts;
mod lookup;
mod outcome;
mod pacing;
mod page_scan;
mod permit;
mod preview;
mod refusal;
mod response_headers;
mod scan_room;
mod snapshot;
mod stages;
mod state;
mod stream_scan;
mod unnamed;
mod wait_message;

pub use self::body::CountedBody;
pub use self::caller::{Caller, ListenerKind};
pub use self::context::RequestContext;
pub use self::decision::Admission;
pub use self::exchange::Exchange;
pub use self::explain::{Explanation, Query};
pub use self::heartbeat::Interim;
pub use self::hosts::HostStatus;
pub use self::permit::Forwarded;
pub use self::preview::Preview;
pub use self::refusal::{Description, Refusal, Refused};
pub use self::snapshot::ConfigSnapshot;
pub use self::state::Gate;
