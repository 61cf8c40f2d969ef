//! One attempt at a request, up to the head of its response.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use hyper::body::Body;

use super::body::ResponseBody;
use super::connection::ConnectOptions;
use super::error::{ErrorKind, UpstreamError};
use super::parent::refused_by_parent;
use super::pool::PooledConnection;
use super::prepare::{Additions, prepare};
use super::request::SiteRequest;
use super::upload::timeout_unless_uploading;

pub enum SendError {
    /// The request never left or is safe to repeat, and another connection should do better.
    Retry(RetryCause),
    Site(UpstreamError),
    /// The client stalled or broke off its upload.
    Client,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RetryCause {
    #[error("the site closed a pooled connection as it was reused ({0})")]
    Closed(UpstreamError),
    /// IIS says so for paths with Windows authentication or client certificates.
    #[error("the site requires HTTP/1.1")]
    Http1Required,
}

impl PooledConnection {
    /// Sends `request`, with `user_agent` in place of its own if one is given. After
    /// [`SendError::Retry`] the request is whole again.
    pub async fn send(
        mut self,
        request: &mut SiteRequest,
        user_agent: Option<&HeaderValue>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let repeatable = request.head.method.is_idempotent() && request.body.is_end_stream();
        let (additions, limit) = (Additions { user_agent, via: self.via }, self.read_timeout);
        let upload = request.body.progress();
        if authenticates_connection(&request.head.headers) {
            self.get_mut().owner = self.caller.take();
        }
        self.reusable = false;

        let connection = self.get_mut();
        let attempt = prepare(request, connection, additions).map(Box::new).map_err(|error| {
            let cause = format!("cannot address the request: {error}");
            SendError::Site(UpstreamError::new(ErrorKind::Protocol, cause))
        })?;
        let answer = connection.sender.send(attempt);
        let mut failed = match timeout_unless_uploading(limit, upload.as_ref(), answer).await {
            Some(Ok(response)) => {
                let status = response.status();
                if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED && self.ends_at_parent() {
                    return Err(SendError::Site(refused_by_parent(status)));
                }
                self.upload = upload;
                let method = &request.head.method;
                return Ok(response.map(|body| ResponseBody::new(body, method, status, self)));
            }
            Some(Err(failed)) if failed.error().is_user() && upload.is_some() => {
                return Err(SendError::Client);
            }
            Some(Err(failed)) => failed,
            None if upload.is_some_and(|it| it.awaits_client()) => return Err(SendError::Client),
            None => return Err(SendError::Site(UpstreamError::read_timeout(limit))),
        };

        let error = UpstreamError::during("awaiting the response", failed.error());
        match failed.take_message() {
            Some(unsent) => request.body = unsent.into_body(),
            None if repeatable => {}
            None => return Err(SendError::Site(error)),
        }
        Err(match error.kind {
            _ if requires_http1(failed.error()) => SendError::Retry(RetryCause::Http1Required),
            ErrorKind::Terminated if self.reused => SendError::Retry(RetryCause::Closed(error)),
            _ => SendError::Site(error),
        })
    }
}

impl RetryCause {
    /// Rules out a second failure of this kind, which bounds the attempts at three.
    pub fn avoid_in(&self, options: &mut ConnectOptions) {
        options.fresh = true;
        options.http1_only |= matches!(self, Self::Http1Required);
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

fn requires_http1(error: &hyper::Error) -> bool {
    let reset = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    reset.and_then(h2::Error::reason) == Some(h2::Reason::HTTP_1_1_REQUIRED)
}
