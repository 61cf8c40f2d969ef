//! TLS towards sites.

use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use super::error::Error;
use super::pem;

/// Sites whose sessions can be resumed. A crawl returns to a site soon or not at all, and each one
/// remembered costs a copy of its certificate chain.
const RESUMABLE_SITES: usize = 1024;
/// rustls sizes its cache in tickets, at this many to a site.
const TICKETS_PER_SITE: usize = 8;

/// The system's roots and those in `extra_roots`.
pub fn trusted_roots(extra_roots: Option<&Path>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(system_roots());
    if let Some(path) = extra_roots {
        let hint = "ca_file must name a file of PEM certificates";
        for root in pem::certificates(path, hint)? {
            roots
                .add(root)
                .map_err(|_| Error::file(path, "holds a malformed certificate", hint))?;
        }
    }
    if roots.is_empty() {
        tracing::warn!(
            "no root certificates were found, so every HTTPS site will fail; \
             install the system's ca-certificates, or set upstream.ca_file"
        );
    }
    Ok(roots)
}

/// The caller sets ALPN.
pub fn client_config(roots: RootCertStore) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::Config)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::in_memory_sessions(RESUMABLE_SITES * TICKETS_PER_SITE);
    Ok(config)
}

/// A key is made for the first group in every handshake, so that is the cheapest. The other two
/// are for old sites.
pub fn provider() -> Arc<CryptoProvider> {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..default_provider() })
}

/// The system's roots, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub fn system_roots() -> Vec<CertificateDer<'static>> {
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::warn!("skipped some of the system's root certificates: {error}");
    }
    found.certs
}
