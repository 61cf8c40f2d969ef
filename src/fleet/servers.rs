//! Connecting to the fleet's servers as the settings say: credentials, TLS and time limits.

use std::io;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::{ClusterClient, NodeAddress};
use redis::cluster_async::ClusterConnection;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo,
    IntoConnectionInfo, RedisResult, TlsCertificates, TlsMode,
};

use super::error::Error;
use crate::config::{self, Secret};
use crate::tls::pem;

/// Connecting takes several round trips: TCP, TLS and authentication.
const CONNECT_ROUND_TRIPS: u32 = 3;
/// How often a call follows a slot that is being moved. The redis crate's own pauses between those
/// tries would begin above a second.
const RETRIES: u32 = 16;
const RETRY_PAUSE_MILLIS: (u64, u64) = (10, 100);

pub struct Servers {
    /// The addresses of `fleet.url`.
    seeds: Vec<NodeAddress>,
    timeout: Duration,
    /// The first URL, with the password of `fleet.password_file`.
    login: ConnectionInfo,
    /// The password in the URL, or else the one in the file.
    sentinel_password: Option<String>,
    certificates: Option<TlsCertificates>,
}

impl Servers {
    pub fn new(first: &Secret, others: &[Secret], settings: &config::Fleet) -> Result<Self, Error> {
        // The redis crate builds its TLS settings on the process's default provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let parse = |url: &Secret| url.expose().into_connection_info().map_err(Error::Url);
        let mut login = parse(first)?;
        let mut seeds = vec![address_of(&login)];
        for other in others.iter().map(parse) {
            let other = other?;
            if shared_part(&other) != shared_part(&login) {
                return Err(Error::MixedUrls);
            }
            seeds.push(address_of(&other));
        }

        let mut sentinel_password = login.redis_settings().password().map(String::from);
        if let Some(path) = &settings.password_file {
            if sentinel_password.is_some() && settings.sentinel.is_none() {
                return Err(Error::TwoPasswords);
            }
            let password = config::read_secret(path)
                .map_err(|cause| Error::Password(format!("{path:?}: {cause}")))?;
            sentinel_password.get_or_insert_with(|| password.expose().into());
            let with_password = login.redis_settings().clone().set_password(password.expose());
            login = login.set_redis_settings(with_password);
        }

        let certificates = certificates(settings)?;
        let servers =
            Self { seeds, timeout: settings.timeout, login, sentinel_password, certificates };
        servers.client(&servers.seeds[0]).map_err(Error::Tls)?;
        Ok(servers)
    }

    pub fn seeds(&self) -> &[NodeAddress] {
        &self.seeds
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn connect_timeout(&self) -> Duration {
        self.timeout * CONNECT_ROUND_TRIPS
    }

    pub async fn connect(&self, address: &NodeAddress) -> RedisResult<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = self.client(address)?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        within(self.connect_timeout(), connecting).await
    }

    pub async fn connect_cluster(&self, nodes: &[&NodeAddress]) -> RedisResult<ClusterConnection> {
        let mut builder = ClusterClient::builder(nodes.iter().map(|node| self.info(node)))
            .retries(RETRIES)
            .min_retry_wait(RETRY_PAUSE_MILLIS.0)
            .max_retry_wait(RETRY_PAUSE_MILLIS.1)
            // Calls to every shard wait while the crate tries to reach one node.
            .connection_timeout(self.timeout / 4)
            .response_timeout(self.timeout);
        if let Some(certificates) = &self.certificates {
            builder = builder.certs(certificates.clone());
        }
        within(self.connect_timeout(), builder.build()?.get_async_connection()).await
    }

    /// Gives a client that logs in to the sentinels, if there is a password, and one that does not.
    /// Sentinels
    /// often have no password, and then refuse a client that sends one.
    pub fn sentinel_clients(&self, name: &str) -> RedisResult<Vec<SentinelClient>> {
        let passwords = self.sentinel_password.as_deref().map(Some).into_iter().chain([None]);
        passwords.map(|password| self.sentinel_client(name, password)).collect()
    }

    fn sentinel_client(&self, name: &str, password: Option<&str>) -> RedisResult<SentinelClient> {
        let sentinels = self.seeds.iter().map(|seed| self.info(seed).addr().clone());
        let mut builder = SentinelClientBuilder::new(sentinels, name, SentinelServerType::Master)?;
        let login = self.login.redis_settings();
        if let Some(password) = login.password() {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(password) = password {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(user) = login.username() {
            builder =
                builder.set_client_to_redis_username(user).set_client_to_sentinel_username(user);
        }
        if uses_tls(&self.login) {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = &self.certificates {
            builder = builder
                .set_client_to_redis_certificates(certificates.clone())
                .set_client_to_sentinel_certificates(certificates.clone());
        }
        builder.build()
    }

    fn client(&self, address: &NodeAddress) -> RedisResult<Client> {
        match &self.certificates {
            Some(certificates) => Client::build_with_tls(self.info(address), certificates.clone()),
            None => Client::open(self.info(address)),
        }
    }

    fn info(&self, address: &NodeAddress) -> ConnectionInfo {
        let (host, port) = (address.host().to_owned(), address.port());
        self.login.clone().set_addr(match uses_tls(&self.login) {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        })
    }
}

pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        let cause = format!("no answer in {} (fleet.timeout)", humantime::format_duration(limit));
        Err(io::Error::new(io::ErrorKind::TimedOut, cause).into())
    })
}

pub fn address_of(info: &ConnectionInfo) -> NodeAddress {
    match info.addr() {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
            NodeAddress::new(host.as_str(), *port)
        }
        // The settings refuse every other kind of URL.
        other => NodeAddress::new(other.to_string(), 0),
    }
}

fn uses_tls(info: &ConnectionInfo) -> bool {
    matches!(info.addr(), ConnectionAddr::TcpTls { .. })
}

/// All of a URL but its address.
fn shared_part(info: &ConnectionInfo) -> impl PartialEq {
    let login = info.redis_settings();
    (uses_tls(info), login.username(), login.password(), login.db())
}

fn certificates(settings: &config::Fleet) -> Result<Option<TlsCertificates>, Error> {
    let read = |key, path, hint| {
        let certificates =
            pem::certificates(path, hint).map_err(|error| Error::File(key, error))?;
        Ok(certificates.iter().map(pem::encode).collect::<String>().into_bytes())
    };
    let root_cert = (settings.ca_file.as_deref())
        .map(|path| read("ca_file", path, "name the CA certificate of the fleet's servers"))
        .transpose()?;
    let mut client_tls = None;
    if let (Some(certificate), Some(key)) = (&settings.cert_file, &settings.key_file) {
        let key = pem::key(key, "name the key of fleet.cert_file")
            .map_err(|error| Error::File("key_file", error))?;
        client_tls = Some(ClientTlsConfig {
            client_cert: read("cert_file", certificate, "name the gate's client certificate")?,
            client_key: pem::encode_key(&key).into_bytes(),
        });
    }
    let is_set = root_cert.is_some() || client_tls.is_some();
    Ok(is_set.then_some(TlsCertificates { client_tls, root_cert }))
}
