//! What a gate does on the fleet's servers: share entries and clears, paces, and overrides.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::connections::{Connections, FleetHealth};
use super::error::{Error, Outage};
use super::script::{Call, Script, micros, script};
use super::servers::Servers;
use crate::config::{self, OnOutage};
use crate::digest::Sha256;
use crate::policy::entry::{Key, Record, Resource, STALE_LIMIT};
use crate::policy::overrides::{Override, OverrideSet};
use crate::target::Origin;

static CLAIM: LazyLock<Script> = script!("claim.lua");
static RENEW: LazyLock<Script> = script!("renew.lua");
static PUBLISH: LazyLock<Script> = script!("publish.lua");
static CLEARS: LazyLock<Script> = script!("clears.lua");
static SWAP: LazyLock<Script> = script!("swap.lua");
static SENT: LazyLock<Script> = script!("sent.lua");
static OVERRIDES: LazyLock<Script> = script!("overrides.lua");

/// How long after its end an entry still tells the next gate how many fetches have failed in a row.
const FAILURE_COUNT_KEPT: Duration = Duration::from_secs(5 * 60);
/// How long an entry waits for a server that is away, which covers a failover.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(60);
const PUBLISH_RETRY: Duration = Duration::from_millis(100);
/// How many keys or origins one call of a clear takes on.
const CLEAR_BATCH: usize = 1000;
/// The time that a hold allows for logging and sending.
const HOLD_MARGIN: Duration = Duration::from_secs(1);

/// A gate's membership of a fleet.
pub struct Fleet {
    connections: Arc<Connections>,
    settings: ArcSwap<config::Fleet>,
    /// Tells this gate's leases and holds from those of others.
    gate_id: String,
    serial: AtomicU64,
    is_offline: AtomicBool,
}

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
    key: String,
    token: String,
    taken: Timestamp,
    duration: Duration,
    has_ended: bool,
}

/// The hash in which the server keeps a host's pace. `pacing/ledger/` gives its fields their meaning.
pub struct PaceSnapshot {
    /// The time of the reading on the server's clock.
    pub now: Timestamp,
    pub fields: BTreeMap<String, String>,
    /// The latest time at which a send may have been lost with the server's data. After a failover,
    /// this can be a moment ahead.
    pub emptied: Option<Timestamp>,
}

/// A change to one field. An empty value stands for none.
pub struct PaceWrite {
    pub field: String,
    /// The value that the field must still have. `None` accepts any.
    pub expected: Option<String>,
    pub value: String,
}

/// Keeps other gates from a host until it is dropped, which records a send at that moment.
pub struct Hold {
    connections: Arc<Connections>,
    sent: Option<Call>,
}

/// The stamp of each shard's set of overrides, by the shard's tag. Every change renews a stamp.
#[derive(Clone, Default)]
pub struct OverrideStamps(HashMap<String, String>);

/// A set's stamp and its members.
type StampedSet = (String, Vec<String>);

impl Fleet {
    /// Gives `None` without `fleet.url`. The first [`Fleet::heartbeat`] connects.
    pub fn new(settings: &config::Fleet) -> Result<Option<Arc<Self>>, Error> {
        let Some([first, others @ ..]) = settings.url.as_deref() else { return Ok(None) };
        let mut gate_id = [0; 8];
        aws_lc_rs::rand::fill(&mut gate_id).map_err(|_| Error::Random)?;
        Ok(Some(Arc::new(Self {
            connections: Connections::new(Servers::new(first, others, settings)?, settings),
            settings: ArcSwap::from_pointee(settings.clone()),
            gate_id: hex::encode(gate_id),
            serial: AtomicU64::new(0),
            is_offline: AtomicBool::new(false),
        })))
    }

    /// Takes up the keys that a reload can change.
    pub fn reconfigure(&self, &config::Fleet { on_outage, keep, .. }: &config::Fleet) {
        let current = config::Fleet::clone(&self.settings.load());
        self.settings.store(config::Fleet { on_outage, keep, ..current }.into());
    }

    /// Stops all talk with the servers, or lets the next heartbeat take it up again.
    pub fn set_offline(&self, is_offline: bool) {
        self.is_offline.store(is_offline, Relaxed);
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline.load(Relaxed)
    }

    /// Whether `on_outage` lets the gate go on without the server.
    pub fn may_act_alone(&self) -> bool {
        self.settings.load().on_outage == OnOutage::Local && !self.is_offline()
    }

    /// Brings each shard up or down, and learns of clears. It is due every [`super::HEARTBEAT`].
    pub async fn heartbeat(&self) {
        match self.is_offline() {
            true => self.connections.map().shards().iter().for_each(|shard| shard.disconnect()),
            false => self.connections.heartbeat().await,
        }
    }

    /// The origins that have been cleared since the last call. `None` stands for all.
    pub fn take_cleared(&self) -> Vec<Option<Origin>> {
        self.connections.take_cleared()
    }

    /// Fails, without a call, while the shard that holds `group` is down.
    pub fn check(&self, group: impl Display) -> Result<(), Outage> {
        self.connections.map().shard_of(&self.pace_key(group))?.connection().map(drop)
    }

    /// Whether any shard is up.
    pub fn is_up(&self) -> bool {
        self.connections.map().shards().iter().any(|shard| shard.is_up())
    }

    pub fn health(&self) -> FleetHealth {
        self.connections.health()
    }

    pub fn gate_id(&self) -> &str {
        &self.gate_id
    }

    /// An id that is unique across the fleet.
    pub fn token(&self) -> String {
        format!("{}-{}", self.gate_id, self.serial.fetch_add(1, Relaxed))
    }

    /// Returns the fleet's entry. If there is none, or only the one stamped `seen`, this tries for
    /// the lease instead.
    pub async fn claim(
        self: &Arc<Self>,
        key: &Key,
        seen: &str,
        lease_time: Duration,
    ) -> Result<Claimed, Outage> {
        let key = self.entry_key(key);
        let token = self.token();
        let taken = Timestamp::now();
        let call = CLAIM.call(key.clone(), (seen, &token, micros(lease_time)));
        let (kind, stamp, age, record, file): (String, String, u64, Vec<u8>, Vec<u8>) =
            self.connections.run(&call).await?;
        Ok(match kind.as_str() {
            "entry" => match decode_record(&record, &file, Duration::from_micros(age)) {
                Some(record) => {
                    let file = record.version().map(|_| file.into());
                    Claimed::Entry { stamp, record: Box::new(record), file }
                }
                None => Claimed::Unreadable { stamp },
            },
            "lease" => Claimed::Lease(Lease {
                fleet: self.clone(),
                key,
                token,
                taken,
                duration: lease_time,
                has_ended: false,
            }),
            _ => Claimed::Busy,
        })
    }

    /// Clears these origins, or all, on the servers and in every gate. Leases go too, so that a
    /// fetch in flight does not bring an old file back.
    pub async fn clear(&self, origins: Option<&[Origin]>) -> Result<(), Outage> {
        self.heartbeat().await;
        let names =
            origins.map_or(vec!["*".into()], |it| it.iter().map(Origin::to_string).collect());
        // The first announcement keeps gates from putting their stored entries back. The second
        // reaches a gate that took an entry from the server in between.
        self.announce_clear(&names).await?;
        match origins {
            Some(origins) => self.unlink_origins(origins).await?,
            None => self.unlink_all().await?,
        }
        self.announce_clear(&names).await
    }

    pub async fn read_pace(&self, group: impl Display) -> Result<PaceSnapshot, Outage> {
        Ok(self.swap(group, &[], Duration::ZERO).await?.1)
    }

    /// Makes all of the writes and keeps the key for at least `keep`. If another gate came first,
    /// nothing is written, and the result is the hash as it is now.
    pub async fn write_pace(
        &self,
        group: impl Display,
        writes: &[PaceWrite],
        keep: Duration,
    ) -> Result<Option<PaceSnapshot>, Outage> {
        let (is_written, current) = self.swap(group, writes, keep).await?;
        Ok((!is_written).then_some(current))
    }

    /// How long after a read a hold must last, to cover the read's reply, the write and the send.
    pub fn hold_time(&self) -> Duration {
        self.settings.load().timeout * 2 + HOLD_MARGIN
    }

    /// Guards the hold that has been written under `token`. With no token, the guard only records
    /// the send.
    pub fn hold(
        &self,
        group: impl Display,
        token: Option<&str>,
        agent: &str,
        keep: Duration,
    ) -> Hold {
        let args = (token.unwrap_or_default(), agent, micros(keep));
        let sent = SENT.call(self.pace_key(group), args);
        Hold { connections: self.connections.clone(), sent: Some(sent) }
    }

    /// Whether any shard's overrides have changed since [`Self::exchange_overrides`] gave `stamps`.
    pub async fn has_new_overrides(&self, stamps: &OverrideStamps) -> Result<bool, Outage> {
        let seen = |tag: &str| stamps.0.get(tag).map_or("", String::as_str);
        let call = |tag: &str| self.change_overrides(tag, seen(tag), &[], &[]);
        let replies = self.connections.run_on_each_shard::<StampedSet>(call).await?;
        Ok(replies.iter().any(|(tag, (stamp, _))| stamp != seen(tag)))
    }

    /// Merges `own` with the overrides of every shard that is up, on those shards too. Each shard
    /// and each gate keeps all overrides, so the gates restore what a shard has lost.
    pub async fn exchange_overrides(
        &self,
        own: &OverrideSet,
    ) -> Result<(OverrideSet, OverrideStamps), Outage> {
        let read = |tag: &str| self.change_overrides(tag, "", &[], &[]);
        let replies = self.connections.run_on_each_shard::<StampedSet>(read).await?;
        let mut merged = own.clone();
        merged.merge(replies.iter().flat_map(|(_, (_, members))| members).filter_map(parse));
        merged.expire(Timestamp::now());

        let mut stamps = OverrideStamps::default();
        for (tag, (mut stamp, mut members)) in replies {
            let kept: HashSet<_> = merged.iter().map(|it| it.id.clone()).collect();
            let shared: HashSet<_> = members.iter().filter_map(parse).map(|it| it.id).collect();
            let missing = merged.iter().filter(|it| !shared.contains(&it.id));
            let missing: Vec<_> = missing.filter_map(|it| serde_json::to_string(it).ok()).collect();
            members.retain(|member| parse(member).is_some_and(|it| !kept.contains(&it.id)));
            if !missing.is_empty() || !members.is_empty() {
                let change = self.change_overrides(&tag, "", &missing, &members);
                (stamp, members) = self.connections.run(&change).await?;
                merged.merge(members.iter().filter_map(parse));
            }
            stamps.0.insert(tag, stamp);
        }
        Ok((merged, stamps))
    }

    /// Whether any origin has been cleared since `time`, as far as this gate and the shard of
    /// `key` know.
    async fn has_clear_since(&self, key: &str, time: Timestamp) -> Result<bool, Outage> {
        if self.connections.last_clear() >= time {
            return Ok(true);
        }
        let clears = self.connections.keys().clears(self.connections.map().shard_of(key)?.tag());
        let age: Option<u64> =
            self.connections.run(&CLEARS.call(clears, Vec::<String>::new())).await?;
        let elapsed = Timestamp::now().duration_since(time).unsigned_abs();
        Ok(age.is_some_and(|age| Duration::from_micros(age) <= elapsed))
    }

    /// The key of an entry, which also holds its lease.
    fn entry_key(&self, Key { origin, resource }: &Key) -> String {
        let Origin { scheme, host, port, .. } = origin;
        let (scheme, path) = (scheme.as_str(), resource.path());
        self.connections.keys().key(host, format_args!("entry:{scheme}:{port}:{path}"))
    }

    fn pace_key(&self, group: impl Display) -> String {
        self.connections.keys().key(group, "pace")
    }

    async fn announce_clear(&self, origins: &[String]) -> Result<(), Outage> {
        for batch in origins.chunks(CLEAR_BATCH) {
            let call = |tag: &str| CLEARS.call(self.connections.keys().clears(tag), batch);
            self.connections.run_on_each_shard::<()>(call).await?;
        }
        Ok(())
    }

    async fn unlink_origins(&self, origins: &[Origin]) -> Result<(), Outage> {
        for origin in origins {
            for resource in Resource::ALL {
                let key = self.entry_key(&Key { origin: origin.clone(), resource });
                self.connections.unlink(&key).await?;
            }
        }
        Ok(())
    }

    async fn unlink_all(&self) -> Result<(), Outage> {
        for mut node in self.connections.all_nodes().await? {
            let mut cursor = 0;
            while let next @ 1.. =
                self.connections.unlink_batch(&mut node, cursor, CLEAR_BATCH).await?
            {
                cursor = next;
            }
        }
        Ok(())
    }

    async fn swap(
        &self,
        group: impl Display,
        writes: &[PaceWrite],
        keep: Duration,
    ) -> Result<(bool, PaceSnapshot), Outage> {
        let writes =
            writes.iter().map(|it| (&it.field, it.expected.as_deref().unwrap_or("*"), &it.value));
        let call = SWAP.call(self.pace_key(group), (micros(keep), Vec::from_iter(writes)));
        let (is_written, now, fields) = self.connections.run(&call).await?;
        let now = Timestamp::from_microsecond(now).map_err(|error| Outage(error.to_string()))?;
        let map = self.connections.map();
        let emptied = map.emptied(map.shard_of(call.key())?).try_into().ok().filter(|&it| it > 0);
        let emptied = emptied.and_then(|micros| Timestamp::from_microsecond(micros).ok());
        Ok((is_written, PaceSnapshot { now, fields, emptied }))
    }

    fn change_overrides(&self, tag: &str, seen: &str, add: &[String], remove: &[String]) -> Call {
        let key = self.connections.keys().key(tag, "overrides");
        OVERRIDES.call(key, (seen, self.token(), add.len(), add, remove))
    }
}

impl Lease {
    /// Starts the lease's time anew. If that fails, another gate may take the fetch over.
    pub async fn renew(&self) {
        let call = RENEW.call(self.key.clone(), (&self.token, micros(self.duration)));
        let _ = self.fleet.connections.run::<()>(&call).await;
    }

    /// Returns once the lease can be claimed again.
    pub async fn release(mut self) {
        self.has_ended = true;
        let _ = self.fleet.connections.run::<()>(&self.release_call()).await;
    }

    /// Whether the fleet may lack `record` because it was cleared, and not because it was lost.
    pub async fn may_have_cleared(&self, record: &Record) -> bool {
        self.fleet.has_clear_since(&self.key, record.fetched).await.unwrap_or(true)
    }

    /// Shares an entry, in the background if the server is away. False if the cache has been cleared
    /// during the lease, or another gate has taken over, and nothing was stored.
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
            let lease_age = micros(Timestamp::now().duration_since(self.taken).unsigned_abs());
            PUBLISH.call(self.key.clone(), (holder, &self.token, age, &json, file, keep, lease_age))
        };
        if self.fleet.connections.run(&as_holder(&self.token)).await? {
            return Ok(true);
        }
        if self.fleet.has_clear_since(&self.key, self.taken).await? {
            return Ok(false);
        }
        // The lease has run out, or was lost in a failover.
        self.fleet.connections.run(&as_holder("")).await
    }

    fn release_call(&self) -> Call {
        PUBLISH.call(self.key.clone(), &self.token)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.has_ended {
            self.fleet.connections.run_detached(self.release_call());
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(sent) = self.sent.take() {
            self.connections.run_detached(sent);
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

/// The set's stamp does not parse, nor may a member that a later release has written. Both are left
/// on the server.
fn parse(member: impl AsRef<str>) -> Option<Override> {
    serde_json::from_str(member.as_ref()).ok()
}
