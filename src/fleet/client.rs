//! A gate's membership of a fleet, and its calls to the servers.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use redis::{FromRedisValue, RedisResult};
use tokio::time::Instant;

use super::discovery::Discovery;
use super::error::{Error, Outage};
use super::script::Call;
use super::servers::{Servers, within};
use super::shard_map::ShardMap;
use crate::config::{self, OnOutage};
use crate::target::Origin;
use crate::throttle::Throttle;

/// The version of the keys and their contents.
const KEY_VERSION: &str = "v1";
/// How long a server still counts as full. Each eviction makes room for a moment.
const FULL_FOR: Duration = Duration::from_secs(60);

pub struct Fleet {
    pub(super) servers: Arc<Servers>,
    pub(super) settings: ArcSwap<config::Fleet>,
    pub(super) discovery: tokio::sync::Mutex<Discovery>,
    pub(super) map: ArcSwap<ShardMap>,
    /// A call got no answer, so one of the Cluster's connections may be dead.
    pub(super) has_timed_out: AtomicBool,
    pub(super) news: Mutex<News>,
    prefix: String,
    /// Tells this gate's leases and holds from those of others.
    gate_id: String,
    serial: AtomicU64,
    error_warning: Throttle,
}

/// What the heartbeats have brought.
#[derive(Default)]
pub(super) struct News {
    /// By tag, a shard's count of heartbeats and its time, as of the last one.
    pub last_beats: HashMap<String, (u64, u64)>,
    /// The clears that the gate has yet to apply. None stands for all origins.
    pub cleared: Vec<Option<Origin>>,
    /// When the gate last heard of any clear.
    pub last_clear: Timestamp,
    pub last_full: Option<Instant>,
}

pub struct FleetHealth {
    pub shards: usize,
    pub shards_down: usize,
    pub is_full: bool,
}

impl Fleet {
    /// None without `fleet.url`. The first [`Fleet::heartbeat`] connects.
    pub fn new(settings: &config::Fleet) -> Result<Option<Arc<Self>>, Error> {
        let Some([first, others @ ..]) = settings.url.as_deref() else { return Ok(None) };
        let servers = Arc::new(Servers::new(first, others, settings)?);
        let sentinels = settings.sentinel.as_deref().map(|name| servers.sentinel_clients(name));
        let sentinels = sentinels.transpose().map_err(|error| Error::Url(error.to_string()))?;
        let mut gate_id = [0; 8];
        aws_lc_rs::rand::fill(&mut gate_id).map_err(|_| Error::Random)?;
        Ok(Some(Arc::new(Self {
            settings: ArcSwap::from_pointee(settings.clone()),
            discovery: Discovery::new(servers.clone(), sentinels.unwrap_or_default()).into(),
            map: ArcSwap::from_pointee(ShardMap::single(servers.seeds[0].clone())),
            servers,
            has_timed_out: AtomicBool::new(false),
            news: Mutex::default(),
            prefix: format!("{}:{KEY_VERSION}", settings.prefix),
            gate_id: hex::encode(gate_id),
            serial: AtomicU64::new(0),
            error_warning: Throttle::new(Duration::from_secs(60)),
        })))
    }

    /// Takes up the keys that a reload can change.
    pub fn reconfigure(&self, &config::Fleet { on_outage, keep, .. }: &config::Fleet) {
        let current = config::Fleet::clone(&self.settings.load());
        self.settings.store(config::Fleet { on_outage, keep, ..current }.into());
    }

    /// Whether `on_outage` lets the gate go on without the server.
    pub fn may_act_alone(&self) -> bool {
        self.settings.load().on_outage == OnOutage::Local
    }

    /// Fails, without a call, while the shard that holds `group` is down.
    pub fn check(&self, group: impl Display) -> Result<(), Outage> {
        self.map.load().shard_of(&self.key(group, ""))?.connection().map(drop)
    }

    /// Whether any shard is up.
    pub fn is_up(&self) -> bool {
        self.map.load().shards.iter().any(|shard| shard.is_up())
    }

    pub fn health(&self) -> FleetHealth {
        let shards = &self.map.load().shards;
        FleetHealth {
            shards: shards.len(),
            shards_down: shards.iter().filter(|shard| !shard.is_up()).count(),
            is_full: self.is_full(),
        }
    }

    pub fn gate_id(&self) -> &str {
        &self.gate_id
    }

    /// An id that is unique across the fleet.
    pub fn token(&self) -> String {
        format!("{}-{}", self.gate_id, self.serial.fetch_add(1, Relaxed))
    }

    pub(super) fn is_full(&self) -> bool {
        self.news.lock().last_full.is_some_and(|at| at.elapsed() < FULL_FOR)
    }

    /// A failure is this call's alone. Whether the shard is down is for the heartbeat to find.
    pub(super) async fn run<T: FromRedisValue>(&self, call: &Call) -> Result<T, Outage> {
        let mut route = self.map.load().route(call.key())?;
        self.finish(call.key(), route.call(call)).await
    }

    /// Makes a call that no request waits for. If it is lost, the fleet errs on the slow side.
    pub(super) fn run_detached(self: &Arc<Self>, call: Call) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let fleet = self.clone();
            runtime.spawn(async move { fleet.run::<()>(&call).await });
        }
    }

    /// Makes the call for each shard's tag, and gives the replies by tag. Fails if there is none.
    pub(super) async fn run_on_each_shard<T: FromRedisValue>(
        &self,
        call: impl Fn(&str) -> Call,
    ) -> Result<Vec<(String, T)>, Outage> {
        let (mut replies, mut outage) = (Vec::new(), None);
        for shard in &self.map.load_full().shards {
            match self.run(&call(&shard.tag)).await {
                Ok(reply) => replies.push((shard.tag.clone(), reply)),
                Err(error) => outage = Some(error),
            }
        }
        outage.filter(|_| replies.is_empty()).map_or(Ok(replies), Err)
    }

    /// Waits for a call about `key`, for at most `fleet.timeout`.
    pub(super) async fn finish<T>(
        &self,
        key: &str,
        call: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Outage> {
        within(self.servers.timeout, call).await.map_err(|error| {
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

    /// Keys with one `tag` land on one shard, so a script may use them together.
    pub(super) fn key(&self, tag: impl Display, name: impl Display) -> String {
        format!("{}:{{{tag}}}:{name}", self.prefix)
    }
}

impl FleetHealth {
    /// Whether any shard is up.
    pub fn is_up(&self) -> bool {
        self.shards_down < self.shards
    }
}
