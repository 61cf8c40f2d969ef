//! Reaching sites through a parent proxy, HTTP or SOCKS5.

use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use super::dial::{connect_any, speak_http1};
use super::tasks::Tasks;
use super::{ErrorKind, Upload, Upstream, UpstreamError};
use crate::config::{Parent, ParentKind};
use crate::target::{Host, Origin, Scheme};

/// Marks a connection that ends at an HTTP parent, which takes absolute-form requests.
pub(super) struct Relay {
    pub authorization: Option<HeaderValue>,
}

impl Parent {
    /// Whether requests for `origin` are handed to the parent, as opposed to tunnelled through it.
    pub(super) fn relays(&self, origin: &Origin) -> bool {
        matches!((&self.kind, origin.scheme), (ParentKind::Http, Scheme::Http))
    }

    pub(super) fn relay(&self) -> Relay {
        let authorization = self.credentials.as_ref().and_then(|(user, password)| {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{}", password.expose()));
            format!("Basic {encoded}").try_into().ok()
        });
        Relay { authorization }
    }
}

impl Upstream {
    pub(super) async fn dial_parent(&self, parent: &Parent) -> Result<TcpStream, UpstreamError> {
        // Whatever goes wrong here says nothing lasting about the site.
        let blame = |fault: UpstreamError| match fault.kind {
            ErrorKind::Exhausted => fault,
            _ => parent_fault(format_args!("cannot be reached: {fault}")),
        };
        let addresses = self.resolve(&parent.host, parent.port).await.map_err(blame)?;
        if addresses.iter().any(|&address| self.is_own_listener(address)) {
            let cause = "upstream.parent names this gate itself; name another proxy or remove it";
            return Err(UpstreamError::new(ErrorKind::Loop, cause));
        }
        connect_any(&addresses).await.map_err(blame)
    }

    pub(super) async fn tunnel_through(
        &self,
        parent: &Parent,
        origin: &Origin,
    ) -> Result<TcpStream, UpstreamError> {
        let stream = self.dial_parent(parent).await?;
        match parent.kind {
            ParentKind::Http => http_connect(stream, parent, origin).await,
            ParentKind::Socks5 => socks_connect(stream, parent, origin).await,
        }
    }
}

pub(super) fn refused_by_parent(status: StatusCode) -> UpstreamError {
    match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED => parent_fault(
            format_args!("answered {status}; check the credentials in upstream.parent"),
        ),
        _ => parent_fault(format_args!("answered {status}")),
    }
}

/// Whether a response bears the mark of a proxy that wrote it itself.
pub(super) fn is_a_proxys_own(headers: &HeaderMap) -> bool {
    let holds = |name, mark| {
        let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        values.map(str::to_ascii_lowercase).any(|value| value.contains(mark))
    };
    headers.contains_key("x-squid-error")
        || holds("proxy-status", "error=")
        || holds("server", "tinyproxy")
}

async fn http_connect(
    stream: TcpStream,
    parent: &Parent,
    origin: &Origin,
) -> Result<TcpStream, UpstreamError> {
    let authority = format!("{}:{}", origin.host, origin.port);
    let mut request = Request::connect(&authority).header(HOST, &authority);
    if let Some(authorization) = parent.relay().authorization {
        request = request.header(PROXY_AUTHORIZATION, authorization);
    }
    let request = Box::new(request.body(Upload::none()).map_err(failed)?);
    let response = speak_http1(stream, &Tasks::default())
        .await?
        .send(request)
        .await
        .map_err(|e| failed(e.error()))?;
    if !response.status().is_success() {
        return Err(refused_by_parent(response.status()));
    }
    match hyper::upgrade::on(response).await.map_err(failed)?.downcast::<TokioIo<TcpStream>>() {
        // In TLS the client speaks first, so nothing can have been read ahead.
        Ok(parts) if parts.read_buf.is_empty() => Ok(parts.io.into_inner()),
        _ => Err(parent_fault("sent stray bytes after its answer to CONNECT")),
    }
}

async fn socks_connect(
    stream: TcpStream,
    parent: &Parent,
    origin: &Origin,
) -> Result<TcpStream, UpstreamError> {
    let target = match &origin.host {
        Host::Ip(ip) => TargetAddr::Ip(SocketAddr::new(*ip, origin.port)),
        Host::Name(name) => TargetAddr::Domain(name.to_string().into(), origin.port),
    };
    let connected = match &parent.credentials {
        Some((user, password)) => {
            Socks5Stream::connect_with_password_and_socket(stream, target, user, password.expose())
                .await
        }
        None => Socks5Stream::connect_with_socket(stream, target).await,
    };
    connected.map(Socks5Stream::into_inner).map_err(failed)
}

fn failed(error: impl std::fmt::Display) -> UpstreamError {
    parent_fault(format_args!("failed: {error}"))
}

fn parent_fault(what: impl std::fmt::Display) -> UpstreamError {
    UpstreamError::new(ErrorKind::Parent, format!("the parent proxy {what}"))
}
