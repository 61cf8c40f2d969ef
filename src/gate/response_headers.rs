//! The response stage that edits headers for the client.

use http::header::{CONTENT_LENGTH, VIA};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version};

use crate::upstream::hop_by_hop::{self, HopByHop};

/// The one place where a response's headers are added or removed. The remaining headers keep their
/// order.
pub fn rewrite_headers<B>(
    response: &mut Response<B>,
    client_version: Version,
    via: Option<HeaderValue>,
) {
    let status = response.status();
    let headers = response.headers_mut();
    remove_unrelayed(headers);
    normalize_content_length(headers, status);
    if client_version == Version::HTTP_2 {
        trim_values(headers);
    }
    if status == StatusCode::SWITCHING_PROTOCOLS {
        hop_by_hop::upgrade_to_websocket(headers);
    }
    if let Some(via) = via {
        headers.append(VIA, via);
    }
    *response.version_mut() = client_version;
}

/// HTTP/2 would take a length or a hop-by-hop header among the trailers for an error.
pub fn rewrite_trailers(trailers: &mut HeaderMap) {
    trailers.remove(CONTENT_LENGTH);
    remove_unrelayed(trailers);
}

fn remove_unrelayed(headers: &mut HeaderMap) {
    let hop_by_hop = HopByHop::of(headers);
    // A site must not be able to pass for the gate.
    let is_removed =
        |name: &HeaderName| hop_by_hop.contains(name) || name.as_str().starts_with("crawlgate-");
    if headers.keys().any(is_removed) {
        hop_by_hop::remove_in_order(headers, is_removed);
    }
}

/// HTTP/1 clients put up with a length that is repeated, or wrong on a response that has no body.
/// HTTP/2 clients do not (RFC 9113, section 8.1.1).
fn normalize_content_length(headers: &mut HeaderMap, status: StatusCode) {
    let is_number = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    let mut values = headers.get_all(CONTENT_LENGTH).iter().map(HeaderValue::as_bytes);
    match (values.next(), values.next()) {
        (None, _) => return,
        (Some(only), None) if is_number(only) && status != StatusCode::NO_CONTENT => return,
        _ => {}
    }
    let agreed = {
        let mut lengths = hop_by_hop::tokens(headers, CONTENT_LENGTH)
            .map(|length| str::from_utf8(length).ok()?.parse::<u64>().ok());
        lengths.next().flatten().filter(|&first| lengths.all(|other| other == Some(first)))
    };
    match agreed.filter(|_| status != StatusCode::NO_CONTENT) {
        Some(length) => drop(headers.insert(CONTENT_LENGTH, length.into())),
        None => hop_by_hop::remove_in_order(headers, |name| name == CONTENT_LENGTH),
    }
}

/// Whitespace around a value is no part of it, and an error in HTTP/2 (RFC 9113, section 8.2.1).
fn trim_values(headers: &mut HeaderMap) {
    for value in
        headers.values_mut().filter(|value| value.as_bytes().trim_ascii().len() < value.len())
    {
        if let Ok(trimmed) = HeaderValue::from_bytes(value.as_bytes().trim_ascii()) {
            *value = trimmed;
        }
    }
}
