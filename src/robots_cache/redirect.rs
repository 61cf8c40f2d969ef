//! Where a redirect leads (RFC 3986, section 5.2), and the cookies that it sets for the next request.
//!
//! The `url` crate would respell the path and query as a browser does, and a site that compares
//! bytes would not know its own URL again.

use std::collections::HashMap;

use cookie_store::CookieStore;
use http::header::{LOCATION, SET_COOKIE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue};
use percent_encoding::{CONTROLS, percent_encode};
use url::Url;

use crate::robots::remove_dot_segments;
use crate::target::{Host, Target, TargetError};

/// How many bytes of Set-Cookie headers one fetch takes.
const MAX_COOKIE_BYTES: usize = 64 * 1024;

/// A cookie goes back only to the host that set it, whatever its Domain says.
///
/// The store takes text and a cookie may hold any bytes, so cookies are read and written as Latin-1.
#[derive(Default)]
pub(super) struct CookieJar {
    by_host: HashMap<Host, CookieStore>,
    size: usize,
}

impl CookieJar {
    pub fn store(&mut self, from: &Target, headers: &HeaderMap) {
        let Ok(url) = Url::parse(&from.to_string()) else { return };
        for line in headers.get_all(SET_COOKIE) {
            if self.size + line.len() > MAX_COOKIE_BYTES {
                continue;
            }
            self.size += line.len();
            let text = encoding_rs::mem::decode_latin1(line.as_bytes());
            // A malformed cookie is ignored (RFC 6265, section 5.2).
            let _ = self.by_host.entry(from.origin.host.clone()).or_default().parse(&text, &url);
        }
    }

    pub fn has_any_from(&self, host: &Host) -> bool {
        self.by_host.contains_key(host)
    }

    pub fn header_for(&self, target: &Target) -> Option<HeaderValue> {
        let store = self.by_host.get(&target.origin.host)?;
        let mut cookies = store.matches(&Url::parse(&target.to_string()).ok()?);
        // Longer paths come first (RFC 6265, section 5.4).
        cookies.sort_by_key(|cookie| (std::cmp::Reverse(cookie.path.len()), cookie.name()));
        let pairs: Vec<_> = cookies.iter().map(|it| [it.name(), it.value()].join("=")).collect();
        let text = Some(pairs.join("; ")).filter(|text| !text.is_empty())?;
        HeaderValue::from_bytes(&encoding_rs::mem::encode_latin1_lossy(&text)).ok()
    }
}

pub(super) fn is_redirect(head: &Parts) -> bool {
    match head.status.as_u16() {
        300..=303 | 307 | 308 => true,
        305..400 => head.headers.contains_key(LOCATION),
        _ => false,
    }
}

/// Only the bytes that cannot be sent are percent-encoded, each as itself in whatever charset.
pub(super) fn resolve(base: &Target, location: &[u8]) -> Result<Target, TargetError> {
    let location = percent_encode(location.trim_ascii(), CONTROLS).to_string();
    let reference = location.split('#').next().unwrap_or_default();
    let (origin, path) = (&base.origin, base.path.path());
    let url = match reference.as_bytes() {
        [] => base.to_string(),
        [b'/', b'/', ..] => format!("{}:{reference}", origin.scheme.as_str()),
        [b'/', ..] => format!("{origin}{reference}"),
        [b'?', ..] => format!("{origin}{path}{reference}"),
        _ if has_scheme(reference) => reference.to_owned(),
        _ => format!("{origin}{}/{reference}", path.rsplit_once('/').unwrap_or_default().0),
    };
    let mut target: Target = url.parse().or_else(|error| {
        // Browsers put up with too few or too many slashes before the host.
        let repaired = Url::parse(&base.to_string()).and_then(|base| base.join(reference));
        repaired.map_err(|_| error)?.as_str().parse()
    })?;
    // `url` was built from the origin as it is shown, without the dot.
    target.origin.trailing_dot |= origin.trailing_dot && target.origin.host == origin.host;
    let mut path = remove_dot_segments(target.path.path().as_bytes());
    path.extend(target.path.query().into_iter().flat_map(|query| "?".bytes().chain(query.bytes())));
    Ok(Target { path: path.try_into().map_err(|_| TargetError::Malformed)?, ..target })
}

fn has_scheme(reference: &str) -> bool {
    reference.split_once(':').is_some_and(|(scheme, _)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_and_keeps_its_spelling() {
        let base = "https://a.test/b/c?q".parse().unwrap();
        for (location, url) in [
            (&b"d"[..], "https://a.test/b/d"),
            (b"", "https://a.test/b/c?q"),
            (b"?r=http://x/../#part", "https://a.test/b/c?r=http://x/../"),
            (b"../../d/./e/..", "https://a.test/d/"),
            (b"//B.test:81", "https://b.test:81/"),
            (b"HTTP://b.test//d?", "http://b.test//d?"),
            (b"http:///b.test/d", "http://b.test/d"),
            (b"/caf\xe9 x?\xff", "https://a.test/caf%E9%20x?%FF"),
            ("//bücher.test/é".as_bytes(), "https://xn--bcher-kva.test/%C3%A9"),
            (br"/{a}\|^%7e/%2e/?b='c'", r"https://a.test/{a}\|^%7e/%2e/?b='c'"),
        ] {
            assert_eq!(resolve(&base, location).unwrap().to_string(), url);
        }
        assert_eq!(resolve(&base, b"ftp://b.test/"), Err(TargetError::Scheme));
    }

    #[test]
    fn a_trailing_dot_stays_with_its_host() {
        let base = "http://intranet./robots.txt".parse().unwrap();
        assert!(resolve(&base, b"/r.txt").unwrap().origin.trailing_dot);
        assert!(!resolve(&base, b"//b.test/r.txt").unwrap().origin.trailing_dot);
    }

    #[test]
    fn a_cookie_returns_as_it_came_to_its_own_host_and_path() {
        let lines: [&[u8]; 7] = [
            b"a=old",
            b"a=\"caf\xe9%20=\"; Domain=a.test; HttpOnly",
            b"b=1; Path=/deep",
            b"c=1; Secure",
            b"gone=1",
            b"gone=; Max-Age=0",
            b"malformed",
        ];
        let headers = lines.map(|line| (SET_COOKIE, HeaderValue::from_bytes(line).unwrap()));
        let mut jar = CookieJar::default();
        jar.store(&"https://a.test/robots.txt".parse().unwrap(), &headers.into_iter().collect());

        let sent = |url: &str| jar.header_for(&url.parse().unwrap());
        assert_eq!(sent("https://a.test/").unwrap().as_bytes(), b"a=\"caf\xe9%20=\"; c=1");
        assert_eq!(sent("http://a.test:81/deep/x").unwrap().as_bytes(), b"b=1; a=\"caf\xe9%20=\"");
        assert_eq!(sent("https://www.a.test/"), None);
    }
}
