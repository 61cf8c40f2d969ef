//! From an origin to the addresses that may be dialled for it: name resolution and the address guard.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use super::addresses::{Addresses, connect_error};
use super::error::{ErrorKind, UpstreamError};
use super::resolver::{NameScope, Question, Resolver, Search};
use crate::config::{self, Parent, Settings};
use crate::policy::address;
use crate::target::{Host, Origin};

/// Makes routes under one version of the settings.
#[derive(Clone)]
pub(super) struct Router {
    settings: Arc<config::Upstream>,
    resolver: Arc<Resolver>,
    own_listeners: Arc<[SocketAddr]>,
    /// No name is resolved, and no route can be dialled.
    is_offline: bool,
}

/// Proof that a destination has passed the address guard.
#[derive(Clone, Debug)]
pub struct Route {
    hop: Hop,
    scope: NameScope,
}

/// Where the gate dials.
#[derive(Clone, Debug)]
pub(super) enum Hop {
    Direct(Addresses),
    Parent,
    /// There is no address, and a dial fails with this error. The request is not refused yet,
    /// because its robots.txt entry decides what the failure means.
    Unresolved(UpstreamError),
}

/// Which addresses a request may reach, beside public ones and those of `upstream.allow`.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    NoOthers,
    /// `allow_loopback` applies.
    Loopback,
    /// The host is passed through.
    All,
}

/// What a connection to a `passthrough` host carries.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// HTTP or TLS, which goes through any parent proxy.
    Web,
    /// Another protocol, such as a database's, whose clients know nothing of proxies.
    Other,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum DestinationDenied {
    #[error("{0} is not a public address")]
    NotPublic(IpAddr),
    #[error(
        "{0} is the placeholder that `run --isolate` gives every site; ask for the site by its name"
    )]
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
            Hop::Direct(addresses) => addresses.known().first().map(SocketAddr::ip),
            Hop::Parent | Hop::Unresolved(_) => None,
        }
    }

    /// Whether `address` is one of the route's. This fails if the name could not be looked up.
    pub async fn leads_to(&self, address: IpAddr) -> Result<bool, UpstreamError> {
        let is_among = |all: &[SocketAddr]| all.iter().any(|it| it.ip().to_canonical() == address);
        match &self.hop {
            Hop::Direct(all) => Ok(is_among(all.known()) || is_among(&all.late().await?)),
            Hop::Unresolved(error) if error.kind != ErrorKind::NoSuchName => Err(error.clone()),
            Hop::Unresolved(_) | Hop::Parent => Ok(false),
        }
    }

    /// The error, if the name does not exist.
    pub fn no_such_name(&self) -> Option<&UpstreamError> {
        match &self.hop {
            Hop::Unresolved(error) if error.kind == ErrorKind::NoSuchName => Some(error),
            _ => None,
        }
    }

    pub(super) fn hop(&self) -> &Hop {
        &self.hop
    }

    pub(super) fn scope(&self) -> NameScope {
        self.scope
    }

    /// This route to `host`, without the addresses that only `upstream.allow` opens. `None` if
    /// nothing is left.
    pub(super) fn only_public(self, host: &Host) -> Option<Self> {
        let hop = match self.hop {
            Hop::Direct(addresses) => Hop::Direct(addresses.only_public()?),
            Hop::Parent if !address::may_be_public(host) => return None,
            hop @ (Hop::Parent | Hop::Unresolved(_)) => hop,
        };
        Some(Self { hop, ..self })
    }
}

impl Router {
    pub fn new(settings: &Settings, own_listeners: &[SocketAddr]) -> Self {
        Self {
            settings: settings.upstream.clone().into(),
            resolver: Arc::new(Resolver::new()),
            own_listeners: own_listeners.into(),
            is_offline: settings.is_offline(),
        }
    }

    pub fn reconfigured(&self, settings: &Settings) -> Self {
        let is_offline = settings.is_offline();
        Self { settings: settings.upstream.clone().into(), is_offline, ..self.clone() }
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline
    }

    pub fn refresh_resolver(&self) {
        self.resolver.refresh();
    }

    /// Resolves `origin` once, and keeps the addresses that pass the guard.
    pub async fn route(
        &self,
        origin: &Origin,
        from_loopback: bool,
    ) -> Result<Route, DestinationDenied> {
        let reach = self.reach(origin, from_loopback);
        match self.settings.parent_for(origin) {
            Some(_) => self.route_by_parent(origin, reach),
            None => self.route_directly(origin, reach).await,
        }
    }

    /// Like [`Self::route`] for a `passthrough` host, which may have any address but the gate's own.
    pub async fn route_passthrough(
        &self,
        origin: &Origin,
        traffic: Traffic,
    ) -> Result<Route, DestinationDenied> {
        let may_use_parent = traffic == Traffic::Web && !origin.host.is_literal_loopback();
        match self.settings.parent_for(origin).filter(|_| may_use_parent) {
            Some(_) => self.route_by_parent(origin, Reach::All),
            None => self.route_directly(origin, Reach::All).await,
        }
    }

    pub async fn route_without_parent(
        &self,
        origin: &Origin,
        from_loopback: bool,
        is_passthrough: bool,
    ) -> Result<Route, DestinationDenied> {
        let reach = if is_passthrough { Reach::All } else { self.reach(origin, from_loopback) };
        self.route_directly(origin, reach).await
    }

    fn reach(&self, origin: &Origin, from_loopback: bool) -> Reach {
        let is_open =
            from_loopback && self.settings.allow_loopback && origin.host.is_literal_loopback();
        if is_open { Reach::Loopback } else { Reach::NoOthers }
    }

    /// The parent resolves names, so only a literal address can be guarded here.
    fn route_by_parent(&self, origin: &Origin, reach: Reach) -> Result<Route, DestinationDenied> {
        let Origin { host, port, .. } = origin;
        let is_literal = matches!(host, Host::Ip(_)) || host.is_literal_loopback();
        let guarded = is_literal.then(|| self.guard(literal_addresses(host, *port), reach));
        let shortage = guarded.transpose()?.filter(|hop| matches!(hop, Hop::Unresolved(_)));
        Ok(self.route_over(shortage.unwrap_or(Hop::Parent), NameScope::default()))
    }

    async fn route_directly(
        &self,
        origin: &Origin,
        reach: Reach,
    ) -> Result<Route, DestinationDenied> {
        let Origin { host, port, .. } = origin;
        let (addresses, scope) = match self.resolve(host, *port, self.search_for(origin)).await {
            (Ok(addresses), scope) => (addresses, scope),
            (Err(error), scope) => return Ok(Route { hop: Hop::Unresolved(error), scope }),
        };
        let with_late = addresses.has_late().then(|| addresses.clone());
        let hop = match self.guard(addresses, reach) {
            Err(denied @ DestinationDenied::OwnListener(_)) => return Err(denied),
            // The family that has yet to answer may have an address that passes.
            Err(denied) => match Box::pin(with_late.ok_or(denied.clone())?.late()).await {
                Ok(late) => self.guard(late.into(), reach).map_err(|_| denied)?,
                Err(shortage) => Hop::Unresolved(shortage),
            },
            Ok(hop) => hop,
        };
        Ok(self.route_over(hop, scope))
    }

    /// The route over a hop that has passed the guard. Offline, it leads nowhere.
    fn route_over(&self, hop: Hop, scope: NameScope) -> Route {
        Route { hop: if self.is_offline { Hop::Unresolved(offline()) } else { hop }, scope }
    }

    /// Whether a route to `origin` can be made without asking a name server.
    pub fn is_resolved(&self, origin: &Origin) -> bool {
        let Host::Name(name) = &origin.host else { return true };
        let question = Question { name: name.clone(), search: self.search_for(origin) };
        self.settings.hosts.lookup(&origin.host, origin.port).is_some()
            || self.resolver.knows(&question)
    }

    /// How the latest lookup of the origin's name failed, even if that failure has expired.
    pub fn last_failure(&self, origin: &Origin) -> Option<UpstreamError> {
        let Host::Name(name) = &origin.host else { return None };
        let is_pinned = self.settings.hosts.lookup(&origin.host, origin.port).is_some();
        let question = Question { name: name.clone(), search: self.search_for(origin) };
        self.resolver
            .last_failure(&question)
            .filter(|_| !is_pinned && self.settings.parent_for(origin).is_none())
    }

    /// The addresses of the parent proxy, which need not pass the guard.
    pub async fn resolve_parent(&self, parent: &Parent) -> Result<Addresses, UpstreamError> {
        let search = if parent.trailing_dot { Search::AsWritten } else { Search::Domains };
        self.resolve(&parent.host, parent.port, search).await.0
    }

    /// Applies the guard to an address that arrived after its route was made.
    pub fn may_dial(&self, address: SocketAddr) -> bool {
        matches!(self.guard(vec![address].into(), Reach::NoOthers), Ok(Hop::Direct(_)))
    }

    /// The first of `addresses` at which the gate itself listens. This fails only if the gate lacks
    /// the socket that it needs to tell.
    pub fn own_listener(
        &self,
        addresses: &[SocketAddr],
    ) -> Result<Option<SocketAddr>, UpstreamError> {
        for &address in addresses {
            let ip = address.ip().to_canonical();
            for own in self.own_listeners.iter().filter(|own| own.port() == address.port()) {
                if own.ip().to_canonical() == ip
                    || ip.is_unspecified()
                    || (own.ip().is_unspecified() && is_local((ip, address.port()).into())?)
                {
                    return Ok(Some(address));
                }
            }
        }
        Ok(None)
    }

    fn search_for(&self, origin: &Origin) -> Search {
        let may_search = self.settings.search_domains && !origin.trailing_dot;
        if may_search { Search::Domains } else { Search::AsWritten }
    }

    async fn resolve(
        &self,
        host: &Host,
        port: u16,
        search: Search,
    ) -> (Result<Addresses, UpstreamError>, NameScope) {
        let name = match (self.settings.hosts.lookup(host, port), host) {
            (Some(pinned), _) => return (Ok(vec![pinned].into()), NameScope::default()),
            (None, Host::Name(name)) if !host.is_literal_loopback() => name.clone(),
            (None, _) => return (Ok(literal_addresses(host, port)), NameScope::default()),
        };
        if self.is_offline {
            return (Err(offline()), NameScope::default());
        }
        let limit = self.settings.connect_timeout;
        let (found, scope) = self.resolver.lookup(&Question { name, search }, limit).await;
        (found.map(|found| Addresses::of(found, port)), scope)
    }

    /// Keeps the known addresses that may be dialled, and fails if that leaves none.
    fn guard(&self, mut addresses: Addresses, reach: Reach) -> Result<Hop, DestinationDenied> {
        match self.own_listener(addresses.known()) {
            Ok(None) => {}
            Ok(Some(own)) => return Err(DestinationDenied::OwnListener(own)),
            Err(shortage) => return Ok(Hop::Unresolved(shortage)),
        }
        let first = addresses.known().first().map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip);
        let is_permitted = |address: &SocketAddr| match reach {
            Reach::All => address.ip().to_canonical() != address::ISOLATED_SITES,
            Reach::Loopback if address.ip().is_loopback() => true,
            _ => address::is_permitted(address.ip(), &self.settings.allow),
        };
        if addresses.retain_known(is_permitted) {
            return Ok(Hop::Direct(addresses));
        }
        match first.to_canonical() {
            IpAddr::V4(address::ISOLATED_SITES) => Err(DestinationDenied::Placeholder(first)),
            _ => Err(DestinationDenied::NotPublic(first)),
        }
    }
}

/// The error of any dial while the gate is offline. Its kind puts no blame on the site.
fn offline() -> UpstreamError {
    UpstreamError::new(ErrorKind::Exhausted, "the gate is offline (page_cache.mode)")
}

/// The addresses of a host that needs no resolver: an IP address, or else `localhost`.
fn literal_addresses(host: &Host, port: u16) -> Addresses {
    Addresses::from(match host {
        Host::Ip(ip) => vec![(*ip, port).into()],
        Host::Name(_) => {
            vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
        }
    })
}

/// Whether `address` is one of this machine's, which are the only ones that can be bound. In doubt
/// it counts as local, but a shortage of sockets is an error.
fn is_local(address: SocketAddr) -> Result<bool, UpstreamError> {
    match UdpSocket::bind((address.ip(), 0)) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(false),
        Err(error) => match connect_error(address, &error) {
            shortage @ UpstreamError { kind: ErrorKind::Exhausted, .. } => Err(shortage),
            _ => Ok(true),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Scheme;
    use crate::upstream::Upstream;

    #[tokio::test]
    async fn the_address_of_isolated_sites_is_not_blamed_on_upstream_allow() {
        let settings = Settings::parse("upstream.allow = ['0.0.0.0/0']", ".".as_ref()).unwrap();
        let upstream = Upstream::new(&settings, &[]).unwrap();
        let origin = Origin::new(Scheme::Http, Host::Ip(address::ISOLATED_SITES.into()), 80);
        let denied = upstream.route(&origin, true).await.unwrap_err();
        assert!(matches!(denied, DestinationDenied::Placeholder(_)), "{denied}");
        assert_eq!(denied.setting(), None);
    }

    #[tokio::test]
    async fn offline_an_address_is_still_guarded_and_no_route_can_be_dialled() {
        for parent in ["", "upstream.parent = 'http://parent.test:1'"] {
            let text = format!("page_cache.mode = 'offline'\n{parent}");
            let router = Router::new(&Settings::parse(&text, ".".as_ref()).unwrap(), &[]);
            let route = async |url: &str| router.route(&url.parse().unwrap(), true).await;
            for url in ["http://a.test", "http://localhost"] {
                let hop = route(url).await.unwrap().hop;
                assert!(matches!(hop, Hop::Unresolved(it) if it.cause == offline().cause), "{url}");
            }
            assert!(matches!(route("http://10.0.0.1").await, Err(DestinationDenied::NotPublic(_))));
        }
    }

    fn route(hop: Hop) -> Route {
        Route { hop, scope: Default::default() }
    }

    #[test]
    fn a_public_site_can_direct_a_fetch_only_to_public_addresses() {
        let left = |addresses: &[&str]| {
            let addresses: Vec<_> = addresses.iter().map(|it| it.parse().unwrap()).collect();
            match route(Hop::Direct(addresses.into())).only_public(&"ca.test".parse().unwrap())?.hop
            {
                Hop::Direct(left) => Some(left.known().iter().map(SocketAddr::to_string).collect()),
                _ => Some(Vec::new()),
            }
        };
        assert_eq!(left(&["10.0.0.1:80", "[::1]:80", "[::ffff:10.0.0.1]:80"]), None);
        assert_eq!(left(&["10.0.0.1:80", "11.0.0.1:80"]), Some(vec!["11.0.0.1:80".to_owned()]));
    }

    #[test]
    fn behind_a_parent_a_fetch_is_judged_by_how_the_url_spells_the_host() {
        for (host, passes) in
            [("ca.test", true), ("11.0.0.1", true), ("0xa.1", false), ("localhost", false)]
        {
            let route = route(Hop::Parent).only_public(&host.parse().unwrap());
            assert_eq!(route.is_some(), passes, "{host}");
        }
    }
}
