//! A request for a site, as its sender wrote it.

use http::request::Parts;
use http::{Method, Version};

use super::hop_by_hop::names_websocket;
use super::upload::Upload;
use crate::target::Target;

/// For the gate's own fetches, where no crawler's applies.
pub const OWN_USER_AGENT: &str = concat!("crawlgate/", env!("CARGO_PKG_VERSION"));

/// Each attempt is made from it by [`prepare`](super::prepare::prepare), which asks for `target`
/// whatever path `head` holds.
pub struct SiteRequest {
    pub target: Target,
    /// The authority of its URL, or else its Host header, must be a spelling of `target`'s.
    pub head: Parts,
    pub body: Upload,
}

impl SiteRequest {
    /// No other upgrade is passed on: it would take the connection's later requests out of the
    /// gate's sight.
    pub fn is_websocket(&self) -> bool {
        let Parts { method, version, headers, .. } = &self.head;
        method == Method::GET && *version == Version::HTTP_11 && names_websocket(headers)
    }
}
