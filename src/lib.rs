//! crawlgate is a forward proxy that makes any crawler obey robots.txt.
//!
//! The library's public part is the [`robots`] matcher, which the proxy itself uses.

// Each module imports only from the groups below its own.

// Commands and wiring.
#[doc(hidden)]
pub mod cli;
mod daemon;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod isolate;
mod launch;

// Listeners.
mod admin;
mod proxy;

// The decision.
mod gate;

// What the gate knows about sites.
mod cache;
mod pace;

// The outside world.
mod audit;
mod fleet;
mod state;
mod store;
mod tls;
mod upstream;

// Settings and policy: no I/O on the request path, no clock.
mod config;
mod policy;

// Parsers, plain types and small tools.
mod digest;
pub mod robots;
mod sharded;
mod silence;
mod target;
mod text;
