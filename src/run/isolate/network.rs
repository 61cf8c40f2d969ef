//! The addresses inside an isolated command's network, and what each of its ports leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, bail};

use crate::policy::address::ISOLATED_SITES;
use crate::policy::pattern::{HostPattern, OriginPattern};
use crate::proxy::Entrance;
use crate::run::crawler::WEB_PORTS;
use crate::target::{Host, Origin, Scheme};

/// Where the command finds the proxy and the name server.
pub const GATE_ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// The names that have an address of their own, in lower case.
pub type Names = BTreeMap<String, Ipv4Addr>;

pub struct Network {
    pub names: Names,
    pub ports: BTreeMap<SocketAddr, Entrance>,
}

impl Network {
    /// A connection to a database does not say which host it is for. So each `passthrough` name
    /// with a port gets its own address, in the same range as [`ISOLATED_SITES`].
    pub fn new(web_ports: &BTreeSet<u16>, passthrough: &[OriginPattern]) -> anyhow::Result<Self> {
        let [a, b, c, last] = ISOLATED_SITES.octets();
        let mut spare = (last + 1..u8::MAX).map(|last| Ipv4Addr::new(a, b, c, last));
        let mut addresses = BTreeSet::from([GATE_ADDRESS, ISOLATED_SITES].map(IpAddr::from));
        let (mut names, mut ports) = (Names::new(), BTreeMap::new());
        for OriginPattern { host, port } in passthrough {
            let HostPattern::Exact(host) = host else { continue };
            // On ports 80 and 443, the client names the host.
            let port = port.filter(|port| !WEB_PORTS.contains(port));
            let ip = match (host, port) {
                (Host::Ip(ip), _) if ip.is_ipv4() || ip.is_loopback() => *ip,
                (_, None) => continue,
                (Host::Ip(_), _) => bail!(
                    "--isolate has no IPv6 network; give {host} a name in upstream.hosts, and pass \
                     that name through"
                ),
                (Host::Name(_), _) if host.is_literal_loopback() => GATE_ADDRESS.into(),
                (Host::Name(name), _) => {
                    let known = names.get(&**name).copied().or_else(|| spare.next());
                    let ip = known.context("--isolate relays ports of at most 253 names")?;
                    names.insert(name.to_string(), ip);
                    ip.into()
                }
            };
            addresses.insert(ip);
            if let Some(port) = port {
                let service = Origin::new(Scheme::Https, host.clone(), port);
                ports.insert((ip, port).into(), Entrance::Service(service.into()));
            }
        }
        for address in addresses {
            for address in web_ports.iter().map(|&port| SocketAddr::new(address, port)) {
                ports.entry(address).or_insert(Entrance::Site(address));
            }
        }
        Ok(Self { names, ports })
    }
}
