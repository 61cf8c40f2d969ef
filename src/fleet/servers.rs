//! Connecting to the fleet's servers as the settings say: credentials, TLS and time limits.

use std::error::Error as _;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::NodeAddress;
use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, ErrorKind,
    IntoConnectionInfo, RedisConnectionInfo, RedisError, RedisFuture, RedisResult, TlsCertificates,
};
use rustls::CertificateError::NotValidForNameContext;
use tokio::net::lookup_host;

use super::error::{Error, with_fix};
use super::keys::Keys;
use crate::config::{self, Secret};
use crate::tls::pem;

/// Connecting takes several round trips: TCP, TLS and authentication.
const CONNECT_ROUND_TRIPS: u32 = 3;
/// The commands that an ACL user needs.
const COMMANDS: &str = "+@all -@admin -@dangerous +info";

/// A user, a password and a database.
pub type Login = RedisConnectionInfo;

pub struct Servers {
    /// The addresses of `fleet.url`.
    seeds: Vec<NodeAddress>,
    timeout: Duration,
    /// The first URL.
    url: ConnectionInfo,
    login: Login,
    sentinel_logins: Vec<Login>,
    certificates: Option<TlsCertificates>,
    /// What an ACL user needs.
    rights: String,
}

/// Leads every name to this host, so that a certificate can be verified under another name.
struct Dial(String);

impl Servers {
    pub fn new(first: &Secret, others: &[Secret], settings: &config::Fleet) -> Result<Self, Error> {
        // The redis crate builds its TLS settings on the process's default provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let parse = |url: &Secret| url.expose().into_connection_info().map_err(Error::Url);
        let url = parse(first)?;
        let mut seeds = vec![address_of(&url)];
        for other in others.iter().map(parse) {
            let other = other?;
            if shared_part(&other) != shared_part(&url) {
                return Err(Error::MixedUrls);
            }
            seeds.push(address_of(&other));
        }

        let (login, sentinel_logins) = logins(url.redis_settings(), settings)?;
        let timeout = settings.timeout;
        let certificates = certificates(settings)?;
        let rights = format!("~{} {COMMANDS}", Keys::acl_pattern(&settings.prefix));
        let servers = Self { seeds, timeout, url, login, sentinel_logins, certificates, rights };
        servers.client(&servers.seeds[0], &servers.login).map_err(Error::Tls)?;
        Ok(servers)
    }

    pub fn seeds(&self) -> &[NodeAddress] {
        &self.seeds
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The logins to try, in this order, at a sentinel that asks for one.
    pub fn sentinel_logins(&self) -> &[Login] {
        &self.sentinel_logins
    }

    /// Connects to a server. One that a Cluster or a sentinel has announced may have a certificate
    /// for a host of `fleet.url` in place of its own address, as is usual with managed services.
    pub async fn connect(&self, address: &NodeAddress) -> RedisResult<MultiplexedConnection> {
        let mut names = vec![address.host()];
        if !self.seeds.contains(address) {
            names.extend(self.seeds.iter().map(NodeAddress::host));
            names.dedup();
        }
        let mut connected = self.dial(address, names[0], &self.login).await;
        for name in &names[1..] {
            if connected.as_ref().is_err_and(is_for_another_name) {
                connected = self.dial(address, name, &self.login).await;
            }
        }
        connected
    }

    pub async fn connect_sentinel(
        &self,
        address: &NodeAddress,
        login: Option<&Login>,
    ) -> RedisResult<MultiplexedConnection> {
        self.dial(address, address.host(), login.unwrap_or(&Login::default())).await
    }

    /// Describes a server's refusal, with the fix if a setting is its likely cause.
    pub fn explain(&self, error: &RedisError) -> String {
        let lacks_scripts =
            |text: &str| text.starts_with("unknown command") && text.contains("EVAL");
        if error.detail().is_some_and(lacks_scripts) {
            "it runs no scripts; if it is a sentinel, set fleet.sentinel to the primary's name"
                .into()
        } else if error.code() == Some("NOPERM") {
            with_fix(error, &format!("give the user the rights {}", self.rights))
        } else if is_wrong_login(error) {
            with_fix(error, "give the server's login in fleet.url or fleet.password_file")
        } else {
            error.to_string()
        }
    }

    /// Like [`Self::explain`] for a new connection, which also fails if only one side speaks TLS.
    pub fn explain_first_contact(&self, error: &RedisError) -> String {
        let has_hung_up = error.is_connection_dropped() && !error.is_connection_refusal();
        match uses_tls(&self.url) {
            false if has_hung_up => {
                with_fix(error, "if the port has TLS, write rediss:// in fleet.url")
            }
            true if error.is_timeout() => {
                with_fix(error, "if the port has no TLS, write redis:// in fleet.url")
            }
            _ => self.explain(error),
        }
    }

    /// With TLS, the server's certificate must be valid for `name` before the login is sent.
    async fn dial(
        &self,
        address: &NodeAddress,
        name: &str,
        login: &Login,
    ) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_dns_resolver(Dial(address.host().into()));
        let client = self.client(&NodeAddress::new(name, address.port()), login)?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        within(self.timeout * CONNECT_ROUND_TRIPS, connecting).await
    }

    fn client(&self, address: &NodeAddress, login: &Login) -> RedisResult<Client> {
        let (host, port) = (address.host().to_owned(), address.port());
        let address = match uses_tls(&self.url) {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let info = self.url.clone().set_addr(address).set_redis_settings(login.clone());
        match &self.certificates {
            Some(certificates) => Client::build_with_tls(info, certificates.clone()),
            None => Client::open(info),
        }
    }
}

impl AsyncDNSResolver for Dial {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(lookup_host((self.0.as_str(), port)).await?) as _) })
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

pub fn is_wrong_login(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH")
}

fn address_of(info: &ConnectionInfo) -> NodeAddress {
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

/// Whether a handshake has failed on a certificate that is trusted, but has other names.
fn is_for_another_name(error: &RedisError) -> bool {
    type Source = Arc<dyn std::error::Error + Send + Sync>;
    let source = error.source().and_then(|source| source.downcast_ref::<Source>());
    let cause = source.and_then(|it| it.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(NotValidForNameContext { .. })))
}

/// The servers' login, and those to try at the sentinels.
fn logins(url: &Login, settings: &config::Fleet) -> Result<(Login, Vec<Login>), Error> {
    // Beside a password_file, a password in the URL can only be the sentinels'.
    let may_be_sentinels = settings.sentinel.is_some() && settings.sentinel_password_file.is_none();
    if url.password().is_some() && settings.password_file.is_some() && !may_be_sentinels {
        return Err(Error::TwoPasswords);
    }
    let read = |key, path: Option<&Path>| {
        let Some(path) = path else { return Ok(None) };
        let password = config::read_secret(path);
        password.map(Some).map_err(|cause| Error::Password(key, format!("{path:?}: {cause}")))
    };
    let of_servers = read("password_file", settings.password_file.as_deref())?;
    let of_sentinels = read("sentinel_password_file", settings.sentinel_password_file.as_deref())?;
    let [of_servers, of_sentinels] =
        [&of_servers, &of_sentinels].map(|password| password.as_ref().map(Secret::expose));
    let login = of_servers.map_or(url.clone(), |password| url.clone().set_password(password));

    // Sentinels with `requirepass` know only the default user, whichever user the servers have.
    let mut users = match settings.sentinel_user.as_deref() {
        Some(user) => vec![Some(user)],
        None => vec![url.username(), None],
    };
    users.dedup();
    let password = of_sentinels.or(url.password()).or(of_servers);
    let sentinel_logins = users.into_iter().filter_map(|user| {
        let login = Login::default().set_password(password?);
        Some(user.map_or(login.clone(), |user| login.set_username(user)))
    });
    Ok((login, sentinel_logins.collect()))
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
