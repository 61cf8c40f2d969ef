//! Hop-by-hop headers (RFC 9110, section 7.6.1), which the gate relays in neither direction.

use http::header::{CONNECTION, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue};

/// The names that are hop-by-hop in one message.
pub struct HopByHop {
    chunked: bool,
    /// The names that the Connection header lists.
    listed: Vec<HeaderName>,
}

impl HopByHop {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut found = Self { chunked: false, listed: Vec::new() };
        for (name, value) in headers {
            found.chunked |= name == TRANSFER_ENCODING;
            if name == CONNECTION && !is_connection_option(value.as_bytes()) {
                let names =
                    members(value.as_bytes()).filter(|member| !is_connection_option(member));
                let names = names.filter_map(|member| HeaderName::from_bytes(member).ok());
                found.listed.extend(names.filter(|name| name != HOST));
            }
        }
        found
    }

    pub fn contains(&self, name: &HeaderName) -> bool {
        match name.as_str() {
            "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade" => true,
            "proxy-authenticate"
            | "proxy-authentication-info"
            | "proxy-authorization"
            | "proxy-connection" => true,
            // Transfer-Encoding overrides a length, which must then be removed (RFC 9112, 6.3).
            "content-length" if self.chunked => true,
            _ => self.listed.contains(name),
        }
    }
}

/// A copy of the headers that are not hop-by-hop.
pub fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let hop_by_hop = HopByHop::of(headers);
    let mut kept = HeaderMap::with_capacity(headers.keys_len());
    for (name, value) in headers.iter().filter(|(name, _)| !hop_by_hop.contains(name)) {
        kept.append(name, value.clone());
    }
    kept
}

pub fn accepts_trailers(headers: &HeaderMap) -> bool {
    tokens(headers, TE).any(|token| token.eq_ignore_ascii_case(b"trailers"))
}

pub fn names_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, UPGRADE).any(|token| token.eq_ignore_ascii_case(b"websocket"))
}

pub fn upgrade_to_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// hyper undoes only chunking, so dropping Transfer-Encoding would leave any other coding unlabelled.
pub fn has_unknown_transfer_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING)
        .any(|coding| !coding.eq_ignore_ascii_case(b"chunked") && !is_no_coding(coding))
}

/// Whether a transfer coding is one of the ways in which sites say that there is none.
pub(super) fn is_no_coding(coding: &[u8]) -> bool {
    coding.eq_ignore_ascii_case(b"identity") || coding.eq_ignore_ascii_case(b"none")
}

/// The members of a comma-separated header.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|value| members(value.as_bytes()))
}

/// Rebuilds the map, because [`HeaderMap::remove`] moves the last header into the gap.
pub fn remove_in_order(headers: &mut HeaderMap, is_removed: impl Fn(&HeaderName) -> bool) {
    let mut kept = None;
    for (name, value) in std::mem::replace(headers, HeaderMap::with_capacity(headers.len())) {
        if let Some(name) = name {
            kept = (!is_removed(&name)).then_some(name);
        }
        if let Some(name) = &kept {
            headers.append(name, value);
        }
    }
}

/// The members of one comma-separated value.
pub(super) fn members(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let members = list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    members.filter(|member| !member.is_empty())
}

fn is_connection_option(token: &[u8]) -> bool {
    token.eq_ignore_ascii_case(b"keep-alive") || token.eq_ignore_ascii_case(b"close")
}
