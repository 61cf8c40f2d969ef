//! The certificates that the operator trusts.

use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;

use super::certificate::Certificate;
use super::error::Error;
use super::pem;

/// The system's roots and those in `upstream.ca_file`.
#[derive(Debug)]
pub struct TrustedRoots {
    pub(super) store: RootCertStore,
    ca_file: Vec<Certificate>,
}

impl TrustedRoots {
    pub fn load(ca_file: Option<&Path>) -> Result<Self, Error> {
        let mut roots = Self { store: RootCertStore::empty(), ca_file: Vec::new() };
        roots.store.add_parsable_certificates(system_roots());
        if let Some(path) = ca_file {
            let hint = "ca_file must name a file of PEM certificates";
            for root in pem::certificates(path, hint)? {
                roots.ca_file.extend(Certificate::parse(&root));
                (roots.store.add(root))
                    .map_err(|_| Error::file(path, "holds a malformed certificate", hint))?;
            }
        }
        if roots.store.is_empty() {
            tracing::warn!(
                "no root certificates were found, so every HTTPS site will fail; \
                 install the system's ca-certificates, or set upstream.ca_file"
            );
        }
        Ok(roots)
    }

    pub(super) fn in_ca_file(&self, der: &CertificateDer<'_>) -> Option<&Certificate> {
        self.ca_file.iter().find(|listed| listed.der == *der)
    }
}

impl PartialEq for TrustedRoots {
    fn eq(&self, other: &Self) -> bool {
        (&self.store.roots, &self.ca_file) == (&other.store.roots, &other.ca_file)
    }
}

/// The system's roots, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub fn system_roots() -> Vec<CertificateDer<'static>> {
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::warn!("skipped some of the system's root certificates: {error}");
    }
    found.certs
}
