//! New connections: TCP, then TLS, then HTTP.

use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};

use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::connection::{ConnectOptions, Connection, Peer};
use super::error::{ErrorKind, UpstreamError};
use super::parent::parent_error;
use super::route::{Hop, Route};
use super::sender::Sender;
use super::state::Upstream;
use super::tls_stream::SiteTlsStream;
use crate::config::Parent;
use crate::policy::address::{is_public, may_be_public};
use crate::target::{Host, Origin, Scheme};
use crate::tls::{self, IncompleteChain};

pub(super) enum DialError {
    Failed(UpstreamError),
    /// It has failed with `error`, but may succeed once more of `chain` is fetched.
    IncompleteChain {
        error: UpstreamError,
        chain: Box<IncompleteChain>,
        site_is_public: bool,
    },
}

struct Dialled {
    stream: TcpStream,
    /// The site's address, unless only a parent knows it.
    site: Option<IpAddr>,
}

impl Upstream {
    /// Opens a bare stream to the site, for a tunnel.
    pub async fn open_stream(
        &self,
        origin: &Origin,
        route: &Route,
    ) -> Result<TcpStream, UpstreamError> {
        Ok(self.with_connect_timeout(origin, pin!(self.dial(origin, route))).await?.stream)
    }

    pub(super) async fn establish(
        &self,
        origin: &Origin,
        route: &Route,
        options: &ConnectOptions,
    ) -> Result<Box<Connection>, DialError> {
        let relay = self.settings.parent.as_ref().filter(|parent| parent.relays(origin));
        let handshake = pin!(async {
            let tcp = match relay {
                Some(parent) => Dialled { stream: self.dial_parent(parent).await?, site: None },
                None => self.dial(origin, route).await?,
            };
            if origin.scheme == Scheme::Http {
                return Ok::<_, DialError>(Sender::http1(Either::Left(tcp.stream)).await?);
            }
            let tls = self.tls_handshake(tcp, &origin.host, options).await?;
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            let tls = Box::new(SiteTlsStream::new(tls));
            Ok(match is_http2 {
                true => Box::pin(Sender::http2(tls)).await?,
                false => Sender::http1(Either::Right(tls)).await?,
            })
        });
        Ok(Box::new(Connection {
            sender: self.with_connect_timeout(origin, handshake).await?,
            origin: origin.clone(),
            scope: route.scope,
            peer: relay.map_or(Peer::Site, |it| Peer::Parent { authorization: it.authorization() }),
            generation: self.generation,
            owner: None,
        }))
    }

    async fn dial(&self, origin: &Origin, route: &Route) -> Result<Dialled, UpstreamError> {
        match (&route.hop, &self.settings.parent) {
            (Hop::Direct(addresses), _) => {
                let (stream, address) = addresses.connect(|late| self.may_dial(late)).await?;
                Ok(Dialled { stream, site: Some(address.ip()) })
            }
            (Hop::Unresolved(error), _) => Err(error.clone()),
            (Hop::Parent, Some(parent)) => {
                let stream = parent.tunnel(self.dial_parent(parent).await?, origin).await?;
                Ok(Dialled { stream, site: None })
            }
            (Hop::Parent, None) => Err(parent_error("is not set")),
        }
    }

    async fn dial_parent(&self, parent: &Parent) -> Result<TcpStream, UpstreamError> {
        // Whatever goes wrong here says nothing about the site.
        let blame = |error: UpstreamError| match error.kind {
            ErrorKind::Exhausted => error,
            _ => parent_error(format_args!("cannot be reached: {error}")),
        };
        let addresses = self.resolve_parent(parent).await.map_err(blame)?;
        if addresses.known.iter().any(|&address| self.is_own_listener(address)) {
            let cause = "upstream.parent names this gate itself; name another proxy or remove it";
            return Err(UpstreamError::new(ErrorKind::Loop, cause));
        }
        let connected = addresses.connect(|late| !self.is_own_listener(late)).await;
        connected.map(|(stream, _)| stream).map_err(blame)
    }

    async fn tls_handshake(
        &self,
        Dialled { stream, site }: Dialled,
        host: &Host,
        options: &ConnectOptions,
    ) -> Result<TlsStream<TcpStream>, DialError> {
        let insecure = self.sites.insecure(host).is_some();
        let connector = self.connectors.get(insecure, options.http1_only);
        let error = match connector.connect(server_name(host)?, stream).await {
            Ok(tls) => return Ok(tls),
            Err(error) => error,
        };
        let tls_error = error.get_ref().and_then(|error| error.downcast_ref());
        let chain = tls_error.and_then(IncompleteChain::behind).cloned().map(Box::new);
        let error = handshake_error(host, &error);
        let Some(chain) = chain else { return Err(error.into()) };
        // The address that answered counts, since a name may have both kinds.
        let site_is_public = site.map_or_else(|| may_be_public(host), is_public);
        Err(DialError::IncompleteChain { error, chain, site_is_public })
    }

    async fn with_connect_timeout<T, E: From<UpstreamError>>(
        &self,
        origin: &Origin,
        connecting: Pin<&mut impl Future<Output = Result<T, E>>>,
    ) -> Result<T, E> {
        let limit = self.settings.connect_timeout;
        timeout(limit, connecting).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            let cause = format!("no connection to {origin} in {limit} (upstream.connect_timeout)");
            Err(UpstreamError::new(ErrorKind::ConnectTimeout, cause).into())
        })
    }
}

impl From<UpstreamError> for DialError {
    fn from(error: UpstreamError) -> Self {
        Self::Failed(error)
    }
}

impl From<DialError> for UpstreamError {
    fn from(error: DialError) -> Self {
        let (DialError::Failed(error) | DialError::IncompleteChain { error, .. }) = error;
        error
    }
}

/// Of the names that [`Host`] takes, rustls refuses only those with a hyphen at an end of a label.
fn server_name(host: &Host) -> Result<ServerName<'static>, UpstreamError> {
    match host {
        Host::Ip(ip) => Ok(ServerName::from(*ip)),
        Host::Name(name) => ServerName::try_from(name.to_string()).map_err(|_| {
            let cause = format!(
                "{name} has a label that starts or ends with a hyphen, which the gate does not \
                 support in TLS"
            );
            UpstreamError::new(ErrorKind::TlsUnsupported, cause)
        }),
    }
}

fn handshake_error(host: &Host, error: &io::Error) -> UpstreamError {
    let doing = format!("TLS handshake with {host}");
    match error.kind() {
        // It may as well be a passing fault, so it does not count as a lack of support.
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            let cause = format!(
                "{doing}: the site closed the connection; if it always does, it may have {}",
                tls::OLD_CIPHERS
            );
            UpstreamError::new(ErrorKind::Terminated, cause)
        }
        _ => UpstreamError::during(&doing, error),
    }
}
