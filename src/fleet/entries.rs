//! Cache entries shared by all gates, and the lease that lets one of them fetch.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use redis::{Script, ScriptInvocation};

use super::client::Fleet;
use super::error::Outage;
use super::script::{micros, script};
use crate::digest::Sha256;
use crate::policy::entry::{Key, Record, Resource, STALE_LIMIT};
use crate::target::Origin;

static CLAIM: LazyLock<Script> = script!("claim.lua");
static PUBLISH: LazyLock<Script> = script!("publish.lua");
static ANNOUNCE_CLEAR: LazyLock<Script> = script!("announce_clear.lua");

/// How long after its end an entry still tells the next gate how many fetches have failed in a row.
const FAILURE_COUNT_KEPT: Duration = Duration::from_secs(5 * 60);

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
    /// The call that ends it, still without an entry.
    release: Option<ScriptInvocation<'static>>,
}

impl Fleet {
    /// Returns the fleet's entry, unless it has none or the one stamped `seen`; then tries for a lease.
    pub async fn claim(
        self: &Arc<Self>,
        key: &Key,
        seen: &str,
        lease_time: Duration,
    ) -> Result<Claimed, Outage> {
        let (keys, token) = (self.entry_keys(key), self.token());
        let mut call = CLAIM.key(&keys);
        call.arg((seen, &token, micros(lease_time) / 1000));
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
                let mut release = PUBLISH.key(&keys);
                release.arg(token);
                Claimed::Lease(Lease { fleet: self.clone(), release: Some(release) })
            }
            _ => Claimed::Busy,
        })
    }

    /// Clears these origins, or all, on the server and in every gate. Leases go too, so that a
    /// fetch in flight does not bring an old file back.
    pub async fn clear(&self, origins: Option<&[Origin]>) -> Result<(), Outage> {
        self.heartbeat().await?;
        let Some(origins) = origins else {
            self.unlink_matching("lease:*").await?;
            self.unlink_matching("entry:*").await?;
            return self.announce_clear("*").await;
        };
        for origin in origins {
            for resource in [Resource::Robots, Resource::Tdmrep] {
                let [entry, lease] = self.entry_keys(&Key { origin: origin.clone(), resource });
                self.unlink(&[lease, entry]).await?;
            }
            self.announce_clear(&origin.to_string()).await?;
        }
        Ok(())
    }

    async fn announce_clear(&self, origin: &str) -> Result<(), Outage> {
        self.run(ANNOUNCE_CLEAR.key(self.key("fleet", "clears")).arg(origin)).await
    }

    async fn unlink_matching(&self, name: &str) -> Result<(), Outage> {
        let pattern = self.key("*", name);
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((cursor, "MATCH", &pattern, "COUNT", 1000));
            let (next, keys): (u64, Vec<String>) =
                self.with_timeout(self.timeout, scan.query_async(&mut self.connection()?)).await?;
            self.unlink(&keys).await?;
            if next == 0 {
                return Ok(());
            }
            cursor = next;
        }
    }

    /// One command a key, since they may be on different shards.
    async fn unlink(&self, keys: &[String]) -> Result<(), Outage> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut batch = redis::pipe();
        for key in keys {
            batch.unlink(key).ignore();
        }
        self.with_timeout(self.timeout, batch.query_async(&mut self.connection()?)).await
    }

    fn entry_keys(&self, Key { origin, resource }: &Key) -> [String; 2] {
        let Origin { scheme, host, port, .. } = origin;
        let (scheme, path) = (scheme.as_str(), resource.path());
        ["entry", "lease"].map(|kind| self.key(host, format_args!("{kind}:{scheme}:{port}:{path}")))
    }
}

impl Lease {
    /// Returns once the lease can be claimed again.
    pub async fn release(mut self) {
        if let Some(release) = self.release.take() {
            let _ = self.fleet.run::<()>(&release).await;
        }
    }

    /// Shares what was fetched. False if the lease had gone, and nothing was stored.
    pub async fn publish(mut self, record: &Record, file: Option<Bytes>) -> Result<bool, Outage> {
        let json = serde_json::to_vec(record).map_err(|error| Outage(error.to_string()))?;
        // An answer is kept for as long as it may have to stand in for a failed fetch.
        let lifetime = record.expires.duration_since(record.fetched).unsigned_abs();
        let keep = match record.answer {
            Some(_) => STALE_LIMIT,
            None if record.retry_after().is_some() => lifetime + FAILURE_COUNT_KEPT,
            None => lifetime,
        };
        let Some(mut release) = self.release.take() else { return Ok(false) };
        release.arg((json, file.as_deref().unwrap_or_default(), micros(keep)));
        self.fleet.run(&release).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            self.fleet.run_detached(release);
        }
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
