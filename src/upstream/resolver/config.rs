//! `/etc/resolv.conf`, with glibc's defaults and bounds.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use nix::net::if_::if_nametoindex;
use resolv_conf::{Config, ScopedIp};

pub(super) const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct DnsConfig {
    /// Never empty.
    pub servers: Vec<SocketAddr>,
    /// Without trailing dots.
    pub search: Vec<String>,
    /// How long each server is waited for.
    pub timeout: Duration,
    /// How many times the list of servers is gone through.
    pub attempts: usize,
    pub rotate: bool,
    /// A name without a dot is tried under the search domains first: `ndots` is not 0.
    pub search_first: bool,
    pub no_tld_query: bool,
    pub no_aaaa: bool,
    pub edns: bool,
    pub tcp_only: bool,
}

impl DnsConfig {
    /// Skips what it does not understand.
    pub fn parse(text: &[u8]) -> Self {
        let (file, _) = Config::parse_with_errors(String::from_utf8_lossy(text).as_bytes());
        let mut servers: Vec<_> = file.nameservers.iter().map(socket_address).collect();
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        let mut domains: Vec<_> = file.get_last_search_or_domain().cloned().collect();
        if file.get_search().is_none() && domains.is_empty() {
            domains.extend(file.get_system_domain());
        }
        let domains = domains.iter().map(|domain| domain.trim_matches('.'));
        Self {
            servers,
            search: domains.filter(|domain| !domain.is_empty()).map(String::from).collect(),
            timeout: Duration::from_secs(file.timeout.clamp(1, 30).into()),
            attempts: file.attempts.clamp(1, 5) as usize,
            rotate: file.rotate,
            search_first: file.ndots > 0,
            no_tld_query: file.no_tld_query,
            no_aaaa: file.no_aaaa,
            edns: file.edns0,
            tcp_only: file.use_vc,
        }
    }
}

fn socket_address(server: &ScopedIp) -> SocketAddr {
    match server {
        ScopedIp::V6(ip, Some(zone)) => {
            let index = zone.parse().or_else(|_| if_nametoindex(zone.as_str())).unwrap_or(0);
            SocketAddrV6::new(*ip, DNS_PORT, 0, index).into()
        }
        _ => SocketAddr::new(server.into(), DNS_PORT),
    }
}
