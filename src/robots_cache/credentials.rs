//! A crawler's Cookie and Authorization, for a site that shows its policy files only to visitors
//! who have signed in.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use http::header::{AUTHORIZATION, COOKIE};
use http::{HeaderMap, HeaderValue};

use crate::policy::restriction::CredentialsId;
use crate::text::is_one_of;

/// A header in one of these schemes is good for one request or connection. Sent a second time, it
/// would fail, and make the crawler's own request fail as a replay.
const SINGLE_USE_SCHEMES: [&str; 6] = ["Digest", "DPoP", "Hawk", "Negotiate", "NTLM", "OAuth"];

/// An unkeyed hash in the store would let its reader test guesses at a password.
static HASH_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

#[derive(Clone)]
pub struct SiteCredentials {
    client: Option<Arc<str>>,
    /// HTTP/2 sends each cookie on a line of its own.
    cookies: Vec<HeaderValue>,
    authorization: Option<HeaderValue>,
    /// The request is for robots.txt itself, so a Digest in it is made for that URL.
    is_for_robots_txt: bool,
}

impl SiteCredentials {
    /// `None` if the request has no credentials, in which case `is_for_robots_txt` is not called.
    pub fn of(
        headers: &HeaderMap,
        client: Option<&Arc<str>>,
        is_for_robots_txt: impl FnOnce() -> bool,
    ) -> Option<Box<Self>> {
        let cookies = headers.get_all(COOKIE).iter().filter(|line| !line.is_empty());
        let cookies = Vec::from_iter(cookies.cloned());
        let authorization = headers.get(AUTHORIZATION);
        (!cookies.is_empty() || authorization.is_some()).then(|| {
            Box::new(Self {
                client: client.cloned(),
                cookies,
                authorization: authorization.cloned(),
                is_for_robots_txt: is_for_robots_txt(),
            })
        })
    }

    pub(super) fn cookies(&self) -> &[HeaderValue] {
        &self.cookies
    }

    pub(super) fn is_for_robots_txt(&self) -> bool {
        self.is_for_robots_txt
    }

    pub(super) fn has_authorization(&self) -> bool {
        self.authorization.is_some()
    }

    /// The Authorization header, if the gate can send it in a request of its own.
    pub(super) fn authorization(&self) -> Option<&HeaderValue> {
        self.authorization.as_ref().filter(|header| {
            let is = |names: &[&str]| is_one_of(names, scheme(header));
            !is(&SINGLE_USE_SCHEMES) || (self.is_for_robots_txt && is(&["Digest"]))
        })
    }

    /// Identifies the credentials by keyed hashes. `None` if there is nothing that the gate can send.
    pub(super) fn id(&self, crawler: &str) -> Option<CredentialsId> {
        let authorization = self.authorization();
        if self.cookies.is_empty() && authorization.is_none() {
            return None;
        }
        let pairs =
            self.cookies.iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let mut pairs = Vec::from_iter(pairs.map(<[u8]>::trim_ascii));
        pairs.sort_unstable();
        let names = Vec::from_iter(pairs.iter().map(|pair| word_before(b'=', pair)));
        let kind = (crawler, names, authorization.map(scheme), self.is_for_robots_txt);
        Some(CredentialsId {
            client: HASH_KEY.hash_one(&self.client),
            kind: HASH_KEY.hash_one(kind),
            values: HASH_KEY.hash_one((pairs, authorization)),
        })
    }
}

fn scheme(authorization: &HeaderValue) -> &[u8] {
    word_before(b' ', authorization.as_bytes())
}

/// The text before `end`. It is empty if there is no `end`, since the whole text is then a secret.
fn word_before(end: u8, text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(end, text).unwrap_or(0)]
}
