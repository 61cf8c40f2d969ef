//! Running a crawler behind a gate: its environment, its process, and the summary for its user.

mod child;
mod counts;
mod discovery;
mod folder;
mod git;
pub mod isolate;
mod java;
mod proxy_url;
pub mod shell;
mod status_line;
mod summary;
mod trust;
mod variables;
mod wget;

pub use self::child::{SignalForwarder, exit_code};
pub use self::counts::Counter;
pub use self::discovery::{GateInfo, fetch_ca};
pub use self::folder::RunFolder;
pub use self::proxy_url::ProxyUrl;
pub use self::status_line::StatusLine;
pub use self::summary::Summary;
pub use self::trust::Trust;
pub use self::variables::Variables;
