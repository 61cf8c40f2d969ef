//! What a page is stored under.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::index::{UrlHash, tag};
use crate::digest::Sha256;

/// A URL and a scope. One key can have several variants.
///
/// A request looks its key up in several tables, so the key is hashed once, when it is made.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    url_hash: UrlHash,
    scope_tag: u32,
    url: Arc<str>,
    scope: Sha256,
}

impl Key {
    /// `scope` is a digest of whatever else sets requests apart, such as the User-Agent and
    /// credentials.
    pub fn new(url: &str, scope: Sha256) -> Self {
        let scope_tag = tag(&scope) ^ crc32fast::hash(url.as_bytes());
        Self { url_hash: UrlHash::of(url), scope_tag, url: url.into(), scope }
    }

    pub fn url(&self) -> &Arc<str> {
        &self.url
    }

    pub fn url_hash(&self) -> UrlHash {
        self.url_hash
    }

    pub(super) fn scope(&self) -> Sha256 {
        self.scope
    }

    /// The tag covers the URL too. Among a million pages, two URLs may have the same tag of their own,
    /// and would then displace each other for ever.
    pub(super) fn scope_tag(&self) -> u32 {
        self.scope_tag
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.url_hash, self.scope_tag).hash(state);
    }
}
