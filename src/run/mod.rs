//! Putting a crawler behind a gate: what it must be told, and what its user is told about it.

mod child;
mod counts;
mod folder;
pub mod isolate;
mod java;
mod notice;
pub mod shell;
mod status_line;
mod summary;
mod trust;
mod variables;

pub use self::child::{Signals, exit_code};
pub use self::counts::Counter;
pub use self::folder::RunFolder;
pub use self::notice::{Notice, ask_for_ca};
pub use self::status_line::StatusLine;
pub use self::summary::Summary;
pub use self::trust::Trust;
pub use self::variables::Variables;
