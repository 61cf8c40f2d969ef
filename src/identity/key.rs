//! An Ed25519 key: its file, its public half, and the signatures that it makes.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::error::Unspecified;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use rustls::pki_types::PrivateKeyDer;

use crate::digest::Sha256;
use crate::{state, tls};

/// The id of the test key in RFC 9421, appendix B.1.4, whose private half is published.
pub(super) const TEST_KEY_ID: &str = "poqkLGiymh_W0uP6PZFw-dvez3QJT5SolqXBCW38r0U";
const MAKE_ONE: &str = "make one with `crawlgate identity keygen FILE`";

/// Why a key cannot be made, read or used. No message holds any part of a key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the signing key {0}")]
    Unreadable(tls::Error),
    #[error("the signing key {} is not an Ed25519 key; {MAKE_ONE}", .0.display())]
    NotEd25519(PathBuf),
    #[error("the signing key {} is RFC 9421's test key, which anybody has; {MAKE_ONE}", .0.display())]
    TestKey(PathBuf),
    #[error("{} exists, and a key is never written over; name a new file", .0.display())]
    Exists(PathBuf),
    #[error("cannot write {}: {cause}; name a file in a folder that you may write to", .path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("the cryptography library failed")]
    Crypto(#[from] Unspecified),
    #[error("a signature does not fit a header")]
    Header(#[from] http::Error),
}

pub struct Key {
    pair: Ed25519KeyPair,
    id: String,
}

/// An HTTP message signature (RFC 9421), as one member each of Signature-Input and Signature.
pub(super) struct MessageSignature {
    pub input: String,
    pub signature: String,
}

impl Key {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let der = tls::pem::key(path, MAKE_ONE).map_err(Error::Unreadable)?;
        match Ed25519KeyPair::from_pkcs8(der.secret_der()).map(Self::new) {
            Ok(key) if key.id == TEST_KEY_ID => Err(Error::TestKey(path.into())),
            Ok(key) => Ok(key),
            Err(_) => Err(Error::NotEd25519(path.into())),
        }
    }

    /// Makes a key, and writes it to a new file that only its owner may read.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let pair = Ed25519KeyPair::generate()?;
        // Write PKCS#8 v1, because many versions of OpenSSL cannot read v2.
        let pem = tls::pem::encode_key(&PrivateKeyDer::Pkcs8(pair.to_pkcs8v1()?.as_ref().into()));
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::Exists(path.into()),
            _ => Error::Unwritable { path: path.into(), cause },
        };
        let mut file = state::create(path, state::PRIVATE).map_err(failed)?;
        (file.write_all(pem.as_bytes()).and_then(|()| file.sync_all()))
            .inspect_err(|_| drop(fs::remove_file(path)))
            .map_err(failed)?;
        Ok(Self::new(pair))
    }

    /// The JWK thumbprint (RFC 7638).
    pub fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn new(pair: Ed25519KeyPair) -> Self {
        let jwk = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#, public(&pair));
        Self { pair, id: URL_SAFE_NO_PAD.encode(Sha256::of(jwk.as_bytes()).0) }
    }

    /// The public half, as a member of a JWK Set.
    pub(super) fn jwk(&self) -> String {
        let id = &self.id;
        let x = public(&self.pair);
        format!(r#"{{"kty":"OKP","crv":"Ed25519","kid":"{id}","x":"{x}","use":"sig"}}"#)
    }

    /// Signs a message. `components` pairs each serialized identifier with its value.
    pub(super) fn sign(
        &self,
        label: &str,
        components: [(&str, &str); 2],
        parameters: &str,
    ) -> Result<MessageSignature, Error> {
        let [(first, first_value), (second, second_value)] = components;
        let input = format!("({first} {second});{parameters}");
        let base = format!(
            "{first}: {first_value}\n{second}: {second_value}\n\"@signature-params\": {input}"
        );
        let signature = STANDARD.encode(self.pair.try_sign(base.as_bytes())?);
        Ok(MessageSignature {
            input: format!("{label}={input}"),
            signature: format!("{label}=:{signature}:"),
        })
    }
}

fn public(pair: &Ed25519KeyPair) -> String {
    URL_SAFE_NO_PAD.encode(pair.public_key())
}
