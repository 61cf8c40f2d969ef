//! The control socket, through which commands ask a running gate. Each gate has one in `control/` of
//! its state directory, which only the owner may enter. A request and its answer are a line of JSON
//! each.

mod client;
mod directory;
mod protocol;
mod server;

pub use self::client::ControlClient;
pub use self::directory::GateKind;
pub(super) use self::server::{ControlServer, Controls};
