//! The files that make clients trust the gate's CA as well as all that they trusted before.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::parse_x509_certificate;

use super::java;
use super::variables::ProxyUrl;
use crate::digest::Sha256;
use crate::state;
use crate::tls::{pem, system_roots};

/// The variables by which clients take a PEM file of roots.
pub const BUNDLE_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
];
/// Separates the user's own wget settings from the gate's.
const WGET_MARKER: &str = "\n# Added by crawlgate\n";
const MAX_WGETRC_SIZE: u64 = 1 << 20;

/// Writes trust files. Each is named after a hash of its content, so a file that a shell or a crawler
/// relies on never changes, except to take a client's new password.
pub struct Trust {
    dir: PathBuf,
    ca: Vec<CertificateDer<'static>>,
    roots: Vec<CertificateDer<'static>>,
}

impl Trust {
    /// Files will be written to `dir`, which is made if need be.
    pub fn new(dir: &Path, ca_pem: &str) -> anyhow::Result<Self> {
        let ca: Vec<_> = CertificateDer::pem_slice_iter(ca_pem.as_bytes()).flatten().collect();
        ensure!(!ca.is_empty(), "the gate's CA certificate is not PEM; restart the gate");
        let named = BUNDLE_VARIABLES.into_iter().filter_map(env::var_os);
        let own = named.flat_map(|file| pem::certificates(file.as_ref(), "").unwrap_or_default());
        let mut roots: Vec<_> = system_roots().into_iter().chain(own).chain(ca.clone()).collect();
        // The CA comes first, for programs that read only one certificate.
        roots.sort_by_cached_key(|root| (!ca.contains(root), root.to_vec()));
        roots.dedup();
        // Java gives up on a whole store for one entry that it cannot read.
        roots.retain(|root| parse_x509_certificate(root).is_ok());
        state::prepare(dir)?;
        Ok(Self { dir: dir.into(), ca, roots })
    }

    pub fn bundle(&self) -> anyhow::Result<PathBuf> {
        let bundle: String = self.roots.iter().map(pem::encode).collect();
        write(self.path("roots", "pem", bundle.as_bytes()), bundle.as_bytes(), state::PUBLIC)
    }

    pub fn java_store(&self) -> anyhow::Result<PathBuf> {
        let store = java::trust_store(&self.roots);
        write(self.path("roots", "jks", &store), &store, state::PUBLIC)
    }

    /// wget takes a CA only from its settings, and reads only one file of the user's. This file
    /// therefore holds a copy of the user's settings, passwords included.
    pub fn wgetrc(&self, proxy: &ProxyUrl, bundle: &Path) -> anyhow::Result<PathBuf> {
        ensure!(
            !bundle.as_os_str().as_bytes().contains(&b'\n'),
            "wget cannot be given {bundle:?}; name a --state-dir without a line break"
        );
        let mut user = user_wgetrc();
        if proxy.credentials.is_some() {
            user = without_proxy_user(&user);
        }
        // The file names the proxy too, because wget prefers its settings to the variables.
        let settings = |proxy: String| {
            let ours = format!(
                "{WGET_MARKER}use_proxy = on\nhttp_proxy = {proxy}\nhttps_proxy = {proxy}\n\
                 no_proxy =\nca_certificate = "
            );
            [&user, ours.as_bytes(), bundle.as_os_str().as_bytes(), b"\n"].concat()
        };
        // Other users can list the file's name, so its hash leaves out the password.
        let path = self.path("wget", "rc", &settings(proxy.redacted()));
        write(path, &settings(proxy.expose()), state::PRIVATE)
    }

    /// The CA's public keys as Chromium names them: base64 of SHA-256, with commas between.
    pub fn key_hashes(&self) -> String {
        let certificates = self.ca.iter().filter_map(|der| parse_x509_certificate(der).ok());
        let hashes = certificates.map(|(_, ca)| STANDARD.encode(Sha256::of(ca.public_key().raw).0));
        hashes.collect::<Vec<_>>().join(",")
    }

    fn path(&self, stem: &str, extension: &str, content: &[u8]) -> PathBuf {
        let hash = hex::encode(&Sha256::of(content).0[..6]);
        self.dir.join(format!("{stem}-{hash}.{extension}"))
    }
}

fn write(path: PathBuf, bytes: &[u8], mode: u32) -> anyhow::Result<PathBuf> {
    if !fs::read(&path).is_ok_and(|found| found == bytes) {
        state::replace(&path, bytes, mode)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

/// The settings that wget would have read, less what an earlier `run` or `env` added.
fn user_wgetrc() -> Vec<u8> {
    let named = env::var_os("WGETRC").filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut text = Vec::new();
    if let Some(path) = named.or_else(|| Some(env::home_dir()?.join(".wgetrc")))
        && let Err(error) =
            File::open(&path).and_then(|file| file.take(MAX_WGETRC_SIZE).read_to_end(&mut text))
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("wget will go without the settings in {}: {error}", path.display());
    }
    text.truncate(memchr::memmem::find(&text, WGET_MARKER.as_bytes()).unwrap_or(text.len()));
    text
}

/// Drops `proxy_user`, which wget would prefer to the credentials in the proxy's URL.
fn without_proxy_user(settings: &[u8]) -> Vec<u8> {
    // In a key, wget ignores case, hyphens and underscores.
    let is_proxy_user = |line: &[u8]| {
        let key = line.iter().take_while(|&&byte| byte != b'=');
        key.filter(|byte| !b"-_ \t".contains(byte)).map(u8::to_ascii_lowercase).eq(*b"proxyuser")
    };
    let lines = settings.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| !is_proxy_user(line)).flatten().copied().collect()
}
