//! New connections: TCP, then TLS, then HTTP.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::client::conn::{http1, http2};
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::client::TlsStream;

use super::link::{Connection, Sender};
use super::route::Way;
use super::tasks::Tasks;
use super::{ErrorKind, Need, Route, Upstream, UpstreamError};
use crate::target::{Host, Origin, Scheme};

/// The head start of each address over the next (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 6;
/// Sites send long runs of cookies and preload links; hyper's default is 100.
const MAX_RESPONSE_HEADERS: usize = 256;
/// What an HTTP/2 site may send ahead of a slow reader.
const HTTP2_WINDOW: u32 = 1024 * 1024;

impl Upstream {
    /// Opens a bare stream to the site, for a tunnel.
    pub async fn open_stream(
        &self,
        origin: &Origin,
        route: &Route,
    ) -> Result<TcpStream, UpstreamError> {
        self.in_time(origin, self.dial(origin, route)).await
    }

    pub(super) async fn establish(
        &self,
        origin: &Origin,
        route: &Route,
        need: Need,
    ) -> Result<Box<Connection>, UpstreamError> {
        let relay = self.settings.parent.as_ref().filter(|parent| parent.relays(origin));
        let tasks = Tasks::default();
        let guard = tasks.guard();
        let handshake = async {
            match (relay, origin.scheme) {
                (Some(parent), _) => speak_http1(self.dial_parent(parent).await?, &tasks).await,
                (None, Scheme::Http) => speak_http1(self.dial(origin, route).await?, &tasks).await,
                (None, Scheme::Https) => {
                    self.secure(self.dial(origin, route).await?, &origin.host, need, &tasks).await
                }
            }
        };
        let sender = self.in_time(origin, handshake).await?;
        let relay = relay.map(|parent| parent.relay());
        Ok(Box::new(Connection { origin: origin.clone(), sender, relay, _tasks: guard }))
    }

    async fn dial(&self, origin: &Origin, route: &Route) -> Result<TcpStream, UpstreamError> {
        match (&route.0, &self.settings.parent) {
            (Way::Direct(addresses), _) => connect_any(addresses).await,
            (Way::Nowhere(fault), _) => Err(fault.clone()),
            (Way::Parent, Some(parent)) => self.tunnel_through(parent, origin).await,
            (Way::Parent, None) => {
                Err(UpstreamError::new(ErrorKind::Parent, "no parent proxy is set"))
            }
        }
    }

    async fn secure(
        &self,
        tcp: TcpStream,
        host: &Host,
        need: Need,
        tasks: &Tasks,
    ) -> Result<Sender, UpstreamError> {
        let name = match host {
            Host::Ip(ip) => ServerName::from(*ip),
            Host::Name(name) => ServerName::try_from(name.to_string()).map_err(|_| {
                UpstreamError::new(
                    ErrorKind::Certificate,
                    format!("no certificate can name {name}"),
                )
            })?,
        };
        let connector = if need.http1 { &self.tls_http1 } else { &self.tls };
        let tls = (connector.connect(name, tcp).await).map_err(|error| {
            UpstreamError::during(&format!("TLS handshake with {host}"), &error)
        })?;
        match tls.get_ref().1.alpn_protocol() {
            Some(b"h2") => speak_http2(AbruptClose(tls), tasks).await,
            _ => speak_http1(AbruptClose(tls), tasks).await,
        }
    }

    async fn in_time<T>(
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

/// Races the addresses, so that one that swallows packets does not use up the whole time-out.
pub(super) async fn connect_any(addresses: &[SocketAddr]) -> Result<TcpStream, UpstreamError> {
    if let [only] = addresses {
        return connect(*only).await;
    }
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(SocketAddr::is_ipv4);
    let mut untried = (0..addresses.len())
        .flat_map(|i| [v4.get(i).copied(), v6.get(i).copied()])
        .flatten()
        .take(MAX_ATTEMPTS);
    let mut attempts = JoinSet::new();
    let mut first_fault = None;
    loop {
        let started = untried.next().map(|address| attempts.spawn(connect(address))).is_some();
        tokio::select! {
            ended = attempts.join_next() => match ended {
                Some(Ok(Ok(stream))) => return Ok(stream),
                Some(Ok(Err(fault))) => first_fault = first_fault.or(Some(fault)),
                Some(Err(_)) | None => break,
            },
            () = sleep(ATTEMPT_DELAY), if started => {}
        }
    }
    Err(first_fault
        .unwrap_or_else(|| UpstreamError::new(ErrorKind::Unroutable, "no address to dial")))
}

async fn connect(address: SocketAddr) -> Result<TcpStream, UpstreamError> {
    let connected = TcpStream::connect(address).await;
    connected
        .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
        .map_err(|error| UpstreamError::during(&format!("connecting to {address}"), &error))
}

pub(super) async fn speak_http1(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    tasks: &Tasks,
) -> Result<Sender, UpstreamError> {
    let (mut sender, connection) = http1::Builder::new()
        // Most requests are a head alone, for which send(2) is cheaper.
        .writev(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_RESPONSE_HEADERS)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(http_fault)?;
    // Its errors reach the request or the body that they concern.
    tasks.execute(connection.with_upgrades());
    sender.ready().await.map_err(http_fault)?;
    Ok(Sender::Http1(sender))
}

async fn speak_http2(stream: AbruptClose, tasks: &Tasks) -> Result<Sender, UpstreamError> {
    let (sender, connection) = http2::Builder::new(tasks.clone())
        .initial_stream_window_size(HTTP2_WINDOW)
        .initial_connection_window_size(HTTP2_WINDOW)
        .max_header_list_size(256 * 1024)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(http_fault)?;
    tasks.execute(connection);
    Ok(Sender::Http2(sender))
}

fn http_fault(error: hyper::Error) -> UpstreamError {
    UpstreamError::during("starting HTTP", &error)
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
