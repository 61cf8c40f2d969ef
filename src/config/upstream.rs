//! The two structured values of `[upstream]`: `parent`, the proxy through which sites are reached,
//! and `hosts`, the addresses that are used in place of DNS.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use toml::de::DeValue;
use url::Url;

use super::value::{self, Invalid, Parsed, Secret, secret_url};
use crate::policy::host_index::HostIndex;
use crate::policy::pattern::{HostPattern, OriginPattern};
use crate::target::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parent {
    pub kind: ParentKind,
    pub host: Host,
    /// Whether the name was written with a trailing dot, which rules out search domains.
    pub trailing_dot: bool,
    pub port: u16,
    /// User name and password, percent-decoded.
    pub credentials: Option<(String, Secret)>,
    /// The setting or the variable that names the proxy, for messages.
    pub source: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentKind {
    Http,
    Socks5,
}

impl Parent {
    pub(super) const FORM: &str = "\"http://host:8080\" or \"socks5://host:1080\"";

    pub(super) fn parse(value: &DeValue<'_>) -> Parsed<Self> {
        secret_url(value, Self::FORM, |url| Self::from_url(url, "upstream.parent"))
    }

    pub(super) fn from_url(url: &Url, source: &'static str) -> Option<Self> {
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
        let is_bare = matches!(url.path(), "" | "/") && url.query().or(url.fragment()).is_none();
        is_bare.then_some(Self { kind, host, trailing_dot, port, credentials, source })
    }

    /// SOCKS5 takes a user name and a password of 1 to 255 bytes each (RFC 1929, section 2).
    pub(super) fn breaks_socks_limits(&self) -> bool {
        let fits = |text: &str| (1..=255).contains(&text.len());
        let breaks = |(user, password): &(String, Secret)| !fits(user) || !fits(password.expose());
        self.kind == ParentKind::Socks5 && self.credentials.as_ref().is_some_and(breaks)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostMap {
    /// The entries, with the most specific first.
    entries: Arc<[HostEntry]>,
    /// The patterns for each port, and under `None` those for every port.
    by_port: Arc<BTreeMap<Option<u16>, HostIndex>>,
}

#[derive(Debug, PartialEq)]
pub struct HostEntry {
    pattern: HostPattern,
    port: Option<u16>,
    to_ip: IpAddr,
    to_port: Option<u16>,
}

impl HostMap {
    /// Where to dial for `host` and `port`. The port is kept unless the entry gives another.
    pub fn lookup(&self, host: &Host, port: u16) -> Option<SocketAddr> {
        let first_match = |port| self.by_port.get(&port)?.first_match(host);
        let entry = &self.entries[[Some(port), None].into_iter().filter_map(first_match).min()?];
        Some(SocketAddr::new(entry.to_ip, entry.to_port.unwrap_or(port)))
    }
}

impl FromIterator<HostEntry> for HostMap {
    fn from_iter<I: IntoIterator<Item = HostEntry>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|entry| Reverse((entry.pattern.specificity(), entry.port.is_some())));
        let mut by_port = BTreeMap::<_, HostIndex>::new();
        for (position, entry) in entries.iter().enumerate() {
            by_port.entry(entry.port).or_default().insert(&entry.pattern, position);
        }
        Self { entries: entries.into(), by_port: by_port.into() }
    }
}

impl HostEntry {
    pub(super) fn parse(key: &str, address: &DeValue<'_>) -> Parsed<Self> {
        let quoted = value::quote(key);
        if address.is_table() {
            return Err(Invalid::UnquotedHost(quoted));
        }
        let OriginPattern { host: pattern, port } =
            OriginPattern::parse(key).ok_or_else(|| Invalid::HostKey(quoted.clone()))?;
        let what = "an IP address with an optional port, such as \"127.0.0.1:8443\"";
        let (to_ip, to_port) = value::from_text(address, what, split_address)
            .map_err(|cause| Invalid::Entry(quoted, cause.into()))?;
        Ok(Self { pattern, port, to_ip, to_port })
    }
}

fn split_address(text: &str) -> Option<(IpAddr, Option<u16>)> {
    match text.parse::<SocketAddr>() {
        Ok(address) if address.port() == 0 => None,
        Ok(address) => Some((address.ip().to_canonical(), Some(address.port()))),
        Err(_) => {
            Some((text.trim_matches(['[', ']']).parse::<IpAddr>().ok()?.to_canonical(), None))
        }
    }
}
