//! TLS on both sides: the CA and leaves that crawlers see, and the roots that sites must chain to.

mod authority;
mod ca;
mod client;
mod error;
pub mod pem;
#[cfg(test)]
mod tests;

pub use self::authority::Authority;
pub use self::ca::CaCertificate;
pub use self::client::{client_config, system_roots, trusted_roots};
pub use self::error::Error;
