//! `upstream.hosts`: addresses to use in place of DNS.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;

use toml::de::DeValue;

use super::Error;
use super::table::Table;
use super::value::{self, Parsed};
use crate::policy::pattern::HostPattern;
use crate::target::Host;

/// The entries, most specific first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostMap(Vec<Entry>);

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    pattern: HostPattern,
    port: Option<u16>,
    to_ip: IpAddr,
    to_port: Option<u16>,
}

impl HostMap {
    /// Where to dial for `host` and `port`. The port is kept unless the entry gives another.
    pub fn lookup(&self, host: &Host, port: u16) -> Option<SocketAddr> {
        (self.0.iter())
            .find(|entry| entry.port.is_none_or(|own| own == port) && entry.pattern.matches(host))
            .map(|entry| SocketAddr::new(entry.to_ip, entry.to_port.unwrap_or(port)))
    }

    pub(super) fn read(upstream: &Table<'_>) -> Result<Self, Error> {
        let mut entries = upstream.map("hosts", Entry::parse)?;
        entries.sort_by_key(|entry| Reverse((entry.pattern.specificity(), entry.port.is_some())));
        Ok(Self(entries))
    }
}

impl Entry {
    fn parse(key: &str, address: &DeValue<'_>) -> Parsed<Self> {
        let quoted = value::quote(key);
        if address.is_table() {
            return Err(format!("has a name cut short at {quoted}; put the whole name in quotes"));
        }
        let (pattern, port) = split_key(key).ok_or_else(|| {
            format!("cannot match {quoted}; write \"a.test\", \"*.test\" or \"a.test:443\"")
        })?;
        let what = "an IP address with an optional port, such as \"127.0.0.1:8443\"";
        let (to_ip, to_port) = value::from_text(address, what, split_address)
            .map_err(|fault| format!("entry {quoted} {fault}"))?;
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
