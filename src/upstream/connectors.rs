//! The TLS clients for sites.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::client::danger::ServerCertVerifier;
use tokio_rustls::TlsConnector;

use crate::tls::{self, Intermediates, NoVerifier, TrustedRoots, Verifier};

/// For one version of what is trusted. A resumed session skips the certificate check, so sessions
/// last no longer than this, and those that were not verified are kept apart.
pub(super) struct Connectors {
    pub verifier: Arc<Verifier>,
    pub created: Timestamp,
    verified: ByProtocol,
    insecure: ByProtocol,
}

/// They share one session cache.
struct ByProtocol {
    any_version: TlsConnector,
    http1_only: TlsConnector,
}

impl Connectors {
    pub fn new(roots: TrustedRoots, fetched: &Arc<Intermediates>) -> Result<Self, tls::Error> {
        let verifier = Arc::new(Verifier::new(roots, fetched.clone()));
        Ok(Self {
            verified: ByProtocol::new(verifier.clone())?,
            insecure: ByProtocol::new(Arc::new(NoVerifier))?,
            verifier,
            created: Timestamp::now(),
        })
    }

    /// Whether they trust exactly these roots.
    pub fn trust(&self, roots: &TrustedRoots) -> bool {
        self.verifier.roots == *roots
    }

    pub fn get(&self, insecure: bool, http1_only: bool) -> &TlsConnector {
        let connectors = if insecure { &self.insecure } else { &self.verified };
        if http1_only { &connectors.http1_only } else { &connectors.any_version }
    }
}

impl ByProtocol {
    fn new(verifier: Arc<dyn ServerCertVerifier>) -> Result<Self, tls::Error> {
        let config = tls::client_config(verifier)?;
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self {
            any_version: offering(&[b"h2", b"http/1.1"]),
            http1_only: offering(&[b"http/1.1"]),
        })
    }
}
