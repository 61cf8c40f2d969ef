//! Hosts, origins and URLs, parsed so that each has one spelling. A [`Target`] is an [`Origin`] and
//! a path. The origin is normalized, because caches, pacing and rules are keyed by it. The path is
//! left as the client sent it, because the site must get it unchanged.

use std::fmt::{self, Write as _};
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use http::Uri;
use http::uri::PathAndQuery;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text;

/// What a request asks for. The path and query stay exactly as the client spelled them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub origin: Origin,
    pub path: PathAndQuery,
}

/// Scheme, host and port: the scope of one robots.txt (RFC 9309, section 2.3).
#[derive(Clone, Debug, Eq)]
pub struct Origin {
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
    /// Whether the name was written with a trailing dot, which rules out search domains. Both
    /// spellings are one origin, so this field is not compared, hashed or shown.
    pub trailing_dot: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    /// Lower-case ASCII (Punycode for international names), without a trailing dot.
    Name(Arc<str>),
    /// Any spelling of an address that a resolver would accept, `0x7f.1` included.
    Ip(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    #[error("the URL must start with http:// or https://")]
    Scheme,
    #[error("the host is not a valid name or address")]
    Host,
    #[error("the port must be a number from 1 to 65535")]
    Port,
    #[error("the URL is malformed or too long; percent-encode unusual characters")]
    Malformed,
}

impl Target {
    /// The same as `to_string`, but with room for most origins, so that there is one allocation.
    pub fn url(&self) -> String {
        let mut url = String::with_capacity(64 + self.path.as_str().len());
        write!(url, "{self}").expect("writing to a string succeeds");
        url
    }

    /// Reads the absolute-form target of a proxy request. A WebSocket's URL stands for the one to
    /// which its handshake goes (RFC 6455, section 4.1).
    pub fn from_uri(uri: &Uri) -> Result<Self, TargetError> {
        let written = uri.scheme_str().ok_or(TargetError::Scheme)?;
        let scheme = written.parse().or_else(|error| match &*written.to_ascii_lowercase() {
            "ws" => Ok(Scheme::Http),
            "wss" => Ok(Scheme::Https),
            _ => Err(error),
        })?;
        let authority = uri.authority().ok_or(TargetError::Host)?;
        Self::within(Origin::parse(scheme, authority.as_str())?, uri)
    }

    /// Takes the path and query of `uri` as a resource of `origin`.
    pub fn within(origin: Origin, uri: &Uri) -> Result<Self, TargetError> {
        let path = match uri.path_and_query() {
            Some(path) if path.as_str().starts_with('/') || path == "*" => path.clone(),
            Some(query) if query.as_str().starts_with('?') => rooted(query.as_str())?,
            _ => return Err(TargetError::Malformed),
        };
        Ok(Self { origin, path })
    }
}

/// Reads a URL as a person or a log writes it: the host may be international, the path may hold
/// characters that a client would have to encode, and a fragment is dropped.
impl FromStr for Target {
    type Err = TargetError;

    fn from_str(url: &str) -> Result<Self, TargetError> {
        let (scheme, rest) = url.split_once("://").ok_or(TargetError::Scheme)?;
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        Ok(Self { origin: Origin::parse(scheme.parse()?, authority)?, path: rooted(path)? })
    }
}

impl Origin {
    pub fn new(scheme: Scheme, host: Host, port: u16) -> Self {
        Self { scheme, host, port, trailing_dot: false }
    }

    /// Reads `[userinfo@]host[:port]`. The userinfo is dropped, so it can reach no log.
    pub fn parse(scheme: Scheme, authority: &str) -> Result<Self, TargetError> {
        let (host, port) = split_port(authority)?;
        let (host, trailing_dot) = Host::parse_with_dot(host)?;
        Ok(Self { scheme, host, port: port.unwrap_or(scheme.default_port()), trailing_dot })
    }

    /// The value of a Host header for this origin.
    pub fn authority(&self) -> impl fmt::Display {
        fmt::from_fn(|f| {
            fmt::Display::fmt(&self.host, f)?;
            if self.port == self.scheme.default_port() {
                return Ok(());
            }
            f.write_str(":")?;
            f.write_str(itoa::Buffer::new().format(self.port))
        })
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        (self.scheme, &self.host, self.port) == (other.scheme, &other.host, other.port)
    }
}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.scheme, &self.host, self.port).hash(state);
    }
}

/// Reads the origin of any URL.
impl FromStr for Origin {
    type Err = TargetError;

    fn from_str(url: &str) -> Result<Self, TargetError> {
        Ok(url.parse::<Target>()?.origin)
    }
}

impl Scheme {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl FromStr for Scheme {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        [Self::Http, Self::Https]
            .into_iter()
            .find(|scheme| text.eq_ignore_ascii_case(scheme.as_str()))
            .ok_or(TargetError::Scheme)
    }
}

impl Host {
    /// Whether the host spells out loopback, as opposed to a name that resolves to it.
    pub fn is_literal_loopback(&self) -> bool {
        match self {
            Self::Name(name) => &**name == "localhost",
            Self::Ip(ip) => ip.is_loopback(),
        }
    }

    /// Whether this is `domain` or one of its subdomains.
    pub fn is_within(&self, domain: &Self) -> bool {
        match (self, domain) {
            (Self::Name(name), Self::Name(domain)) => is_within(name, domain),
            _ => self == domain,
        }
    }

    /// Parses a host, and also returns whether it is a name that was written with a trailing dot.
    pub fn parse_with_dot(text: &str) -> Result<(Self, bool), TargetError> {
        if is_canonical_name(text) {
            return Ok((Self::Name(text.into()), false));
        }
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok((Self::Ip(ip.to_canonical()), false));
        }
        match url::Host::parse(text).map_err(|_| TargetError::Host)? {
            url::Host::Ipv4(ip) => Ok((Self::Ip(ip.into()), false)),
            url::Host::Ipv6(ip) => Ok((Self::Ip(ip.to_canonical()), false)),
            url::Host::Domain(written) => match written.strip_suffix('.').unwrap_or(&written) {
                name if is_dns_name(name) => Ok((Self::Name(name.into()), written.ends_with('.'))),
                _ => Err(TargetError::Host),
            },
        }
    }
}

impl FromStr for Host {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        Ok(Self::parse_with_dot(text)?.0)
    }
}

impl Serialize for Host {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Host {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Whether `name` is `domain` or below it. Both are spelled as a [`Host`] prints them.
pub fn is_within(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|labels| labels.is_empty() || labels.ends_with('.'))
}

/// Splits `[userinfo@]host[:port]`.
pub fn split_authority(authority: &str) -> Result<(Host, Option<u16>), TargetError> {
    let (host, port) = split_port(authority)?;
    Ok((host.parse()?, port))
}

/// Splits off the port. `Uri` would not do, because it reads a bad port as no port.
fn split_port(authority: &str) -> Result<(&str, Option<u16>), TargetError> {
    let authority = text::split_last(authority, b'@').map_or(authority, |(_, rest)| rest);
    let (host, port) = match text::split_last(authority, b':') {
        Some((host, port)) if !port.contains(']') => (host, port),
        _ => (authority, ""),
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err(TargetError::Host);
    }
    let port = match port.parse() {
        _ if port.is_empty() => None,
        Ok(number @ 1..) if !port.starts_with('+') => Some(number),
        _ => return Err(TargetError::Port),
    };
    Ok((host, port))
}

/// Makes a path and query that starts with a slash and is fit to send.
fn rooted(path: &str) -> Result<PathAndQuery, TargetError> {
    use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
    const UNSENDABLE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

    let slash = if path.starts_with('/') { "" } else { "/" };
    format!("{slash}{}", utf8_percent_encode(path, UNSENDABLE))
        .try_into()
        .map_err(|_| TargetError::Malformed)
}

/// Whether `text` is already a name in its one spelling, and needs neither IDNA nor the IPv4
/// parser.
fn is_canonical_name(text: &str) -> bool {
    let last_label = text.rsplit('.').next().unwrap_or(text);
    is_dns_name(text) && !last_label.starts_with(|c: char| c.is_ascii_digit())
}

fn is_dns_name(name: &str) -> bool {
    let allowed = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    let is_label = |label: &[u8]| (1..=63).contains(&label.len()) && label.iter().all(allowed);
    name.len() <= 253 && name.as_bytes().split(|&byte| byte == b'.').all(is_label)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.origin.fmt(f)?;
        // The URL of `OPTIONS *` has an empty path (RFC 9112, section 3.3).
        f.write_str(self.path.as_str().trim_start_matches('*'))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.scheme.as_str())?;
        f.write_str("://")?;
        self.authority().fmt(f)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Ip(IpAddr::V4(ip)) => ip.fmt(f),
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_url_has_one_reading() {
        for (url, canonical) in [
            ("HTTP://Shop.Example.:80/A/../b?Q", "http://shop.example/A/../b?Q"),
            ("https://me:secret@a.test:443", "https://a.test/"),
            ("https://a.test:8443?q#part", "https://a.test:8443/?q"),
            ("http://a.test:/", "http://a.test/"),
            ("http://0x7f.1/", "http://127.0.0.1/"),
            ("http://2130706433./", "http://127.0.0.1/"),
            ("http://[::ffff:127.0.0.1]/", "http://127.0.0.1/"),
            ("http://[0:0::1]:81/", "http://[::1]:81/"),
            ("http://Bücher.test/a b/é", "http://xn--bcher-kva.test/a%20b/%C3%A9"),
            ("http://my_host.1a/", "http://my_host.1a/"),
        ] {
            assert_eq!(url.parse::<Target>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn a_trailing_dot_is_noted_and_makes_no_other_origin() {
        let plain: Origin = "http://a.test".parse().unwrap();
        assert!(!plain.trailing_dot);
        for url in ["http://a.test.", "http://A.test.:80/", "http://a.test。", "http://a.test%2E"]
        {
            let dotted: Origin = url.parse().unwrap();
            assert!(dotted.trailing_dot, "{url}");
            assert!(std::collections::HashSet::from([dotted]).contains(&plain), "{url}");
        }
    }

    #[test]
    fn a_proxy_request_with_only_a_query_gets_the_root_path() {
        for (uri, path) in [("http://a.test?q", "/?q"), ("http://a.test", "/")] {
            let target = Target::from_uri(&uri.parse().unwrap()).unwrap();
            assert_eq!(target.path.as_str(), path);
        }
    }

    #[test]
    fn bad_urls_name_the_bad_part() {
        for (url, error) in [
            ("a.test/", TargetError::Scheme),
            ("ftp://a.test/", TargetError::Scheme),
            ("http:///x", TargetError::Host),
            ("http://a..test/", TargetError::Host),
            ("http://a.test../", TargetError::Host),
            ("http://1.2.3.4.5/", TargetError::Host),
            ("http://::1:80/", TargetError::Host),
            ("http://a.test:0/", TargetError::Port),
            ("http://a.test:+80/", TargetError::Port),
            ("http://a.test:99999/", TargetError::Port),
            ("http://a.test:abc/", TargetError::Port),
        ] {
            assert_eq!(url.parse::<Target>(), Err(error), "{url}");
        }
    }
}
