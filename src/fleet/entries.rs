//! Cache entries shared by all gates, and the lease that lets one of them fetch.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::client::Fleet;
use super::error::Outage;
use super::script::{Call, Script, micros, script};
use crate::digest::Sha256;
use crate::policy::entry::{Key, Record, STALE_LIMIT};

static CLAIM: LazyLock<Script> = script!("claim.lua");
static PUBLISH: LazyLock<Script> = script!("publish.lua");

/// How long after its end an entry still tells the next gate how many fetches have failed in a row.
const FAILURE_COUNT_KEPT: Duration = Duration::from_secs(5 * 60);
/// How long an entry waits for a server that is away, which covers a failover.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(60);
const PUBLISH_RETRY: Duration = Duration::from_millis(100);

pub enum Claimed {
    /// The fleet's entry, fresh or not, with its times moved to this gate's clock.
    Entry {
        stamp: String,
        record: Box<Record>,
        file: Option<Bytes>,
    },
    Unreadable {
        stamp: String,
    },
    Lease(Lease),
    /// Another gate is fetching.
    Busy,
}

/// The exclusive right to fetch one file. It ends when it is published, dropped or timed out.
pub struct Lease {
    fleet: Arc<Fleet>,
    keys: [String; 2],
    token: String,
    taken: Timestamp,
    has_ended: bool,
}

impl Fleet {
    /// Returns the fleet's entry, unless it has none or the one stamped `seen`; then tries for a lease.
    pub async fn claim(
        self: &Arc<Self>,
        key: &Key,
        seen: &str,
        lease_time: Duration,
    ) -> Result<Claimed, Outage> {
        let (keys, token, taken) = (self.entry_keys(key), self.token(), Timestamp::now());
        let call = CLAIM.call(keys.clone(), (seen, &token, micros(lease_time) / 1000));
        let (kind, stamp, age, record, file): (String, String, u64, Vec<u8>, Vec<u8>) =
            self.run(&call).await?;
        Ok(match kind.as_str() {
            "entry" => match decode_record(&record, &file, Duration::from_micros(age)) {
                Some(record) => {
                    let file = record.version().map(|_| file.into());
                    Claimed::Entry { stamp, record: Box::new(record), file }
                }
                None => Claimed::Unreadable { stamp },
            },
            "lease" => {
                Claimed::Lease(Lease { fleet: self.clone(), keys, token, taken, has_ended: false })
            }
            _ => Claimed::Busy,
        })
    }
}

impl Lease {
    /// Returns once the lease can be claimed again.
    pub async fn release(mut self) {
        self.has_ended = true;
        let _ = self.fleet.run::<()>(&self.release_call()).await;
    }

    /// Whether the fleet may lack `record` because it was cleared, and not because it was lost.
    pub async fn may_have_cleared(&self, record: &Record) -> bool {
        self.fleet.has_clear_since(&self.keys[0], record.fetched).await.unwrap_or(true)
    }

    /// Shares an entry, once the server is back if it is away. False if the cache has been cleared
    /// during the lease, and nothing was stored.
    pub async fn publish(mut self, record: &Record, file: Option<Bytes>) -> bool {
        self.has_ended = true;
        let file = file.unwrap_or_default();
        if let Ok(is_current) = self.try_publish(record, &file).await {
            return is_current;
        }
        let record = record.clone();
        tokio::spawn(timeout(PUBLISH_TIMEOUT, async move {
            while self.try_publish(&record, &file).await.is_err() {
                sleep(PUBLISH_RETRY).await;
            }
        }));
        true
    }

    async fn try_publish(&self, record: &Record, file: &[u8]) -> Result<bool, Outage> {
        let json = serde_json::to_vec(record).map_err(|error| Outage(error.to_string()))?;
        let age = micros(Timestamp::now().duration_since(record.fetched).unsigned_abs());
        let keep = micros(time_to_keep(record).min(self.fleet.settings.load().keep));
        let as_holder = |holder: &str| {
            PUBLISH.call(self.keys.clone(), (holder, &self.token, age, &json, file, keep))
        };
        if self.fleet.run(&as_holder(&self.token)).await? {
            return Ok(true);
        }
        if self.fleet.has_clear_since(&self.keys[0], self.taken).await? {
            return Ok(false);
        }
        // The lease has run out, or was lost in a failover.
        self.fleet.run::<()>(&as_holder("")).await.map(|()| true)
    }

    fn release_call(&self) -> Call {
        PUBLISH.call(self.keys.clone(), &self.token)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.has_ended {
            self.fleet.run_detached(self.release_call());
        }
    }
}

/// An answer is of use for as long as it may have to stand in for a failed fetch.
fn time_to_keep(record: &Record) -> Duration {
    let lifetime = record.expires.duration_since(record.fetched).unsigned_abs();
    match record.answer {
        Some(_) => STALE_LIMIT,
        None if record.retry_after().is_some() => lifetime + FAILURE_COUNT_KEPT,
        None => lifetime,
    }
}

/// Decodes a record that the server has held for `age`, and checks its file against it.
fn decode_record(json: &[u8], file: &[u8], age: Duration) -> Option<Record> {
    let mut record: Record = serde_json::from_slice(json).ok()?;
    if record.version().is_some_and(|version| version.sha256 != Sha256::of(file)) {
        return None;
    }
    let skew = Timestamp::now().checked_sub(age).ok()?.duration_since(record.fetched);
    let confirmed = record.answer.as_mut().map(|answer| &mut answer.confirmed);
    for time in [&mut record.fetched, &mut record.expires].into_iter().chain(confirmed) {
        *time = time.checked_add(skew).ok()?;
    }
    Some(record)
}
