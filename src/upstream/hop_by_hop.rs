//! Hop-by-hop headers (RFC 9110, section 7.6.1), which the gate relays in neither direction.

use http::header::{
    CONNECTION, CONTENT_LENGTH, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};

static ALWAYS: [HeaderName; 6] =
    [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE, PROXY_AUTHORIZATION, PROXY_AUTHENTICATE];

/// The names that are hop-by-hop in one message.
pub struct HopByHop {
    chunked: bool,
    /// Those that Connection lists.
    listed: Vec<HeaderName>,
}

impl HopByHop {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_option = |token: &[u8]| {
            token.eq_ignore_ascii_case(b"keep-alive") || token.eq_ignore_ascii_case(b"close")
        };
        let listed = tokens(headers, CONNECTION)
            .filter(|token| !is_option(token))
            .filter_map(|token| HeaderName::from_bytes(token).ok().filter(|name| name != HOST));
        Self { chunked: headers.contains_key(TRANSFER_ENCODING), listed: listed.collect() }
    }

    pub fn contains(&self, name: &HeaderName) -> bool {
        ALWAYS.contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection" | "proxy-authentication-info")
            // Transfer-Encoding overrides it, and the two must not travel on (RFC 9112, 6.3).
            || (self.chunked && name == CONTENT_LENGTH)
            || self.listed.contains(name)
    }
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

/// hyper undoes only chunking, so dropping the header would leave any other coding unlabelled.
pub fn has_unknown_transfer_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING).any(|coding| {
        !coding.eq_ignore_ascii_case(b"chunked") && !coding.eq_ignore_ascii_case(b"identity")
    })
}

/// The members of a comma-separated header.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lists = headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
    lists
        .flat_map(|list| list.split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|it| !it.is_empty())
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
