//! From an origin to the addresses that may be dialled for it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use super::addresses::Addresses;
use super::error::{ErrorKind, UpstreamError};
use super::resolver::{NameScope, Question};
use super::state::Upstream;
use crate::config::Parent;
use crate::policy::address;
use crate::target::{Host, Origin};

/// Proof that a destination has passed the address guard.
#[derive(Clone, Debug)]
pub struct Route {
    pub(super) hop: Hop,
    pub(super) scope: NameScope,
}

/// Where the gate dials.
#[derive(Clone, Debug)]
pub(super) enum Hop {
    Direct(Addresses),
    Parent,
    /// The name did not resolve, and a dial fails with this. Whether that matters is for the
    /// robots.txt entry to say.
    Unresolved(UpstreamError),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum DestinationDenied {
    #[error("{0} is not a public address")]
    NotPublic(IpAddr),
    #[error("{0} only stands in for sites under run --isolate; ask for the site by its name")]
    Placeholder(IpAddr),
    #[error("{0} is one of the gate's own listeners")]
    OwnListener(SocketAddr),
    #[error("{0} led to this URL on loopback, which only a site on loopback may do")]
    LedToLoopback(Host),
}

impl DestinationDenied {
    /// The setting that could open the address, if one can.
    pub fn setting(&self) -> Option<&'static str> {
        matches!(self, Self::NotPublic(_)).then_some("upstream.allow")
    }
}

impl Route {
    /// The address that is dialled first.
    pub fn address(&self) -> Option<IpAddr> {
        match &self.hop {
            Hop::Direct(addresses) => addresses.known.first().map(SocketAddr::ip),
            Hop::Parent | Hop::Unresolved(_) => None,
        }
    }

    /// The error, if the name does not exist.
    pub fn no_such_name(&self) -> Option<&UpstreamError> {
        match &self.hop {
            Hop::Unresolved(error) if error.kind == ErrorKind::NoSuchName => Some(error),
            _ => None,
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
            if let HostKind::Literal(mut addresses) = HostKind::of(host, *port) {
                self.guard(&mut addresses, loopback)?;
            }
            return Ok(Route { hop: Hop::Parent, scope: NameScope::default() });
        }
        let search = self.settings.search_domains && !origin.trailing_dot;
        let (mut addresses, scope) = match self.resolve(host, *port, search).await {
            (Ok(addresses), scope) => (addresses, scope),
            (Err(error), scope) => return Ok(Route { hop: Hop::Unresolved(error), scope }),
        };
        match self.guard(&mut addresses.known, loopback) {
            Err(denied @ (DestinationDenied::NotPublic(_) | DestinationDenied::Placeholder(_))) => {
                addresses = Box::pin(addresses.late()).await.into();
                self.guard(&mut addresses.known, loopback).map_err(|_| denied)?;
            }
            guarded => guarded?,
        }
        Ok(Route { hop: Hop::Direct(addresses), scope })
    }

    pub(super) async fn resolve_parent(&self, parent: &Parent) -> Result<Addresses, UpstreamError> {
        self.resolve(&parent.host, parent.port, !parent.trailing_dot).await.0
    }

    /// The guard, for an address of a name.
    pub(super) fn may_dial(&self, address: SocketAddr) -> bool {
        self.guard(&mut vec![address], false).is_ok()
    }

    pub(super) fn is_own_listener(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.own_listeners.iter().filter(|own| own.port() == address.port()).any(|own| {
            own.ip().to_canonical() == ip
                || ip.is_unspecified()
                || (own.ip().is_unspecified() && is_local(ip))
        })
    }

    async fn resolve(
        &self,
        host: &Host,
        port: u16,
        search: bool,
    ) -> (Result<Addresses, UpstreamError>, NameScope) {
        if let Some(pinned) = self.settings.hosts.lookup(host, port) {
            return (Ok(vec![pinned].into()), NameScope::default());
        }
        match HostKind::of(host, port) {
            HostKind::Literal(addresses) => (Ok(addresses.into()), NameScope::default()),
            HostKind::Name(name) => {
                let question = Question { name: name.clone(), search };
                let limit = self.settings.connect_timeout;
                let (found, scope) = self.resolver.lookup(&question, limit).await;
                (found.map(|found| Addresses::of(found, port)), scope)
            }
        }
    }

    /// Keeps the addresses that may be dialled, and fails if that leaves none.
    fn guard(&self, found: &mut Vec<SocketAddr>, loopback: bool) -> Result<(), DestinationDenied> {
        if let Some(&own) = found.iter().find(|&&address| self.is_own_listener(address)) {
            return Err(DestinationDenied::OwnListener(own));
        }
        let first = found.first().map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip);
        found.retain(|address| {
            (loopback && address.ip().is_loopback())
                || address::is_permitted(address.ip(), &self.settings.allow)
        });
        if !found.is_empty() {
            return Ok(());
        }
        match first.to_canonical() {
            IpAddr::V4(address::ISOLATED_SITES) => Err(DestinationDenied::Placeholder(first)),
            _ => Err(DestinationDenied::NotPublic(first)),
        }
    }
}

/// Whether a host needs the resolver.
enum HostKind<'a> {
    Literal(Vec<SocketAddr>),
    Name(&'a Arc<str>),
}

impl<'a> HostKind<'a> {
    fn of(host: &'a Host, port: u16) -> Self {
        match host {
            Host::Ip(ip) => Self::Literal(vec![SocketAddr::new(*ip, port)]),
            Host::Name(_) if host.is_literal_loopback() => Self::Literal(vec![
                (Ipv4Addr::LOCALHOST, port).into(),
                (Ipv6Addr::LOCALHOST, port).into(),
            ]),
            Host::Name(name) => Self::Name(name),
        }
    }
}

/// Only an address of this machine can be bound. In doubt, it counts as one.
fn is_local(ip: IpAddr) -> bool {
    let foreign = |error: io::Error| error.kind() == io::ErrorKind::AddrNotAvailable;
    !UdpSocket::bind((ip, 0)).is_err_and(foreign)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::target::Scheme;

    #[tokio::test]
    async fn the_address_of_isolated_sites_is_not_blamed_on_upstream_allow() {
        let settings = Settings::parse("upstream.allow = ['0.0.0.0/0']", ".".as_ref()).unwrap();
        let upstream = Upstream::new(&settings, &[]).unwrap();
        let origin = Origin::new(Scheme::Http, Host::Ip(address::ISOLATED_SITES.into()), 80);
        let denied = upstream.route(&origin, true).await.unwrap_err();
        assert!(matches!(denied, DestinationDenied::Placeholder(_)), "{denied}");
        assert_eq!(denied.setting(), None);
    }
}
