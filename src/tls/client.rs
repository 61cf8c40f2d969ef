//! TLS towards sites.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::kx_group;

use super::error::Error;
use super::p521::Secp521r1;
use super::provider::provider_with;

/// Sites whose sessions can be resumed. A crawl returns to a site soon or not at all, and each one
/// remembered costs a copy of its certificate chain.
const RESUMABLE_SITES: usize = 1024;
/// rustls sizes its cache in tickets, at this many to a site.
const TICKETS_PER_SITE: usize = 8;

/// A client with a session cache of its own. The caller sets ALPN.
pub fn client_config(verifier: Arc<dyn ServerCertVerifier>) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::Config)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    config.resumption = Resumption::in_memory_sessions(RESUMABLE_SITES * TICKETS_PER_SITE);
    Ok(config)
}

/// A key is made for the first group in every handshake, so that is the cheapest. The others are
/// for sites that lack it.
pub fn provider() -> Arc<CryptoProvider> {
    provider_with(vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1, &Secp521r1])
}
