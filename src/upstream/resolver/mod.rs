//! From a name to its addresses, as the system's files configure it.
//!
//! [`Resolver`] answers from /etc/hosts or from its `cache`. On a miss, `search` decides which names
//! to try, `servers` asks the name servers in turn, `exchange` sends each query, and `response` reads
//! what comes back. When the system's `files` change, everything starts afresh.
//! `docs/dns.md` compares the behaviour with glibc's.

mod cache;
mod error;
mod exchange;
mod files;
mod response;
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

use self::cache::{Answer, DnsCache};
pub(super) use self::cache::{Found, LateAddresses};
use self::error::LookupError;
use self::files::{DnsConfig, HostsFile, Stamps, SystemFiles};
pub(super) use self::search::{Question, Search};
use super::error::UpstreamError;

/// How long a known answer is used before the files are checked for changes.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a lookup waits for the files to be checked, before it goes on with what was read last.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Resolver {
    files: SystemFiles,
    current: ArcSwap<System>,
    /// This lock is held while the files are checked, so that many lookups share one check.
    checking: Arc<Mutex<()>>,
}

/// What a lookup depends on beside the name. A connection serves only requests that agree with it
/// on this, since for others the name may mean another server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NameScope {
    files_version: u64,
    search: Search,
}

/// One version of the files, and what has been looked up under it.
#[derive(Clone)]
struct System {
    /// When the files were last checked for changes.
    checked: Instant,
    version: u64,
    /// `None` until the files have been read.
    stamps: Option<Stamps>,
    hosts: Arc<HostsFile>,
    dns: Arc<DnsCache>,
}

impl Resolver {
    pub fn new() -> Self {
        Self::reading(SystemFiles::default())
    }

    /// Starts over, with an empty cache, if the system's files have changed. This call blocks.
    pub fn refresh(&self) {
        let checked = Instant::now();
        let stamps = Some(self.files.stamps());
        let mut system = System::clone(&self.current.load());
        if system.stamps != stamps {
            match self.files.read() {
                Ok((config, hosts)) => {
                    system = System::new(system.version + 1, stamps, config, hosts);
                }
                Err(error) => tracing::debug!("cannot read the resolver's files yet: {error}"),
            }
        }
        self.current.store(Arc::new(System { checked, ..system }));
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
        let found = found.map_err(|error| error.about(&question.name));
        match &found {
            Ok(found) => tracing::debug!("{} resolves to {:?}", question.name, found.addresses),
            Err(error) => tracing::debug!("{error}"),
        }
        (found, scope)
    }

    /// Whether a lookup would need no query.
    pub fn knows(&self, question: &Question) -> bool {
        self.current.load().known(question, Instant::now()).is_some()
    }

    pub fn last_failure(&self, question: &Question) -> Option<UpstreamError> {
        Some(self.current.load().dns.last_failure(question)?.about(&question.name))
    }

    fn reading(files: SystemFiles) -> Self {
        let system = System::new(0, None, DnsConfig::parse(b""), HostsFile::default());
        let resolver =
            Self { files, current: ArcSwap::from_pointee(system), checking: Arc::default() };
        resolver.refresh();
        resolver
    }

    fn recently_known(&self, question: &Question) -> Option<(Answer, u64)> {
        let system = self.current.load();
        let now = Some(Instant::now()).filter(|&now| now < system.checked + CHECK_INTERVAL)?;
        Some((system.known(question, now)?, system.version))
    }

    async fn check_and_look_up(
        self: &Arc<Self>,
        question: &Question,
        limit: Duration,
    ) -> (Answer, u64) {
        let _ = timeout(CHECK_TIMEOUT, self.check_files()).await;
        let system = self.current.load_full();
        let found = match system.known(question, Instant::now()) {
            Some(found) => found,
            None => {
                tracing::debug!("asking the name servers for {}", question.name);
                system.dns.lookup(question, limit).await
            }
        };
        (found, system.version)
    }

    async fn check_files(self: &Arc<Self>) {
        let asked = Instant::now();
        let checking = self.checking.clone().lock_owned().await;
        if self.current.load().checked <= asked {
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
    fn new(version: u64, stamps: Option<Stamps>, config: DnsConfig, hosts: HostsFile) -> Self {
        let dns = Arc::new(DnsCache::new(config));
        Self { checked: Instant::now(), version, stamps, hosts: Arc::new(hosts), dns }
    }

    /// Gives the answer if no query is needed for it.
    fn known(&self, question: &Question, now: Instant) -> Option<Answer> {
        let name = &question.name;
        let cached = || {
            self.dns.get(question, now).inspect(|_| tracing::debug!("{name} is in the DNS cache"))
        };
        (self.hosts.get(&**name).map(|addresses| Ok(addresses.clone().into())))
            .or_else(|| special_use(name))
            .or_else(cached)
    }
}

/// Answers for the names that must not be sent to name servers (RFC 6761, RFC 7686).
fn special_use(name: &str) -> Option<Answer> {
    const LOOPBACK: [IpAddr; 2] =
        [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
    match name.rsplit_once('.')?.1 {
        "localhost" => Some(Ok(Arc::<[_]>::from(LOOPBACK).into())),
        "invalid" | "onion" => Some(Err(LookupError::NoSuchName)),
        _ => None,
    }
}
