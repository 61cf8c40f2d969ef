//! What `crawlgate run` and `crawlgate env` need to put a crawler behind a gate.
//!
//! [`Trust`] writes the files that make clients trust the CA, and [`Variables`] points clients at
//! those files and at the proxy. The command starts through [`SignalForwarder`], or inside an
//! [`isolate::Sandbox`]. A [`Counter`] watches the audit log, for the [`StatusLine`] and the
//! summary. `cli/run.rs` puts these steps in order.

mod child;
mod chromium;
mod counts;
mod discovery;
mod folder;
mod inherited;
pub mod isolate;
mod java;
pub mod shell;
mod status_line;
mod trust;
mod variables;

pub use self::child::{SignalForwarder, exit_code};
pub use self::counts::Counter;
pub use self::discovery::{GateInfo, fetch_ca};
pub use self::folder::RunFolder;
pub use self::status_line::StatusLine;
pub use self::trust::Trust;
pub use self::variables::{ProxyUrl, Variables};
