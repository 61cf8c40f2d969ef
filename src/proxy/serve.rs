//! Running hyper's servers over a session, and shutting them down.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::timeout;

use super::body::Body;
use super::interim::InterimStream;
use super::rejected_streams::{StreamCounts, WatchFrames};
use super::session::{Handover, Session};
use super::state::Proxy;
use super::stream::Transport;
use super::{request, tunnel};

/// What a session that is closing gets to flush its last response.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long input is read and thrown away, so that a reset does not destroy the response to it.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STREAMS: u32 = 256;
const URL_HINT: &str =
    "; a URL must percent-encode angle brackets, quotes, backticks and bytes that are not UTF-8";

/// Serves HTTP/1 as one site, WebSockets included.
pub async fn site_http1(session: Arc<Session>, stream: impl Transport) {
    let handed_over = http1(&session, stream).await;
    if let Some((Handover::WebSocket { site, exchange }, stream, read_ahead)) = handed_over {
        Box::pin(tunnel::relay_websocket(stream, &read_ahead, site, exchange)).await;
    }
}

/// If the connection leaves HTTP, gives what for, the stream, and the bytes read ahead.
pub async fn http1<T: Transport>(
    session: &Arc<Session>,
    stream: T,
) -> Option<(Handover, T, Bytes)> {
    let mut http = http1::Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(session.connection.limits.header_size)
        .serve_connection(
            TokioIo::new(InterimStream::new(stream, || session.take_continue())),
            Handler(session.clone()),
        );
    let ended = drive(session, &mut http, http1::Connection::graceful_shutdown).await?;
    let http1::Parts { io, read_buf, .. } = http.into_parts();
    let stream = io.into_inner().into_inner();

    let (handover, mut unread_input, http10) = {
        let mut state = session.state.lock();
        (state.handover.take(), state.unread_input, state.http10)
    };
    match (ended, handover) {
        (Ok(()), Some(handover)) => return Some((*handover, stream, read_buf)),
        (Err(error), _) if error.is_parse() => {
            // hyper tells its parse errors apart only in their text.
            let hint = if error.to_string() == "invalid URI" { URL_HINT } else { "" };
            reject(session, format!("the request is not valid HTTP/1: {error}{hint}"));
            unread_input = true;
        }
        // Only a reset tells such a client that the body was cut short.
        (Err(_), _) if http10 => {
            let _ = SockRef::from(stream.tcp()).set_linger(Some(Duration::ZERO));
            return None;
        }
        _ => {}
    }
    if unread_input {
        let _ = timeout(LINGER_TIMEOUT, Box::pin(linger(stream))).await;
    }
    None
}

pub async fn site_http2(session: Arc<Session>, stream: impl Transport) {
    let header_size = session.connection.limits.header_size.try_into().unwrap_or(u32::MAX);
    let streams = Arc::new(Mutex::new(StreamCounts::default()));
    let stream = TokioIo::new(WatchFrames::new(stream, streams.clone()));
    let mut http = http2::Builder::new(StreamExecutor(session.connection.proxy.clone()))
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(header_size)
        // Uploads that wait in a queue must leave room for the one whose turn it is.
        .initial_stream_window_size(64 * 1024)
        .initial_connection_window_size(64 * 1024 * MAX_STREAMS)
        .serve_connection(stream, Handler(session.clone()));
    let mut serving = pin!(drive(&session, &mut http, http2::Connection::graceful_shutdown));
    poll_fn(|cx| {
        let polled = serving.as_mut().poll(cx);
        // Only after a poll has hyper handed over all the requests that it has accepted.
        let served = session.state.lock().requests;
        let rejected = streams.lock().take_rejected(served);
        for _ in 0..rejected {
            reject(&session, format!("the request is not valid HTTP/2, or is too large{URL_HINT}"));
        }
        polled
    })
    .await;
}

/// Runs `http` to its end, asking for that once it is idle or the gate is stopping. None if it had
/// to be abandoned.
async fn drive<C: Future + Unpin>(
    session: &Session,
    http: &mut C,
    shut_down: fn(Pin<&mut C>),
) -> Option<C::Output> {
    let proxy = &session.connection.proxy;
    let stopping = async {
        proxy.stopping.child_token().cancelled().await;
        if session.state.lock().requests == 0 {
            Box::pin(proxy.grace_period_over()).await;
        }
    };
    tokio::select! {
        biased;
        ended = &mut *http => return Some(ended),
        () = session.idle_for(session.connection.limits.idle_timeout) => {}
        () = stopping => {}
    }
    shut_down(Pin::new(http));
    tokio::select! {
        biased;
        ended = http => Some(ended),
        () = session.idle_for(CLOSE_TIMEOUT) => None,
    }
}

fn reject(session: &Session, why: String) {
    session.connection.reject(session.credentials.clone(), why);
}

async fn linger(mut stream: impl Transport) -> std::io::Result<u64> {
    stream.shutdown().await?;
    copy(&mut stream, &mut sink()).await
}

struct Handler(Arc<Session>);

impl Service<Request<Incoming>> for Handler {
    type Response = Response<Body>;
    type Error = Infallible;
    // Boxed, because hyper keeps room for one for as long as the connection lives.
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        Box::pin(request::handle(self.0.begin_request(), request))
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
