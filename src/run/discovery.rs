//! How a running gate is found: it publishes `gate.json` in its state directory.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConnection, StreamOwned};
use serde::{Deserialize, Serialize};

use super::trust::{BUNDLE_VARIABLES, inherited_roots};
use super::variables::ProxyUrl;
use crate::state;
use crate::target::Host;
use crate::tls::ListenerClient;

const FILE_NAME: &str = "gate.json";
const VERSION: u32 = 1;
/// The most bytes to read, which is far more than a chain of certificates takes.
const MAX_SIZE: u64 = 64 << 10;
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);

/// All that a client must know of a gate. Unlike the settings, this is readable by every user.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct GateInfo {
    v: u32,
    pub address: SocketAddr,
    pub ca_pem: String,
    /// The certificate of a gate that takes only TLS. It is named by its path, since a reload renews it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cert_file: Option<PathBuf>,
}

impl GateInfo {
    /// Describes a gate that listens at `address`.
    pub fn new(address: SocketAddr, ca_pem: &str) -> Self {
        Self {
            v: VERSION,
            address: Self::reachable(address),
            ca_pem: ca_pem.into(),
            cert_file: None,
        }
    }

    /// The gate's URL, without credentials. Under TLS, this reads the certificate.
    pub fn url(&self) -> anyhow::Result<ProxyUrl> {
        let host = Host::Ip(self.address.ip());
        let tls = self.cert_file.as_ref().map(|file| ListenerClient::of_certificate(file, host));
        Ok(ProxyUrl { address: self.address, credentials: None, tls: tls.transpose()? })
    }

    /// Where a listener is reached from this machine. A wildcard address becomes loopback.
    pub fn reachable(mut address: SocketAddr) -> SocketAddr {
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        address
    }

    /// The gate that is published in `state_dir`, if that gate still answers.
    pub fn of_running_gate(state_dir: &Path) -> Option<Self> {
        let gate = Self::read(state_dir)?;
        let served = fetch_ca(gate.address, gate.url().ok()?.tls.as_ref()).ok()?;
        (served == gate.ca_pem).then_some(gate)
    }

    /// Whether this process trusts the gate's CA already, as it does after `env` or inside a `run`.
    pub fn is_trusted(&self) -> bool {
        let ca = CertificateDer::from_pem_slice(self.ca_pem.as_bytes());
        ca.is_ok_and(|ca| inherited_roots(BUNDLE_VARIABLES).contains(&ca))
    }

    pub fn publish(&self, state_dir: &Path) -> io::Result<()> {
        state::replace(&state_dir.join(FILE_NAME), &serde_json::to_vec(self)?, state::PUBLIC)
    }

    /// Removes the file, unless a gate that started later has replaced it.
    pub fn unpublish(&self, state_dir: &Path) {
        if Self::read(state_dir).as_ref() == Some(self) {
            // A file that stays behind does no harm, since its gate does not answer.
            let _ = fs::remove_file(state_dir.join(FILE_NAME));
        }
    }

    fn read(state_dir: &Path) -> Option<Self> {
        let file = BufReader::new(File::open(state_dir.join(FILE_NAME)).ok()?.take(MAX_SIZE));
        serde_json::from_reader(file).ok().filter(|info: &Self| info.v == VERSION)
    }
}

/// Fetches `/ca.pem` from a gate's proxy port.
pub fn fetch_ca(address: SocketAddr, tls: Option<&ListenerClient>) -> io::Result<String> {
    let mut tcp = TcpStream::connect_timeout(&address, FETCH_TIMEOUT)?;
    tcp.set_read_timeout(Some(FETCH_TIMEOUT))?;
    let Some(ListenerClient { config, name }) = tls.cloned() else {
        return ask_for_ca(tcp, address);
    };
    let mut session = ClientConnection::new(config, name).map_err(io::Error::other)?;
    session.complete_io(&mut tcp).map_err(|error| {
        io::Error::other(format!(
            "TLS failed: {error}; the port must be one of listen_tls, the URL must have a name \
             from its certificate, and SSL_CERT_FILE must name a private issuer"
        ))
    })?;
    ask_for_ca(StreamOwned::new(session, tcp), address)
}

fn ask_for_ca(mut stream: impl Read + Write, address: SocketAddr) -> io::Result<String> {
    stream.write_all(format!("GET /ca.pem HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let deadline = tokio::time::Instant::now() + FETCH_TIMEOUT;
    let mut response = Vec::new();
    let mut chunk = [0; 4096];
    while let Ok(length @ 1..) = stream.read(&mut chunk) {
        response.extend_from_slice(&chunk[..length]);
        if response.len() as u64 > MAX_SIZE || tokio::time::Instant::now() > deadline {
            break;
        }
    }
    match String::from_utf8_lossy(&response).split_once("\r\n\r\n") {
        Some((_, body)) if body.starts_with("-----BEGIN CERTIFICATE-----") => Ok(body.into()),
        Some((head, _)) if head.contains("https://") => {
            Err(io::Error::other("that port takes only TLS, so put https:// before its name"))
        }
        _ => Err(io::Error::other("something else listens there")),
    }
}
