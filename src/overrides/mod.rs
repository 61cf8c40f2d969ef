//! Where [overrides](crate::policy::overrides) are kept: in the state directory, and in a gate.

mod file;
mod live;
mod sources;

pub use self::live::LiveOverrides;
pub use self::sources::OverrideSources;
