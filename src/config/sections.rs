//! The `[tables]` of the settings file: their fields, their defaults and how they are read.

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::{KIB, MIB, TIB};
use ipnet::IpNet;
use toml::de::DeValue;

use super::table::Table;
use super::value::{self, DELAY, LIFETIME, Parsed, RETENTION, TIMEOUT, WAIT, duration, size};
use super::{Error, HostMap, OnUnreachable};
use crate::target::Host;

#[derive(Clone, Debug, PartialEq)]
pub struct RobotsSettings {
    /// At most 24 hours (RFC 9309, section 2.4).
    pub ttl: Duration,
    /// The lifetime of a missing or unreachable file.
    pub miss_ttl: Duration,
    pub fetch_timeout: Duration,
    pub on_unreachable: OnUnreachable,
    pub cache_size: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pacing {
    pub delay: Duration,
    /// Applies to `delay`, never to Crawl-delay.
    pub burst: NonZeroU32,
    pub concurrency: NonZeroU32,
    pub max_wait: Duration,
    pub group_by: GroupBy,
    pub crawl_delay_cap: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    /// Ranges that may be dialled although they are not public.
    pub allow: Vec<IpNet>,
    /// Lets a caller on loopback reach a URL that literally names loopback.
    pub allow_loopback: bool,
    pub via: bool,
    pub connect_timeout: Duration,
    /// The longest silence, not the total time.
    pub read_timeout: Duration,
    pub ca_file: Option<PathBuf>,
    pub parent: Option<Parent>,
    pub hosts: HostMap,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    /// `-` is stdout.
    pub path: Option<PathBuf>,
    pub rotate_size: u64,
    /// Query parameters whose values are masked.
    pub redact_query: Vec<String>,
    pub keep: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    pub url: Option<Secret>,
    pub on_outage: OnOutage,
    pub prefix: String,
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub connections: usize,
    pub connections_per_client: usize,
    pub queued: usize,
    pub queued_per_host: usize,
    pub robots_fetches: usize,
    pub idle_upstream: usize,
    /// hyper takes no less than 8 KiB.
    pub header_size: usize,
    /// hyper takes no URL of 64 KiB or more.
    pub url_size: usize,
    pub idle_timeout: Duration,
    pub handshake_timeout: Duration,
    pub client_timeout: Duration,
    pub drain_timeout: Duration,
}

/// The operator's own CA. Either both files are set or neither is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    pub ca_cert: Option<PathBuf>,
    pub ca_key: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admin {
    pub listen: Option<SocketAddr>,
    pub token: Option<Secret>,
}

/// What shares one pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupBy {
    Host,
    Domain,
    Ip,
}

/// What a gate does while the fleet's server is out of reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    Deny,
    Local,
}

/// The proxy through which sites are reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parent {
    pub kind: ParentKind,
    pub host: Host,
    pub port: u16,
    /// User name and password, percent-decoded.
    pub credentials: Option<(String, Secret)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentKind {
    Http,
    Socks5,
}

/// Text that must reach no log. `==` is for comparing settings, and does not take constant time.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Stands for one that was not read, and so matches nothing that a caller can send.
    pub(super) fn unknown() -> Option<Self> {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).ok().map(|()| Self(hex::encode(bytes)))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Names that carry credentials nearly wherever they occur. `key` and `code` do not, and a masked
/// URL cannot be replayed.
const SECRET_PARAMETERS: &str = "access_token api_key apikey auth_token client_secret id_token \
    passwd password refresh_token secret sig signature token X-Amz-Credential \
    X-Amz-Security-Token X-Amz-Signature X-Goog-Credential X-Goog-Signature";

impl Default for RobotsSettings {
    fn default() -> Self {
        Self {
            ttl: Duration::from_hours(1),
            miss_ttl: Duration::from_mins(5),
            fetch_timeout: Duration::from_secs(10),
            on_unreachable: OnUnreachable::Deny,
            cache_size: 256 * MIB,
        }
    }
}

impl RobotsSettings {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            ttl: table.get("ttl", duration(LIFETIME))?.unwrap_or(default.ttl),
            miss_ttl: table.get("miss_ttl", duration(LIFETIME))?.unwrap_or(default.miss_ttl),
            fetch_timeout: table
                .get("fetch_timeout", duration(TIMEOUT))?
                .unwrap_or(default.fetch_timeout),
            on_unreachable: table
                .get("on_unreachable", value::on_unreachable)?
                .unwrap_or(default.on_unreachable),
            cache_size: table.get("cache_size", size(KIB..=TIB))?.unwrap_or(default.cache_size),
        })
    }
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            delay: Duration::from_secs(1),
            burst: NonZeroU32::MIN,
            concurrency: const { NonZeroU32::new(2).expect("two is not zero") },
            max_wait: Duration::from_mins(5),
            group_by: GroupBy::Host,
            crawl_delay_cap: None,
        }
    }
}

impl Pacing {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            delay: table.get("delay", duration(DELAY))?.unwrap_or(default.delay),
            burst: table.get("burst", value::per_host)?.unwrap_or(default.burst),
            concurrency: table.get("concurrency", value::per_host)?.unwrap_or(default.concurrency),
            max_wait: table.get("max_wait", duration(WAIT))?.unwrap_or(default.max_wait),
            group_by: table.get("group_by", GroupBy::parse)?.unwrap_or(default.group_by),
            crawl_delay_cap: table.get("crawl_delay_cap", duration(WAIT))?,
        })
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            allow_loopback: true,
            via: false,
            connect_timeout: Duration::from_secs(10),
            read_timeout: Duration::from_secs(60),
            ca_file: None,
            parent: None,
            hosts: HostMap::default(),
        }
    }
}

impl Upstream {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            allow: table.list("allow", value::network)?.unwrap_or(default.allow),
            allow_loopback: table
                .get("allow_loopback", value::flag)?
                .unwrap_or(default.allow_loopback),
            via: table.get("via", value::flag)?.unwrap_or(default.via),
            connect_timeout: table
                .get("connect_timeout", duration(TIMEOUT))?
                .unwrap_or(default.connect_timeout),
            read_timeout: table
                .get("read_timeout", duration(TIMEOUT))?
                .unwrap_or(default.read_timeout),
            ca_file: table.path("ca_file")?,
            parent: table.get("parent", value::parent)?,
            hosts: HostMap::read(table)?,
        })
    }
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            path: None,
            rotate_size: 256 * MIB,
            redact_query: SECRET_PARAMETERS.split(' ').map(String::from).collect(),
            keep: None,
        }
    }
}

impl Audit {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            path: match table.get("path", |path| Ok(path.as_str() == Some("-")))? {
                Some(true) => Some("-".into()),
                _ => table.path("path")?,
            },
            rotate_size: table.get("rotate_size", size(KIB..=TIB))?.unwrap_or(default.rotate_size),
            redact_query: table.list("redact_query", value::word)?.unwrap_or(default.redact_query),
            keep: table.get("keep", duration(RETENTION))?,
        })
    }
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            url: None,
            on_outage: OnOutage::Deny,
            prefix: "crawlgate".into(),
            ca_file: None,
            timeout: Duration::from_secs(1),
        }
    }
}

impl Fleet {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            url: table.get("url", value::fleet_url)?,
            on_outage: table.get("on_outage", OnOutage::parse)?.unwrap_or(default.on_outage),
            prefix: table.get("prefix", value::word)?.unwrap_or(default.prefix),
            ca_file: table.path("ca_file")?,
            timeout: table.get("timeout", duration(TIMEOUT))?.unwrap_or(default.timeout),
        })
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 20_000,
            connections_per_client: 16_000,
            queued: 50_000,
            queued_per_host: 10_000,
            robots_fetches: 1024,
            idle_upstream: 1024,
            header_size: 64 << 10,
            url_size: 16 << 10,
            idle_timeout: Duration::from_mins(2),
            handshake_timeout: Duration::from_secs(10),
            client_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(20),
        }
    }
}

impl Limits {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let default = Self::default();
        Ok(Self {
            connections: table.get("connections", value::limit)?.unwrap_or(default.connections),
            connections_per_client: table
                .get("connections_per_client", value::limit)?
                .unwrap_or(default.connections_per_client),
            queued: table.get("queued", value::limit)?.unwrap_or(default.queued),
            queued_per_host: table
                .get("queued_per_host", value::limit)?
                .unwrap_or(default.queued_per_host),
            robots_fetches: table
                .get("robots_fetches", value::limit)?
                .unwrap_or(default.robots_fetches),
            idle_upstream: table
                .get("idle_upstream", value::limit)?
                .unwrap_or(default.idle_upstream),
            header_size: table
                .get("header_size", size(8 * KIB..=16 * MIB))?
                .unwrap_or(default.header_size),
            url_size: table.get("url_size", size(64..=64 * KIB))?.unwrap_or(default.url_size),
            idle_timeout: table
                .get("idle_timeout", duration(TIMEOUT))?
                .unwrap_or(default.idle_timeout),
            handshake_timeout: table
                .get("handshake_timeout", duration(TIMEOUT))?
                .unwrap_or(default.handshake_timeout),
            client_timeout: table
                .get("client_timeout", duration(TIMEOUT))?
                .unwrap_or(default.client_timeout),
            drain_timeout: table
                .get("drain_timeout", duration(WAIT))?
                .unwrap_or(default.drain_timeout),
        })
    }
}

impl Tls {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        let alone = |key, other| {
            table.error(key, format!("`tls.{key}` needs `tls.{other}`; set both or neither"))
        };
        match (table.path("ca_cert")?, table.path("ca_key")?) {
            (Some(_), None) => Err(alone("ca_cert", "ca_key")),
            (None, Some(_)) => Err(alone("ca_key", "ca_cert")),
            (ca_cert, ca_key) => Ok(Self { ca_cert, ca_key }),
        }
    }
}

impl Admin {
    pub(super) fn read(table: &Table<'_>) -> Result<Self, Error> {
        Ok(Self { listen: table.get("listen", value::listener)?, token: table.secret("token")? })
    }
}

impl GroupBy {
    fn parse(value: &DeValue<'_>) -> Parsed<Self> {
        value::choice(value, &[("host", Self::Host), ("domain", Self::Domain), ("ip", Self::Ip)])
    }
}

impl OnOutage {
    fn parse(value: &DeValue<'_>) -> Parsed<Self> {
        value::choice(value, &[("deny", Self::Deny), ("local", Self::Local)])
    }
}
