//! Sending a request that has been allowed.

use std::pin::pin;

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::net::TcpStream;
use tracing::Instrument;

use super::body::{Blocked, CountedBody};
use super::cached_body::CachedBody;
use super::context::{RequestContext, SiteConnection};
use super::exchange::Exchange;
use super::reach::{Reached, pass_stored, reach_site};
use super::refusal::Refused;
use crate::audit::{CUT_BY_BLOCK, NOT_SENT};
use crate::pacing::Slot;
use crate::page_cache::StoredBody;
use crate::policy::verdict::{Reason, Refusal};

/// A request that is allowed and recorded, and paced unless it is a hit. Only the gate makes a
/// permit, and a permit sends only the request that it holds.
pub struct Permit {
    exchange: Box<Exchange>,
    source: Source<()>,
}

/// Where the response to an allowed request comes from. A slot is large, so a permit, which has
/// committed its slot, keeps no room for one.
pub(super) enum Source<S = Option<Slot>> {
    /// The request has a connection, and its slot from the pacer unless it is observed or its host
    /// is passed through.
    Site(SiteConnection, S),
    PageCache(Box<Response<StoredBody>>),
}

/// What a permit gives.
#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub enum Forwarded {
    Response(Response<CountedBody>),
    /// A stored page, after a hit or a 304.
    Stored(Box<Response<CountedBody<CachedBody>>>),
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
    pub(super) fn new(context: Box<RequestContext>, source: Source) -> Self {
        let (source, slot) = match source {
            Source::Site(connection, slot) => (Source::Site(connection, ()), slot),
            Source::PageCache(page) => (Source::PageCache(page), None),
        };
        Self { exchange: Box::new(Exchange::new(context, slot.map(Slot::commit))), source }
    }

    /// Sends the request, retries it where that is safe and may help, and passes the response
    /// through the stages. An override that blocks the site cuts the request off at any point.
    pub async fn send(mut self) -> Result<Forwarded, Box<Refused>> {
        let span = self.exchange.context().span().clone();
        pin!(forward(self.exchange, self.source)).instrument(span).await
    }
}

async fn forward(
    mut exchange: Box<Exchange>,
    source: Source<()>,
) -> Result<Forwarded, Box<Refused>> {
    let mut blocked: Blocked = Box::pin(exchange.blocked());
    let mut has_left = false;
    let reached = {
        // Pinning the large future first keeps `select!` from copying it.
        let reaching = pin!(async {
            has_left = true;
            match source {
                Source::Site(connection, ()) => reach_site(&mut exchange, connection).await,
                Source::PageCache(page) => Box::pin(pass_stored(&mut exchange, *page)).await,
            }
        });
        tokio::select! {
            biased;
            block = &mut blocked => Err(Refusal::from(&block)),
            reached = reaching => reached,
        }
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
        Ok(Reached::Stored(response, scan)) => Ok(Forwarded::Stored(Box::new(
            response.map(|body| CountedBody::new(body, exchange, blocked, scan)),
        ))),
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
