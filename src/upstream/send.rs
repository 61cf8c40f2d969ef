//! One attempt at a request, up to the head of its response.

use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, Response, StatusCode, Version};
use hyper::body::Body;
use tokio::time::timeout;

use super::body::ResponseBody;
use super::error::{ErrorKind, UpstreamError};
use super::parent::refused_by_parent;
use super::pool::PooledConnection;
use super::prepare::{Identification, prepare};
use super::request::SiteRequest;
use super::retry::{FailedAttempt, RetryCause, is_unprocessed};
use super::upload::timeout_unless_uploading;

const MAX_CHECKED_LENGTH: usize = 64 * 1024;
const CHECK_LENGTH_TIMEOUT: Duration = Duration::from_millis(250);

pub enum SendError {
    /// The request never left or is safe to repeat, and another connection should do better.
    Retry(RetryCause),
    Site(UpstreamError),
    /// The client stalled or broke off its upload.
    Client,
}

impl PooledConnection {
    /// Sends `request`. After [`SendError::Retry`] it is whole again.
    pub async fn send(
        mut self,
        request: &mut SiteRequest,
        identification: Identification<'_>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let (via, limit) = (self.via, self.read_timeout);
        let upload = request.body.progress();
        let is_repeatable = request.head.method.is_idempotent() && upload.is_none();
        if authenticates_connection(&request.head.headers) {
            self.get_mut().owner = self.options.caller.take();
        }
        self.reusable = false;

        let connection = self.get_mut();
        if upload.is_some() || request.is_websocket() {
            connection.sender.run_in_background();
        }
        let attempt =
            prepare(request, connection, identification, via).map(Box::new).map_err(|error| {
                let cause = format!("cannot address the request: {error}");
                SendError::Site(UpstreamError::new(ErrorKind::Protocol, cause))
            })?;
        let answer = connection.sender.send(attempt);
        let response = match timeout_unless_uploading(limit, upload.as_ref(), answer).await {
            Some(Ok(response)) => response,
            Some(Err(failed)) if failed.error().is_user() && upload.is_some() => {
                return Err(SendError::Client);
            }
            Some(Err(mut failed)) => {
                let unsent = failed.take_message().map(|unsent| request.body = unsent.into_body());
                let is_safe = is_repeatable
                    || unsent.is_some()
                    || (upload.is_none() && is_unprocessed(failed.error()));
                return Err(self.failed(failed.error(), is_safe));
            }
            None if upload.is_some_and(|it| it.awaits_client()) => return Err(SendError::Client),
            None => return Err(SendError::Site(UpstreamError::read_timeout(limit))),
        };

        let (method, status) = (&request.head.method, response.status());
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED && self.ends_at_parent() {
            return Err(SendError::Site(refused_by_parent(status)));
        }
        self.upload = upload;
        let mut response = response.map(|body| ResponseBody::new(body, method, status, self));
        if is_repeatable && response.version() == Version::HTTP_2 {
            Box::pin(check_length(response.body_mut())).await?;
        }
        Ok(response)
    }

    fn failed(&mut self, source: &hyper::Error, is_safe_to_repeat: bool) -> SendError {
        let error = UpstreamError::awaiting_response(source);
        let (http2, reused) = (self.get_mut().sender.is_http2(), self.reused);
        let cause =
            FailedAttempt { error: &error, http2, reused, options: &self.options }.cause(source);
        match &cause {
            Some(cause) if cause.is_about_http2() => self.set_http1_only(true),
            Some(_) => {}
            None => self.set_http1_only(false),
        }
        cause.filter(|_| is_safe_to_repeat).map_or(SendError::Site(error), SendError::Retry)
    }
}

/// In HTTP/2 a wrong Content-Length is an error that takes the body with it, whereas HTTP/1.1 gives
/// the bytes. A small body mostly arrives with its head, in time to repeat the request.
async fn check_length(body: &mut ResponseBody) -> Result<(), SendError> {
    let length = body.size_hint().exact().and_then(|length| usize::try_from(length).ok());
    let Some(length @ 1..=MAX_CHECKED_LENGTH) = length else { return Ok(()) };
    match timeout(CHECK_LENGTH_TIMEOUT, body.peek(length)).await {
        Ok(Err(error)) if error.kind == ErrorKind::Protocol => {
            Err(SendError::Retry(RetryCause::Http2Failed(error)))
        }
        _ => Ok(()),
    }
}

/// These schemes authenticate the connection, not the request (RFC 4559, section 6).
fn authenticates_connection(headers: &HeaderMap) -> bool {
    headers.get_all(AUTHORIZATION).iter().any(|value| {
        let scheme = value.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        ["NTLM", "Negotiate", "Kerberos"]
            .iter()
            .any(|it| scheme.eq_ignore_ascii_case(it.as_bytes()))
    })
}
