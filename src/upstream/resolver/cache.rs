//! What the name servers have said, and the one lookup of each name that is under way.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::config::DnsConfig;
use super::error::LookupError;
use super::search::{FirstFamily, OtherFamily, Question, look_up};
use super::servers::{NameServers, Records, TimeLimit};

const CACHE_BYTES: u64 = 8 << 20;
/// What an entry takes beside its name and addresses.
const ENTRY_BYTES: usize = 192;
const MAX_TTL: Duration = Duration::from_hours(24);
/// For a failure, and for the addresses of one family where the other failed.
const FAILURE_TTL: Duration = Duration::from_secs(5);
/// How long a family's query stays open after the other's addresses have been handed out.
const LATE_TIMEOUT: Duration = Duration::from_secs(5);
/// Lookups outlive the requests that began them, so they need a bound of their own.
const MAX_LOOKUPS: usize = 16 * 1024;

pub(super) struct DnsCache {
    servers: NameServers,
    entries: Cache<Question, DnsEntry, BySize>,
    lookups: Mutex<HashMap<Question, LookupProgress>>,
}

pub(in crate::upstream) struct Found {
    /// Never empty.
    pub addresses: Arc<[IpAddr]>,
    pub late: Option<LateAddresses>,
}

/// Stands for the addresses of a family that has yet to answer.
#[derive(Clone, Debug)]
pub(in crate::upstream) struct LateAddresses(LookupProgress);

#[derive(Clone, Debug)]
struct DnsEntry {
    addresses: Result<Arc<[IpAddr]>, LookupError>,
    expires: Instant,
}

/// Closed when the lookup has ended.
type LookupProgress = watch::Receiver<LookupStage>;

#[derive(Clone, Debug)]
enum LookupStage {
    Asking,
    OneFamily(Arc<[IpAddr]>),
    Ended(DnsEntry),
}

impl DnsCache {
    pub fn new(config: DnsConfig) -> Self {
        let typical_count = CACHE_BYTES as usize / (2 * ENTRY_BYTES);
        Self {
            servers: NameServers::new(config),
            entries: Cache::with_weighter(typical_count, CACHE_BYTES, BySize),
            lookups: Mutex::default(),
        }
    }

    pub fn get(&self, question: &Question, now: Instant) -> Option<Result<Found, LookupError>> {
        let entry = self.entries.get(question).filter(|entry| now < entry.expires)?;
        Some(entry.addresses.map(Found::from))
    }

    /// Waits for the lookup that runs for `question`, starting it if there is none. No caller can
    /// cancel it.
    pub async fn lookup(
        self: &Arc<Self>,
        question: &Question,
        limit: Duration,
    ) -> Result<Found, LookupError> {
        let mut progress = self.join_or_spawn(question, limit)?;
        let _ = progress.wait_for(|stage| !matches!(stage, LookupStage::Asking)).await;
        let stage = progress.borrow().clone();
        match stage {
            LookupStage::Asking => {
                Err(LookupError::Exhausted("the lookup ended abnormally".into()))
            }
            LookupStage::OneFamily(addresses) => {
                Ok(Found { addresses, late: Some(LateAddresses(progress)) })
            }
            LookupStage::Ended(entry) => entry.addresses.map(Found::from),
        }
    }

    fn join_or_spawn(
        self: &Arc<Self>,
        question: &Question,
        limit: Duration,
    ) -> Result<LookupProgress, LookupError> {
        let (mut lookups, start) = (self.lookups.lock(), Instant::now());
        if let Some(progress) = lookups.get(question).filter(|it| it.has_changed().is_ok()) {
            return Ok(progress.clone());
        }
        // A lookup may have ended since the caller asked the cache.
        if let Some(entry) = self.entries.get(question).filter(|entry| start < entry.expires) {
            return Ok(watch::channel(LookupStage::Ended(entry)).1);
        }
        if lookups.len() >= MAX_LOOKUPS {
            return Err(LookupError::Exhausted("too many names are being looked up".into()));
        }
        let (stage, progress) = watch::channel(LookupStage::Asking);
        lookups.insert(question.clone(), progress.clone());
        tokio::spawn(self.clone().run(question.clone(), TimeLimit { start, total: limit }, stage));
        Ok(progress)
    }

    async fn run(
        self: Arc<Self>,
        question: Question,
        time_limit: TimeLimit,
        stage: watch::Sender<LookupStage>,
    ) {
        let entry = match look_up(&self.servers, &question, time_limit).await {
            Ok(FirstFamily { records, other: OtherFamily::Ended(other) }) => {
                DnsEntry::found(records, other)
            }
            Ok(FirstFamily { records, other: OtherFamily::Late(other) }) => {
                stage.send_replace(LookupStage::OneFamily(sorted(records.addresses.clone())));
                let other = timeout(LATE_TIMEOUT, other).await;
                DnsEntry::found(records, other.unwrap_or(Err(LookupError::Timeout)))
            }
            Err(error) => DnsEntry { addresses: Err(error), expires: Instant::now() + FAILURE_TTL },
        };
        if !matches!(entry.addresses, Err(LookupError::Exhausted(_))) {
            self.entries.insert(question.clone(), entry.clone());
        }
        self.lookups.lock().remove(&question);
        stage.send_replace(LookupStage::Ended(entry));
    }
}

impl From<Arc<[IpAddr]>> for Found {
    fn from(addresses: Arc<[IpAddr]>) -> Self {
        Self { addresses, late: None }
    }
}

impl LateAddresses {
    /// Waits for the lookup to end, and gives the addresses of both families.
    pub async fn all(mut self) -> Arc<[IpAddr]> {
        match self.0.wait_for(|stage| matches!(stage, LookupStage::Ended(_))).await.as_deref() {
            Ok(LookupStage::Ended(DnsEntry { addresses: Ok(addresses), .. })) => addresses.clone(),
            _ => Arc::default(),
        }
    }
}

impl DnsEntry {
    fn found(Records { mut addresses, ttl }: Records, other: Result<Records, LookupError>) -> Self {
        let other_ttl = match other {
            Ok(other) => {
                addresses.extend(other.addresses);
                other.ttl
            }
            Err(error) if error.is_answer() => ttl,
            Err(_) => FAILURE_TTL,
        };
        let expires = Instant::now() + ttl.min(other_ttl).min(MAX_TTL);
        Self { addresses: Ok(sorted(addresses)), expires }
    }
}

/// A steady order, so that `group_by = "ip"` is not defeated by round-robin answers.
fn sorted(mut addresses: Vec<IpAddr>) -> Arc<[IpAddr]> {
    addresses.sort_unstable();
    addresses.dedup();
    addresses.into()
}

#[derive(Clone)]
struct BySize;

impl Weighter<Question, DnsEntry> for BySize {
    fn weight(&self, question: &Question, entry: &DnsEntry) -> u64 {
        let addresses = entry.addresses.as_deref().map_or(0, size_of_val);
        (ENTRY_BYTES + question.name.len() + addresses) as u64
    }
}
