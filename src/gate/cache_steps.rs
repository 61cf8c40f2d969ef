//! The steps at which a request meets the page cache: the lookup, the wait for a turn to fetch, and
//! the answer to a request that the cache has no part in.

use http::{Method, Response};

use super::refusal::{not_cached, offline};
use super::request::PolicyRequest;
use crate::pacing::{PacingError, PacingRequest, Reservation, Turn};
use crate::page_cache::{self, PageCache, StoredBody, Transaction};
use crate::policy::caching;
use crate::policy::pacing::WaitCause;
use crate::policy::verdict::Refusal;
use crate::upstream::SiteRequest;

/// What looking for a request in the page cache has led to.
pub(super) enum PageLookup {
    Hit(Box<Response<StoredBody>>),
    /// The request has waited for another's fetch of the page, and must be evaluated again.
    Waited,
    /// The site must be asked.
    Miss,
}

/// Looks for a stored page, and waits if another request is fetching it. An observed request does
/// not wait.
pub(super) async fn look_up(
    page: &mut Transaction,
    reservation: &mut Reservation,
    policy: PolicyRequest<'_, '_>,
) -> Result<PageLookup, Refusal> {
    if let Some(response) = page.look_up().await {
        reservation.give_up();
        Ok(PageLookup::Hit(Box::new(response)))
    } else if page.must_not_leave() {
        Err(not_cached(policy.config.settings.is_offline()))
    } else if page.is_follower() && !policy.is_observed() {
        reservation.give_up();
        reservation.start_wait(WaitCause::PageCache);
        page.follow(policy.client.max_wait).await;
        Ok(PageLookup::Waited)
    } else {
        Ok(PageLookup::Miss)
    }
}

/// A request that cannot use the cache goes to its site, unless the gate is offline.
pub(super) fn bypass(is_offline: bool, is_plain_read: bool) -> Result<PageLookup, Refusal> {
    match (is_offline, is_plain_read) {
        (false, _) => Ok(PageLookup::Miss),
        (true, true) => Err(offline("this client or host does not use the page cache")),
        (true, false) => Err(offline("only the answer to a plain GET is ever stored")),
    }
}

/// Waits for a turn as any request does, unless another request begins to fetch the same page first.
pub(super) async fn turn_to_fetch(
    page: &mut Transaction,
    reservation: &mut Reservation,
    request: &PacingRequest<'_>,
) -> Result<Option<Turn>, PacingError> {
    let turn = page.unless_overtaken(reservation.wait_for_turn(request)).await;
    let Some(turn) = turn.transpose()?.flatten() else { return Ok(None) };
    if page.take_turn().await {
        return Ok(Some(turn));
    }
    reservation.keep_turn(turn);
    Ok(None)
}

/// Takes the answer to a request that has bypassed the cache. Even a client that does not use the
/// cache can change a page that others have stored.
pub(super) fn on_bypassed<B>(
    cache: &PageCache,
    SiteRequest { head, target, .. }: &SiteRequest,
    response: &mut Response<B>,
    client_uses_cache: bool,
) {
    caching::invalidated(&head.method, target, response.status(), response.headers())
        .iter()
        .for_each(|url| cache.invalidate(url));
    if client_uses_cache {
        let why = if head.method == Method::GET { "fwd=bypass" } else { "fwd=method" };
        page_cache::add_cache_status(response.headers_mut(), &[why]);
    }
}
