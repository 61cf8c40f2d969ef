//! State that several gates share on a Valkey or Redis server. Every step is one atomic script on
//! the server's clock, and no call waits longer than `fleet.timeout`.

mod entries;
mod slots;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, RedisResult, Script, ScriptInvocation};
use tokio::time::timeout;

pub use self::entries::{Claimed, Lease};
pub use self::slots::{Grant, Slot, SlotRequest};
use crate::config::{self, OnOutage};
use crate::target::Origin;
use crate::tls;

/// How often [`Fleet::heartbeat`] is due.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// The version of the keys and their contents.
const FORMAT: &str = "v1";
/// Connecting takes several round trips: TCP, TLS and signing in.
const CONNECT_TIMEOUTS: u32 = 3;

/// Loads a script from this folder, after the lines that all of them share.
macro_rules! script {
    ($file:literal) => {
        std::sync::LazyLock::new(|| {
            redis::Script::new(concat!(include_str!("clock.lua"), include_str!($file)))
        })
    };
}
use script;

static BEAT: LazyLock<Script> = script!("beat.lua");

pub struct Fleet {
    client: Client,
    prefix: String,
    timeout: Duration,
    /// Tells this gate's leases and holds from those of others.
    gate: String,
    serial: AtomicU64,
    /// Absent during an outage. Only the heartbeat reconnects, so requests fail fast.
    connection: ArcSwapOption<MultiplexedConnection>,
    last_outage: Mutex<Option<Outage>>,
    act_alone: AtomicBool,
    /// The server's epoch, which changes when it loses its data, and its time at the last beat.
    seen: Mutex<(String, u64)>,
    /// When the server was found emptied, in microseconds on its clock; zero if never.
    emptied: AtomicU64,
}

/// Why the server cannot be used. It never holds the URL, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub String);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("fleet.url is unusable ({0}); write it as redis://[user:password@]host:port[/db]")]
    Url(String),
    #[error("cannot use fleet.ca_file ({0}); it must be a readable PEM file of CA certificates")]
    Roots(String),
    #[error("the system gives no random numbers, which a gate needs to name itself in a fleet")]
    Random,
}

impl Fleet {
    /// None without `fleet.url`. The first [`Fleet::heartbeat`] connects.
    pub fn new(settings: &config::Fleet) -> Result<Option<Arc<Self>>, Error> {
        let Some(url) = &settings.url else { return Ok(None) };
        // The redis crate builds its TLS settings on the process's default provider.
        let _ = Arc::unwrap_or_clone(tls::provider()).install_default();
        let mut client = Client::open(url.expose()).map_err(|e| Error::Url(e.to_string()))?;
        if let Some(path) = &settings.ca_file {
            let unusable =
                |why: &dyn std::fmt::Display| Error::Roots(format!("{}: {why}", path.display()));
            let root_cert = Some(std::fs::read(path).map_err(|error| unusable(&error))?);
            let roots = redis::TlsCertificates { client_tls: None, root_cert };
            client = Client::build_with_tls(url.expose(), roots).map_err(|e| unusable(&e))?;
        }
        let mut gate = [0; 8];
        aws_lc_rs::rand::fill(&mut gate).map_err(|_| Error::Random)?;
        let fleet = Self {
            client,
            prefix: format!("{}:{FORMAT}", settings.prefix),
            timeout: settings.timeout,
            gate: hex::encode(gate),
            serial: AtomicU64::new(0),
            connection: ArcSwapOption::empty(),
            last_outage: Mutex::default(),
            act_alone: AtomicBool::new(false),
            seen: Mutex::default(),
            emptied: AtomicU64::new(0),
        };
        fleet.reconfigure(settings);
        Ok(Some(Arc::new(fleet)))
    }

    pub fn reconfigure(&self, settings: &config::Fleet) {
        self.act_alone.store(matches!(settings.on_outage, OnOutage::Local), Relaxed);
    }

    /// Whether `on_outage` lets the gate go on without the server.
    pub fn may_act_alone(&self) -> bool {
        self.act_alone.load(Relaxed)
    }

    pub fn is_up(&self) -> bool {
        self.connection.load().is_some()
    }

    /// Reconnects if need be, shows that the server takes writes, and gives the origins cleared
    /// since the last beat; None stands for all.
    pub async fn heartbeat(&self) -> Result<Vec<Option<Origin>>, Outage> {
        let known = self.connection.load_full();
        let mut connection = match &known {
            Some(connection) => (**connection).clone(),
            None => self.connect().await?,
        };
        let (epoch, since) = self.seen.lock().clone();
        let mut beat = BEAT.key(self.key("fleet", "state"));
        beat.key(self.key("fleet", "clears")).arg(epoch).arg(self.token()).arg(since);
        let (epoch, now, emptied, cleared): (String, u64, u64, Vec<String>) =
            self.within(self.timeout, beat.invoke_async(&mut connection)).await?;
        *self.seen.lock() = (epoch, now);
        self.emptied.store(emptied, Relaxed);
        if known.is_none() {
            self.connection.store(Some(Arc::new(connection)));
            if self.last_outage.lock().take().is_some() {
                tracing::info!("the fleet's server is back");
            }
        }
        Ok(cleared.iter().map(|origin| origin.parse().ok()).collect())
    }

    async fn connect(&self) -> Result<MultiplexedConnection, Outage> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connecting = self.client.get_multiplexed_async_connection_with_config(&config);
        self.within(self.timeout * CONNECT_TIMEOUTS, connecting).await
    }

    fn connection(&self) -> Result<MultiplexedConnection, Outage> {
        self.connection.load().as_deref().cloned().ok_or_else(|| {
            self.last_outage.lock().clone().unwrap_or_else(|| Outage("not connected yet".into()))
        })
    }

    async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T, Outage> {
        self.within(self.timeout, script.invoke_async(&mut self.connection()?)).await
    }

    /// Any failure ends the connection: after a failover the same address leads to a new primary,
    /// while the old connection stays with a read-only or silent one.
    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Outage> {
        let outage = Outage(match timeout(limit, call).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {} (fleet.timeout)", humantime::format_duration(limit)),
        });
        self.connection.store(None);
        if self.last_outage.lock().replace(outage.clone()).is_none() {
            tracing::warn!("the fleet's server is unavailable: {outage}");
        }
        Err(outage)
    }

    /// Keys with one `tag` land on one shard, so a script may use them together.
    fn key(&self, tag: impl std::fmt::Display, name: impl std::fmt::Display) -> String {
        format!("{}:{{{tag}}}:{name}", self.prefix)
    }

    /// A word that no gate has used before.
    fn token(&self) -> String {
        format!("{}-{}", self.gate, self.serial.fetch_add(1, Relaxed))
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}
