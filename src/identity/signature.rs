//! One HTTP message signature (RFC 9421).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::error::Error;
use super::key::Key;

/// A member each of Signature-Input and Signature.
pub(super) struct MessageSignature {
    pub input: String,
    pub signature: String,
}

impl MessageSignature {
    /// `components` pairs each serialized identifier with its value.
    pub fn new(
        key: &Key,
        label: &str,
        components: [(&str, &str); 2],
        parameters: &str,
    ) -> Result<Self, Error> {
        let [(first, first_value), (second, second_value)] = components;
        let input = format!("({first} {second});{parameters}");
        let base = format!(
            "{first}: {first_value}\n{second}: {second_value}\n\"@signature-params\": {input}"
        );
        Ok(Self {
            signature: format!("{label}=:{}:", STANDARD.encode(key.sign(&base)?)),
            input: format!("{label}={input}"),
        })
    }
}
