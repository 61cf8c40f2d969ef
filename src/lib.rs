//! crawlgate is a forward proxy that makes any crawler obey robots.txt.
//!
//! The library's public part is the [`robots`] matcher, which the proxy itself uses.

// Each module imports only from the groups below its own.

// Commands and wiring.
#[doc(hidden)]
pub mod cli;

// Listeners.

// The decision.

// What the gate knows about sites.

// The outside world.
mod audit;
mod state;
mod store;
mod tls;

// Settings and policy: no I/O on the request path, no clock.
mod config;
mod policy;

// Parsers and plain types.
mod digest;
pub mod robots;
mod target;
mod text;
