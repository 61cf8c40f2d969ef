//! What the operator has ordered with `crawlgate site`. It wins over the settings.

mod entry;
mod index;
mod set;
#[cfg(test)]
mod tests;

pub use self::entry::{Override, OverrideAction};
pub use self::index::Overrides;
pub use self::set::OverrideSet;
