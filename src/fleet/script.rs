//! Loading the Lua scripts, and encoding their arguments.

use std::time::Duration;

/// Loads a script from this directory, after the prelude that all of them share.
macro_rules! script {
    ($file:literal) => {
        std::sync::LazyLock::new(|| {
            redis::Script::new(concat!(include_str!("prelude.lua"), include_str!($file)))
        })
    };
}
pub(super) use script;

/// The scripts count time in microseconds.
pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
