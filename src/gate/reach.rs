//! The attempts at a request that has been allowed, until one has a response for the client.
//!
//! A request is repeated if its connection fails in a way that another should not, and if the site
//! answers "too fast". The site may have seen each attempt, so the next one is evaluated, paced and
//! recorded like any request.

use std::time::Duration;

use http::Response;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tracing::debug;

use super::cached_body::CachedBody;
use super::context::SiteConnection;
use super::exchange::Exchange;
use super::lookup::Allowed;
use super::permit::Source;
use super::stream_scan::StreamScan;
use crate::pacing::{Attempt, Feedback, Slot};
use crate::page_cache::{Answered, StoredBody};
use crate::policy::verdict::{Reason, Refusal};
use crate::target::Target;
use crate::upstream::{ErrorKind, ResponseBody, RetryCause, SendError};

/// The longest that a request is held for a retry after "too fast".
const MAX_RETRY_WAIT: Duration = Duration::from_secs(60);
/// Before a retry, the body of the "too fast" answer is read within these limits, so that its
/// connection becomes free.
const MAX_READ_AHEAD: usize = 64 * 1024;
const READ_AHEAD_TIMEOUT: Duration = Duration::from_millis(250);

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub(super) enum Reached {
    Response(Response<ResponseBody>, Option<StreamScan>),
    Stored(Box<Response<CachedBody>>, Option<StreamScan>),
    /// The site redirects to this URL on loopback, which many clients would fetch without the gate.
    RedirectToLoopback(Target),
    Tunnel(TcpStream),
}

/// One request's attempts so far.
struct Attempts<'a> {
    exchange: &'a mut Exchange,
    /// The number of the attempt under way, from 1.
    number: u32,
    /// How many retries have followed an answer of "too fast".
    slowed: u32,
}

pub(super) async fn reach_site(
    exchange: &mut Exchange,
    mut connection: SiteConnection,
) -> Result<Reached, Refusal> {
    let mut attempts = Attempts { exchange, number: 1, slowed: 0 };
    let mut response = loop {
        let attempt = attempts.kind();
        let exchange = &mut *attempts.exchange;
        let has_lost_slot = !exchange.may_leave().await;
        let sent = match connection {
            SiteConnection::Http(_) | SiteConnection::Tunnel(_) if has_lost_slot => {
                Err(SendError::Retry(RetryCause::SlotLost))
            }
            SiteConnection::Http(connection) => exchange.send(connection).await,
            SiteConnection::Tunnel(site) => {
                exchange.on_stream();
                return Ok(Reached::Tunnel(site));
            }
            SiteConnection::Failed(error) => Err(SendError::Site(error)),
        };
        connection = match sent {
            Ok(mut response) => match exchange.on_head(&response, attempt).await {
                Feedback::SlowDown(status, wait) if attempts.may_wait_out(wait) => {
                    match Box::pin(attempts.retry_slower(status, response.body_mut())).await {
                        Some(connection) => connection,
                        None => break response,
                    }
                }
                _ => break response,
            },
            Err(SendError::Retry(cause)) => Box::pin(attempts.retry_elsewhere(cause)).await?,
            Err(SendError::Site(error)) => {
                use ErrorKind::{ConnectTimeout, ReadTimeout, Terminated};
                if matches!(error.kind, ConnectTimeout | ReadTimeout | Terminated) {
                    Box::pin(exchange.on_no_answer()).await;
                }
                return Err(exchange.site_failed(error));
            }
            Err(SendError::Client) => {
                return Err(Refusal::bad_request("the client's upload stalled or broke off"));
            }
        };
    };
    match exchange.context().offer_to_page_cache(&mut response) {
        Answered::Unchanged(page) => return Box::pin(pass_stored(exchange, *page)).await,
        Answered::Relay(fill) => exchange.store_in(fill),
    }
    if exchange.is_event_stream() {
        response.body_mut().allow_silence();
    }
    let redirect = exchange.redirect_to_loopback(&response);
    let scan = exchange.run_stages(&mut response).await?;
    Ok(redirect.map_or(Reached::Response(response, scan), Reached::RedirectToLoopback))
}

/// Passes a stored page through the same stages as a site's response.
pub(super) async fn pass_stored(
    exchange: &mut Exchange,
    page: Response<StoredBody>,
) -> Result<Reached, Refusal> {
    let mut response = Box::new(page.map(CachedBody::new));
    exchange.on_stored_head(&response);
    let redirect = exchange.redirect_to_loopback(&response);
    let scan = exchange.run_stages(&mut response).await?;
    Ok(redirect.map_or(Reached::Stored(response, scan), Reached::RedirectToLoopback))
}

impl Attempts<'_> {
    fn kind(&self) -> Attempt {
        match self.slowed {
            0 if !self.exchange.is_repeatable() => Attempt::Only,
            0 => Attempt::First,
            _ if self.has_retry_left() => Attempt::Retry,
            _ => Attempt::LastRetry,
        }
    }

    fn has_retry_left(&self) -> bool {
        self.slowed < self.exchange.settings().pacing.retries
    }

    /// Whether to hold the request after an answer of "too fast" that names this `wait`.
    fn may_wait_out(&self, wait: Option<Duration>) -> bool {
        self.has_retry_left() && self.exchange.is_repeatable() && wait <= Some(MAX_RETRY_WAIT)
    }

    /// Holds the request through the back-off. `None` means that there will be no retry, for
    /// whatever reason, and the client gets the site's answer after all.
    async fn retry_slower(
        &mut self,
        status: u16,
        body: &mut ResponseBody,
    ) -> Option<SiteConnection> {
        let context = self.exchange.context();
        context.reservation().limit_wait(Some(MAX_RETRY_WAIT));
        context.held().record(&context.gate().audit, Some(status));
        let _ = timeout(READ_AHEAD_TIMEOUT, body.peek(MAX_READ_AHEAD)).await;
        self.exchange.end_attempt(body.peeked().len() as u64);
        self.slowed += 1;
        let retried = self.retry(&format!("the site answered {status}"), Some(status)).await;
        if let Err(refusal) = &retried {
            debug!("there is no retry: {}", refusal.why);
            self.exchange.context().reservation().give_up();
        }
        retried.ok()
    }

    /// Repeats the request on a new connection.
    async fn retry_elsewhere(&mut self, cause: RetryCause) -> Result<SiteConnection, Refusal> {
        let mut status = None;
        if let RetryCause::WrongLength(_, head) = &cause
            && let Feedback::SlowDown(too_fast, _) = self.exchange.on_head(head, self.kind()).await
        {
            status = Some(too_fast);
        }
        self.exchange.end_attempt(0);
        let context = self.exchange.context();
        context.reservation().limit_wait(None);
        context.avoid(&cause);
        let cause = cause.to_string();
        self.exchange.await_retry(cause.clone());
        self.retry(&cause, status).await
    }

    async fn retry(&mut self, cause: &str, status: Option<u16>) -> Result<SiteConnection, Refusal> {
        self.number += 1;
        debug!("retrying, as attempt {}: {cause}", self.number);
        self.exchange.start_retry_wait();
        let context = self.exchange.context();
        let decided = context.gate().clone().hold(context).await;
        self.exchange.end_retry_wait();
        let Allowed::Forward(outcome, Source::Site(connection, slot)) = decided? else {
            let why = "the settings changed while the request waited for a retry; send it again";
            return Err(Refusal::new(Reason::Overloaded, why));
        };
        let context = self.exchange.context();
        if let Err(unrecorded) = context.record_retry(self.number, cause, status, &outcome).await {
            slot.into_iter().for_each(Slot::forfeit);
            return Err(unrecorded);
        }
        self.exchange.begin_retry(slot.map(Slot::commit));
        Ok(connection)
    }
}
