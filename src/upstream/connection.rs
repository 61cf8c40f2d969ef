//! A connection that is lent to one request: one attempt on it, up to the head of the response, and
//! whether a failed attempt is made again.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{AUTHORIZATION, RETRY_AFTER};
use http::{HeaderMap, Method, Response, StatusCode, Version};
use hyper::body::Body;
use tokio::time::timeout;

use super::body::ResponseBody;
use super::error::{ErrorKind, UpstreamError, http2_error};
use super::parent::refused_by_parent;
use super::pool::{Connection, Peer, Pool, READY_TIMEOUT};
use super::prepare::{Identification, SiteRequest, prepare, via};
use super::repair::{Repairs, misleads_hyper};
use super::sender::Sender;
use super::upload::{UploadProgress, timeout_unless_uploading};
use crate::config;
use crate::policy::rate_limit_headers::spent_limit;
use crate::target::Origin;
use crate::text::is_one_of;

/// The read time-out for `passthrough` hosts and streams. A model or a database may think for minutes
/// before it answers, and an event stream may be quiet for hours.
pub(super) const LONG_READ_TIMEOUT: Duration = Duration::from_hours(24);
const MAX_CHECKED_LENGTH: usize = 64 * 1024;
const CHECK_LENGTH_TIMEOUT: Duration = Duration::from_millis(250);

/// A connection that is lent to one request, and goes back to the pool when it is dropped.
///
/// HTTP/2 connections too carry one request at a time: no request queues behind a stream limit
/// after taking its pacing slot, and no slow reader fills a window that another client needs.
pub struct PooledConnection {
    /// Only the drop takes the connection out.
    connection: Option<Box<Connection>>,
    pool: Arc<Pool>,
    /// No response is under way, so the connection can carry another request.
    reusable: bool,
    options: ConnectOptions,
    upload: Option<UploadProgress>,
    read_timeout: Duration,
    adds_via: bool,
}

/// What a request needs of its connection.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    /// The request is an upgrade, which exists only in HTTP/1.1, or the site's HTTP/2 has failed.
    pub http1_only: bool,
    pub fallback: Fallback,
    /// hyper has rejected a head from the origin, so this one is repaired before hyper reads it.
    pub repairs_head: bool,
    /// The pool is passed over, because a connection has just failed this request.
    pub fresh: bool,
    /// The request has been repeated because the site did not process it.
    pub was_unprocessed: bool,
    /// The request is for a `passthrough` host. It gets no Via, and a longer time-out.
    pub is_passthrough: bool,
    /// The request's `[[site]]` takes any certificate.
    pub is_insecure: bool,
    /// The gate's own fetches have no caller.
    pub caller: Option<CallerId>,
}

/// Where a request stands in the gate's choice between HTTP/2 and HTTP/1.1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fallback {
    #[default]
    Unused,
    /// The request is in HTTP/1.1, because HTTP/2 has failed an earlier request.
    Held,
    /// The request is in HTTP/1.1, because HTTP/2 has failed it.
    ToHttp1,
    /// The site turned the request away in HTTP/1.1, so HTTP/2 is offered again.
    BackToHttp2,
    /// The request stays in HTTP/1.1, whatever the site answers.
    Final,
}

/// One `[[client]]` on one connection to the gate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallerId {
    pub connection: u64,
    pub client: Option<Arc<str>>,
}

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
    /// The site refused the stream, or went away before it (RFC 9113, section 8.7).
    #[error("{0}")]
    Unprocessed(UpstreamError),
    /// IIS requires HTTP/1.1 for paths with Windows authentication or client certificates.
    #[error("the site requires HTTP/1.1")]
    Http1Required,
    #[error("HTTP/2 failed, so HTTP/1.1 is used ({0})")]
    Http2Failed(UpstreamError),
    /// The body does not fit the Content-Length in this head, which may still ask for a wait.
    #[error("HTTP/2 failed, so HTTP/1.1 is used ({0})")]
    WrongLength(UpstreamError, Box<Response<()>>),
    #[error("the site answered {} in HTTP/1.1, so HTTP/2 is used again", .0.as_u16())]
    Http1Refused(StatusCode),
    #[error("{0}, so the gate asks again and repairs the answer")]
    Untidy(UpstreamError),
    /// The readers of the audit log know by its first words that the attempt before it never left.
    #[error("not sent: another gate on the state directory has taken over the site's pace")]
    SlotLost,
}

impl PooledConnection {
    pub(super) fn new(
        connection: Box<Connection>,
        pool: &Arc<Pool>,
        options: ConnectOptions,
        settings: &config::Upstream,
    ) -> Self {
        Self {
            connection: Some(connection),
            pool: pool.clone(),
            reusable: true,
            upload: None,
            read_timeout: match options.is_passthrough {
                true => LONG_READ_TIMEOUT.max(settings.read_timeout),
                false => settings.read_timeout,
            },
            adds_via: settings.via && !options.is_passthrough,
            options,
        }
    }

    /// Whether an HTTP parent proxy reads the request, and so could answer it itself.
    pub fn ends_at_parent(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| matches!(it.peer, Peer::Parent { .. }))
    }

    /// Whether the connection has TLS that rustls lacks. No request is signed on such a connection.
    pub fn has_legacy_tls(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.has_legacy_tls())
    }

    /// Whether the site will know the caller by this connection, as it does under NTLM, so that the
    /// response may be personal although the request has no credentials.
    pub fn is_authenticated(&self, headers: &HeaderMap) -> bool {
        authenticates_connection(headers)
            || self.connection.as_ref().is_some_and(|it| it.owner.is_some())
    }

    /// Sends `request`. After [`SendError::Retry`], `request` has its body back and can be sent again.
    pub async fn send(
        mut self,
        request: &mut SiteRequest,
        identification: Identification<'_>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let limit = self.read_timeout;
        let upload = request.body.progress();
        let is_repeatable = request.head.method.is_idempotent() && upload.is_none();
        // A request that the site has answered is repeated only if it changes nothing there.
        let is_read = request.head.method.is_safe() && upload.is_none();
        if self.options.repairs_head {
            let is_own = self.options.caller.is_none();
            self.sender().allow(if is_own { Repairs::OwnFetch } else { Repairs::HeadAndFraming });
        }
        if authenticates_connection(&request.head.headers) {
            self.get_mut().owner = self.options.caller.take();
        }
        self.reusable = false;

        let via = self.adds_via.then(|| via(request.head.version));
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
            Some(Err(failed)) if self.may_repair(failed.error()) => {
                // On a pooled connection, the bad head may be stray bytes and no answer at all.
                let may_repeat = is_read || (is_repeatable && self.get().was_pooled);
                let error = UpstreamError::awaiting_response(failed.error());
                return Err(self.on_untidy(error, may_repeat));
            }
            Some(Err(mut failed)) => {
                let unsent = failed.take_message().map(|unsent| request.body = unsent.into_body());
                let is_safe = is_repeatable
                    || unsent.is_some()
                    || (upload.is_none() && is_unprocessed(failed.error()));
                let error = if unsent.is_some() {
                    UpstreamError::never_written(failed.error())
                } else if is_unprocessed(failed.error()) {
                    UpstreamError::unprocessed(failed.error())
                } else {
                    UpstreamError::awaiting_response(failed.error())
                };
                let cause = self.diagnose(failed.error(), error.clone()).filter(|_| is_safe);
                return Err(cause.map_or(SendError::Site(error), SendError::Retry));
            }
            None if upload.is_some_and(|it| it.awaits_client()) => return Err(SendError::Client),
            None => {
                if matches!(
                    self.options.fallback,
                    Fallback::Held | Fallback::ToHttp1 | Fallback::Final
                ) {
                    self.allow_http2();
                }
                return Err(SendError::Site(UpstreamError::read_timeout(limit)));
            }
        };

        let status = response.status();
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED && self.ends_at_parent() {
            return Err(SendError::Site(refused_by_parent(status)));
        }
        if response.body().size_hint().exact().is_none() && misleads_hyper(response.headers()) {
            let cause = "the site's response has a malformed Transfer-Encoding";
            return Err(self.on_untidy(UpstreamError::new(ErrorKind::Malformed, cause), is_read));
        }
        if self.returns_to_http2(status, response.headers()) && is_read {
            return Err(SendError::Retry(RetryCause::Http1Refused(status)));
        }
        self.upload = upload;
        let mut response = response.map(|body| ResponseBody::new(body, limit, self));
        let has_no_body = request.head.method == Method::HEAD
            || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if (has_no_body || response.body().site_has_sent_all())
            && status != StatusCode::SWITCHING_PROTOCOLS
        {
            response.body_mut().finish();
        }
        if is_repeatable && response.version() == Version::HTTP_2 {
            Box::pin(check_length(&mut response)).await?;
        }
        Ok(response)
    }

    pub(super) fn sender(&mut self) -> &mut Sender {
        &mut self.get_mut().sender
    }

    /// Gives the connection back to the pool, after the site has sent all of its response.
    pub(super) fn release(mut self) {
        self.reusable = true;
    }

    /// Has the origin spoken to in HTTP/1.1 for a while.
    pub(super) fn avoid_http2(&self) {
        self.pool.held_to_http1.insert(&self.get().origin);
        if self.options.fallback == Fallback::BackToHttp2 {
            self.pool.failed_in_both.insert(&self.get().origin);
        }
    }

    pub(super) fn has_repaired(&self) -> bool {
        self.get().sender.has_repaired()
    }

    fn allow_http2(&self) {
        self.pool.held_to_http1.remove(&self.get().origin);
    }

    /// Ends the origin's hold to HTTP/1.1 if this answer may be a refusal of that version, and says
    /// whether HTTP/2 should be asked at once.
    fn returns_to_http2(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        // 464 is how the load balancers of AWS refuse a version.
        let is_refusal = matches!(status.as_u16(), 400 | 403 | 421 | 426 | 464 | 505);
        if !is_refusal || self.get().sender.is_http2() {
            return false;
        }
        self.allow_http2();
        let may_do_better = match self.options.fallback {
            Fallback::Held => true,
            // HTTP/2 has just failed this request. Where a second try has lately been in vain, only
            // the gate's own fetches make one, since a 403 for robots.txt would allow everything.
            Fallback::ToHttp1 => {
                self.options.caller.is_none()
                    || !self.pool.failed_in_both.contains(&self.get().origin)
            }
            Fallback::Unused | Fallback::BackToHttp2 | Fallback::Final => false,
        };
        may_do_better
            && !headers.contains_key(RETRY_AFTER)
            && spent_limit(status.as_u16(), headers, SystemTime::now).is_none()
    }

    fn may_repair(&self, error: &hyper::Error) -> bool {
        error.is_parse() && !error.is_parse_too_large() && !self.get().sender.is_http2()
    }

    /// Has the origin's heads repaired from now on. This also serves where the bad head was the
    /// surplus of the response before, since the origin's connections are no longer reused.
    fn on_untidy(&self, error: UpstreamError, may_repeat: bool) -> SendError {
        self.pool.untidy.insert(&self.get().origin);
        if self.options.repairs_head {
            return SendError::Site(error);
        }
        if may_repeat {
            return SendError::Retry(RetryCause::Untidy(error));
        }
        let cause = format!(
            "{error}; the site got the request, so the gate has not repeated it, but will repair \
             the site's later responses where it can"
        );
        SendError::Site(UpstreamError::new(ErrorKind::Protocol, cause))
    }

    fn get(&self) -> &Connection {
        self.connection.as_ref().expect("present until the drop")
    }

    fn get_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("present until the drop")
    }

    /// Says why another connection should do better after this failure, if it should, and notes
    /// what the failure shows about the origin's HTTP/2.
    fn diagnose(&mut self, source: &hyper::Error, error: UpstreamError) -> Option<RetryCause> {
        use h2::Reason;
        let cause = match http2_error(source).and_then(h2::Error::reason) {
            Some(Reason::HTTP_1_1_REQUIRED) => RetryCause::Http1Required,
            Some(Reason::NO_ERROR | Reason::REFUSED_STREAM)
                if is_unprocessed(source) && !self.options.was_unprocessed =>
            {
                RetryCause::Unprocessed(error)
            }
            Some(_) => RetryCause::Http2Failed(error),
            // A head that is too large may be the surplus of the response before.
            None if self.get_mut().was_pooled
                && matches!(error.kind, ErrorKind::Terminated | ErrorKind::Malformed) =>
            {
                RetryCause::Closed(error)
            }
            None if self.sender().is_http2() && error.kind == ErrorKind::Terminated => {
                RetryCause::Http2Failed(error)
            }
            None => {
                self.allow_http2();
                return None;
            }
        };
        if cause.is_about_http2() {
            self.avoid_http2();
        }
        Some(cause)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if self.has_repaired() {
            self.pool.untidy.insert(&self.get().origin);
        }
        let Some(mut connection) = self.connection.take().filter(|_| self.reusable) else { return };
        let upload = self.upload.take();
        // An owner's next request must find its connection, so that connection is pooled at once
        // and `Pool::take` waits for it to get ready.
        let is_idle = connection.sender.was_ready()
            || connection.sender.is_ready()
            || connection.owner.is_some();
        if is_idle && upload.as_ref().is_none_or(UploadProgress::has_ended) {
            return self.pool.put(connection);
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let pool = self.pool.clone();
        // A site may answer first, and read the rest of an upload afterwards.
        let limit = if upload.is_some() { self.read_timeout } else { READY_TIMEOUT };
        runtime.spawn(async move {
            let ready = async {
                if let Some(upload) = &upload {
                    upload.ended().await;
                }
                connection.sender.ready().await.is_ok()
            };
            if timeout_unless_uploading(limit, upload.as_ref(), ready).await == Some(true) {
                pool.put(connection);
            }
        });
    }
}

impl ConnectOptions {
    /// These options, with what earlier requests have shown about `origin`.
    pub(super) fn for_origin(&self, origin: &Origin, pool: &Pool) -> Self {
        let mut options = self.clone();
        options.repairs_head |= pool.untidy.contains(origin);
        let is_free = !self.http1_only && self.fallback == Fallback::Unused;
        if is_free && pool.held_to_http1.contains(origin) {
            (options.http1_only, options.fallback) = (true, Fallback::Held);
        }
        options
    }
}

impl RetryCause {
    /// Rules out a second retry for this cause, except that HTTP/2 may fail again after a return to
    /// it. That bounds the attempts for such causes at seven.
    pub fn avoid_in(&self, options: &mut ConnectOptions) {
        tracing::debug!("retrying on a new connection: {self}");
        options.fresh = true;
        options.was_unprocessed |= matches!(self, Self::Unprocessed(_));
        options.repairs_head |= matches!(self, Self::Untidy(_));
        (options.http1_only, options.fallback) = match (self, options.fallback) {
            (Self::Http1Refused(_), _) => (false, Fallback::BackToHttp2),
            _ if !self.is_about_http2() => return,
            (Self::Http1Required, _) | (_, Fallback::BackToHttp2) => (true, Fallback::Final),
            _ => (true, Fallback::ToHttp1),
        };
    }

    fn is_about_http2(&self) -> bool {
        matches!(self, Self::Http1Required | Self::Http2Failed(_) | Self::WrongLength(..))
    }
}

/// Whether the site has said that it did not process the request. h2 gives a site's GOAWAY only to
/// the streams after the last one that it names.
fn is_unprocessed(error: &hyper::Error) -> bool {
    http2_error(error).is_some_and(|h2| {
        h2.is_remote() && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// Waits briefly for a small body, to retry in HTTP/1.1 if its length is wrong.
///
/// In HTTP/2 a wrong Content-Length is an error that takes the body with it, whereas HTTP/1.1 gives
/// the bytes. A small body mostly arrives with its head, in time to repeat the request.
async fn check_length(response: &mut Response<ResponseBody>) -> Result<(), SendError> {
    let body = response.body_mut();
    let length = body.size_hint().exact().and_then(|length| usize::try_from(length).ok());
    let Some(length @ 1..=MAX_CHECKED_LENGTH) = length else { return Ok(()) };
    match timeout(CHECK_LENGTH_TIMEOUT, body.peek(length)).await {
        Ok(Err(error)) if error.kind == ErrorKind::Protocol => {
            let mut head = Box::<Response<()>>::default();
            *head.status_mut() = response.status();
            *head.headers_mut() = std::mem::take(response.headers_mut());
            Err(SendError::Retry(RetryCause::WrongLength(error, head)))
        }
        _ => Ok(()),
    }
}

/// NTLM, Negotiate and Kerberos authenticate the connection, not the request (RFC 4559, section 6).
fn authenticates_connection(headers: &HeaderMap) -> bool {
    headers.get_all(AUTHORIZATION).iter().any(|value| {
        let scheme = value.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        is_one_of(&["NTLM", "Negotiate", "Kerberos"], scheme)
    })
}
