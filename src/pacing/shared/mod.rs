//! A host's state as a fleet shares it. A gate reads it, runs the same rules on it as on its own,
//! and writes back what has changed, unless another gate has come first.

mod fields;
mod reserve;
mod state;
#[cfg(test)]
mod tests;
mod update;

pub use self::reserve::{KEY_LINGER, SharedSlot, SlotRequest};
pub use self::update::{read, update};
