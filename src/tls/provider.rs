//! The cipher suites of both sides, in the gate's order of preference.

use std::sync::Arc;

use rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{CryptoProvider, SupportedKxGroup};

/// AES-128 comes first, as in browsers. rustls would choose AES-256, whose key schedule uses
/// SHA-384, for which most processors have no instructions.
pub(super) fn provider_with(kx_groups: Vec<&'static dyn SupportedKxGroup>) -> Arc<CryptoProvider> {
    let mut provider = CryptoProvider { kx_groups, ..default_provider() };
    provider.cipher_suites.sort_by_key(|it| it.suite() != TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}
