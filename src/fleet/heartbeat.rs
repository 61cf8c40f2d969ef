//! The heartbeat, which follows the primaries, reconnects, and notices lost data and clears.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::Timestamp;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use super::client::Fleet;
use super::discovery::SENTINEL_POLL;
use super::error::Outage;
use super::script::{Script, micros, script};
use super::servers::within;
use super::shard::{Shard, ShardRoute};
use super::shard_map::{Layout, ShardMap};
use crate::target::Origin;

/// How often [`Fleet::heartbeat`] is due.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// How long another gate may go on using a primary that the sentinels have replaced: until its
/// own sentinel has heard, which takes up to 2 s, and it has asked.
pub const FAILOVER_OVERLAP: Duration = SENTINEL_POLL.saturating_add(Duration::from_secs(2));

static BEAT: LazyLock<Script> = script!("heartbeat.lua");

impl Fleet {
    /// Brings each shard up or down. It does not wait for one that has failed before.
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
        for shard in &map.shards {
            let Ok(beating) = shard.beating.clone().try_lock_owned() else { continue };
            // It may come back as a primary that has been replaced.
            if let (Err(outage), false) = (&found, shard.is_up()) {
                shard.set_down(outage.clone());
                continue;
            }
            let (fleet, shard, has_failed) = (self.clone(), shard.clone(), shard.has_failed());
            let beat = tokio::spawn(async move {
                fleet.beat(&shard, has_history).await;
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
        // Only now, so that no request meets a shard that is yet to be connected.
        self.map.store(map.clone());
    }

    /// The origins that have been cleared since the last call. None stands for all.
    pub fn take_cleared(&self) -> Vec<Option<Origin>> {
        std::mem::take(&mut self.news.lock().cleared)
    }

    async fn next_map(
        &self,
        known: &Arc<ShardMap>,
        layout: Option<Layout>,
    ) -> Result<Arc<ShardMap>, Outage> {
        let mut map = match layout.filter(|layout| *layout != known.layout) {
            Some(layout) => Arc::new(known.with_layout(layout)),
            None => known.clone(),
        };
        if matches!(map.layout, Layout::Cluster(_))
            && (self.has_timed_out.swap(false, Relaxed)
                || map.cluster.is_none()
                || map.primaries() != known.primaries())
        {
            let cluster = self.servers.connect_cluster(&map.primaries()).await?;
            Arc::make_mut(&mut map).cluster = Some(cluster);
        }
        Ok(map)
    }

    async fn beat(&self, shard: &Shard, has_history: bool) {
        match self.try_beat(shard, has_history).await {
            Ok(connection) => shard.set_up(connection),
            // The slot of its tag is on the move. The next map has another tag.
            Err(error)
                if shard.is_up() && matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN")) => {}
            Err(error) => shard.set_down(Outage(format!("{}: {error}", shard.address))),
        }
    }

    async fn try_beat(
        &self,
        shard: &Shard,
        has_history: bool,
    ) -> RedisResult<MultiplexedConnection> {
        let (connection, has_reconnected) = match shard.connection() {
            Ok(connection) => (connection, false),
            Err(_) => (self.servers.connect(&shard.address).await?, has_history),
        };
        let last_beat = self.news.lock().last_beats.get(&shard.tag).copied().unwrap_or_default();
        let overlap =
            self.settings.load().sentinel.as_ref().map_or(0, |_| micros(FAILOVER_OVERLAP));
        let keys = ["state", "clears"].map(|name| self.key(&shard.tag, name));
        let call = BEAT.call(keys, (last_beat, has_reconnected, overlap));
        let mut route = ShardRoute::Direct(connection.clone());
        let (beats, now, emptied, is_full, cleared): (u64, u64, u64, bool, Vec<String>) =
            within(self.servers.timeout, route.call(&call)).await?;

        if shard.emptied.swap(emptied, Relaxed) != emptied && emptied >= now {
            tracing::warn!(
                "the fleet's server {} may have lost data; each of its hosts waits one interval",
                shard.address
            );
        }
        self.note_beat(shard, (beats, now), &cleared);
        if is_full {
            self.note_full(shard);
            // The next heartbeat tries again.
            let _ = self.evict_entries(shard, connection.clone()).await;
        }
        Ok(connection)
    }

    fn note_beat(&self, shard: &Shard, beat: (u64, u64), cleared: &[String]) {
        let mut news = self.news.lock();
        news.last_beats.insert(shard.tag.clone(), beat);
        if !cleared.is_empty() {
            news.cleared.extend(cleared.iter().map(|origin| origin.parse().ok()));
            news.last_clear = Timestamp::now();
        }
    }

    fn note_full(&self, shard: &Shard) {
        if !self.is_full() {
            tracing::warn!(
                "the fleet's server {} is full: pacing goes on, but shared robots.txt entries are \
                 dropped and may be fetched again; raise its maxmemory or lower fleet.keep",
                shard.address
            );
        }
        self.news.lock().last_full = Some(Instant::now());
    }
}
