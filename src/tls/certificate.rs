//! What the gate reads from a certificate: a site's, an issuer's or its own listener's.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use rustls::CertificateError;
use rustls::pki_types::{
    CertificateDer, InvalidDnsNameError, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use x509_parser::oid_registry::{
    OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521, OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS,
};
use x509_parser::prelude::{
    ASN1Time, FromDer, GeneralName, ParsedExtension, SubjectPublicKeyInfo, X509Certificate,
};
use x509_parser::public_key::PublicKey;

use crate::target::{Host, Target};

const MAX_ISSUER_URLS: usize = 3;
const MAX_URL_LENGTH: usize = 1024;

/// A certificate that has been parsed, but not verified.
#[derive(Debug, PartialEq)]
pub(super) struct Certificate {
    pub der: CertificateDer<'static>,
    pub public_key: SubjectPublicKeyInfoDer<'static>,
    /// Where the issuer's certificate can be fetched (RFC 5280, section 4.2.2.1).
    pub issuer_urls: Vec<Target>,
    pub names: Vec<String>,
    pub not_before: UnixTime,
    pub not_after: UnixTime,
    subject: Vec<u8>,
    issuer: Vec<u8>,
}

impl Certificate {
    /// Ignores any bytes after the certificate.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (rest, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        Some(Self {
            der: der[..der.len() - rest.len()].to_vec().into(),
            public_key: parsed.public_key().raw.to_vec().into(),
            issuer_urls: issuer_urls(&parsed),
            subject: parsed.subject().as_raw().into(),
            issuer: parsed.issuer().as_raw().into(),
            names: names(&parsed),
            not_before: unix_time(parsed.validity().not_before),
            not_after: unix_time(parsed.validity().not_after),
        })
    }

    /// Whether this certificate names `other` as its issuer. No signature is checked.
    pub fn names_as_issuer(&self, other: &Self) -> bool {
        self.issuer == other.subject
    }

    pub fn check_dates(&self, time: UnixTime) -> Result<(), CertificateError> {
        let Self { not_before, not_after, .. } = *self;
        if time < not_before {
            return Err(CertificateError::NotValidYetContext { time, not_before });
        }
        if time > not_after {
            return Err(CertificateError::ExpiredContext { time, not_after });
        }
        Ok(())
    }

    /// Accepts the RSA and ECDSA keys that rustls does, and fails as rustls would for the others.
    pub fn check_key(&self) -> Result<(), CertificateError> {
        let (_, key) = SubjectPublicKeyInfo::from_der(&self.public_key)
            .map_err(|_| CertificateError::BadEncoding)?;
        let curve = key.algorithm.parameters.as_ref().and_then(|it| it.as_oid().ok());
        let has_known_curve =
            curve.is_some_and(|it| [OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521].contains(&it));
        match key.parsed() {
            Ok(PublicKey::RSA(rsa)) if (2048..=8192).contains(&rsa.key_size()) => Ok(()),
            Ok(PublicKey::RSA(_)) => Err(CertificateError::BadSignature),
            Ok(PublicKey::EC(_)) if has_known_curve => Ok(()),
            _ => Err(CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext {
                signature_algorithm_id: Vec::new(),
                public_key_algorithm_id: key.algorithm.algorithm.as_bytes().into(),
            }),
        }
    }

    pub fn check_name(&self, expected: &ServerName<'_>) -> Result<(), CertificateError> {
        let host = expected.to_str();
        let parent = host.split_once('.').filter(|_| matches!(expected, ServerName::DnsName(_)));
        let covers = |name: &String| match (name.strip_prefix("*."), parent) {
            (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
            _ => name.eq_ignore_ascii_case(&host),
        };
        if self.names.iter().any(covers) {
            return Ok(());
        }
        let (expected, presented) = (expected.to_owned(), self.names.clone());
        Err(CertificateError::NotValidForNameContext { expected, presented })
    }
}

/// The name that a certificate for `host` must have. Of the names that [`Host`] takes, rustls refuses
/// only those with a hyphen at an end of a label.
pub fn server_name(host: &Host) -> Result<ServerName<'static>, InvalidDnsNameError> {
    match host {
        Host::Ip(ip) => Ok((*ip).into()),
        Host::Name(name) => name.to_string().try_into(),
    }
}

pub(super) fn timestamp(time: UnixTime) -> Timestamp {
    let seconds = time.as_secs().try_into().unwrap_or(i64::MAX);
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}

fn issuer_urls(certificate: &X509Certificate<'_>) -> Vec<Target> {
    let descriptions = certificate.extensions().iter().flat_map(|it| match it.parsed_extension() {
        ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
        _ => &[],
    });
    descriptions
        .filter(|it| it.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS)
        .filter_map(|it| match it.access_location {
            GeneralName::URI(url) if url.len() <= MAX_URL_LENGTH => url.parse().ok(),
            _ => None,
        })
        .take(MAX_ISSUER_URLS)
        .collect()
}

/// The alternative names. If there are none, the common name counts, as it does for curl.
fn names(certificate: &X509Certificate<'_>) -> Vec<String> {
    let extension = certificate.subject_alternative_name().ok().flatten();
    let names: Vec<_> = (extension.iter().flat_map(|it| &it.value.general_names))
        .filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(octets) => Some(address(octets)?.to_string()),
            _ => None,
        })
        .collect();
    if !names.is_empty() {
        return names;
    }
    let common_names = certificate.subject().iter_common_name();
    common_names.filter_map(|name| Some(name.as_str().ok()?.to_owned())).collect()
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

fn unix_time(time: ASN1Time) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.timestamp().try_into().unwrap_or(0)))
}
