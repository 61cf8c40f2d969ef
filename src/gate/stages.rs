//! The stages that a site's response goes through before its head reaches the client.
//!
//! A stage can read or edit the head, hold it back while it looks at the body with
//! [`ResponseBody::peek`], or end the response with a [`Refusal`]. The bytes are then counted by
//! [`CountedBody`](super::CountedBody).

use std::pin::pin;
use std::time::SystemTime;

use http::{Response, StatusCode};

use super::exchange::Exchange;
use super::page_scan::HeldPage;
use super::refusal::Refusal;
use super::response_headers::rewrite_headers;
use super::scan_room::Owner;
use super::stream_scan::StreamScan;
use crate::pacing::Feedback;
use crate::policy::challenge::{self, Challenge};
use crate::policy::media_type::MediaType;
use crate::policy::site::Treatment;
use crate::policy::usage::{self, Page, Unscanned};
use crate::upstream::hop_by_hop;
use crate::upstream::{ErrorKind, ResponseBody, UpstreamError};

type SiteResponse = Response<ResponseBody>;

/// Gives the scan that the body must still go through, if its page was not held to its end.
pub(super) async fn run(
    response: &mut SiteResponse,
    exchange: &mut Exchange,
) -> Result<Option<StreamScan>, Refusal> {
    exchange.content_type = MediaType::of(response.headers());
    give_pacing_feedback(response, exchange).await;
    apply_header_opt_outs(response, exchange)?;
    check_protocol(response, exchange)?;
    let scan = apply_page_opt_outs(response, exchange).await?;
    rewrite_headers(response, exchange);
    Ok(scan)
}

async fn give_pacing_feedback(response: &mut SiteResponse, exchange: &mut Exchange) {
    let (status, headers) = (response.status(), response.headers());
    exchange.challenge = Challenge::is_in(headers);
    let is_refusal = challenge::is_refusal(status.as_u16(), exchange.challenge);
    exchange.give_feedback(Feedback::of(status, headers, SystemTime::now), is_refusal).await;

    let is_events =
        exchange.content_type.as_ref().is_some_and(|it| it.as_str() == "text/event-stream");
    if is_events || status == StatusCode::SWITCHING_PROTOCOLS {
        exchange.on_stream();
    }
}

fn apply_header_opt_outs(response: &SiteResponse, exchange: &mut Exchange) -> Result<(), Refusal> {
    let agents = &exchange.context.findings.agents;
    (exchange.signals, exchange.notices) =
        usage::in_response(response.status(), response.headers(), agents);
    exchange.refuse_if_reserved()
}

/// The pacer has had its feedback, so the time for which a page is held is not put down to its site.
async fn apply_page_opt_outs(
    response: &mut SiteResponse,
    exchange: &mut Exchange,
) -> Result<Option<StreamScan>, Refusal> {
    let context = &mut exchange.context;
    let client = context.arrival.client()?;
    if !usage::includes_mining(&client.purposes) || response.body().is_complete() {
        return Ok(None);
    }
    let media_type = exchange.content_type.as_ref();
    let page =
        Page::of(response.status(), media_type, response.headers(), &context.findings.agents);
    let Some(page) = page.filter(|_| !matches!(context.treatment(), Treatment::Exempt(_))) else {
        return Ok(None);
    };
    if !client.page_signals {
        exchange.scanning_off = !page.must_sniff();
        return Ok(None);
    }
    exchange.sniffed = media_type.is_none();
    exchange.unscanned = page.is_partial.then_some(Unscanned::Range);

    let caller = client.id(context.arrival.caller.address);
    let owner = Owner::new(&context.request.target.origin.host, &caller);
    let held = HeldPage::new(page, response.body_mut(), owner, client.max_wait);
    let scanned = Box::pin(async {
        match &mut context.heartbeat {
            Some(heartbeat) => heartbeat.during(pin!(held.scan())).await,
            None => held.scan().await,
        }
    });
    let scanned = scanned.await;
    exchange.held = response.body().peeked().len() as u64;
    let (scan, rest) = scanned?;
    exchange.add_scan(scan, response.body().has_peeked_error())?;
    Ok(rest)
}

fn check_protocol(response: &SiteResponse, exchange: &Exchange) -> Result<(), Refusal> {
    let headers = response.headers();
    let violation = if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && !(exchange.context.request.is_websocket() && hop_by_hop::names_websocket(headers))
    {
        "the site switched to a protocol that nobody asked for"
    } else if hop_by_hop::has_unknown_transfer_coding(headers) {
        "the site used a Transfer-Encoding that nobody offered"
    } else {
        return Ok(());
    };
    Err(Refusal::UpstreamFailed(UpstreamError::new(ErrorKind::Malformed, violation)))
}
