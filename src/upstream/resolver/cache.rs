//! What the name servers have said, and the one lookup of each name that is under way.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::error::LookupError;
use super::files::DnsConfig;
use super::search::{FirstFamily, Question, look_up};
use super::servers::{NameServers, Records, TimeLimit};
use crate::single_flight::{FlightError, SingleFlight, WhenFull};
use crate::upstream::error::UpstreamError;
use crate::upstream::lifo_semaphore::LifoSemaphore;

const CACHE_BYTES: u64 = 8 << 20;
/// What an entry takes beside its name and addresses.
const ENTRY_BYTES: usize = 192;
const MAX_TTL: Duration = Duration::from_hours(24);
/// How long a failure is kept, and also the addresses of one family where the other failed.
const FAILURE_TTL: Duration = Duration::from_secs(5);
/// How long IPv4 addresses wait for IPv6 ones (RFC 8305, section 3).
const WAIT_FOR_IPV6: Duration = Duration::from_millis(50);
/// IPv6 addresses wait longer for IPv4 ones, which are the only ones that many machines can reach.
const WAIT_FOR_IPV4: Duration = Duration::from_millis(500);
/// How long a family's query stays open after the other's addresses have been handed out.
const LATE_TIMEOUT: Duration = Duration::from_secs(5);
/// Lookups outlive the requests that began them, so they need a bound of their own. As many again
/// may wait for a place.
const MAX_LOOKUPS: usize = 8 * 1024;

pub(super) type Answer = Result<Found, LookupError>;

pub(super) struct DnsCache {
    servers: Arc<NameServers>,
    entries: Cache<Question, DnsEntry, BySize>,
    lookups: SingleFlight<Question, Answer>,
    places: LifoSemaphore,
}

#[derive(Clone, Debug)]
pub struct Found {
    /// There is always at least one address.
    pub addresses: Arc<[IpAddr]>,
    pub late: Option<LateAddresses>,
}

/// Stands for the addresses of a family that has yet to answer.
#[derive(Clone, Debug)]
pub struct LateAddresses(watch::Receiver<Option<Result<Arc<[IpAddr]>, UpstreamError>>>);

#[derive(Clone)]
struct DnsEntry {
    answer: Answer,
    expires: Instant,
}

impl DnsCache {
    pub fn new(config: DnsConfig) -> Self {
        let typical_count = CACHE_BYTES as usize / (2 * ENTRY_BYTES);
        Self {
            servers: Arc::new(NameServers::new(config)),
            entries: Cache::with_weighter(typical_count, CACHE_BYTES, BySize),
            lookups: SingleFlight::new(2 * MAX_LOOKUPS, WhenFull::Refuse),
            places: LifoSemaphore::new(MAX_LOOKUPS),
        }
    }

    pub fn get(&self, question: &Question, now: Instant) -> Option<Answer> {
        Some(self.entries.get(question).filter(|entry| now < entry.expires)?.answer)
    }

    /// How the latest lookup of `question` failed, however long ago, if no other has begun since.
    pub fn last_failure(&self, question: &Question) -> Option<LookupError> {
        self.entries.get(question)?.answer.err()
    }

    /// Waits for the one lookup of `question`, which no caller can cancel.
    pub async fn lookup(self: &Arc<Self>, question: &Question, limit: Duration) -> Answer {
        self.entries.remove_if(question, |entry| entry.expires <= Instant::now());
        let ask = || self.clone().ask(question.clone(), limit);
        match self.lookups.join_or_spawn(question, ask).await {
            Ok((answer, _)) => answer,
            Err(FlightError::Full) => Err(LookupError::too_many()),
            Err(error) => Err(LookupError::Exhausted(format!("the lookup {error}"))),
        }
    }

    async fn ask(self: Arc<Self>, question: Question, limit: Duration) -> Answer {
        if let Some(answer) = self.get(&question, Instant::now()) {
            return answer;
        }
        let place = timeout(limit, self.places.acquire(|| ())).await;
        let place = place.map_err(|_| LookupError::too_many())?;
        let time_limit = TimeLimit { start: Instant::now(), total: limit };
        let first = place.unless_stalled(Box::pin(look_up(&self.servers, &question, time_limit)));
        let FirstFamily { records, mut other } =
            match first.await.ok_or_else(LookupError::too_many)? {
                Ok(first) => first,
                Err(error) => return self.keep(&question, Err(error), FAILURE_TTL),
            };
        let has_ipv4 = records.addresses.iter().any(IpAddr::is_ipv4);
        let wait = if has_ipv4 { WAIT_FOR_IPV6 } else { WAIT_FOR_IPV4 };
        if let Ok(other) = timeout(wait, &mut other).await {
            return self.keep_both(&question, records, other);
        }

        // One family's addresses are handed out at once, and a task waits for the other's.
        let (late_sender, late) = watch::channel(None);
        let addresses = sorted(records.addresses.clone());
        let found = Found { addresses, late: Some(LateAddresses(late)) };
        let answer = self.keep(&question, Ok(found), LATE_TIMEOUT);
        tokio::spawn(async move {
            let other = match timeout(LATE_TIMEOUT, place.unless_stalled(other)).await {
                Ok(ended) => ended.unwrap_or_else(|| Err(LookupError::too_many())),
                Err(_) => Err(LookupError::Timeout),
            };
            let all = self.keep_both(&question, records, other).map(|found| found.addresses);
            late_sender.send_replace(Some(all.map_err(|error| error.about(&question.name))));
        });
        answer
    }

    fn keep_both(
        &self,
        question: &Question,
        Records { mut addresses, ttl }: Records,
        other: Result<Records, LookupError>,
    ) -> Answer {
        let other_ttl = match other {
            Ok(other) => {
                addresses.extend(other.addresses);
                other.ttl
            }
            // The site may be reachable only in the family that the gate could not ask for.
            Err(error) if error.is_exhausted() => return Err(error),
            Err(error) if error.is_answer() => ttl,
            Err(_) => FAILURE_TTL,
        };
        self.keep(question, Ok(sorted(addresses).into()), ttl.min(other_ttl).min(MAX_TTL))
    }

    /// Caches `answer`, unless it is a shortage at the gate, and gives it back.
    fn keep(&self, question: &Question, answer: Answer, ttl: Duration) -> Answer {
        if !answer.as_ref().is_err_and(LookupError::is_exhausted) {
            let entry = DnsEntry { answer: answer.clone(), expires: Instant::now() + ttl };
            self.entries.insert(question.clone(), entry);
        }
        answer
    }
}

impl From<Arc<[IpAddr]>> for Found {
    fn from(addresses: Arc<[IpAddr]>) -> Self {
        Self { addresses, late: None }
    }
}

impl LateAddresses {
    /// Waits for the lookup to end, and gives the addresses of both families. Only a shortage at the
    /// gate is an error.
    pub async fn all(mut self) -> Result<Arc<[IpAddr]>, UpstreamError> {
        let all = self.0.wait_for(Option::is_some).await.ok().and_then(|all| all.clone());
        all.unwrap_or_else(|| Ok(Arc::default()))
    }
}

/// Addresses get a steady order, so that `group_by = "ip"` is not defeated by round-robin answers.
fn sorted(mut addresses: Vec<IpAddr>) -> Arc<[IpAddr]> {
    addresses.sort_unstable();
    addresses.dedup();
    addresses.into()
}

#[derive(Clone)]
struct BySize;

impl Weighter<Question, DnsEntry> for BySize {
    fn weight(&self, question: &Question, entry: &DnsEntry) -> u64 {
        let addresses = entry.answer.as_ref().map_or(0, |found| size_of_val(&*found.addresses));
        (ENTRY_BYTES + question.name.len() + addresses) as u64
    }
}
