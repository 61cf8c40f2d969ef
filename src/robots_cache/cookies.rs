//! The cookies that redirects set during one fetch.

use std::collections::HashMap;

use cookie_store::CookieStore;
use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderValue};
use url::Url;

use crate::target::{Host, Target};

/// How many bytes of Set-Cookie headers one fetch takes.
const MAX_SIZE: usize = 64 * 1024;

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
            if self.size + line.len() > MAX_SIZE {
                continue;
            }
            self.size += line.len();
            let text = encoding_rs::mem::decode_latin1(line.as_bytes());
            // A malformed cookie is ignored (RFC 6265, section 5.2).
            let _ = self.by_host.entry(from.origin.host.clone()).or_default().parse(&text, &url);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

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
