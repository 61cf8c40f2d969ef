//! `upstream.hosts`: addresses to use in place of DNS.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;

use toml::de::DeValue;

use super::value::{self, Parsed};
use crate::policy::host_index::HostIndex;
use crate::policy::pattern::HostPattern;
use crate::target::Host;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostMap {
    /// Most specific first.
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
            return Err(format!("has a name cut short at {quoted}; put the whole name in quotes"));
        }
        let (pattern, port) = split_key(key).ok_or_else(|| {
            format!("cannot match {quoted}; write \"a.test\", \"*.test\" or \"a.test:443\"")
        })?;
        let what = "an IP address with an optional port, such as \"127.0.0.1:8443\"";
        let (to_ip, to_port) = value::from_text(address, what, split_address)
            .map_err(|cause| format!("entry {quoted} {cause}"))?;
        Ok(Self { pattern, port, to_ip, to_port })
    }
}

fn split_key(key: &str) -> Option<(HostPattern, Option<u16>)> {
    if let Ok(pattern) = key.parse() {
        return Some((pattern, None));
    }
    let (pattern, port) = key.rsplit_once(':')?;
    Some((pattern.parse().ok()?, Some(port.parse::<NonZeroU16>().ok()?.get())))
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
