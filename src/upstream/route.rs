//! From an origin to the addresses that may be dialled for it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::Upstream;
use super::error::UpstreamError;
use crate::policy::address;
use crate::target::{Host, Origin};

/// Proof that a destination has passed the address guard.
#[derive(Clone, Debug)]
pub struct Route(pub(super) Hop);

/// Where the gate dials.
#[derive(Clone, Debug)]
pub(super) enum Hop {
    /// Never empty.
    Direct(Vec<SocketAddr>),
    Parent,
    /// The name did not resolve, and a dial fails with this. Whether that matters is for the
    /// robots.txt entry to say.
    Unresolved(UpstreamError),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum DestinationDenied {
    #[error("{0} is not a public address")]
    NotPublic(IpAddr),
    #[error("{0} is one of the gate's own listeners")]
    OwnListener(SocketAddr),
}

impl Route {
    /// The address that is dialled first.
    pub fn address(&self) -> Option<IpAddr> {
        match &self.0 {
            Hop::Direct(addresses) => addresses.first().map(SocketAddr::ip),
            Hop::Parent | Hop::Unresolved(_) => None,
        }
    }
}

impl Upstream {
    /// Resolves `origin` once and keeps the addresses that pass the guard. `from_loopback` says
    /// that the caller is on this machine, for `allow_loopback`.
    pub async fn route(
        &self,
        origin: &Origin,
        from_loopback: bool,
    ) -> Result<Route, DestinationDenied> {
        let Origin { host, port, .. } = origin;
        let loopback = from_loopback && self.settings.allow_loopback && host.is_literal_loopback();
        if self.settings.parent.is_some() {
            if let Some(addresses) = literal(host, *port) {
                self.guard(addresses, loopback)?;
            }
            return Ok(Route(Hop::Parent));
        }
        Ok(Route(match self.resolve(host, *port).await {
            Ok(addresses) => Hop::Direct(self.guard(addresses, loopback)?),
            Err(error) => Hop::Unresolved(error),
        }))
    }

    /// Gives at least one address.
    pub(super) async fn resolve(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<Vec<SocketAddr>, UpstreamError> {
        let pinned = self.settings.hosts.lookup(host, port).map(|address| vec![address]);
        if let Some(addresses) = pinned.or_else(|| literal(host, port)) {
            return Ok(addresses);
        }
        let found = Box::pin(self.resolver.lookup(host, self.settings.connect_timeout)).await?;
        Ok(found.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
    }

    pub(super) fn is_own_listener(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.own_listeners.iter().filter(|own| own.port() == address.port()).any(|own| {
            own.ip().to_canonical() == ip
                || ip.is_unspecified()
                || (own.ip().is_unspecified() && is_local(ip))
        })
    }

    fn guard(
        &self,
        mut found: Vec<SocketAddr>,
        loopback: bool,
    ) -> Result<Vec<SocketAddr>, DestinationDenied> {
        if let Some(&own) = found.iter().find(|&&address| self.is_own_listener(address)) {
            return Err(DestinationDenied::OwnListener(own));
        }
        let first = found.first().map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip);
        found.retain(|address| {
            (loopback && address.ip().is_loopback())
                || address::is_permitted(address.ip(), &self.settings.allow)
        });
        if found.is_empty() { Err(DestinationDenied::NotPublic(first)) } else { Ok(found) }
    }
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
