//! The gate as clients are told of it.

use std::net::SocketAddr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::config::Secret;

/// All but the unreserved characters of RFC 3986, section 2.3.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct ProxyUrl {
    pub address: SocketAddr,
    /// A client's name and password.
    pub credentials: Option<(String, Secret)>,
}

impl ProxyUrl {
    /// The whole URL, password and all.
    pub fn expose(&self) -> String {
        self.format(Secret::expose)
    }

    /// The URL with an empty password, which still tells one client's from another's.
    pub fn redacted(&self) -> String {
        self.format(|_| "")
    }

    fn format(&self, show: fn(&Secret) -> &str) -> String {
        let userinfo = self.credentials.as_ref().map(|(name, password)| {
            let [name, password] =
                [name, show(password)].map(|it| utf8_percent_encode(it, ESCAPED));
            format!("{name}:{password}@")
        });
        format!("http://{}{}", userinfo.unwrap_or_default(), self.address)
    }
}

impl From<SocketAddr> for ProxyUrl {
    fn from(address: SocketAddr) -> Self {
        Self { address, credentials: None }
    }
}
