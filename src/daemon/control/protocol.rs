//! What a command can ask. The answer is a `Result`, whose error is a message.

use serde::{Deserialize, Serialize};

use crate::admin::ExplainParams;
use crate::target::Host;

/// The longest line that a gate reads.
pub const MAX_REQUEST_SIZE: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    Reload,
    Status(Option<Host>),
    Preview(Vec<ExplainParams>),
    /// The overrides on disk have changed. The answer comes once they are in force.
    ApplyOverrides,
}
