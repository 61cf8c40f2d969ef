//! TLS towards crawlers: a certificate for each host, minted when first asked for.

use std::iter;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use quick_cache::sync::Cache;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::sign;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use time::{Duration, OffsetDateTime};
use x509_parser::parse_x509_certificate;

use super::ca::{CLOCK_SKEW, CaCertificate, generate_key, random_serial};
use super::{Error, crypto};
use crate::config::Settings;
use crate::target::Host;

/// Minting costs one signature, less than the handshake that follows, so only the hosts being
/// crawled right now are worth their two kilobytes.
const CACHED_LEAVES: usize = 4096;
const LEAF_LIFETIME: Duration = Duration::days(7);
const RENEW_AFTER: Duration = Duration::days(1);
/// A common name holds only 64 characters, so the host is in the alternative name alone.
const LEAF_NAME: &str = "crawlgate intercepted site";

pub struct Authority {
    ca: CaCertificate,
    issuer: Issuer<'static, KeyPair>,
    /// All leaves share this key, which is generated at start and kept only in memory.
    leaf_key: KeyPair,
    leaf_signer: Arc<dyn SigningKey>,
    /// All of a leaf's configuration but its certificate.
    template: ServerConfig,
    leaves: Cache<Host, Leaf>,
}

#[derive(Clone)]
struct Leaf {
    config: Arc<ServerConfig>,
    /// When the leaf may be served. The times are on the wall clock, which is what crawlers check,
    /// and which keeps running during a suspend.
    served: Range<OffsetDateTime>,
}

impl Authority {
    /// Loads the operator's CA or the state directory's, creating the latter if necessary.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let mut ca = CaCertificate::open(settings)?;
        let key = ca.load_key()?;
        let issuer =
            Issuer::from_ca_cert_der(&ca.chain()[0], key).map_err(|_| unsupported_subject(&ca))?;
        let leaf_key = generate_key().map_err(Error::Certificate)?;
        let leaf_signer =
            sign::any_ecdsa_type(&PrivatePkcs8KeyDer::from(leaf_key.serialized_der()).into())
                .map_err(Error::Config)?;
        let template = crypto::server_template()?;
        let leaves = Cache::new(CACHED_LEAVES);
        let authority = Self { ca, issuer, leaf_key, leaf_signer, template, leaves };
        authority.check_issuer_name()?;
        Ok(authority)
    }

    /// The CA certificate, followed by the rest of its chain.
    pub fn pem(&self) -> &str {
        self.ca.pem()
    }

    pub fn path(&self) -> &Path {
        self.ca.path()
    }

    /// The configuration that presents a certificate for `host`, whatever the SNI says.
    pub fn server_config(&self, host: &Host) -> Result<Arc<ServerConfig>, Error> {
        self.server_config_at(host, OffsetDateTime::now_utc())
    }

    pub(super) fn server_config_at(
        &self,
        host: &Host,
        now: OffsetDateTime,
    ) -> Result<Arc<ServerConfig>, Error> {
        if let Some(leaf) = self.leaves.get(host).filter(|leaf| leaf.served.contains(&now)) {
            return Ok(leaf.config);
        }
        let expires = self.ca.expiry_after(now)?.min(now + LEAF_LIFETIME);
        let leaf = self.mint(host, now - CLOCK_SKEW..expires).map_err(Error::Certificate)?;
        // Send the CA too: Chromium can be told to trust a CA by its key only if the chain holds
        // it.
        let chain = iter::once(leaf).chain(self.ca.chain().iter().cloned()).collect();
        let certified = CertifiedKey::new(chain, Arc::clone(&self.leaf_signer));
        let mut config = self.template.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(certified));
        let config = Arc::new(config);
        let served = now..expires.min(now + RENEW_AFTER);
        self.leaves.insert(host.clone(), Leaf { config: Arc::clone(&config), served });
        Ok(config)
    }

    fn mint(
        &self,
        host: &Host,
        valid: Range<OffsetDateTime>,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, LEAF_NAME);
        params.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName((**name).try_into()?),
            Host::Ip(ip) => SanType::IpAddress(*ip),
        }];
        params.serial_number = Some(random_serial()?);
        (params.not_before, params.not_after) = (valid.start, valid.end);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?.into())
    }

    /// Refuses a CA whose subject rcgen cannot reproduce. rcgen keeps one value of each attribute,
    /// so with a subject such as `DC=a, DC=b` no client could trace a leaf to the CA.
    fn check_issuer_name(&self) -> Result<(), Error> {
        let now = OffsetDateTime::now_utc();
        let host = Host::Name("crawlgate.invalid".into());
        let leaf = self.mint(&host, now..now + LEAF_LIFETIME).map_err(Error::Certificate)?;
        match (parse_x509_certificate(&leaf), parse_x509_certificate(&self.ca.chain()[0])) {
            (Ok((_, leaf)), Ok((_, ca))) if leaf.issuer().as_raw() == ca.subject().as_raw() => {
                Ok(())
            }
            _ => Err(unsupported_subject(&self.ca)),
        }
    }
}

fn unsupported_subject(ca: &CaCertificate) -> Error {
    let cause = "has a subject that cannot be used as an issuer, such as one that repeats DC or OU";
    let hint = "issue an intermediate with a plain subject from it, and use that";
    Error::file(ca.path(), cause, hint)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::tests::new_authority;

    #[test]
    fn the_cache_of_leaves_is_bounded() {
        let (_dir, authority) = new_authority();
        for n in 0..CACHED_LEAVES + 100 {
            authority.server_config(&format!("h{n}.test").parse().unwrap()).unwrap();
        }
        assert!(authority.leaves.len() <= CACHED_LEAVES);
    }
}
