//! Certificate and key files, however they were saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Error;

/// Far more than any bundle of roots, and a bound for a path that names a device.
const MAX_SIZE: u64 = 16 << 20;

/// Reads at least one certificate. `mend` is the advice for a file that holds none.
pub fn certificates(path: &Path, mend: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let bytes = read(path)?;
    if x509_parser::parse_x509_certificate(&bytes).is_ok() {
        return Ok(vec![bytes.into()]);
    }
    match CertificateDer::pem_slice_iter(text(&bytes).as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(Error::file(path, "holds no PEM certificate", mend)),
        Err(_) => Err(Error::file(path, "holds PEM that is cut short or malformed", mend)),
    }
}

/// Reads a PKCS#8, PKCS#1 or SEC1 key.
pub fn key(path: &Path, mend: &str) -> Result<PrivateKeyDer<'static>, Error> {
    let text = text(&read(path)?);
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(Error::file(path, "is encrypted", "make a plain copy with `openssl pkey`"));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| Error::file(path, "holds no PEM private key", mend))
}

/// Writes a certificate as RFC 7468 asks.
pub fn encode(certificate: &CertificateDer) -> String {
    let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes))
        .map_err(|error| Error::unreadable(path, &error))?;
    Ok(bytes)
}

/// PEM is ASCII, so dropping all else undoes UTF-16 and byte-order marks, even those in the middle
/// of files that were joined.
fn text(bytes: &[u8]) -> String {
    let ascii: String =
        bytes.iter().filter(|byte| matches!(byte, 1..0x80)).map(|&byte| char::from(byte)).collect();
    let lines = ascii.replace("----------", "-----\n-----");
    lines.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect()
}
