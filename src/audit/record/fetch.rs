//! The gate's own fetches.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::digest::Sha256;
use crate::policy::entry::Resource;
use crate::target::Origin;

/// The end of a fetch of robots.txt, tdmrep.json or ai.txt (events `robots`, `tdmrep`, `ai_txt`).
#[derive(Clone, Debug)]
pub struct Fetch<'a> {
    pub resource: Resource,
    pub origin: &'a Origin,
    pub outcome: FetchOutcome,
    pub status: Option<u16>,
    /// Logged under the event's name, as in `robots_sha256`.
    pub sha256: Option<&'a Sha256>,
    pub error: Option<&'a str>,
    /// It carried a crawler's Cookie or Authorization.
    pub with_credentials: bool,
}

/// The end of a fetch of an intermediate certificate that a site left out (event `aia`).
#[derive(Serialize)]
pub struct Aia<'a> {
    pub url: String,
    /// The site whose chain names `url`.
    pub origin: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Of the file, if it holds certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<&'a Sha256>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FetchOutcome {
    Rules,
    Unchanged,
    Missing,
    Unreachable,
}

impl Fetch<'_> {
    pub fn event(&self) -> &'static str {
        match self.resource {
            Resource::Robots => "robots",
            Resource::Tdmrep => "tdmrep",
            Resource::AiTxt => "ai_txt",
        }
    }
}

impl Serialize for Fetch<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("origin", &format_args!("{}", self.origin))?;
        map.serialize_entry("outcome", &self.outcome)?;
        if let Some(status) = &self.status {
            map.serialize_entry("status", status)?;
        }
        if let Some(sha256) = self.sha256 {
            map.serialize_entry(&format_args!("{}_sha256", self.event()), sha256)?;
        }
        if let Some(error) = self.error {
            map.serialize_entry("error", error)?;
        }
        if self.with_credentials {
            map.serialize_entry("with_credentials", &true)?;
        }
        map.end()
    }
}

impl FetchOutcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rules => "rules",
            Self::Unchanged => "unchanged",
            Self::Missing => "missing",
            Self::Unreachable => "unreachable",
        }
    }
}
