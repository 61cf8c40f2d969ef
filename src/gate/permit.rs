//! Sending a request that has been allowed.

use std::pin::pin;

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::net::TcpStream;
use tracing::Instrument;

use super::body::{Blocked, CountedBody};
use super::context::{RequestContext, SiteConnection};
use super::exchange::Exchange;
use super::reach::{Reached, reach_site};
use super::refusal::Refused;
use crate::audit::{CUT_BY_BLOCK, NOT_SENT};
use crate::pacing::Slot;
use crate::policy::verdict::{Reason, Refusal};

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

impl Permit {
    pub(super) fn new(
        context: Box<RequestContext>,
        connection: SiteConnection,
        slot: Option<Slot>,
    ) -> Self {
        Self { exchange: Box::new(Exchange::new(context, slot.map(Slot::commit))), connection }
    }

    /// Sends the request, retries it where that is safe and may help, and passes the response through the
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
