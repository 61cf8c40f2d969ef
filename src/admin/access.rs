//! Access control. The operator's browser reaches loopback too, so other sites' pages are kept out.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Request, StatusCode};

use super::reply::ErrorReply;
use crate::config::Secret;
use crate::digest::Sha256;
use crate::target::split_authority;

/// Refuses a request that was meant for another server or sent by another site's page.
///
/// A page can point its own name at this listener (DNS rebinding), so without a token only
/// loopback's names are served. With a token any name is served, because such a page cannot get the
/// token, and a browser never sends it by itself.
pub fn check_addressing<B>(request: &Request<B>, token: Option<&Secret>) -> Result<(), ErrorReply> {
    if request.uri().authority().is_some() {
        return Err(ErrorReply::bad_request("this is the admin listener, not the proxy"));
    }
    let headers = request.headers();
    // HTTP/1.0 health checks send no Host. Browsers always do.
    if token.is_none() && !headers.get_all(HOST).iter().all(names_loopback) {
        let message =
            "Host must be localhost or a loopback address; to use a name, set admin.token";
        return Err(ErrorReply::new(StatusCode::FORBIDDEN, message));
    }
    let is_own = |origin| headers.get(HOST).is_some_and(|host| is_origin_of(host, origin));
    if !headers.get_all(ORIGIN).iter().all(is_own) {
        let message =
            "Origin differs from Host; other sites' pages may not call the admin listener";
        return Err(ErrorReply::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

pub fn check_token(headers: &HeaderMap, token: Option<&Secret>) -> Result<(), ErrorReply> {
    let Some(token) = token else { return Ok(()) };
    // Digests are compared, so that the time taken does not even tell the token's length.
    let digest = |token: &[u8]| Sha256::of(token.trim_ascii()).0;
    let expected = digest(token.expose().as_bytes());
    match headers.get(AUTHORIZATION).and_then(bearer) {
        Some(given) if verify_slices_are_equal(&digest(given), &expected).is_ok() => Ok(()),
        _ => {
            let message =
                "the token is missing or wrong; send admin.token as Authorization: Bearer";
            Err(ErrorReply::new(StatusCode::UNAUTHORIZED, message)
                .with(WWW_AUTHENTICATE, r#"Bearer realm="crawlgate""#))
        }
    }
}

/// Whether a Host header names loopback. Any port will do, since an SSH tunnel changes the port.
fn names_loopback(host: &HeaderValue) -> bool {
    let authority = host.to_str().ok().and_then(|text| split_authority(text).ok());
    authority.is_some_and(|(host, _)| host.is_literal_loopback())
}

/// Whether `origin` has the authority `host`. Its scheme is https where a reverse proxy adds TLS.
fn is_origin_of(host: &HeaderValue, origin: &HeaderValue) -> bool {
    let origin = origin.as_bytes();
    let authority = origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"));
    authority.is_some_and(|authority| authority.eq_ignore_ascii_case(host.as_bytes()))
}

fn bearer(header: &HeaderValue) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"Bearer ";
    let (scheme, token) = header.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then_some(token)
}
