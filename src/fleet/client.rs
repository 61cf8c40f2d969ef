//! The connection to the fleet's server, and the heartbeat that restores it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, RedisResult, Script, ScriptInvocation};
use tokio::time::timeout;

use super::error::{Error, Outage};
use super::script::script;
use crate::config::{self, OnOutage};
use crate::target::Origin;

/// How often [`Fleet::heartbeat`] is due.
pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// The version of the keys and their contents.
const KEY_VERSION: &str = "v1";
/// Connecting takes several round trips: TCP, TLS and authentication.
const CONNECT_ROUND_TRIPS: u32 = 3;

static HEARTBEAT_SCRIPT: LazyLock<Script> = script!("heartbeat.lua");

pub struct Fleet {
    client: Client,
    prefix: String,
    pub(super) timeout: Duration,
    /// Tells this gate's leases and holds from those of others.
    gate_id: String,
    serial: AtomicU64,
    /// Absent during an outage. Only the heartbeat reconnects, so requests fail fast.
    connection: ArcSwapOption<MultiplexedConnection>,
    last_outage: Mutex<Option<Outage>>,
    act_alone: AtomicBool,
    /// The server's epoch, which changes when it loses its data, and its time.
    last_heartbeat: Mutex<(String, u64)>,
    /// When the server was found emptied, in microseconds on its clock; zero if never.
    emptied: AtomicU64,
}

impl Fleet {
    /// None without `fleet.url`. The first [`Fleet::heartbeat`] connects.
    pub fn new(settings: &config::Fleet) -> Result<Option<Arc<Self>>, Error> {
        let Some(url) = &settings.url else { return Ok(None) };
        // The redis crate builds its TLS settings on the process's default provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut client = Client::open(url.expose()).map_err(|e| Error::Url(e.to_string()))?;
        if let Some(path) = &settings.ca_file {
            let unusable = |cause: &dyn std::fmt::Display| {
                Error::Roots(format!("{}: {cause}", path.display()))
            };
            let root_cert = Some(std::fs::read(path).map_err(|error| unusable(&error))?);
            let roots = redis::TlsCertificates { client_tls: None, root_cert };
            client = Client::build_with_tls(url.expose(), roots).map_err(|e| unusable(&e))?;
        }
        let mut gate_id = [0; 8];
        aws_lc_rs::rand::fill(&mut gate_id).map_err(|_| Error::Random)?;
        let fleet = Self {
            client,
            prefix: format!("{}:{KEY_VERSION}", settings.prefix),
            timeout: settings.timeout,
            gate_id: hex::encode(gate_id),
            serial: AtomicU64::new(0),
            connection: ArcSwapOption::empty(),
            last_outage: Mutex::default(),
            act_alone: AtomicBool::new(false),
            last_heartbeat: Mutex::default(),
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

    /// Fails during an outage, without a call.
    pub fn check(&self) -> Result<(), Outage> {
        if self.is_up() { Ok(()) } else { self.connection().map(drop) }
    }

    pub fn gate_id(&self) -> &str {
        &self.gate_id
    }

    /// When the server was last found to have lost its data, on its own clock.
    pub fn emptied(&self) -> Option<Timestamp> {
        let micros = self.emptied.load(Relaxed).try_into().ok().filter(|&micros| micros > 0)?;
        Timestamp::from_microsecond(micros).ok()
    }

    /// Reconnects if need be, checks that the server takes writes, and returns the origins cleared
    /// since the last heartbeat; None stands for all.
    pub async fn heartbeat(&self) -> Result<Vec<Option<Origin>>, Outage> {
        let current = self.connection.load_full();
        let mut connection = match &current {
            Some(connection) => (**connection).clone(),
            None => self.connect().await?,
        };
        let (epoch, since) = self.last_heartbeat.lock().clone();
        let mut call = HEARTBEAT_SCRIPT.key(self.key("fleet", "state"));
        call.key(self.key("fleet", "clears")).arg(epoch).arg(self.token()).arg(since);
        let (epoch, now, emptied, cleared): (String, u64, u64, Vec<String>) =
            self.with_timeout(self.timeout, call.invoke_async(&mut connection)).await?;
        *self.last_heartbeat.lock() = (epoch, now);
        self.emptied.store(emptied, Relaxed);
        if current.is_none() {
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
        self.with_timeout(self.timeout * CONNECT_ROUND_TRIPS, connecting).await
    }

    pub(super) fn connection(&self) -> Result<MultiplexedConnection, Outage> {
        self.connection.load().as_deref().cloned().ok_or_else(|| {
            self.last_outage.lock().clone().unwrap_or_else(|| Outage("not connected yet".into()))
        })
    }

    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T, Outage> {
        self.with_timeout(self.timeout, script.invoke_async(&mut self.connection()?)).await
    }

    /// Makes a call that no request waits for. If it is lost, the fleet errs on the slow side.
    pub(super) fn run_detached(self: &Arc<Self>, call: ScriptInvocation<'static>) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let fleet = self.clone();
            runtime.spawn(async move { fleet.run::<()>(&call).await });
        }
    }

    /// Any failure ends the connection: after a failover the same address leads to a new primary,
    /// while the old connection stays with a read-only or silent one.
    pub(super) async fn with_timeout<T>(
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
    pub(super) fn key(&self, tag: impl std::fmt::Display, name: impl std::fmt::Display) -> String {
        format!("{}:{{{tag}}}:{name}", self.prefix)
    }

    /// An id that is unique across the fleet.
    pub fn token(&self) -> String {
        format!("{}-{}", self.gate_id, self.serial.fetch_add(1, Relaxed))
    }
}
