//! TLS on both sides: the CA and leaves that crawlers see, and how sites are verified.

mod authority;
mod ca;
mod certificate;
mod client;
mod error;
mod explain;
mod intermediates;
mod p521;
pub mod pem;
mod provider;
mod roots;
#[cfg(test)]
mod tests;
mod verifier;

pub use self::authority::Authority;
pub use self::ca::CaCertificate;
pub use self::client::client_config;
pub use self::error::Error;
pub use self::explain::{OLD_CIPHERS, RENEGOTIATION, explain, unsupported};
pub use self::intermediates::Intermediates;
pub use self::roots::{TrustedRoots, system_roots};
pub use self::verifier::{IncompleteChain, NoVerifier, Verifier};
