//! `[identity]`, and a client's own `identity`. [`declare_table`] explains the notation.

use std::path::PathBuf;
use std::sync::Arc;

use toml::de::DeValue;
use url::Url;

use super::declare::declare_table;
use super::error::Error;
use super::table::{Declared, Table};
use super::value::{self, Parsed};
use crate::policy::identity::{DIRECTORY_PATH, IdentityUrl, SignatureAgent, SigningIdentity};

declare_table! {
    /// Who runs the crawl, as sites are told.
    pub struct Identity = "identity" {
        name: Option<String> = get(value::line);
        contact: Option<String> = get(value::line);
        url: Option<IdentityUrl> = get(url);
        key_file: Option<PathBuf> = path();
        previous_keys: Vec<PathBuf> = paths() or Vec::new();
        signature_agent: SignatureAgent = get(value::signature_agent) or SignatureAgent::String;
    }
}

declare_table! {
    pub struct ClientIdentity = "client.identity" {
        /// Required, as is `key_file`.
        url: Option<IdentityUrl> = get(url);
        key_file: Option<PathBuf> = path();
        previous_keys: Vec<PathBuf> = paths() or Vec::new();
    }
}

impl Identity {
    /// What signs for the clients that have no identity of their own.
    pub(super) fn signing(&self) -> Option<Arc<SigningIdentity>> {
        let (url, key_file) = self.url.clone().zip(self.key_file.clone())?;
        Some(Arc::new(SigningIdentity { url, key_file, previous_keys: self.previous_keys.clone() }))
    }
}

impl ClientIdentity {
    pub(super) fn signing(self, client: &Table<'_>) -> Result<Arc<SigningIdentity>, Error> {
        let (url, key_file) = self.url.zip(self.key_file).ok_or_else(|| {
            let example = "identity = { url = \"https://bot.example\", key_file = \"bot.key\" }";
            let name = Self::KEYS.table;
            client.error("identity", format!("`{name}` needs both keys, as in {example}"))
        })?;
        Ok(Arc::new(SigningIdentity { url, key_file, previous_keys: self.previous_keys }))
    }
}

fn url(value: &DeValue<'_>) -> Parsed<IdentityUrl> {
    let what = "the HTTPS origin that serves your key directory, such as \"https://bot.example\"";
    value::from_text(value, what, |text| {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "https")?;
        // Anything else in the URL, credentials included, is left over.
        let origin = url.origin().ascii_serialization();
        let has_path = match url.as_str().strip_prefix(&origin)? {
            "/" => false,
            DIRECTORY_PATH => true,
            _ => return None,
        };
        Some(IdentityUrl { origin: origin.parse().ok()?, has_path })
    })
}
