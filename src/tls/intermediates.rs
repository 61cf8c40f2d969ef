//! Certificates that were fetched because a site left them out of its chain.

use std::iter;
use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rustls::pki_types::CertificateDer;
use x509_parser::asn1_rs::{Any, Class, FromBer};

use super::certificate::Certificate;
use super::pem;
use crate::target::Target;

/// How many bytes of DER are kept. A few hundred intermediates issue nearly all of the web's
/// certificates.
const CAPACITY: u64 = 2 << 20;
/// The estimate is low so that the cache has few shards, each with room for the largest file.
const ESTIMATED_FILES: usize = 128;
const MAX_CERTIFICATES_PER_FILE: usize = 32;
/// The most certificates that are considered: the site's own and its possible issuers.
const MAX_CHAIN: usize = 10;
/// The most issuers that are followed in a row above a site's certificate.
const MAX_DEPTH: usize = 5;

type File = Arc<[Arc<Certificate>]>;

/// The fetched files, by URL. No certificate here is trusted: each only adds to what a site has
/// sent.
#[derive(Debug)]
pub struct Intermediates(Cache<String, File, BySize>);

/// The certificates that may lie between a site's certificate and a root.
pub(super) struct Issuers {
    pub certificates: Vec<CertificateDer<'static>>,
    /// Where more issuers can be fetched. The URLs that would fill a gap in the chain come first.
    pub urls: Vec<Target>,
}

#[derive(Clone)]
struct BySize;

impl Intermediates {
    /// Keeps a file's certificates and returns their number. The file is DER, PKCS#7 or PEM.
    pub fn insert(&self, url: &Target, file: &[u8]) -> usize {
        let mut found = certificates(file);
        if found.is_empty() {
            found = pem::blocks(file).iter().flat_map(|block| certificates(block)).collect();
        }
        let file: File = found.into_iter().take(MAX_CERTIFICATES_PER_FILE).map(Arc::new).collect();
        if !file.is_empty() {
            self.0.insert(url.to_string(), file.clone());
        }
        file.len()
    }

    /// Follows issuers' names up from `leaf`, through what the site `sent` and what is kept here.
    pub(super) fn issuers(&self, leaf: &Arc<Certificate>, sent: &[Arc<Certificate>]) -> Issuers {
        let mut known = sent.to_vec();
        let mut chain = vec![(leaf.clone(), 0)];
        let (mut gaps, mut alternatives) = (Vec::new(), Vec::new());
        for position in 0..MAX_CHAIN {
            let Some((child, depth @ ..MAX_DEPTH)) = chain.get(position).cloned() else { break };
            for file in child.issuer_urls.iter().filter_map(|url| self.0.get(&url.to_string())) {
                known.extend_from_slice(&file);
            }
            let mut urls = &mut gaps;
            for issuer in known.iter().filter(|it| child.names_as_issuer(it)) {
                urls = &mut alternatives;
                if chain.len() < MAX_CHAIN && chain.iter().all(|(it, _)| it != issuer) {
                    chain.push((issuer.clone(), depth + 1));
                }
            }
            urls.extend_from_slice(&child.issuer_urls);
        }
        Issuers {
            certificates: chain[1..].iter().map(|(it, _)| it.der.clone()).collect(),
            urls: [gaps, alternatives].concat(),
        }
    }
}

impl Default for Intermediates {
    fn default() -> Self {
        Self(Cache::with_weighter(ESTIMATED_FILES, CAPACITY, BySize))
    }
}

impl Weighter<String, File> for BySize {
    fn weight(&self, url: &String, file: &File) -> u64 {
        (url.len() + file.iter().map(|it| it.der.len()).sum::<usize>()) as u64
    }
}

fn certificates(der: &[u8]) -> Vec<Certificate> {
    let list = pkcs7_certificates(der).unwrap_or(der);
    elements(list).filter_map(|(encoded, _)| Certificate::parse(encoded)).collect()
}

/// The `certificates` of the SignedData in a ContentInfo (RFC 5652, sections 3 and 5.1).
fn pkcs7_certificates(der: &[u8]) -> Option<&[u8]> {
    let first = |der| elements(der).next().map(|(_, element)| element.data);
    let tagged_zero = |der| {
        let mut fields = elements(der).map(|(_, field)| field);
        fields.find(|it| it.class() == Class::ContextSpecific && it.tag().0 == 0).map(|it| it.data)
    };
    let content_info = first(der)?;
    let signed_data = first(tagged_zero(content_info)?)?;
    tagged_zero(signed_data)
}

/// The values that follow each other in `ber`, each with its encoding.
fn elements(mut ber: &[u8]) -> impl Iterator<Item = (&[u8], Any<'_>)> {
    iter::from_fn(move || {
        let (rest, element) = Any::from_ber(ber).ok()?;
        let encoded = &ber[..ber.len() - rest.len()];
        ber = rest;
        Some((encoded, element))
    })
}
