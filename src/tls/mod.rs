//! TLS on both sides of the gate. This module makes configurations and judges certificates; the
//! connections themselves are in `proxy/` and `upstream/`.
//!
//! Towards crawlers, an [`Authority`] mints a certificate for each host, signed by the CA that
//! `ca.rs` creates or reads. Towards sites, a [`Verifier`] checks the chain against the
//! [`TrustedRoots`]. If a site has left out an intermediate, the handshake fails with an
//! [`IncompleteChain`]; `upstream` then fetches the certificate into [`Intermediates`] and connects
//! again. [`explain()`] puts any other failure into plain words. A site with legacy TLS meets the
//! same verifier, which then gets its chain from a [`ServerFlight`].
//!
//! The ports of `listen_tls` present the operator's [`ListenerCertificate`].

mod authority;
mod ca;
mod certificate;
mod crypto;
mod explain;
mod intermediates;
mod listener;
pub mod pem;
pub mod record;
mod server_flight;
#[cfg(test)]
mod tests;
mod verifier;

use std::fmt;
use std::path::{Path, PathBuf};

pub use self::authority::Authority;
pub use self::ca::CaCertificate;
pub use self::certificate::server_name;
pub use self::crypto::client_config;
pub use self::explain::{
    OLD_TLS, RENEGOTIATION, explain, lacks_common_cipher, no_common_cipher, unsupported,
};
pub use self::intermediates::Intermediates;
pub use self::listener::{ListenerCertificate, ListenerClient};
pub use self::server_flight::{ServerFlight, Suite};
pub use self::verifier::{IncompleteChain, NoVerifier, TrustedRoots, Verifier, system_roots};
use crate::state;

/// Why certificates cannot be loaded or issued.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    State(#[from] state::Error),
    #[error("{} {cause}; {hint}", .path.display())]
    File { path: PathBuf, cause: String, hint: String },
    #[error("cannot make a certificate: {0}")]
    Certificate(rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Config(rustls::Error),
}

impl Error {
    fn file(path: &Path, cause: impl fmt::Display, hint: impl Into<String>) -> Self {
        Self::File { path: path.into(), cause: cause.to_string(), hint: hint.into() }
    }
}
