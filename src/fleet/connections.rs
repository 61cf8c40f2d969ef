//! The connections to a fleet's primaries, and the heartbeat that keeps them up.
//!
//! A heartbeat finds the primaries, reconnects to those that are down, and learns of lost data,
//! clears and a full server. Calls never connect: while a shard is down they fail at once.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult};
use tokio::time::Instant;

use super::discovery::{Discovery, SENTINEL_POLL};
use super::error::{Error, Outage};
use super::script::{Call, Script, micros, script};
use super::servers::{Servers, within};
use super::shard::{Layout, Shard, ShardMap, ShardRoute};
use crate::config;
use crate::target::Origin;
use crate::throttle::Throttle;

/// How often a heartbeat is due.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long another gate may go on using a primary that the sentinels have replaced: until its
/// own sentinel has heard, which takes up to 2 s, and it has asked.
pub const FAILOVER_OVERLAP: Duration = SENTINEL_POLL.saturating_add(Duration::from_secs(2));
/// The version of the keys and their contents.
const KEY_VERSION: &str = "v1";
/// How long a server still counts as full, since each eviction makes room for only a moment.
const FULL_FOR: Duration = Duration::from_secs(60);
/// How many keys of a full server each heartbeat looks at.
const EVICTION_BATCH: usize = 100;

static BEAT: LazyLock<Script> = script!("heartbeat.lua");

pub struct Connections {
    servers: Arc<Servers>,
    discovery: tokio::sync::Mutex<Discovery>,
    map: ArcSwap<ShardMap>,
    /// [`FAILOVER_OVERLAP`] behind sentinels, and otherwise zero.
    overlap: Duration,
    /// Set when a call gets no answer, because one of the Cluster's connections may then be dead.
    has_timed_out: AtomicBool,
    news: Mutex<News>,
    prefix: String,
    error_warning: Throttle,
}

/// What the heartbeats have brought.
#[derive(Default)]
struct News {
    /// Each shard's count of heartbeats and its time at the last one, by the shard's tag.
    last_beats: HashMap<String, (u64, u64)>,
    /// The clears that the gate has yet to apply. `None` stands for all origins.
    cleared: Vec<Option<Origin>>,
    /// When the gate last heard of any clear.
    last_clear: Timestamp,
    last_full: Option<Instant>,
}

pub struct FleetHealth {
    pub shards: usize,
    pub shards_down: usize,
    pub is_full: bool,
}

impl Connections {
    pub fn new(servers: Servers, settings: &config::Fleet) -> Result<Arc<Self>, Error> {
        let sentinels = settings.sentinel.as_deref().map(|name| servers.sentinel_clients(name));
        let (sentinels, servers) = (sentinels.transpose().map_err(Error::Url)?, Arc::new(servers));
        Ok(Arc::new(Self {
            overlap: if sentinels.is_some() { FAILOVER_OVERLAP } else { Duration::ZERO },
            discovery: Discovery::new(servers.clone(), sentinels.unwrap_or_default()).into(),
            map: ArcSwap::from_pointee(ShardMap::single(servers.seeds()[0].clone())),
            servers,
            has_timed_out: AtomicBool::new(false),
            news: Mutex::default(),
            prefix: format!("{}:{KEY_VERSION}", settings.prefix),
            error_warning: Throttle::new(Duration::from_secs(60)),
        }))
    }

    pub fn map(&self) -> arc_swap::Guard<Arc<ShardMap>> {
        self.map.load()
    }

    /// Keys with one `tag` land on one shard, so a script may use them together.
    pub fn key(&self, tag: impl Display, name: impl Display) -> String {
        format!("{}:{{{tag}}}:{name}", self.prefix)
    }

    pub fn health(&self) -> FleetHealth {
        let map = self.map.load();
        let shards = map.shards();
        FleetHealth {
            shards: shards.len(),
            shards_down: shards.iter().filter(|shard| !shard.is_up()).count(),
            is_full: self.is_full(),
        }
    }

    /// A failure affects only this call. Only a heartbeat declares a shard down.
    pub async fn run<T: FromRedisValue>(&self, call: &Call) -> Result<T, Outage> {
        let mut route = self.map.load().route(call.key())?;
        self.finish(call.key(), route.call(call)).await
    }

    /// Makes a call that no request waits for. If it is lost, the fleet errs on the slow side.
    pub fn run_detached(self: &Arc<Self>, call: Call) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let connections = self.clone();
            runtime.spawn(async move { connections.run::<()>(&call).await });
        }
    }

    /// Makes the call for each shard's tag, and gives the replies by tag. Fails if no shard replies.
    pub async fn run_on_each_shard<T: FromRedisValue>(
        &self,
        call: impl Fn(&str) -> Call,
    ) -> Result<Vec<(String, T)>, Outage> {
        let (mut replies, mut outage) = (Vec::new(), None);
        for shard in self.map.load_full().shards() {
            match self.run(&call(shard.tag())).await {
                Ok(reply) => replies.push((shard.tag().to_owned(), reply)),
                Err(error) => outage = Some(error),
            }
        }
        outage.filter(|_| replies.is_empty()).map_or(Ok(replies), Err)
    }

    /// Sends a plain command to the shard that holds `key`.
    pub async fn send(&self, key: &str, command: Cmd) -> Result<(), Outage> {
        let mut route = self.map.load().route(key)?;
        self.finish(key, route.send(command)).await
    }

    /// Looks at about `count` keys of one server, and removes those of this `kind`. Gives the cursor
    /// to go on from, which is zero at the end.
    pub async fn unlink_batch(
        &self,
        connection: &mut MultiplexedConnection,
        kind: &str,
        cursor: u64,
        count: usize,
    ) -> Result<u64, Outage> {
        let pattern = self.key("*", format_args!("{kind}:*"));
        let scan = redis::cmd("SCAN").arg((cursor, "MATCH", &pattern, "COUNT", count)).take();
        let (next, keys): (u64, Vec<String>) =
            self.finish(&pattern, scan.query_async(connection)).await?;
        if !keys.is_empty() {
            // Each key needs a command of its own, since the keys are in different slots.
            let mut batch = redis::pipe();
            for key in keys {
                batch.unlink(key).ignore();
            }
            self.finish::<()>(&pattern, batch.query_async(connection)).await?;
        }
        Ok(next)
    }

    /// Brings each shard up or down, without waiting for a shard that has failed before.
    pub async fn heartbeat(self: &Arc<Self>) {
        let mut discovery = self.discovery.lock().await;
        let known = self.map.load_full();
        let found = match discovery.layout(&known).await {
            Ok(layout) => self.next_map(&known, layout).await,
            Err(outage) => Err(outage),
        };
        let map = found.as_ref().unwrap_or(&known);
        let has_history = !self.news.lock().last_beats.is_empty();
        let mut awaited = Vec::new();
        for shard in map.shards() {
            let Some(beating) = shard.try_begin_beat() else { continue };
            // Without a current layout the shard stays down, as it may be a replaced primary.
            if let (Err(outage), false) = (&found, shard.is_up()) {
                shard.set_down(outage.clone());
                continue;
            }
            let has_failed = shard.has_failed();
            let (connections, shard) = (self.clone(), shard.clone());
            let beat = tokio::spawn(async move {
                connections.beat(&shard, has_history).await;
                drop(beating);
            });
            awaited.extend((!has_failed).then_some(beat));
        }
        for beat in awaited {
            let _ = beat.await;
        }
        if has_history && map.primaries() != known.primaries() {
            let primaries: Vec<_> = map.primaries().iter().map(ToString::to_string).collect();
            tracing::info!("the fleet now uses {}", primaries.join(", "));
        }
        // The new map comes into use last, so that no request meets a shard that is not connected.
        self.map.store(map.clone());
    }

    /// The origins that have been cleared since the last call. `None` stands for all.
    pub fn take_cleared(&self) -> Vec<Option<Origin>> {
        std::mem::take(&mut self.news.lock().cleared)
    }

    /// When a heartbeat last brought a clear.
    pub fn last_clear(&self) -> Timestamp {
        self.news.lock().last_clear
    }

    /// Waits for a call about `key`, for at most `fleet.timeout`.
    async fn finish<T>(
        &self,
        key: &str,
        call: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Outage> {
        within(self.servers.timeout(), call).await.map_err(|error| {
            self.has_timed_out.fetch_or(error.is_timeout(), Relaxed);
            if error.code().is_none() {
                return error.into();
            }
            if self.error_warning.allows() {
                tracing::warn!("the fleet's server refused a call about {key}: {error}");
            }
            Outage(format!("{key}: {error}"))
        })
    }

    fn is_full(&self) -> bool {
        self.news.lock().last_full.is_some_and(|at| at.elapsed() < FULL_FOR)
    }

    async fn next_map(
        &self,
        known: &Arc<ShardMap>,
        layout: Option<Layout>,
    ) -> Result<Arc<ShardMap>, Outage> {
        let mut map = match layout.filter(|layout| layout != known.layout()) {
            Some(layout) => Arc::new(known.with_layout(layout)),
            None => known.clone(),
        };
        if matches!(map.layout(), Layout::Cluster(_))
            && (self.has_timed_out.swap(false, Relaxed)
                || !map.has_cluster_connection()
                || map.primaries() != known.primaries())
        {
            let cluster = self.servers.connect_cluster(&map.primaries()).await?;
            Arc::make_mut(&mut map).set_cluster_connection(cluster);
        }
        Ok(map)
    }

    async fn beat(&self, shard: &Shard, has_history: bool) {
        match self.try_beat(shard, has_history).await {
            Ok(connection) => shard.set_up(connection),
            // The slot of the shard's tag is moving, and the next map gives the shard another tag.
            Err(error)
                if shard.is_up() && matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN")) => {}
            Err(error) => shard.set_down(Outage(format!("{}: {error}", shard.address()))),
        }
    }

    async fn try_beat(
        &self,
        shard: &Shard,
        has_history: bool,
    ) -> RedisResult<MultiplexedConnection> {
        let (connection, has_reconnected) = match shard.connection() {
            Ok(connection) => (connection, false),
            Err(_) => (self.servers.connect(shard.address()).await?, has_history),
        };
        let last_beat = self.news.lock().last_beats.get(shard.tag()).copied().unwrap_or_default();
        let keys = ["state", "clears"].map(|name| self.key(shard.tag(), name));
        let call = BEAT.call(keys, (last_beat, has_reconnected, micros(self.overlap)));
        let mut route = ShardRoute::Direct(connection.clone());
        let (beats, now, emptied, is_full, cleared): (u64, u64, u64, bool, Vec<String>) =
            within(self.servers.timeout(), route.call(&call)).await?;

        if shard.note_emptied(emptied) && emptied >= now {
            tracing::warn!(
                "the fleet's server {} may have lost data; each of its hosts waits one interval",
                shard.address()
            );
        }
        {
            let mut news = self.news.lock();
            news.last_beats.insert(shard.tag().into(), (beats, now));
            if !cleared.is_empty() {
                news.cleared.extend(cleared.iter().map(|origin| origin.parse().ok()));
                news.last_clear = Timestamp::now();
            }
        }
        if is_full {
            self.make_room(shard, connection.clone()).await;
        }
        Ok(connection)
    }

    /// Removes a few entries from a full server. Each heartbeat goes on where the last one stopped.
    async fn make_room(&self, shard: &Shard, mut connection: MultiplexedConnection) {
        if !self.is_full() {
            tracing::warn!(
                "the fleet's server {} is full: pacing goes on, but shared robots.txt entries are \
                 dropped and may be fetched again; raise its maxmemory or lower fleet.keep",
                shard.address()
            );
        }
        self.news.lock().last_full = Some(Instant::now());
        let cursor = shard.eviction_cursor();
        let next =
            self.unlink_batch(&mut connection, "entry", cursor.load(Relaxed), EVICTION_BATCH);
        if let Ok(next) = next.await {
            cursor.store(next, Relaxed);
        }
    }
}

impl FleetHealth {
    /// Whether any shard is up.
    pub fn is_up(&self) -> bool {
        self.shards_down < self.shards
    }
}
