//! hyper's HTTP/1 and HTTP/2 clients behind one type.

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::error::UpstreamError;
use super::tasks::Tasks;
use super::upload::Upload;

/// Sites send long runs of cookies and preload links; hyper's default is 100.
const MAX_RESPONSE_HEADERS: usize = 1024;
/// What an HTTP/2 site may send ahead of a slow reader.
const HTTP2_WINDOW: u32 = 1024 * 1024;

pub(super) enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

impl Sender {
    pub async fn http1(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        tasks: &Tasks,
    ) -> Result<Self, UpstreamError> {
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
            .map_err(handshake_error)?;
        // Its errors reach the request or the body that they concern.
        tasks.execute(connection.with_upgrades());
        sender.ready().await.map_err(handshake_error)?;
        Ok(Self::Http1(sender))
    }

    pub async fn http2(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        tasks: &Tasks,
    ) -> Result<Self, UpstreamError> {
        let (sender, connection) = http2::Builder::new(tasks.clone())
            .initial_stream_window_size(HTTP2_WINDOW)
            .initial_connection_window_size(HTTP2_WINDOW)
            .max_header_list_size(256 * 1024)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(handshake_error)?;
        tasks.execute(connection);
        Ok(Self::Http2(sender))
    }

    pub fn is_http2(&self) -> bool {
        matches!(self, Self::Http2(_))
    }

    /// Whether a request could leave now.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => !sender.is_closed(),
        }
    }

    /// Waits until a request could leave. False if the connection closes instead.
    pub async fn becomes_ready(&mut self) -> bool {
        match self {
            Self::Http1(sender) => sender.ready().await.is_ok(),
            Self::Http2(sender) => !sender.is_closed(),
        }
    }

    /// Requests travel in boxes, or each future on the way would hold a copy.
    pub async fn send(
        &mut self,
        request: Box<Request<Upload>>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
        match self {
            Self::Http1(sender) => sender.try_send_request(*request).await,
            Self::Http2(sender) => sender.try_send_request(*request).await,
        }
    }
}

fn handshake_error(error: hyper::Error) -> UpstreamError {
    UpstreamError::during("starting HTTP", &error)
}
