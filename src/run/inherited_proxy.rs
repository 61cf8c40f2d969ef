//! What the proxy variables that a run inherits lead to: a running gate, or the user's own proxy.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;
use std::{env, io};

use anyhow::{anyhow, bail, ensure};

use super::discovery::{GateInfo, fetch_ca};
use super::variables::ProxyUrl;
use crate::config::{InheritedProxies, Parent, ParentKind};
use crate::target::Host;

/// `run` and `env` keep the user's own proxy variables under this prefix, for later runs.
const KEPT_PREFIX: &str = "CRAWLGATE_INHERITED_";
/// Holds the address of the gate that `run` or `env` has put into the proxy variables.
const GATE_VARIABLE: &str = "CRAWLGATE_PROXY";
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
    /// Reads the proxy variables. A proxy of the user's own wins over a gate beside it, since that
    /// gate would not use it. Any proxy could claim to be a gate, and would then read the crawler's
    /// HTTPS, so a gate's CA must pass `is_trusted`.
    pub fn find(is_trusted: impl Fn(&GateInfo) -> bool) -> anyhow::Result<Self> {
        Self::under("", &is_trusted)
    }

    /// The user's own proxies, for a run's private gate. Where `run` or `env` has replaced them,
    /// those are the ones that it kept.
    pub fn own_proxies(self) -> anyhow::Result<Option<InheritedProxies>> {
        let found = match self {
            Self::Nothing | Self::Gate(_) => Self::under(KEPT_PREFIX, &|_| true)?,
            proxies => proxies,
        };
        Ok(match found {
            Self::Proxies(proxies) => Some(proxies),
            Self::Nothing | Self::Gate(_) => None,
        })
    }

    /// Reads the variables whose names begin with `prefix`, and asks each proxy if it is a gate.
    fn under(prefix: &str, is_trusted: &dyn Fn(&GateInfo) -> bool) -> anyhow::Result<Self> {
        let value = |name: &str| variable(&format!("{prefix}{name}"));
        let mut found = Self::Nothing;
        let mut gate_urls = Vec::new();
        'read: while let Some(proxies) =
            InheritedProxies::read(|name| value(name).filter(|url| !gate_urls.contains(url)))?
        {
            let mut distinct = Vec::from_iter(proxies.all());
            distinct.dedup_by_key(|proxy| (proxy.host.clone(), proxy.port));
            for proxy @ Parent { host, port, source, credentials, .. } in distinct {
                let gate = match probe(proxy) {
                    Ok(Some(gate)) => gate,
                    Err(error) if !proxies.is_turned_off() => bail!(
                        "the proxy in {prefix}{source}, {host}:{port}, cannot be reached: {error}; \
                         start it, or unset {prefix}{source} to go without it"
                    ),
                    _ => continue,
                };
                ensure!(
                    is_trusted(&gate),
                    "{source} names a gate at {0} whose CA this shell does not trust; use it with \
                     --proxy {0}, or unset {source}",
                    gate.address
                );
                if let Self::Nothing = found {
                    let proxy = ProxyUrl {
                        address: gate.address,
                        credentials: credentials.clone(),
                        tls: None,
                    };
                    found = Self::Gate(RunningGate { proxy, ca_pem: gate.ca_pem });
                }
                gate_urls.extend(value(source));
                continue 'read;
            }
            return Ok(if proxies.is_turned_off() { found } else { Self::Proxies(proxies) });
        }
        Ok(found)
    }
}

impl RunningGate {
    /// Asks the gate at `proxy` for its CA.
    pub fn at(proxy: ProxyUrl) -> anyhow::Result<Self> {
        let address = proxy.address;
        let ca_pem = fetch_ca(address, proxy.tls.as_ref())
            .map_err(|error| anyhow!("no gate answers at {address}: {error}; check --proxy"))?;
        let address = GateInfo::reachable(address);
        Ok(Self { proxy: ProxyUrl { address, ..proxy }, ca_pem })
    }

    /// The gate as the proxy to which connections are relayed.
    pub fn as_parent(&self) -> Parent {
        let ProxyUrl { address, credentials, .. } = &self.proxy;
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

/// What `run` and `env` set, or with `None` remove, so that a later run with a private gate can
/// still use the proxies that `proxy` is about to replace.
pub(super) fn kept_variables(proxy: &ProxyUrl) -> Vec<(String, Option<String>)> {
    let gate = proxy.address;
    let own = |name: &str| variable(name).filter(|url| !names_gate(url, gate));
    let kept = own_proxy_variable(gate).map(|_| kept(own)).unwrap_or_default();
    [kept, vec![(GATE_VARIABLE.into(), Some(proxy.authority()))]].concat()
}

/// Like [`kept_variables`], for `upstream.parent`. The command is not given the parent's password.
pub(super) fn kept_parent(parent: &Parent) -> Vec<(String, Option<String>)> {
    let scheme = match parent.kind {
        ParentKind::Http => "http",
        ParentKind::Socks5 => "socks5h",
    };
    kept(|name| {
        (name == "all_proxy").then(|| format!("{scheme}://{}:{}", parent.host, parent.port))
    })
}

/// A variable that names a proxy other than `gate` or the gate of an earlier `run` or `env`.
pub fn own_proxy_variable(gate: SocketAddr) -> Option<&'static str> {
    let mut names = InheritedProxies::variables().filter(|it| !it.eq_ignore_ascii_case("no_proxy"));
    names.find(|name| variable(name).is_some_and(|url| !url.is_empty() && !names_gate(&url, gate)))
}

fn kept(value: impl Fn(&str) -> Option<String>) -> Vec<(String, Option<String>)> {
    InheritedProxies::variables()
        .map(|name| (format!("{KEPT_PREFIX}{name}"), value(name)))
        .collect()
}

fn names_gate(url: &str, gate: SocketAddr) -> bool {
    let authority = url.trim_end_matches('/').rsplit(['/', '@']).next().map(String::from);
    [Some(gate.to_string()), variable(GATE_VARIABLE)].contains(&authority)
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().into())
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
    let ca_pem = (proxy.kind == ParentKind::Http).then(|| fetch_ca(address, None).ok()).flatten();
    Ok(ca_pem.map(|ca_pem| GateInfo::new(address, &ca_pem)))
}
