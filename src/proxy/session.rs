//! A sequence of HTTP requests on one connection: running hyper's servers, and shutting them down.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, Version};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::address_scope::AddressScope;
use super::body::Body;
use super::connection::ClientConnection;
use super::interim::{InterimState, InterimStream};
use super::server::Proxy;
use super::stream::Transport;
use super::{request, tunnel};
use crate::gate::{Exchange, Interim};
use crate::policy::client::Credentials;
use crate::target::Origin;

/// How long a session that is closing has to flush its last response.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long unread input is drained before a close. Closing with input unread resets the
/// connection, which can destroy the last response.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STREAMS: u32 = 256;
const URL_HINT: &str =
    "; a URL must percent-encode angle brackets, quotes, backticks and bytes that are not UTF-8";

pub struct Session {
    connection: Arc<ClientConnection>,
    scope: Scope,
    credentials: Option<Credentials>,
    state: Mutex<State>,
    interim: InterimState,
}

/// Which sites a session's requests may be for.
pub enum Scope {
    /// Any site, which each request names by an absolute URL.
    Proxy,
    /// One origin only: the session runs inside a CONNECT, or in TLS that was redirected.
    Origin(Origin),
    /// The session runs inside a CONNECT to an IP address. It is for that address, or for a name
    /// that leads there.
    Address(Box<AddressScope>),
    /// The site that Host names, on the port from which plain HTTP was redirected.
    Port(u16),
    /// No site at all: the client speaks plain HTTP to a port of `listen_tls`.
    MissingTls,
}

/// What becomes of a connection that leaves HTTP.
pub enum Handover {
    Intercept { origin: Origin, credentials: Option<Credentials> },
    Tunnel { site: TcpStream, exchange: Box<Exchange> },
    WebSocket { site: OnUpgrade, exchange: Box<Exchange> },
}

/// Keeps a session from counting as idle until it is dropped.
pub struct OpenRequest(Arc<Session>);

struct State {
    open_requests: usize,
    /// When the last request ended, or the session began.
    idle_since: Instant,
    /// `None` until the first request arrives.
    last_request: Option<LastRequest>,
    handover: Option<Box<Handover>>,
}

/// What the last request means for the way in which the connection is closed.
#[derive(Clone, Copy)]
struct LastRequest {
    /// The client may still be sending a body that nobody will read.
    has_body: bool,
    version: Version,
}

impl Scope {
    /// The scope inside a CONNECT to `origin`, where TLS has given no other name.
    pub fn of_connect(origin: Origin) -> Self {
        AddressScope::new(&origin, None).map_or(Self::Origin(origin), Self::Address)
    }
}

impl Session {
    pub fn new(
        connection: &Arc<ClientConnection>,
        scope: Scope,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let idle_since = Instant::now();
        Arc::new(Self {
            connection: connection.clone(),
            scope,
            credentials,
            state: State { open_requests: 0, idle_since, last_request: None, handover: None }
                .into(),
            interim: InterimState::default(),
        })
    }

    pub fn connection(&self) -> &ClientConnection {
        &self.connection
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The credentials of the CONNECT inside which the session runs.
    pub fn credentials(&self) -> Option<Credentials> {
        self.credentials.clone()
    }

    /// Takes the connection out of HTTP, once the current response has been written.
    pub fn hand_over(&self, handover: Handover) {
        self.state.lock().handover = Some(Box::new(handover));
    }

    pub fn interim(&self) -> &InterimState {
        &self.interim
    }

    /// Serves HTTP/1. If the connection leaves HTTP, returns what it is handed over to, the stream,
    /// and the bytes that hyper had read ahead.
    pub async fn serve_http1<T: Transport>(
        self: &Arc<Self>,
        stream: T,
    ) -> Option<(Handover, T, Bytes)> {
        let mut http = http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .header_read_timeout(None)
            .max_header_size(self.connection.limits().header_size)
            .serve_connection(
                TokioIo::new(InterimStream::new(stream, &self.interim)),
                Handler(self.clone()),
            );
        let ended = self.drive(&mut http, http1::Connection::graceful_shutdown).await?;
        let http1::Parts { io, read_buf, .. } = http.into_parts();
        let mut stream = io.into_inner().into_inner();

        let handover = self.state.lock().handover.take();
        let last_request = self.state.lock().last_request;
        let has_unread_input = match (ended, handover) {
            (Ok(()), Some(handover)) => return Some((*handover, stream, read_buf)),
            (Err(error), _) if error.is_parse() => {
                // hyper tells its parse errors apart only in their text.
                let hint = if error.to_string() == "invalid URI" { URL_HINT } else { "" };
                let why = format!("the request is not valid HTTP/1: {error}{hint}");
                self.connection.reject(self.credentials(), why).await;
                true
            }
            // An HTTP/1.0 client takes a normal close for the end of the body, so only a reset
            // tells it that the body was cut short.
            (Err(_), _) if last_request.is_some_and(|last| last.version == Version::HTTP_10) => {
                let _ = SockRef::from(stream.tcp()).set_linger(Some(Duration::ZERO));
                false
            }
            _ => last_request.is_some_and(|last| last.has_body),
        };
        if has_unread_input {
            let linger = async {
                stream.shutdown().await?;
                copy(&mut stream, &mut sink()).await
            };
            let _ = timeout(LINGER_TIMEOUT, Box::pin(linger)).await;
        }
        None
    }

    /// Serves HTTP/1 in a site's place, where the only handover is to a WebSocket.
    pub async fn serve_site_http1(self: Arc<Self>, stream: impl Transport) {
        let handed_over = self.serve_http1(stream).await;
        if let Some((Handover::WebSocket { site, exchange }, stream, read_ahead)) = handed_over {
            Box::pin(tunnel::relay_websocket(
                self.connection.proxy(),
                stream,
                &read_ahead,
                site,
                exchange,
            ))
            .await;
        }
    }

    /// Serves HTTP/2 in a site's place. hyper resets a malformed request's stream without telling
    /// the gate, so such a request gets no record.
    pub async fn serve_site_http2(self: Arc<Self>, stream: impl Transport) {
        let header_size = self.connection.limits().header_size.try_into().unwrap_or(u32::MAX);
        let mut http = http2::Builder::new(StreamExecutor(self.connection.proxy().clone()))
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(header_size)
            // Uploads that wait in a queue must leave room for the one whose turn it is.
            .initial_stream_window_size(64 * 1024)
            .initial_connection_window_size(64 * 1024 * MAX_STREAMS)
            .serve_connection(TokioIo::new(stream), Handler(self.clone()));
        self.drive(&mut http, http2::Connection::graceful_shutdown).await;
    }

    /// Runs `http` to its end, and calls `shut_down` once the session is idle or the gate is
    /// stopping. Returns `None` if `http` did not end in time after the shutdown.
    async fn drive<C: Future + Unpin>(
        &self,
        http: &mut C,
        shut_down: fn(Pin<&mut C>),
    ) -> Option<C::Output> {
        let proxy = self.connection.proxy();
        let stopping = async {
            proxy.stopping().await;
            if self.state.lock().last_request.is_none() {
                Box::pin(proxy.grace_period_over()).await;
            }
        };
        tokio::select! {
            biased;
            ended = &mut *http => return Some(ended),
            () = self.idle_for(self.connection.limits().idle_timeout) => {}
            () = stopping => {}
        }
        shut_down(Pin::new(http));
        tokio::select! {
            biased;
            ended = http => Some(ended),
            () = self.idle_for(CLOSE_TIMEOUT) => None,
        }
    }

    /// Ends once the session has gone without a request for `span`, counted from this call at the
    /// earliest. A request whose head is still arriving does not count.
    async fn idle_for(&self, span: Duration) {
        let mut remaining = span;
        while !remaining.is_zero() {
            sleep(remaining).await;
            let state = self.state.lock();
            remaining = match state.open_requests {
                0 => span.saturating_sub(state.idle_since.elapsed()),
                _ => span,
            };
        }
    }
}

impl Interim for Session {
    fn send_ahead(&self, count: usize) {
        self.interim.owe(count);
    }

    fn has_lower_case_host(&self) -> bool {
        self.interim.has_lower_case_host()
    }
}

impl OpenRequest {
    pub fn session(&self) -> &Arc<Session> {
        &self.0
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.open_requests -= 1;
        state.idle_since = Instant::now();
    }
}

struct Handler(Arc<Session>);

impl Service<Request<Incoming>> for Handler {
    type Response = Response<Body>;
    type Error = Infallible;
    // The future is boxed, because hyper keeps room for one as long as the connection lives.
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let has_body = !request.body().is_end_stream();
        let mut state = self.0.state.lock();
        state.open_requests += 1;
        state.last_request = Some(LastRequest { has_body, version: request.version() });
        drop(state);
        Box::pin(request::handle(OpenRequest(self.0.clone()), request))
    }
}

/// Runs HTTP/2 streams as tasks that the drain knows of.
#[derive(Clone)]
struct StreamExecutor(Arc<Proxy>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        self.0.spawn(stream);
    }
}
