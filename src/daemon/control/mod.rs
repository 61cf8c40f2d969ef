//! The control socket, through which commands ask a running gate. Each gate has one in `control/` of
//! its state directory, which only the owner may enter. A request is one line of JSON. So is its
//! answer, a `Result` whose error is a message for the user.

mod client;
mod directory;
mod server;

use serde::{Deserialize, Serialize};

pub use self::client::ControlClient;
pub use self::directory::GateKind;
pub(super) use self::server::listen;
use crate::admin::ExplainParams;
use crate::target::Host;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ControlRequest {
    Reload,
    Status(Option<Host>),
    Preview(Vec<ExplainParams>),
    /// The overrides on disk have changed. The answer comes once they are in force.
    ApplyOverrides,
}
