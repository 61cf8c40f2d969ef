//! One primary, and the ways by which a call reaches it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::NodeAddress;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{RoutingInfo, SingleNodeRoutingInfo};
use redis::{Cmd, FromRedisValue, RedisResult};

use super::error::Outage;
use super::script::Call;

pub struct Shard {
    pub address: NodeAddress,
    /// The hash tag of its own copy of the heartbeat's state, the clears and the overrides.
    pub tag: String,
    /// When it was last found to have lost data, in microseconds on its clock; zero if never.
    pub emptied: AtomicU64,
    /// Where the search for entries to evict goes on.
    pub eviction_cursor: AtomicU64,
    /// Held while a heartbeat is under way.
    pub beating: Arc<tokio::sync::Mutex<()>>,
    /// Only a heartbeat changes it. So requests fail fast in an outage, and none reaches a server
    /// that has not been checked for lost data.
    state: Mutex<State>,
}

enum State {
    New,
    Up(MultiplexedConnection),
    Down(Outage),
}

pub enum ShardRoute {
    Direct(MultiplexedConnection),
    /// Begins at this node, and follows the Cluster's redirections.
    Cluster(ClusterConnection, NodeAddress),
}

impl Shard {
    pub fn new(address: NodeAddress, tag: String) -> Self {
        Self {
            address,
            tag,
            emptied: AtomicU64::new(0),
            eviction_cursor: AtomicU64::new(0),
            beating: Arc::default(),
            state: Mutex::new(State::New),
        }
    }

    pub fn connection(&self) -> Result<MultiplexedConnection, Outage> {
        match &*self.state.lock() {
            State::New => Err(Outage("not connected yet".into())),
            State::Up(connection) => Ok(connection.clone()),
            State::Down(outage) => Err(outage.clone()),
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.state.lock(), State::Up(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(*self.state.lock(), State::Down(_))
    }

    pub fn set_up(&self, connection: MultiplexedConnection) {
        let earlier = std::mem::replace(&mut *self.state.lock(), State::Up(connection));
        if matches!(earlier, State::Down(_)) {
            tracing::info!("the fleet's server is back: {}", self.address);
        }
    }

    /// Ends the connection: after a failover the same address may lead to a new primary, while the
    /// old connection stays with a read-only or silent one.
    pub fn set_down(&self, outage: Outage) {
        let earlier = std::mem::replace(&mut *self.state.lock(), State::Down(outage.clone()));
        if !matches!(earlier, State::Down(_)) {
            tracing::warn!("the fleet's server is unavailable: {outage}");
        }
    }
}

impl ShardRoute {
    pub async fn call<T: FromRedisValue>(&mut self, call: &Call) -> RedisResult<T> {
        match self.send(call.by_hash()).await {
            Err(error) if error.code() == Some("NOSCRIPT") => self.send(call.with_source()).await,
            reply => reply,
        }
    }

    pub async fn send<T: FromRedisValue>(&mut self, command: Cmd) -> RedisResult<T> {
        match self {
            Self::Direct(connection) => command.query_async(connection).await,
            Self::Cluster(connection, node) => {
                let (host, port) = (node.host().to_owned(), node.port());
                let node = RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host, port });
                let reply = connection.route_command(command, node).await?.extract_error()?;
                Ok(T::from_redis_value(reply)?)
            }
        }
    }
}
