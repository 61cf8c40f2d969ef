//! From an origin to the addresses that may be dialled for it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::LookupIpStrategy;
use hickory_resolver::net::NetError;
use tokio::time::timeout;

use super::{ErrorKind, Upstream, UpstreamError};
use crate::policy::address;
use crate::target::{Host, Origin};

/// Proof that a destination has passed the address guard.
#[derive(Clone, Debug)]
pub struct Route(pub(super) Way);

#[derive(Clone, Debug)]
pub(super) enum Way {
    /// Never empty.
    Direct(Vec<SocketAddr>),
    Parent,
    /// The name did not resolve, and a dial fails with this. Whether that matters is for the
    /// robots.txt entry to say.
    Nowhere(UpstreamError),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Denied {
    #[error("{0} is not a public address")]
    NotPublic(IpAddr),
    #[error("{0} is one of the gate's own listeners")]
    OwnListener(SocketAddr),
}

impl Route {
    /// The address that is dialled first.
    pub fn address(&self) -> Option<IpAddr> {
        match &self.0 {
            Way::Direct(addresses) => addresses.first().map(SocketAddr::ip),
            Way::Parent | Way::Nowhere(_) => None,
        }
    }
}

impl Upstream {
    /// Resolves `origin` once and keeps the addresses that pass the guard. `from_loopback` says
    /// that the asker is on this machine, for `allow_loopback`.
    pub async fn route(&self, origin: &Origin, from_loopback: bool) -> Result<Route, Denied> {
        let Origin { host, port, .. } = origin;
        let loopback = from_loopback && self.settings.allow_loopback && host.is_literal_loopback();
        if self.settings.parent.is_some() {
            if let Some(addresses) = literal(host, *port) {
                self.guard(addresses, loopback)?;
            }
            return Ok(Route(Way::Parent));
        }
        Ok(Route(match self.resolve(host, *port).await {
            Ok(addresses) => Way::Direct(self.guard(addresses, loopback)?),
            Err(fault) => Way::Nowhere(fault),
        }))
    }

    /// Gives at least one address.
    pub(super) async fn resolve(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<Vec<SocketAddr>, UpstreamError> {
        let pinned = self.settings.hosts.lookup(host, port).map(|address| vec![address]);
        match pinned.or_else(|| literal(host, port)) {
            Some(addresses) => Ok(addresses),
            None => Box::pin(self.ask_dns(host, port)).await,
        }
    }

    pub(super) fn is_own_listener(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.own_listeners.iter().filter(|own| own.port() == address.port()).any(|own| {
            own.ip().to_canonical() == ip
                || ip.is_unspecified()
                || (own.ip().is_unspecified() && is_local(ip))
        })
    }

    async fn ask_dns(&self, host: &Host, port: u16) -> Result<Vec<SocketAddr>, UpstreamError> {
        let fault =
            |kind, why: &str| UpstreamError::new(kind, format!("cannot resolve {host}: {why}"));
        let resolver = self.resolver.as_ref().map_err(|why| fault(ErrorKind::Dns, why))?;
        let lookup = resolver.lookup_ip(host.to_string());
        let mut addresses: Vec<_> = match timeout(self.settings.connect_timeout, lookup).await {
            Ok(Ok(found)) => found.iter().map(|ip| SocketAddr::new(ip, port)).collect(),
            Ok(Err(error)) if error.is_no_records_found() => Vec::new(),
            Ok(Err(NetError::Timeout)) | Err(_) => {
                return Err(fault(ErrorKind::DnsTimeout, "the name server did not answer"));
            }
            Ok(Err(error)) => return Err(fault(ErrorKind::Dns, &error.to_string())),
        };
        if addresses.is_empty() {
            return Err(fault(ErrorKind::NoSuchName, "no such name"));
        }
        // A steady order, so that `group_by = "ip"` is not defeated by round-robin answers.
        addresses.sort_unstable();
        Ok(addresses)
    }

    fn guard(&self, mut found: Vec<SocketAddr>, loopback: bool) -> Result<Vec<SocketAddr>, Denied> {
        if let Some(&own) = found.iter().find(|&&address| self.is_own_listener(address)) {
            return Err(Denied::OwnListener(own));
        }
        let first = found.first().map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip);
        found.retain(|address| {
            (loopback && address.ip().is_loopback())
                || address::is_permitted(address.ip(), &self.settings.allow)
        });
        if found.is_empty() { Err(Denied::NotPublic(first)) } else { Ok(found) }
    }
}

pub(super) fn system_resolver() -> Result<TokioResolver, String> {
    let resolver = TokioResolver::builder_tokio().and_then(|mut builder| {
        builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        builder.build()
    });
    resolver.map_err(|error| format!("the system's resolver settings are unusable ({error})"))
}

fn literal(host: &Host, port: u16) -> Option<Vec<SocketAddr>> {
    match host {
        Host::Ip(ip) => Some(vec![SocketAddr::new(*ip, port)]),
        Host::Name(_) if host.is_literal_loopback() => {
            Some(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
        }
        Host::Name(_) => None,
    }
}

/// Only an address of this machine can be bound. In doubt, it counts as one.
fn is_local(ip: IpAddr) -> bool {
    let foreign = |error: io::Error| error.kind() == io::ErrorKind::AddrNotAvailable;
    !UdpSocket::bind((ip, 0)).is_err_and(foreign)
}
