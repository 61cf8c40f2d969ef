//! The listeners, and HTTP between a client and the gate. Plain, intercepted and transparent
//! traffic differ only in how a session starts; from there they share one request path.

mod body;
mod connection;
mod counter;
mod dispatch;
mod handshake;
mod hello;
mod interim;
mod listener;
mod local;
mod parse;
mod rejected_streams;
mod request;
mod serve;
mod session;
mod state;
mod stream;
mod tunnel;
mod warn;

pub use self::state::Proxy;
