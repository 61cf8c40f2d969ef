//! What the proxy variables that a run inherits lead to: a running gate, or the user's own proxy.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;
use std::{env, io};

use anyhow::{anyhow, bail, ensure};

use super::discovery::{GateInfo, fetch_ca};
use super::variables::ProxyUrl;
use crate::config::{InheritedProxies, Parent, ParentKind};
use crate::target::Host;

/// A run keeps the user's own proxy variables under this prefix, for the runs inside it.
const KEPT_PREFIX: &str = "CRAWLGATE_INHERITED_";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A gate in another process.
pub struct RunningGate {
    pub proxy: ProxyUrl,
    pub ca_pem: String,
}

pub enum Inherited {
    Nothing,
    Gate(RunningGate),
    Proxies(InheritedProxies),
}

impl Inherited {
    /// Reads the variables, and asks each proxy whether it is a gate. Any proxy could claim to be
    /// one, and would then read the crawler's HTTPS, so a gate's CA must pass `is_trusted`.
    pub fn find(is_trusted: impl Fn(&GateInfo) -> bool) -> anyhow::Result<Self> {
        let Some(proxies) = read("")? else { return Ok(Self::Nothing) };
        let mut distinct = Vec::from_iter(proxies.all());
        distinct.dedup_by_key(|proxy| (proxy.host.clone(), proxy.port));
        for proxy in &distinct {
            let Parent { host, port, source, .. } = proxy;
            let gate = match probe(proxy) {
                Ok(Some(gate)) => gate,
                Err(error) if !proxies.is_turned_off() => bail!(
                    "the proxy in {source}, {host}:{port}, cannot be reached: {error}; start it, \
                     or unset {source} to go without it"
                ),
                _ => continue,
            };
            ensure!(
                is_trusted(&gate),
                "{source} names a gate at {0} whose CA this shell does not trust; use it with \
                 --proxy {0}, or unset {source}",
                gate.address
            );
            ensure!(
                distinct.len() == 1,
                "{source} names a gate, but another variable names another proxy; unset one"
            );
            let proxy = ProxyUrl { address: gate.address, credentials: proxy.credentials.clone() };
            return Ok(Self::Gate(RunningGate { proxy, ca_pem: gate.ca_pem }));
        }
        Ok(if proxies.is_turned_off() { Self::Nothing } else { Self::Proxies(proxies) })
    }

    /// The user's own proxies, for a run's private gate. Below another run, those are the ones that
    /// the outer run inherited.
    pub fn own_proxies(self) -> anyhow::Result<Option<InheritedProxies>> {
        match self {
            Self::Nothing | Self::Gate(_) => read(KEPT_PREFIX),
            Self::Proxies(proxies) => Ok(Some(proxies)),
        }
    }

    /// The variables in which a run keeps the user's own proxies for the runs inside it.
    pub fn kept_variables(&self) -> Vec<(String, String)> {
        let names = InheritedProxies::variables().filter(|_| matches!(self, Self::Proxies(_)));
        names
            .filter_map(|name| Some((format!("{KEPT_PREFIX}{name}"), env::var(name).ok()?)))
            .collect()
    }
}

impl RunningGate {
    /// Asks the gate at `proxy` for its CA.
    pub fn at(proxy: ProxyUrl) -> anyhow::Result<Self> {
        let address = proxy.address;
        let ca_pem = fetch_ca(address)
            .map_err(|error| anyhow!("no gate answers at {address}: {error}; check --proxy"))?;
        let address = GateInfo::new(address, &ca_pem).address;
        Ok(Self { proxy: ProxyUrl { address, ..proxy }, ca_pem })
    }

    /// The gate as the proxy to which connections are relayed.
    pub fn as_parent(&self) -> Parent {
        let ProxyUrl { address, credentials } = &self.proxy;
        Parent {
            kind: ParentKind::Http,
            host: Host::Ip(address.ip()),
            trailing_dot: false,
            port: address.port(),
            credentials: credentials.clone(),
            source: "--proxy",
        }
    }
}

fn read(prefix: &str) -> anyhow::Result<Option<InheritedProxies>> {
    let variable =
        |name: &str| Some(env::var_os(format!("{prefix}{name}"))?.to_string_lossy().into());
    Ok(InheritedProxies::read(variable)?)
}

/// Fails if the proxy cannot be reached, and otherwise says whether it is a gate.
fn probe(proxy: &Parent) -> anyhow::Result<Option<GateInfo>> {
    let dot = if proxy.trailing_dot { "." } else { "" };
    let mut reached: io::Result<SocketAddr> = Err(io::ErrorKind::NotFound.into());
    for address in format!("{}{dot}:{}", proxy.host, proxy.port).to_socket_addrs()? {
        reached = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).map(|_| address);
        if reached.is_ok() {
            break;
        }
    }
    let address = reached?;
    let ca_pem = (proxy.kind == ParentKind::Http).then(|| fetch_ca(address).ok()).flatten();
    Ok(ca_pem.map(|ca_pem| GateInfo::new(address, &ca_pem)))
}
