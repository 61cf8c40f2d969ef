//! Certificate and key files, however they were saved.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Error;
use crate::text;

/// The limit is far above any bundle of roots, and stops the read if a path names a device.
const MAX_SIZE: u64 = 16 << 20;

/// Reads at least one certificate. `hint` is the fix to suggest for a file that holds none.
pub fn certificates(path: &Path, hint: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let bytes = read(path)?;
    if x509_parser::parse_x509_certificate(&bytes).is_ok() {
        return Ok(vec![bytes.into()]);
    }
    let text = normalize(&bytes);
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(Error::file(path, "holds no PEM certificate", hint)),
        Err(_) => Err(Error::file(path, "holds PEM that is cut short or malformed", hint)),
    }
}

/// Reads a PKCS#8, PKCS#1 or SEC1 key.
pub fn key(path: &Path, hint: &str) -> Result<PrivateKeyDer<'static>, Error> {
    let text = normalize(&read(path)?);
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(Error::file(path, "is encrypted", "make a plain copy with `openssl pkey`"));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| Error::file(path, "holds no PEM private key", hint))
}

/// The contents of all PEM blocks, whatever their labels, or of none if any block is malformed.
pub(super) fn blocks(bytes: &[u8]) -> Vec<Vec<u8>> {
    let blocks = pem::parse_many(normalize(bytes)).unwrap_or_default();
    blocks.into_iter().map(Pem::into_contents).collect()
}

/// Writes a certificate as RFC 7468 asks.
pub fn encode(certificate: &CertificateDer) -> String {
    encode_block("CERTIFICATE", certificate)
}

pub fn encode_key(key: &PrivateKeyDer) -> String {
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    encode_block(label, key.secret_der())
}

fn encode_block(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
    let Err(error) = read else { return Ok(bytes) };
    let hint = match error.kind() {
        io::ErrorKind::PermissionDenied => "run as a user who may read it",
        _ => "check the path; a relative one starts from the folder of the settings file",
    };
    Err(Error::file(path, format_args!("cannot be read: {error}"), hint))
}

/// Trims the lines, drops blank ones, and separates blocks that were concatenated without a
/// newline.
fn normalize(bytes: &[u8]) -> String {
    let lines = text::decode_ascii(bytes).replace("----------", "-----\n-----");
    let lines = lines.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}
