//! Running hyper's servers over a session, and ending them well.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::timeout;

use super::body::Body;
use super::resets::WatchResets;
use super::session::{Handover, Session};
use super::stream::Transport;
use super::{Proxy, request, splice};

/// What a session that is closing gets to flush its last response.
const CLOSING: Duration = Duration::from_secs(5);
/// How long input is read and thrown away, so that a reset does not destroy the answer to it.
const LINGER: Duration = Duration::from_secs(5);
const MAX_STREAMS: u32 = 256;

impl Session {
    /// Serves HTTP/1 for one site, WebSockets included.
    pub async fn serve(self: Arc<Self>, stream: impl Transport) {
        if let Some((Handover::Upgrade(upgrade), stream, ahead)) = self.serve_http1(stream).await {
            Box::pin(splice::upgraded(stream, &ahead, upgrade)).await;
        }
    }

    /// If the connection leaves HTTP, gives what for, the stream, and the bytes read ahead.
    pub async fn serve_http1<T: Transport>(
        self: &Arc<Self>,
        stream: T,
    ) -> Option<(Handover, T, Bytes)> {
        let mut http = http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .header_read_timeout(None)
            .max_header_size(self.connection.limits.header_size)
            .serve_connection(TokioIo::new(stream), Handler(self.clone()));
        let ended = self.drive(&mut http, http1::Connection::graceful_shutdown).await?;
        let http1::Parts { io, read_buf, .. } = http.into_parts();
        let stream = io.into_inner();

        let (handover, mut unread_input, http10) = {
            let mut state = self.state.lock();
            (state.handover.take(), state.unread_input, state.http10)
        };
        match (ended, handover) {
            (Ok(()), Some(handover)) => return Some((*handover, stream, read_buf)),
            (Err(error), _) if error.is_parse() => {
                self.reject(format!("the request is not valid HTTP/1: {error}"));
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
            let _ = timeout(LINGER, Box::pin(linger(stream))).await;
        }
        None
    }

    pub async fn serve_http2(self: Arc<Self>, stream: impl Transport) {
        let header_size = self.connection.limits.header_size.try_into().unwrap_or(u32::MAX);
        let stream = WatchResets::new(stream, {
            let session = self.clone();
            move || session.reject("the request is not valid HTTP/2, or is too large".into())
        });
        let mut http = http2::Builder::new(Streams(self.connection.proxy.clone()))
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(header_size)
            // Uploads that wait in a queue must leave room for the one whose turn it is.
            .initial_stream_window_size(64 * 1024)
            .initial_connection_window_size(64 * 1024 * MAX_STREAMS)
            .serve_connection(TokioIo::new(stream), Handler(self.clone()));
        self.drive(&mut http, http2::Connection::graceful_shutdown).await;
    }

    fn reject(&self, why: String) {
        self.connection.reject(self.credentials.clone(), why);
    }

    /// Runs `http` to its end, which it is asked for once it is idle or the gate is stopping.
    /// None if it had to be abandoned.
    async fn drive<C: Future + Unpin>(
        &self,
        http: &mut C,
        wind_down: fn(Pin<&mut C>),
    ) -> Option<C::Output> {
        let proxy = &self.connection.proxy;
        let stopping = async {
            proxy.stopping.child_token().cancelled().await;
            if self.state.lock().fresh {
                Box::pin(proxy.last_call()).await;
            }
        };
        tokio::select! {
            biased;
            ended = &mut *http => return Some(ended),
            () = self.idle_for(self.connection.limits.idle_timeout) => {}
            () = stopping => {}
        }
        wind_down(Pin::new(http));
        tokio::select! {
            biased;
            ended = http => Some(ended),
            () = self.idle_for(CLOSING) => None,
        }
    }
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
struct Streams(Arc<Proxy>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        self.0.spawn(stream);
    }
}
