//! One request's use of one connection.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING};
use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode, Uri, Version};
use hyper::body::{Body, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::DropGuard;

use super::parent::{Relay, is_a_proxys_own, refused_by_parent};
use super::pool::Pool;
use super::upload::Progress;
use super::{ErrorKind, Need, Upload, Upstream, UpstreamError};
use crate::target::Origin;

/// How long a connection may take to get ready for the next request after a response has ended.
const SETTLE: Duration = Duration::from_secs(1);

/// A connection, lent to one request. HTTP/2 connections too carry one request at a time: no
/// request queues behind a stream limit after taking its pacing slot, and no slow reader fills a
/// window that another client needs.
pub struct Link {
    /// Present until the drop.
    connection: Option<Box<Connection>>,
    pool: Arc<Pool>,
    read_timeout: Duration,
    pooled: bool,
    /// No response is under way, so the connection can serve another request.
    reusable: bool,
    upload: Option<Arc<Mutex<Progress>>>,
}

pub enum SendError {
    /// The request, never sent or safe to repeat, may try once more on another connection: the site
    /// closed a pooled one just as it was reused, or insists on HTTP/1.1.
    Again(Box<Request<Upload>>, Need),
    Site(UpstreamError),
    /// The client stalled or broke off its upload.
    Client,
}

pub(super) struct Connection {
    pub origin: Origin,
    pub sender: Sender,
    pub relay: Option<Relay>,
    pub _tasks: DropGuard,
}

pub(super) enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

impl Link {
    pub(super) fn new(connection: Box<Connection>, upstream: &Upstream, pooled: bool) -> Self {
        Self {
            connection: Some(connection),
            pool: upstream.pool.clone(),
            read_timeout: upstream.settings.read_timeout,
            pooled,
            reusable: true,
            upload: None,
        }
    }

    /// Sends a request that has an origin-form target and a Host header, and awaits the head of
    /// the response. Requests travel in boxes, or each future on the way would hold a copy.
    pub async fn send(
        &mut self,
        mut request: Box<Request<Upload>>,
    ) -> Result<Response<Incoming>, SendError> {
        let connection = self.connection.as_mut().expect("present until the drop");
        self.reusable = false;
        let repeatable = request.method().is_idempotent() && request.body().is_end_stream();
        let may_need_it = self.pooled || matches!(connection.sender, Sender::Http2(_));
        let spare = (may_need_it && repeatable).then(|| copy_head(&request));
        self.upload = request.body().progress();
        let progress = || self.upload.as_ref().map(|progress| *progress.lock());
        let relayed = connection.relay.is_some();
        connection.address(&mut request).map_err(SendError::Site)?;

        let mut answer = pin!(connection.sender.send(request));
        let mut deadline = Instant::now() + self.read_timeout;
        let answer = loop {
            match (timeout_at(deadline, &mut answer).await, progress()) {
                (Ok(answer), _) => break answer,
                (_, Some(upload)) if upload.moved + self.read_timeout > deadline => {
                    deadline = upload.moved + self.read_timeout;
                }
                (_, Some(upload)) if upload.awaits_client => return Err(SendError::Client),
                _ => return Err(SendError::Site(Self::silent_for(self.read_timeout))),
            }
        };
        match answer {
            Ok(response)
                if relayed && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED =>
            {
                Err(SendError::Site(refused_by_parent(response.status())))
            }
            Ok(response) => Ok(response),
            Err(failed) if failed.error().is_user() && progress().is_some() => {
                Err(SendError::Client)
            }
            Err(mut failed) => {
                let fault = UpstreamError::during("awaiting the response", failed.error());
                let http1 = requires_http1(failed.error());
                let stale = self.pooled && fault.kind == ErrorKind::Terminated;
                Err(match spare.or_else(|| failed.take_message().map(Box::new)) {
                    Some(request) if stale || http1 => {
                        SendError::Again(request, Need { http1, fresh: true })
                    }
                    _ => SendError::Site(fault),
                })
            }
        }
    }

    /// Fails if a parent proxy has turned the request away, in a form that could pass for the site's
    /// own 4xx.
    pub fn check_not_turned_away(
        &self,
        response: &Response<Incoming>,
    ) -> Result<(), UpstreamError> {
        let relayed = self.connection.as_ref().is_some_and(|it| it.relay.is_some());
        match relayed && response.status().is_client_error() && is_a_proxys_own(response.headers())
        {
            true => Err(refused_by_parent(response.status())),
            false => Ok(()),
        }
    }

    /// Says that the response was read to its end, and gives the connection back.
    pub fn finish(mut self) {
        self.reusable = true;
    }

    /// The fault of a site that has said nothing for `limit`.
    pub fn silent_for(limit: Duration) -> UpstreamError {
        let limit = humantime::format_duration(limit);
        let cause = format!("the site was silent for {limit} (upstream.read_timeout)");
        UpstreamError::new(ErrorKind::ReadTimeout, cause)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take().filter(|_| self.reusable) else { return };
        if connection.is_ready() {
            return self.pool.put(connection);
        }
        // The connection's task, on another thread, may be a step behind the body's reader.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (pool, upload, limit) = (self.pool.clone(), self.upload.take(), self.read_timeout);
        // A site may answer first, and read the rest of an upload afterwards.
        let uploading = move || upload.as_ref().is_some_and(|it| it.lock().moved.elapsed() < limit);
        runtime.spawn(async move {
            while let Sender::Http1(sender) = &mut connection.sender {
                match timeout(SETTLE, sender.ready()).await {
                    Ok(Ok(())) => return pool.put(connection),
                    Err(_) if uploading() => {}
                    _ => return,
                }
            }
        });
    }
}

impl Connection {
    pub fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    /// Puts the request into the form that this connection takes.
    fn address(&self, request: &mut Request<Upload>) -> Result<(), UpstreamError> {
        let http2 = matches!(self.sender, Sender::Http2(_));
        if http2 || self.relay.is_some() {
            *request.uri_mut() = self.absolute(request).map_err(|error| {
                UpstreamError::new(
                    ErrorKind::Protocol,
                    format!("cannot address the request: {error}"),
                )
            })?;
        }
        let has_body = !request.body().is_end_stream();
        *request.version_mut() = if http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        let headers = request.headers_mut();
        if http2 {
            headers.remove(HOST);
            return Ok(());
        }
        if has_body && !headers.contains_key(CONTENT_LENGTH) {
            // Unless told, hyper takes a GET to have no body.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if headers.contains_key(TE) && !headers.contains_key(CONNECTION) {
            headers.insert(CONNECTION, HeaderValue::from_static("TE"));
        }
        if let Some(Relay { authorization: Some(authorization) }) = &self.relay {
            headers.insert(PROXY_AUTHORIZATION, authorization.clone());
        }
        Ok(())
    }

    fn absolute(&self, request: &Request<Upload>) -> http::Result<Uri> {
        // A parent dials what the URL names, so it gets the spelling that passed the guard.
        let authority = match (request.headers().get(HOST), &self.relay) {
            (Some(host), None) => Authority::try_from(host.as_bytes())?,
            _ => self.origin.authority().to_string().try_into()?,
        };
        let mut parts = request.uri().clone().into_parts();
        parts.scheme = Some(self.origin.scheme.as_str().try_into()?);
        parts.authority = Some(authority);
        Ok(Uri::from_parts(parts)?)
    }
}

impl Sender {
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

/// IIS says so for paths with Windows sign-in or client certificates.
fn requires_http1(error: &hyper::Error) -> bool {
    let reset = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    reset.and_then(h2::Error::reason) == Some(h2::Reason::HTTP_1_1_REQUIRED)
}

fn copy_head(request: &Request<Upload>) -> Box<Request<Upload>> {
    let mut copy = Box::new(Request::new(Upload::none()));
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}
