//! From a name to its addresses, as the system's files configure it. `docs/compatibility.md`
//! compares this with glibc.

mod cache;
mod config;
mod error;
mod exchange;
mod files;
mod hosts;
mod search;
mod servers;
#[cfg(test)]
mod test_server;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use self::cache::DnsCache;
pub(super) use self::cache::{Found, LateAddresses};
use self::config::DnsConfig;
use self::error::LookupError;
use self::files::{Stamps, SystemFiles};
use self::hosts::HostsFile;
pub(super) use self::search::Question;
use super::error::UpstreamError;

/// How long a known answer is used without a look at the files.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a lookup waits for that look, before it goes on with what was read last.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Resolver {
    files: SystemFiles,
    current: ArcSwap<Checked>,
    /// Held during a look at the files, so that many lookups share one.
    checking: Arc<Mutex<()>>,
}

/// What a lookup depends on beside the name. A connection serves only requests that agree with it
/// on this, since for others the name may mean another server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NameScope {
    files_version: u64,
    search: bool,
}

struct Checked {
    at: Instant,
    system: Arc<System>,
}

/// One version of the files, and what has been looked up under it.
struct System {
    version: u64,
    /// None until the files have been read.
    stamps: Option<Stamps>,
    hosts: HostsFile,
    dns: Arc<DnsCache>,
}

impl Resolver {
    pub fn new() -> Self {
        Self::reading(SystemFiles::default())
    }

    /// Starts over, with an empty cache, if the system's files have changed. It blocks.
    pub fn refresh(&self) {
        let (at, stamps) = (Instant::now(), self.files.stamps());
        let mut system = self.current.load().system.clone();
        if system.stamps != Some(stamps) {
            match self.files.read() {
                Ok((config, hosts)) => {
                    system = System::new(system.version + 1, Some(stamps), config, hosts);
                }
                Err(error) => tracing::debug!("cannot read the resolver's files yet: {error}"),
            }
        }
        self.current.store(Arc::new(Checked { at, system }));
    }

    /// Gives at least one address. Name servers get `limit` in all.
    pub async fn lookup(
        self: &Arc<Self>,
        question: &Question,
        limit: Duration,
    ) -> (Result<Found, UpstreamError>, NameScope) {
        let (found, files_version) = match self.recently_known(question) {
            Some(known) => known,
            None => Box::pin(self.check_and_look_up(question, limit)).await,
        };
        let scope = NameScope { files_version, search: question.search };
        (found.map_err(|error| error.about(&question.name)), scope)
    }

    fn reading(files: SystemFiles) -> Self {
        let system = System::new(0, None, DnsConfig::parse(b""), HostsFile::default());
        let current = ArcSwap::from_pointee(Checked { at: Instant::now(), system });
        let resolver = Self { files, current, checking: Arc::default() };
        resolver.refresh();
        resolver
    }

    fn recently_known(&self, question: &Question) -> Option<(Result<Found, LookupError>, u64)> {
        let (Checked { at, system }, now) = (&**self.current.load(), Instant::now());
        let found = system.known(question, now).filter(|_| now < *at + CHECK_INTERVAL)?;
        Some((found, system.version))
    }

    async fn check_and_look_up(
        self: &Arc<Self>,
        question: &Question,
        limit: Duration,
    ) -> (Result<Found, LookupError>, u64) {
        let _ = timeout(CHECK_TIMEOUT, self.check_files()).await;
        let system = self.current.load().system.clone();
        let found = match system.known(question, Instant::now()) {
            Some(found) => found,
            None => system.dns.lookup(question, limit).await,
        };
        (found, system.version)
    }

    async fn check_files(self: &Arc<Self>) {
        let asked = Instant::now();
        let checking = self.checking.clone().lock_owned().await;
        if self.current.load().at <= asked {
            let resolver = self.clone();
            let _ = spawn_blocking(move || {
                resolver.refresh();
                drop(checking);
            })
            .await;
        }
    }
}

impl System {
    fn new(version: u64, stamps: Option<Stamps>, config: DnsConfig, hosts: HostsFile) -> Arc<Self> {
        Arc::new(Self { version, stamps, hosts, dns: Arc::new(DnsCache::new(config)) })
    }

    /// The answer, if it takes no query.
    fn known(&self, question: &Question, now: Instant) -> Option<Result<Found, LookupError>> {
        (self.hosts.get(&question.name).map(|addresses| Ok(addresses.into())))
            .or_else(|| special_use(&question.name))
            .or_else(|| self.dns.get(question, now))
    }
}

/// Names that are not for name servers (RFC 6761, RFC 7686).
fn special_use(name: &str) -> Option<Result<Found, LookupError>> {
    const LOOPBACK: [IpAddr; 2] =
        [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
    match name.rsplit_once('.')?.1 {
        "localhost" => Some(Ok(Arc::<[_]>::from(LOOPBACK).into())),
        "invalid" | "onion" => Some(Err(LookupError::NoSuchName)),
        _ => None,
    }
}
