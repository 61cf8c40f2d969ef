//! Certificates made to order, and sites that present them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType, IsCa, Issuer,
    KeyPair,
};
use rustls::{ServerConfig, SupportedProtocolVersion};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::support::{Gate, Site, raw_site};

/// A certificate that is not signed yet.
pub struct Draft {
    pub params: CertificateParams,
    pub key: KeyPair,
}

pub struct Cert {
    pub signed: rcgen::Certificate,
    pub issuer: Issuer<'static, KeyPair>,
}

/// TLS in front of a plain site.
pub struct TlsSite {
    pub behind: Site,
    pub port: u16,
    handshakes: Arc<AtomicUsize>,
}

/// A certificate for `a.test` and `b.test`.
pub fn leaf() -> Draft {
    let mut params = CertificateParams::new(["a.test".into(), "b.test".into()]).unwrap();
    params.distinguished_name = named("leaf");
    Draft { params, key: KeyPair::generate().unwrap() }
}

pub fn ca(name: &str) -> Draft {
    let mut params = CertificateParams::default();
    params.distinguished_name = named(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    Draft { params, key: KeyPair::generate().unwrap() }
}

/// Starts a gate whose `ca_file` holds `trusted`.
pub fn gate_trusting(trusted: &Cert, settings: &str) -> Gate {
    let mut gate = Gate::prepare(settings);
    std::fs::write(gate.path("site-ca.pem"), trusted.signed.pem()).unwrap();
    gate.serve();
    gate
}

pub fn server_config(chain: &[&Cert], version: &'static SupportedProtocolVersion) -> ServerConfig {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let key = chain[0].issuer.key().serialize_der().try_into().unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let chain = chain.iter().map(|it| it.signed.der().clone()).collect();
    let certified = rustls::sign::CertifiedKey::new(chain, key);
    ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(certified)))
}

/// One DER value.
pub fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![short],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [vec![tag], length, content].concat()
}

impl Draft {
    /// Makes the certificate say that its issuer is at these URLs.
    pub fn aia(mut self, urls: &[&str]) -> Self {
        let ca_issuers = der(0x06, &[&[0x2b, 6, 1, 5, 5, 7, 48, 2]]);
        let describe = |url: &&str| der(0x30, &[&ca_issuers, &der(0x86, &[url.as_bytes()])]);
        let content = der(0x30, &[&urls.iter().flat_map(describe).collect::<Vec<_>>()]);
        let extension = CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], content);
        self.params.custom_extensions.push(extension);
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut CertificateParams)) -> Self {
        change(&mut self.params);
        self
    }

    pub fn expired(self) -> Self {
        self.with(|it| it.not_after = rcgen::date_time_ymd(2001, 2, 3))
    }

    pub fn marked_as_ca(self) -> Self {
        self.with(|it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained))
    }

    pub fn key(self, algorithm: &'static rcgen::SignatureAlgorithm) -> Self {
        Self { key: KeyPair::generate_for(algorithm).unwrap(), ..self }
    }

    pub fn signed_by(self, issuer: &Cert) -> Cert {
        let signed = self.params.signed_by(&self.key, &issuer.issuer).unwrap();
        Cert { signed, issuer: Issuer::new(self.params, self.key) }
    }

    pub fn self_signed(self) -> Cert {
        let signed = self.params.self_signed(&self.key).unwrap();
        Cert { signed, issuer: Issuer::new(self.params, self.key) }
    }
}

impl Cert {
    pub fn der(&self) -> &[u8] {
        self.signed.der()
    }
}

impl TlsSite {
    pub async fn start(chain: &[&Cert]) -> Self {
        Self::with(server_config(chain, &rustls::version::TLS13)).await
    }

    pub async fn with(config: ServerConfig) -> Self {
        let (behind, handshakes) = (Site::http(super::RULES).await, Arc::<AtomicUsize>::default());
        let (acceptor, plain) = (TlsAcceptor::from(Arc::new(config)), behind.port);
        let begun = handshakes.clone();
        let port = raw_site(move |tcp| {
            begun.fetch_add(1, Relaxed);
            let accepted = acceptor.accept(tcp);
            async move {
                let mut tls = accepted.await?;
                let mut site = TcpStream::connect(("127.0.0.1", plain)).await?;
                copy_bidirectional(&mut tls, &mut site).await
            }
        });
        Self { port: port.await, behind, handshakes }
    }

    pub fn url(&self, path: &str) -> String {
        self.url_at("a.test", path)
    }

    pub fn url_at(&self, host: &str, path: &str) -> String {
        format!("https://{host}:{}{path}", self.port)
    }

    /// Counts the handshakes that were begun, including those that failed.
    pub fn handshakes(&self) -> usize {
        self.handshakes.load(Relaxed)
    }
}

fn named(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}
