//! Hop-by-hop headers (RFC 9110, section 7.6.1). All others pass as they are, in their order.

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};

static HOP_BY_HOP: [HeaderName; 6] =
    [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE, PROXY_AUTHORIZATION, PROXY_AUTHENTICATE];

pub fn for_site(head: &mut Parts, websocket: bool) {
    let headers = &mut head.headers;
    let takes_trailers = tokens(headers, TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));
    strip(headers, |_| false);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if websocket {
        upgrade_to_websocket(headers);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
}

pub fn for_client(headers: &mut HeaderMap, websocket: bool) {
    // A site must not be able to pass for the gate.
    strip(headers, |name| name.starts_with("crawlgate-"));
    if websocket {
        upgrade_to_websocket(headers);
    }
}

/// Whether the request opens a WebSocket. No other upgrade is passed on: it would take the
/// connection's later requests out of the gate's sight.
pub fn is_websocket(head: &Parts) -> bool {
    head.method == Method::GET && head.version == Version::HTTP_11 && names_websocket(&head.headers)
}

pub fn names_websocket(headers: &HeaderMap) -> bool {
    tokens(headers, UPGRADE).any(|token| token.eq_ignore_ascii_case(b"websocket"))
}

/// hyper undoes only chunking, so dropping the header would leave any other coding unlabelled.
pub fn unknown_transfer_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING).any(|coding| {
        !coding.eq_ignore_ascii_case(b"chunked") && !coding.eq_ignore_ascii_case(b"identity")
    })
}

fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let chunked = headers.contains_key(TRANSFER_ENCODING);
    let nominated: Vec<HeaderName> = tokens(headers, CONNECTION)
        .filter(|token| {
            ![&b"keep-alive"[..], b"close"].iter().any(|it| token.eq_ignore_ascii_case(it))
        })
        .filter_map(|token| HeaderName::from_bytes(token).ok().filter(|name| name != HOST))
        .collect();
    let goes = |name: &HeaderName| {
        HOP_BY_HOP.contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection" | "proxy-authentication-info")
            // Transfer-Encoding overrides it, and the two must not travel on (RFC 9112, 6.3).
            || (chunked && name == CONTENT_LENGTH)
            || nominated.contains(name)
            || also(name.as_str())
    };
    if !headers.keys().any(goes) {
        return;
    }
    // Rebuilt, because `remove` moves the last header into the gap.
    let mut name = None;
    for (next_name, value) in std::mem::replace(headers, HeaderMap::with_capacity(headers.len())) {
        if let Some(next_name) = next_name {
            name = (!goes(&next_name)).then_some(next_name);
        }
        if let Some(name) = &name {
            headers.append(name, value);
        }
    }
}

fn upgrade_to_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// HTTP/2 lets a client split Cookie, and HTTP/1 does not (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(cookie) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, cookie);
    }
}

/// The members of a comma-separated header.
fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lists = headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
    lists
        .flat_map(|list| list.split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|it| !it.is_empty())
}
