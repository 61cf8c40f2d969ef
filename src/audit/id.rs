//! The id that ties a request's records together.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::digest::Sha256;

/// Names a request in the log and in `Crawlgate-Id`: 16 hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

impl Id {
    pub fn hex(self) -> hex::Buffer<8> {
        hex::Buffer::new().const_format(&self.0.to_be_bytes())
    }
}

/// Text that is not a hex number, as in a log that a script has rewritten, is hashed, so that a
/// decision and its response still match.
impl From<&str> for Id {
    fn from(text: &str) -> Self {
        Self(u64::from_str_radix(text, 16).unwrap_or_else(|_| {
            let Sha256(digest) = Sha256::of(text.to_ascii_lowercase().as_bytes());
            u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
        }))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.hex().as_str())
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.hex().as_str())
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::from(text.as_str()))
    }
}
