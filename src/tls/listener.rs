//! TLS between a client and the gate's own port: the certificate that `listen_tls` presents, and the
//! client's side of it, which `env` and `run --proxy` need.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use rustls::crypto::aws_lc_rs::sign;
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};

use super::certificate::{Certificate, server_name, timestamp};
use super::{Error, TrustedRoots, Verifier, crypto, pem};
use crate::config::Settings;
use crate::target::Host;

const CERTIFICATE_HINT: &str =
    "set tls.cert_file to the gate's certificate in PEM, followed by any intermediates";
const KEY_HINT: &str = "set tls.key_file to the private key of tls.cert_file";

/// The certificate of `listen_tls`, checked against its key.
#[derive(Clone)]
pub struct ListenerCertificate {
    pub config: Arc<ServerConfig>,
    pub expires: Timestamp,
}

/// How to reach a gate that has an `https://` URL.
#[derive(Clone)]
pub struct ListenerClient {
    pub config: Arc<ClientConfig>,
    /// The name in the URL, which the gate's certificate must have.
    pub name: ServerName<'static>,
}

impl ListenerCertificate {
    /// Reads the files that the settings name. Returns `None` if `listen_tls` is not set.
    pub fn load(settings: &Settings) -> Result<Option<Self>, Error> {
        match (&settings.tls.cert_file, &settings.tls.key_file) {
            (Some(cert_file), Some(key_file)) if !settings.listen_tls.is_empty() => {
                Self::read(cert_file, key_file).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn read(cert_file: &Path, key_file: &Path) -> Result<Self, Error> {
        let chain = pem::certificates(cert_file, CERTIFICATE_HINT)?;
        let leaf = parse(&chain[0], cert_file)?;
        let key = sign::any_supported_type(&pem::key(key_file, KEY_HINT)?)
            .map_err(|_| Error::file(key_file, crypto::UNSUPPORTED_KEY, KEY_HINT))?;
        if key.public_key().as_ref() != Some(&leaf.public_key) {
            let cause =
                format!("is not the key of the first certificate in {}", cert_file.display());
            let hint = "replace tls.cert_file and tls.key_file together, and put the gate's own \
                        certificate before its issuers";
            return Err(Error::file(key_file, cause, hint));
        }
        let [begins, expires] = [leaf.not_before, leaf.not_after].map(timestamp);
        let now = Timestamp::now();
        if now > expires {
            return Err(Error::file(cert_file, format!("expired at {expires}"), "renew it"));
        }
        if now < begins {
            let cause = format!("is not valid until {begins}");
            return Err(Error::file(cert_file, cause, "check this machine's clock"));
        }
        let mut config = crypto::server_template()?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        config.cert_resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
        Ok(Self { config: config.into(), expires })
    }
}

impl ListenerClient {
    /// Trusts the system's roots, and the certificates in `ca_file`.
    pub fn new(host: &Host, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let verifier = Verifier::new(TrustedRoots::load(ca_file)?, Arc::default());
        let config = crypto::client_config(Arc::new(verifier))?.into();
        Ok(Self { config, name: server_name(host)? })
    }

    /// Trusts the gate that presents `cert_file`. It is called by `address` if the certificate has
    /// that, or else by the certificate's first name.
    pub fn of_certificate(cert_file: &Path, address: Host) -> anyhow::Result<Self> {
        let leaf = parse(&pem::certificates(cert_file, CERTIFICATE_HINT)?[0], cert_file)?;
        let has_address = leaf.check_name(&server_name(&address)?).is_ok();
        let mut names = leaf.names.iter().filter(|name| !has_address && !name.starts_with('*'));
        Self::new(&names.find_map(|name| name.parse().ok()).unwrap_or(address), Some(cert_file))
    }

    /// The name as a URL spells it.
    pub fn host(&self) -> Host {
        match &self.name {
            ServerName::IpAddress(ip) => Host::Ip((*ip).into()),
            name => Host::Name(name.to_str().as_ref().into()),
        }
    }
}

fn parse(der: &[u8], file: &Path) -> Result<Certificate, Error> {
    Certificate::parse(der)
        .ok_or_else(|| Error::file(file, "holds a malformed certificate", CERTIFICATE_HINT))
}
