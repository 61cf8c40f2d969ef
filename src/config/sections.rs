//! The `[tables]` of the settings file. [`declare_table`] explains the notation.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::{GIB, KIB, MIB, PIB, TIB};

use super::inherited::InheritedProxies;
use super::schema::declare_table;
use super::upstream::{HostEntry, HostMap, Parent};
use super::value::{
    self, BUDGET_PERIOD, DELAY, LIFETIME, MIN_AGE, RETENTION, Secret, TIMEOUT, WAIT, duration, size,
};
use crate::policy::address::AllowList;
use crate::policy::entry::STALE_LIMIT;
use crate::policy::heartbeat::HeartbeatMode;
use crate::policy::identity::SignatureAgent;
use crate::policy::named::named_enum;
use crate::policy::secrets::SecretNames;
use crate::policy::site::OnUnreachable;
use crate::target::Origin;

declare_table! {
    pub struct RobotsSettings = "robots" {
        /// RFC 9309, section 2.4, allows a lifetime of at most 24 hours.
        ttl: Duration = get(duration(LIFETIME)) or Duration::from_hours(1);
        /// The lifetime of a missing or unreachable file.
        miss_ttl: Duration = get(duration(LIFETIME)) or Duration::from_mins(5);
        fetch_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(10);
        on_unreachable: OnUnreachable = get(value::choice) or OnUnreachable::Deny;
        cache_size: u64 = get(size(KIB..=TIB)) or 256 * MIB, restart;
    }
}

declare_table! {
    pub struct Pacing = "pacing" {
        /// The default is applied per host, because `latency_factor` defaults by whether this is
        /// set.
        delay: Option<Duration> = get(duration(DELAY));
        /// A burst may skip `delay`, but never a Crawl-delay.
        burst: NonZeroU32 = get(value::per_host) or ONE;
        concurrency: NonZeroU32 = get(value::per_host) or TWO;
        max_wait: Duration = get(duration(WAIT)) or Duration::from_mins(5);
        /// Further tries of a request that is told "too fast", or of a robots.txt that fails.
        retries: u32 = get(value::retries) or 2;
        group_by: GroupBy = get(value::choice) or GroupBy::Host;
        crawl_delay_cap: Option<Duration> = get(duration(WAIT));
        heartbeat: HeartbeatMode = get(value::heartbeat) or HeartbeatMode::Auto;
        latency_factor: Option<f64> = get(value::latency_factor);
        max_refusals: Option<NonZeroU32> = get(value::per_host);
        max_requests: Option<NonZeroU64> = get(value::max_requests);
        max_bytes: Option<NonZeroU64> = get(value::max_bytes);
        budget_period: Duration = get(duration(BUDGET_PERIOD)) or Duration::from_hours(24);
        bandwidth: Option<NonZeroU64> = get(value::bandwidth);
    }
}

declare_table! {
    pub struct PageCacheSettings = "page_cache" {
        mode: CacheMode = get(value::choice) or CacheMode::Off;
        /// How long a page is served again whatever its headers say.
        min_age: Duration = get(duration(MIN_AGE)) or Duration::ZERO;
        size: u64 = get(size(MIB..=PIB)) or 10 * GIB;
        dir: Option<PathBuf> = path(), restart;
    }
}

declare_table! {
    pub struct Upstream = "upstream" {
        allow: AllowList = list(value::network) or AllowList::new();
        /// Lets a caller on loopback reach a URL that literally names loopback.
        allow_loopback: bool = get(value::flag) or true;
        via: bool = get(value::flag) or false;
        connect_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(10);
        /// The longest time without data, not the total time.
        read_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(60);
        /// Whether a site that will not talk to rustls is tried with TLS 1.2 and older ciphers.
        legacy_tls: bool = get(value::flag) or true;
        ca_file: Option<PathBuf> = path();
        parent: Option<Parent> = parent("parent_password_file");
        parent_password_file: Option<PathBuf> = path();
        hosts: HostMap = map(HostEntry::parse) or HostMap::default();
        /// Whether sites' names are tried under the search domains. A parent's name always is.
        search_domains: bool = get(value::flag) or true;
    }
    computed {
        /// The proxies that `run` has inherited. They apply only if there is no `parent`.
        inherited: Option<InheritedProxies>;
    }
}

impl Upstream {
    /// The proxy through which `origin` is reached, if any.
    pub fn parent_for(&self, origin: &Origin) -> Option<&Parent> {
        self.parent.as_ref().or_else(|| self.inherited.as_ref()?.for_origin(origin))
    }

    /// The setting or variable that names a parent, if one does.
    pub fn parent_source(&self) -> Option<&'static str> {
        self.parent.as_ref().or_else(|| self.inherited.as_ref()?.all().next()).map(|it| it.source)
    }
}

declare_table! {
    /// The operator's own CA, and the certificate of `listen_tls`. Each needs both of its files.
    pub struct Tls = "tls" {
        ca_cert: Option<PathBuf> = path(), restart;
        ca_key: Option<PathBuf> = path(), restart;
        cert_file: Option<PathBuf> = path();
        key_file: Option<PathBuf> = path();
    }
}

declare_table! {
    pub struct Audit = "audit" {
        /// The path `-` means stdout.
        path: Option<PathBuf> = path_or_stdout(), restart;
        rotate_size: u64 = get(size(KIB..=TIB)) or 256 * MIB;
        redact_query: SecretNames = list(value::line) or SecretNames::default();
        keep: Option<Duration> = get(value::retention);
    }
}

declare_table! {
    pub struct Admin = "admin" {
        listen: Option<SocketAddr> = get(value::listener), restart;
        token: Option<Secret> = secret("token_file");
        token_file: Option<PathBuf> = path();
    }
}

declare_table! {
    /// Who runs the crawl, as sites are told.
    pub struct Identity = "identity" {
        name: Option<String> = get(value::line);
        contact: Option<String> = get(value::line);
        url: Option<Origin> = get(value::identity_url);
        key_file: Option<PathBuf> = path();
        previous_keys: Vec<PathBuf> = paths() or Vec::new();
        signature_agent: SignatureAgent = get(value::choice) or SignatureAgent::String;
    }
}

declare_table! {
    pub struct Fleet = "fleet" {
        /// The URLs of one server, of a Cluster's nodes, or of sentinels.
        url: Option<Vec<Secret>> = get(value::fleet_urls), restart;
        /// The name under which the sentinels know the primary.
        sentinel: Option<String> = get(value::line), restart;
        password_file: Option<PathBuf> = path(), restart;
        sentinel_user: Option<String> = get(value::line), restart;
        sentinel_password_file: Option<PathBuf> = path(), restart;
        on_outage: OnOutage = get(value::choice) or OnOutage::Deny;
        prefix: String = get(value::line) or "crawlgate".into(), restart;
        ca_file: Option<PathBuf> = path(), restart;
        cert_file: Option<PathBuf> = path(), restart;
        key_file: Option<PathBuf> = path(), restart;
        /// The longest that an entry stays on the server.
        keep: Duration = get(duration(RETENTION)) or STALE_LIMIT;
        timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(1), restart;
    }
}

pub const DEFAULT_CONNECTIONS: usize = 20_000;

declare_table! {
    pub struct Limits = "limits" {
        connections: usize = get(value::limit) or DEFAULT_CONNECTIONS;
        connections_per_client: usize = get(value::limit) or 16_000;
        queued: usize = get(value::limit) or 50_000;
        queued_per_host: usize = get(value::limit) or 10_000;
        robots_fetches: usize = get(value::limit) or 1024, restart;
        idle_upstream: usize = get(value::limit) or 1024, restart;
        /// hyper takes no less than 8 KiB.
        header_size: usize = get(size(8 * KIB..=16 * MIB)) or 64 << 10;
        /// hyper takes no URL of 64 KiB or more.
        url_size: usize = get(size(64..=64 * KIB)) or 16 << 10;
        idle_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_mins(2);
        handshake_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(10);
        client_timeout: Duration = get(duration(TIMEOUT)) or Duration::from_secs(60);
        drain_timeout: Duration = get(duration(WAIT)) or Duration::from_secs(20);
    }
}

named_enum! {
    /// Which requests are paced together.
    pub enum GroupBy {
        Host = "host",
        Domain = "domain",
        Ip = "ip",
    }
}

named_enum! {
    /// Whether pages are stored and served again.
    pub enum CacheMode {
        Off = "off",
        On = "on",
        /// Nobody is contacted, and only stored pages are served.
        Offline = "offline",
    }
}

named_enum! {
    /// What a gate does while the fleet's server is unreachable.
    pub enum OnOutage {
        Deny = "deny",
        Local = "local",
    }
}

const ONE: NonZeroU32 = NonZeroU32::MIN;
const TWO: NonZeroU32 = ONE.saturating_add(1);
