//! `upstream.parent`: the proxy through which sites are reached.

use percent_encoding::percent_decode_str;
use toml::de::DeValue;

use super::secret::Secret;
use super::value::{Parsed, secret_url};
use crate::target::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parent {
    pub kind: ParentKind,
    pub host: Host,
    /// The name was written with one, which rules out search domains.
    pub trailing_dot: bool,
    pub port: u16,
    /// User name and password, percent-decoded.
    pub credentials: Option<(String, Secret)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentKind {
    Http,
    Socks5,
}

impl Parent {
    pub(super) fn parse(value: &DeValue<'_>) -> Parsed<Self> {
        let parent = secret_url(value, "\"http://host:8080\" or \"socks5://host:1080\"", |url| {
            let (kind, port) = match url.scheme() {
                "http" => (ParentKind::Http, 80),
                "socks5" | "socks5h" => (ParentKind::Socks5, 1080),
                _ => return None,
            };
            let decode = |text| percent_decode_str(text).decode_utf8().ok();
            let credentials = match (url.username(), url.password().unwrap_or_default()) {
                ("", "") => None,
                (user, password) => Some((decode(user)?.into(), Secret::from(&*decode(password)?))),
            };
            let (host, trailing_dot) = Host::parse_with_dot(url.host_str()?).ok()?;
            let port = url.port().unwrap_or(port);
            let is_bare = matches!(url.path(), "" | "/") && url.query().is_none();
            is_bare.then_some(Self { kind, host, trailing_dot, port, credentials })
        })?;
        let fits = |text: &str| (1..=255).contains(&text.len());
        match (parent.kind, &parent.credentials) {
            // RFC 1929, section 2.
            (ParentKind::Socks5, Some((user, password)))
                if !fits(user) || !fits(password.expose()) =>
            {
                Err("must give SOCKS5 both a user and a password, of at most 255 bytes each".into())
            }
            _ => Ok(parent),
        }
    }
}
