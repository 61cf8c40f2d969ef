//! Web Bot Auth: the operator's keys, the signature of a request, and the key directory.

mod directory;
mod error;
mod key;
mod keyring;
mod signature;
mod signer;
#[cfg(test)]
mod tests;

pub use self::directory::Directory;
pub use self::key::Key;
pub use self::keyring::Keyring;
pub use self::signer::{Signer, Signing, is_signed};
