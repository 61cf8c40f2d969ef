//! Sending a request that has been allowed, and retrying it.

use std::pin::pin;

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::net::TcpStream;
use tracing::{Instrument, debug};

use super::body::{Blocked, CountedBody};
use super::context::{RequestContext, SiteConnection};
use super::exchange::Exchange;
use super::lookup::Allowed;
use super::refusal::Refused;
use super::stream_scan::StreamScan;
use crate::audit::{CUT_BY_BLOCK, NOT_SENT};
use crate::pacing::{Feedback, Slot};
use crate::policy::loopback;
use crate::policy::verdict::{Reason, Refusal};
use crate::target::Target;
use crate::upstream::{ErrorKind, ResponseBody, RetryCause, SendError};

/// A request that is allowed, recorded and paced. Only the gate makes a permit, and a
/// permit sends only the request that it holds.
pub struct Permit {
    exchange: Box<Exchange>,
    connection: SiteConnection,
}

/// What the site gives for a permit.
#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub enum Forwarded {
    Response(Response<CountedBody>),
    WebSocket {
        head: Response<()>,
        site: OnUpgrade,
        exchange: Box<Exchange>,
    },
    /// The request was a CONNECT.
    Tunnel {
        site: TcpStream,
        exchange: Box<Exchange>,
    },
}

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
enum Reached {
    Response(Response<ResponseBody>, Option<StreamScan>),
    /// The site redirects to this URL on loopback, which many clients would fetch without the gate.
    RedirectToLoopback(Target),
    Tunnel(TcpStream),
}

impl Permit {
    pub(super) fn new(
        context: Box<RequestContext>,
        connection: SiteConnection,
        slot: Option<Slot>,
    ) -> Self {
        Self { exchange: Box::new(Exchange::new(context, slot.map(Slot::commit))), connection }
    }

    /// Sends the request, retries it if a connection fails, and passes the response through the
    /// stages. An override that blocks the site cuts the request off at any point.
    pub async fn send(mut self) -> Result<Forwarded, Box<Refused>> {
        let span = self.exchange.context().span().clone();
        pin!(forward(self.exchange, self.connection)).instrument(span).await
    }
}

async fn forward(
    mut exchange: Box<Exchange>,
    connection: SiteConnection,
) -> Result<Forwarded, Box<Refused>> {
    let mut blocked: Blocked = Box::pin(exchange.blocked());
    let mut has_left = false;
    let reached = tokio::select! {
        biased;
        block = &mut blocked => Err(Refusal::from(&block)),
        reached = async {
            has_left = true;
            reach_site(&mut exchange, connection).await
        } => reached,
    };
    match reached {
        Ok(Reached::Response(mut response, _))
            if response.status() == StatusCode::SWITCHING_PROTOCOLS =>
        {
            let site = hyper::upgrade::on(&mut response);
            Ok(Forwarded::WebSocket { head: response.map(drop), site, exchange })
        }
        Ok(Reached::Response(response, scan)) => Ok(Forwarded::Response(
            response.map(|body| CountedBody::new(body, exchange, blocked, scan)),
        )),
        Ok(Reached::RedirectToLoopback(target)) => {
            exchange.complete();
            let refused = exchange.context().refuse_redirect(target);
            exchange.context().gate().audit.flushed().await;
            Err(refused)
        }
        Ok(Reached::Tunnel(site)) => Ok(Forwarded::Tunnel { site, exchange }),
        Err(refusal) => {
            match refusal.reason {
                Reason::SiteBlocked if has_left => exchange.fail(CUT_BY_BLOCK),
                Reason::SiteBlocked => exchange.fail(format!("{NOT_SENT} {CUT_BY_BLOCK}")),
                _ => {}
            }
            Err(exchange.refuse(refusal))
        }
    }
}

async fn reach_site(
    exchange: &mut Exchange,
    mut connection: SiteConnection,
) -> Result<Reached, Refusal> {
    let mut attempt = 1;
    let mut response = loop {
        let has_lost_slot = !exchange.may_leave().await;
        let sent = match connection {
            SiteConnection::Http(_) | SiteConnection::Tunnel(_) if has_lost_slot => {
                Err(SendError::Retry(RetryCause::SlotLost))
            }
            SiteConnection::Http(connection) => exchange.context().send(connection).await,
            SiteConnection::Tunnel(site) => {
                exchange.on_stream();
                return Ok(Reached::Tunnel(site));
            }
            SiteConnection::Failed(error) => Err(SendError::Site(error)),
        };
        attempt += 1;
        connection = match sent {
            Ok(response) => break response,
            Err(SendError::Retry(cause @ RetryCause::SlotLost)) => {
                let retried = Box::pin(retry(exchange, attempt, cause.clone())).await;
                retried.inspect_err(|_| exchange.fail(cause.to_string()))?
            }
            Err(SendError::Retry(cause)) => Box::pin(retry(exchange, attempt, cause)).await?,
            Err(SendError::Site(error)) => {
                if matches!(error.kind, ErrorKind::ConnectTimeout | ErrorKind::ReadTimeout) {
                    Box::pin(exchange.give_feedback(Feedback::Timeout)).await;
                }
                return Err(exchange.site_failed(error));
            }
            Err(SendError::Client) => {
                return Err(Refusal::bad_request("the client's upload stalled or broke off"));
            }
        };
    };
    let from = &exchange.context().request().target;
    let redirect = loopback::redirect(from, response.status(), response.headers());
    let scan = exchange.run_stages(&mut response).await?;
    Ok(redirect.map_or(Reached::Response(response, scan), Reached::RedirectToLoopback))
}

/// The site may have seen the attempt that failed, so the next one is evaluated, paced and recorded
/// like any request.
async fn retry(
    exchange: &mut Exchange,
    attempt: u32,
    cause: RetryCause,
) -> Result<SiteConnection, Refusal> {
    debug!("retrying, as attempt {attempt}: {cause}");
    exchange.set_in_flight(None);
    let context = exchange.context();
    context.avoid(&cause);
    let Allowed::Forward(outcome, (connection, slot)) =
        context.gate().clone().hold(context).await?
    else {
        let why = "a reload has ended the site's exemption; ask again";
        return Err(Refusal::new(Reason::Overloaded, why));
    };
    if let Err(unrecorded) = context.record_retry(attempt, &cause, &outcome).await {
        slot.into_iter().for_each(Slot::forfeit);
        return Err(unrecorded);
    }
    exchange.set_in_flight(slot.map(Slot::commit));
    Ok(connection)
}
