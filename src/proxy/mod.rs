//! The listeners, and HTTP between a client and the gate.
//!
//! [`server`] accepts a [`connection`], and [`dispatch`] finds out what it speaks: HTTP, TLS to
//! intercept, or a [`tunnel`]. On a port of `listen_tls`, the [`stream`] first takes off the TLS that
//! lies around all of those. HTTP is served as a [`session`]. Plain, intercepted and transparent
//! traffic differ only in how their session starts; from there they share the path in [`request`],
//! which asks the gate and then relays the site's [`body`] or writes a [`local`] response.
//! A `run` without a gate of its own hands its connections to a [`remote`] gate instead.

/// Warns at most once in ten seconds per call site, for warnings whose rate the network decides.
macro_rules! warn_throttled {
    ($($message:tt)*) => {{
        static THROTTLE: $crate::throttle::Throttle =
            $crate::throttle::Throttle::new(std::time::Duration::from_secs(10));
        if THROTTLE.allows() {
            tracing::warn!($($message)*);
        }
    }};
}

mod address_scope;
mod body;
mod connection;
mod destination;
mod dispatch;
mod handshake;
mod hello;
mod incoming;
mod interim;
mod local;
mod remote;
mod request;
mod server;
mod session;
mod stream;
mod tunnel;

#[cfg(fuzzing)]
pub use self::hello::raw_server_name;
pub use self::incoming::{Entrance, Incoming, PortKind};
#[cfg(fuzzing)]
pub use self::interim::{InterimState, InterimStream};
pub use self::remote::relay_to;
pub use self::server::{Proxy, warn_of_failed_accept};
