//! Removing shared entries: for `cache clear`, and to make room on a full server.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use jiff::Timestamp;
use redis::aio::MultiplexedConnection;

use super::client::Fleet;
use super::error::Outage;
use super::script::{Script, script};
use super::shard::Shard;
use crate::policy::entry::{Key, Resource};
use crate::target::Origin;

static CLEARS: LazyLock<Script> = script!("clears.lua");

/// How many keys or origins one call of a clear takes on.
const CLEAR_BATCH: usize = 1000;
/// How many keys of a full server each heartbeat looks at.
const EVICTION_BATCH: usize = 100;

impl Fleet {
    /// Clears these origins, or all, on the servers and in every gate. Leases go too, so that a
    /// fetch in flight does not bring an old file back.
    pub async fn clear(self: &Arc<Self>, origins: Option<&[Origin]>) -> Result<(), Outage> {
        self.heartbeat().await;
        let names =
            origins.map_or(vec!["*".into()], |it| it.iter().map(Origin::to_string).collect());
        // Before, so that no gate puts a stored entry back; and after, for one that took an entry
        // from the server in between.
        self.announce_clear(&names).await?;
        match origins {
            Some(origins) => self.unlink_origins(origins).await?,
            None => self.unlink_all().await?,
        }
        self.announce_clear(&names).await
    }

    /// Whether any origin has been cleared since `time`, as far as this gate and the shard of
    /// `key` know.
    pub(super) async fn has_clear_since(&self, key: &str, time: Timestamp) -> Result<bool, Outage> {
        if self.news.lock().last_clear >= time {
            return Ok(true);
        }
        let clears = self.key(&self.map.load().shard_of(key)?.tag, "clears");
        let age: Option<u64> = self.run(&CLEARS.call([clears], Vec::<String>::new())).await?;
        let elapsed = Timestamp::now().duration_since(time).unsigned_abs();
        Ok(age.is_some_and(|age| Duration::from_micros(age) <= elapsed))
    }

    pub(super) async fn evict_entries(
        &self,
        shard: &Shard,
        mut connection: MultiplexedConnection,
    ) -> Result<(), Outage> {
        let cursor = shard.eviction_cursor.load(Relaxed);
        let next = self.unlink_batch(&mut connection, "entry", cursor, EVICTION_BATCH).await?;
        shard.eviction_cursor.store(next, Relaxed);
        Ok(())
    }

    /// The keys of an entry and of its lease.
    pub(super) fn entry_keys(&self, Key { origin, resource }: &Key) -> [String; 2] {
        let Origin { scheme, host, port, .. } = origin;
        let (scheme, path) = (scheme.as_str(), resource.path());
        ["entry", "lease"].map(|kind| self.key(host, format_args!("{kind}:{scheme}:{port}:{path}")))
    }

    async fn announce_clear(&self, origins: &[String]) -> Result<(), Outage> {
        for batch in origins.chunks(CLEAR_BATCH) {
            let call = |tag: &str| CLEARS.call([self.key(tag, "clears")], batch);
            self.run_on_each_shard::<()>(call).await?;
        }
        Ok(())
    }

    async fn unlink_origins(&self, origins: &[Origin]) -> Result<(), Outage> {
        for origin in origins {
            for resource in Resource::ALL {
                let [entry, lease] = self.entry_keys(&Key { origin: origin.clone(), resource });
                let mut route = self.map.load().route(&entry)?;
                let unlink = redis::cmd("UNLINK").arg((&entry, lease)).take();
                self.finish::<()>(&entry, route.send(unlink)).await?;
            }
        }
        Ok(())
    }

    async fn unlink_all(&self) -> Result<(), Outage> {
        let shards = self.map.load().shards.clone();
        let connections: Result<Vec<_>, _> = shards.iter().map(|it| it.connection()).collect();
        for mut connection in connections? {
            for kind in ["lease", "entry"] {
                let mut cursor = 0;
                while let next @ 1.. =
                    self.unlink_batch(&mut connection, kind, cursor, CLEAR_BATCH).await?
                {
                    cursor = next;
                }
            }
        }
        Ok(())
    }

    /// Looks at about `count` keys of one server, and gives the next cursor.
    async fn unlink_batch(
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
            // One command a key, since they are in different slots.
            let mut batch = redis::pipe();
            for key in keys {
                batch.unlink(key).ignore();
            }
            self.finish::<()>(&pattern, batch.query_async(connection)).await?;
        }
        Ok(next)
    }
}
