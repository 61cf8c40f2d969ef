//! The connections to a fleet's primaries, and the heartbeat that keeps them up.
//!
//! A heartbeat finds the primaries, reconnects to those that are down, and learns of lost data,
//! clears and a full server. Calls do not wait for that: while a shard is down they fail at once.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, RedisResult, Value};
use tokio::time::Instant;

use super::discovery::{Discovery, SENTINEL_POLL, migrating_slots};
use super::error::Outage;
use super::keys::Keys;
use super::route::Route;
use super::script::{Call, Script, micros, script};
use super::servers::{Servers, within};
use super::shard::{Layout, Shard, ShardMap};
use crate::config;
use crate::target::Origin;
use crate::throttle::Throttle;

/// How often a heartbeat is due.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long another gate may go on using a primary that the sentinels have replaced: until its
/// own sentinel has heard, which takes up to 2 s, and it has asked.
pub const FAILOVER_OVERLAP: Duration = SENTINEL_POLL.saturating_add(Duration::from_secs(2));
/// How long a server still counts as full, since each eviction makes room for only a moment.
const FULL_FOR: Duration = Duration::from_secs(60);
/// How many keys of a full server each heartbeat looks at.
const EVICTION_BATCH: usize = 100;

static BEAT: LazyLock<Script> = script!("heartbeat.lua");
static EVICT: LazyLock<Script> = script!("evict.lua");

pub struct Connections {
    servers: Arc<Servers>,
    discovery: tokio::sync::Mutex<Discovery>,
    map: ArcSwap<ShardMap>,
    /// [`FAILOVER_OVERLAP`] behind sentinels, and otherwise zero.
    overlap: Duration,
    news: Mutex<News>,
    keys: Keys,
    error_warning: Throttle,
}

/// What the heartbeats have brought.
#[derive(Default)]
struct News {
    /// Each shard's count of heartbeats, by the shard's tag.
    beats: HashMap<String, u64>,
    /// The time up to which each shard's clears have been read, by the shard's tag.
    clears_read: HashMap<String, u64>,
    /// The clears that the gate has yet to apply. `None` stands for all origins.
    cleared: Vec<Option<Origin>>,
    /// When the gate last heard of any clear.
    last_clear: Timestamp,
    last_full: Option<Instant>,
}

/// Whether a heartbeat runs on its own shard, or on the node to which its key's slot is moving.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Direct,
    Redirected,
}

pub struct FleetHealth {
    pub shards: usize,
    pub shards_down: usize,
    pub is_full: bool,
}

impl Connections {
    pub fn new(servers: Servers, settings: &config::Fleet) -> Arc<Self> {
        let servers = Arc::new(servers);
        Arc::new(Self {
            overlap: if settings.sentinel.is_some() { FAILOVER_OVERLAP } else { Duration::ZERO },
            discovery: Discovery::new(servers.clone(), settings.sentinel.clone()).into(),
            map: ArcSwap::from_pointee(ShardMap::single(servers.seeds()[0].clone())),
            servers,
            news: Mutex::default(),
            keys: Keys::new(&settings.prefix),
            error_warning: Throttle::new(Duration::from_secs(60)),
        })
    }

    pub fn map(&self) -> arc_swap::Guard<Arc<ShardMap>> {
        self.map.load()
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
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
        self.finish(call.key(), self.route(call.key())?.call(call)).await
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
        let mut replies = Vec::new();
        let mut outage = None;
        for shard in self.map.load_full().shards() {
            match self.run(&call(shard.tag())).await {
                Ok(reply) => replies.push((shard.tag().to_owned(), reply)),
                Err(error) => outage = Some(error),
            }
        }
        outage.filter(|_| replies.is_empty()).map_or(Ok(replies), Err)
    }

    pub async fn unlink(&self, key: &str) -> Result<(), Outage> {
        self.finish(key, self.route(key)?.send(redis::cmd("UNLINK").arg(key))).await
    }

    /// Looks at about `count` keys of one server, and removes the entries among them. Gives the
    /// cursor to go on from, which is zero at the end.
    pub async fn unlink_batch(
        &self,
        connection: &mut MultiplexedConnection,
        cursor: u64,
        count: usize,
    ) -> Result<u64, Outage> {
        let (next, keys) = self.scan_entries(connection, cursor, count).await?;
        if keys.is_empty() {
            return Ok(next);
        }
        // Each key needs a command of its own, since the keys are in different slots.
        let mut batch = redis::pipe();
        for key in &keys {
            batch.unlink(key);
        }
        let unlinking = batch.ignore_errors().query_async(connection);
        let replies: Vec<Value> = self.finish("its entries", unlinking).await?;
        // A key whose slot is moving has to be reached along the redirections.
        for (key, reply) in keys.iter().zip(replies) {
            if matches!(reply, Value::ServerError(_)) {
                self.unlink(key).await?;
            }
        }
        Ok(next)
    }

    /// A connection to each node that may hold keys: the shards, and the nodes to which they are
    /// moving a slot. Fails while any of them is down.
    pub async fn all_nodes(&self) -> Result<Vec<MultiplexedConnection>, Outage> {
        let map = self.map.load_full();
        let mut nodes = HashMap::new();
        for shard in map.shards() {
            let mut connection = shard.connection()?;
            nodes.insert(shard.address().clone(), connection.clone());
            if matches!(map.layout(), Layout::Single(_)) {
                continue;
            }
            let command = redis::cmd("CLUSTER").arg("NODES").take();
            let listing: String =
                match within(self.servers.timeout(), command.query_async(&mut connection)).await {
                    // A user who may not list the nodes can still clear those that own slots.
                    Err(error) if error.code().is_some() => continue,
                    listing => listing?,
                };
            for slot in migrating_slots(&listing) {
                // A shard redirects a command about a key that it lacks to the slot's next owner.
                let Some(tag) = self.keys.first_tag(|it| it == slot) else { continue };
                let absent = self.keys.key(tag, "absent");
                let mut route = self.route(&absent)?;
                self.finish::<()>(&absent, route.send(redis::cmd("EXISTS").arg(&absent))).await?;
                nodes.extend([route.end()]);
            }
        }
        Ok(nodes.into_values().collect())
    }

    /// Brings each shard up or down, without waiting for a shard that has failed before.
    pub async fn heartbeat(self: &Arc<Self>) {
        let mut discovery = self.discovery.lock().await;
        let known = self.map.load_full();
        let found = discovery.layout(&known).await.map(|layout| {
            match layout.filter(|layout| layout != known.layout()) {
                Some(layout) => Arc::new(known.with_layout(layout, &self.keys)),
                None => known.clone(),
            }
        });
        let map = found.as_ref().unwrap_or(&known);
        let has_history = !self.news.lock().beats.is_empty();
        let mut awaited = Vec::new();
        for shard in map.shards() {
            let Some(beating) = shard.try_begin_beat() else { continue };
            // Without a current layout the shard stays down, as it may be a replaced primary.
            if let (Err(outage), false) = (&found, shard.is_up()) {
                shard.set_down(outage.clone());
                continue;
            }
            let has_failed = shard.has_failed();
            let (connections, map, shard) = (self.clone(), map.clone(), shard.clone());
            let beat = tokio::spawn(async move {
                connections.beat(map, &shard, has_history).await;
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

    fn route(&self, key: &str) -> Result<Route, Outage> {
        Route::to_key(self.servers.clone(), self.map.load_full(), key)
    }

    /// Waits for a call about `key`, for at most `fleet.timeout`.
    async fn finish<T>(
        &self,
        key: &str,
        call: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Outage> {
        within(self.servers.timeout(), call).await.map_err(|error| {
            if error.code().is_none() {
                return error.into();
            }
            if self.error_warning.allows() {
                let cause = self.servers.explain(&error);
                tracing::warn!("the fleet's server refused a call about {key}: {cause}");
            }
            Outage(format!("{key}: {error}"))
        })
    }

    /// Gives the cursor to go on from, and the entries among about `count` keys of one server.
    async fn scan_entries(
        &self,
        connection: &mut MultiplexedConnection,
        cursor: u64,
        count: usize,
    ) -> Result<(u64, Vec<String>), Outage> {
        let pattern = self.keys.entry_pattern();
        let scan = redis::cmd("SCAN").arg((cursor, "MATCH", &pattern, "COUNT", count)).take();
        self.finish("its entries", scan.query_async(connection)).await
    }

    fn is_full(&self) -> bool {
        self.news.lock().last_full.is_some_and(|at| at.elapsed() < FULL_FOR)
    }

    async fn beat(&self, map: Arc<ShardMap>, shard: &Shard, has_history: bool) {
        match self.try_beat(map, shard, has_history).await {
            Ok(connection) => shard.set_up(connection),
            // The slot of the shard's tag has moved, and the next map gives the shard another tag.
            Err(error) if shard.is_up() && error.code() == Some("MOVED") => {}
            Err(error) => {
                let cause = self.servers.explain(&error);
                shard.set_down(Outage(format!("{}: {cause}", shard.address())));
            }
        }
    }

    async fn try_beat(
        &self,
        map: Arc<ShardMap>,
        shard: &Shard,
        has_history: bool,
    ) -> RedisResult<MultiplexedConnection> {
        let (connection, has_reconnected) = match shard.connection() {
            Ok(connection) => (connection, false),
            Err(_) => (self.servers.connect(shard.address()).await?, has_history),
        };
        let route = || {
            Route::new(
                self.servers.clone(),
                map.clone(),
                shard.address().clone(),
                connection.clone(),
            )
        };
        let seen = self.news.lock().beats.get(shard.tag()).copied().unwrap_or_default();
        let call = |reach: Reach| {
            let args = (seen, micros(self.overlap), has_reconnected, reach == Reach::Redirected);
            BEAT.call(self.keys.state(shard.tag()), args)
        };
        let timeout = self.servers.timeout();
        let (beats, now, emptied, is_full): (u64, u64, u64, bool) =
            match within(timeout, route().call_here(&call(Reach::Direct))).await {
                Err(error) if error.code() == Some("ASK") => {
                    within(timeout, route().call(&call(Reach::Redirected))).await?
                }
                reply => reply?,
            };
        self.news.lock().beats.insert(shard.tag().into(), beats);

        if shard.note_emptied(emptied) && emptied >= now {
            tracing::warn!(
                "the fleet's server {} may have lost data, so each host that it paces waits one \
                 full gap before its next request",
                shard.address()
            );
        }
        self.read_clears(route(), shard.tag(), now).await;
        if is_full {
            self.make_room(shard, connection.clone()).await;
        }
        Ok(connection)
    }

    /// Takes in a shard's clears from the last reading up to `now` on its clock. If that fails, the
    /// next heartbeat reads them too.
    async fn read_clears(&self, mut route: Route, tag: &str, now: u64) {
        let since = *self.news.lock().clears_read.entry(tag.into()).or_insert(now);
        if since == now {
            return;
        }
        let key = self.keys.clears(tag);
        let read = redis::cmd("ZRANGEBYSCORE").arg((&key, format!("({since}"), now)).take();
        let Ok(cleared) = self.finish::<Vec<String>>(&key, route.send(&read)).await else { return };
        let mut news = self.news.lock();
        news.clears_read.insert(tag.into(), now);
        if !cleared.is_empty() {
            news.cleared.extend(cleared.iter().map(|origin| origin.parse().ok()));
            news.last_clear = Timestamp::now();
        }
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
        let scan = self.scan_entries(&mut connection, cursor.load(Relaxed), EVICTION_BATCH);
        let Ok((next, keys)) = scan.await else { return };
        cursor.store(next, Relaxed);
        let mut calls = keys.into_iter().map(|key| EVICT.call(key, Vec::<String>::new()));
        let Some(first) = calls.next() else { return };
        // The first call loads the script. An entry that is missed is met again in the next round.
        let mut batch = redis::pipe();
        batch.ignore_errors().add_command(first.with_source());
        for call in calls {
            batch.add_command(call.by_hash());
        }
        let _ = self.finish::<Value>("its entries", batch.query_async(&mut connection)).await;
    }
}

impl FleetHealth {
    /// Whether any shard is up.
    pub fn is_up(&self) -> bool {
        self.shards_down < self.shards
    }
}
