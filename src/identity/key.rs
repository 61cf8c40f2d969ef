//! An Ed25519 key, and its file.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair, Signature};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rustls::pki_types::PrivateKeyDer;

use super::error::{Error, MAKE_ONE};
use crate::digest::Sha256;
use crate::{state, tls};

/// The key of RFC 9421, appendix B.1.4.
pub(super) const TEST_KEY_ID: &str = "poqkLGiymh_W0uP6PZFw-dvez3QJT5SolqXBCW38r0U";

pub struct Key {
    pair: Ed25519KeyPair,
    id: String,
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
        // Many versions of OpenSSL cannot read PKCS#8 v2.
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
        let (id, x) = (&self.id, public(&self.pair));
        format!(r#"{{"kty":"OKP","crv":"Ed25519","kid":"{id}","x":"{x}","use":"sig"}}"#)
    }

    pub(super) fn sign(&self, message: &str) -> Result<Signature, Error> {
        Ok(self.pair.try_sign(message.as_bytes())?)
    }
}

fn public(pair: &Ed25519KeyPair) -> String {
    URL_SAFE_NO_PAD.encode(pair.public_key())
}
