//! The key directory: the response in which sites find the public keys.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;

use super::key::{Error, Key};
use crate::digest::Sha256;
use crate::target::Origin;

pub struct Directory {
    /// The public keys, as a JWK Set.
    pub body: String,
    /// The signatures in these headers are valid only for this body, served from this origin.
    pub headers: [(&'static str, String); 4],
}

impl Directory {
    pub const MEDIA_TYPE: &str = "application/http-message-signatures-directory+json";

    /// Each key signs the response, which proves that the publisher holds the private key.
    pub fn new(
        origin: &Origin,
        keys: &[Key],
        created: Timestamp,
        expires: Timestamp,
    ) -> Result<Self, Error> {
        let jwks: Vec<_> = keys.iter().map(Key::jwk).collect();
        let body = format!(r#"{{"keys":[{}]}}"#, jwks.join(","));
        let digest = format!("sha-256=:{}:", STANDARD.encode(Sha256::of(body.as_bytes()).0));
        let authority = origin.authority().to_string();
        let components = [("\"@authority\";req", &*authority), ("\"content-digest\"", &*digest)];

        let (mut inputs, mut signatures) = (Vec::new(), Vec::new());
        for (number, key) in (1..).zip(keys) {
            let parameters = format!(
                "created={};expires={};keyid=\"{}\";tag=\"http-message-signatures-directory\"",
                created.as_second(),
                expires.as_second(),
                key.id()
            );
            let signed = key.sign(&format!("sig{number}"), components, &parameters)?;
            inputs.push(signed.input);
            signatures.push(signed.signature);
        }
        let headers = [
            // Compression on the way would break the digest.
            ("Cache-Control", "max-age=86400, no-transform".into()),
            ("Content-Digest", digest),
            ("Signature-Input", inputs.join(", ")),
            ("Signature", signatures.join(", ")),
        ];
        Ok(Self { body, headers })
    }
}
