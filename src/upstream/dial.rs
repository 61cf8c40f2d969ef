//! New connections: TCP, then TLS, then HTTP.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustls::RootCertStore;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Upstream;
use super::connection::{ConnectOptions, Connection, Peer};
use super::error::{ErrorKind, UpstreamError};
use super::parent::parent_error;
use super::route::{Hop, Route};
use super::sender::Sender;
use super::tasks::Tasks;
use crate::config::Parent;
use crate::target::{Host, Origin, Scheme};
use crate::tls;

/// The TLS clients for one set of roots. They share one session cache.
pub(super) struct Connectors {
    roots: RootCertStore,
    any_version: TlsConnector,
    http1_only: TlsConnector,
}

impl Connectors {
    pub fn new(roots: RootCertStore) -> Result<Self, tls::Error> {
        let config = tls::client_config(roots.clone())?;
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        let (any_version, http1_only) = (offering(&[b"h2", b"http/1.1"]), offering(&[b"http/1.1"]));
        Ok(Self { roots, any_version, http1_only })
    }

    /// Whether they trust exactly these roots.
    pub fn trust(&self, roots: &RootCertStore) -> bool {
        self.roots.roots == roots.roots
    }
}

impl Upstream {
    /// Opens a bare stream to the site, for a tunnel.
    pub async fn open_stream(
        &self,
        origin: &Origin,
        route: &Route,
    ) -> Result<TcpStream, UpstreamError> {
        self.with_connect_timeout(origin, self.dial(origin, route)).await
    }

    pub(super) async fn establish(
        &self,
        origin: &Origin,
        route: &Route,
        options: &ConnectOptions,
    ) -> Result<Box<Connection>, UpstreamError> {
        let relay = self.settings.parent.as_ref().filter(|parent| parent.relays(origin));
        let tasks = Tasks::default();
        let guard = tasks.guard();
        let handshake = async {
            let tcp = match relay {
                Some(parent) => self.dial_parent(parent).await?,
                None => self.dial(origin, route).await?,
            };
            if origin.scheme == Scheme::Http {
                return Sender::http1(tcp, &tasks).await;
            }
            let tls = self.tls_handshake(tcp, &origin.host, options).await?;
            match tls.get_ref().1.alpn_protocol() {
                Some(b"h2") => Sender::http2(AbruptClose(tls), &tasks).await,
                _ => Sender::http1(AbruptClose(tls), &tasks).await,
            }
        };
        Ok(Box::new(Connection {
            sender: self.with_connect_timeout(origin, handshake).await?,
            origin: origin.clone(),
            scope: route.scope,
            peer: relay.map_or(Peer::Site, |it| Peer::Parent { authorization: it.authorization() }),
            generation: self.generation,
            owner: None,
            _tasks: guard,
        }))
    }

    async fn dial(&self, origin: &Origin, route: &Route) -> Result<TcpStream, UpstreamError> {
        match (&route.hop, &self.settings.parent) {
            (Hop::Direct(addresses), _) => addresses.connect(|late| self.may_dial(late)).await,
            (Hop::Unresolved(error), _) => Err(error.clone()),
            (Hop::Parent, Some(parent)) => {
                parent.tunnel(self.dial_parent(parent).await?, origin).await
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
        addresses.connect(|late| !self.is_own_listener(late)).await.map_err(blame)
    }

    async fn tls_handshake(
        &self,
        tcp: TcpStream,
        host: &Host,
        options: &ConnectOptions,
    ) -> Result<TlsStream<TcpStream>, UpstreamError> {
        let name = match host {
            Host::Ip(ip) => ServerName::from(*ip),
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(|_| {
                UpstreamError::new(
                    ErrorKind::Certificate,
                    format!("no certificate can name {name}"),
                )
            })?,
        };
        let Connectors { any_version, http1_only, .. } = &*self.connectors;
        let connector = if options.http1_only { http1_only } else { any_version };
        (connector.connect(name, tcp).await)
            .map_err(|error| UpstreamError::during(&format!("TLS handshake with {host}"), &error))
    }

    async fn with_connect_timeout<T>(
        &self,
        origin: &Origin,
        connecting: impl Future<Output = Result<T, UpstreamError>>,
    ) -> Result<T, UpstreamError> {
        let limit = self.settings.connect_timeout;
        timeout(limit, connecting).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            let cause = format!("no connection to {origin} in {limit} (upstream.connect_timeout)");
            Err(UpstreamError::new(ErrorKind::ConnectTimeout, cause))
        })
    }
}

/// Reads a close without close_notify as a plain end, since many sites omit it. HTTP's own framing
/// still reveals a body that was cut short.
struct AbruptClose(TlsStream<TcpStream>);

impl AsyncRead for AbruptClose {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

impl AsyncWrite for AbruptClose {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
