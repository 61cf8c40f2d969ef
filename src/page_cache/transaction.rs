//! One request's use of the page cache, from its first lookup to the head of its response.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, TRANSFER_ENCODING};
use http::{HeaderMap, Response, StatusCode, Version};
use hyper::body::Body;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::fill::Fill;
use super::flights::Interest;
use super::store::{Claimed, Key, StoredBody};
use super::{PageCache, add_cache_status};
use crate::audit::PageCacheUse;
use crate::policy::caching::{CacheRequest, Reply, Reuse, StoredHead, Timing};
use crate::policy::challenge::Challenge;
use crate::target::Target;
use crate::upstream::hop_by_hop::end_to_end;

/// The longest that a request waits for other requests' fetches, before it makes its own.
const MAX_FOLLOW: Duration = Duration::from_secs(30);
/// Another gate may have been suspended, and does not say how its fetch ended. So a request waits
/// for it less long, and only so many times.
const MAX_FOLLOW_GATE: Duration = Duration::from_secs(10);
const MAX_GATES_FOLLOWED: u8 = 2;
const GATE_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Transaction {
    cache: Arc<PageCache>,
    request: CacheRequest,
    interest: Interest,
    /// A page that arrives after this time has arrived while the request waited for it.
    since: SystemTime,
    role: Role,
    /// When the request stops following, once it has begun to.
    deadline: Option<Instant>,
    gates_followed: u8,
    found: Found,
    /// The cache has the page, but for other values of the headers that it varies by.
    has_seen_variant: bool,
    may_store: bool,
    /// The count of the URL's invalidations at the last lookup.
    invalidations: u32,
    requested: SystemTime,
}

/// What the site's response has led to.
pub enum Answered {
    /// The site has confirmed the stored page, which the client gets in place of the 304.
    Unchanged(Box<Response<StoredBody>>),
    /// The client gets the site's response, whose body is stored if there is a fill.
    Relay(Option<Box<Fill>>),
}

/// How a request stands to the others for the same page.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Nobody is fetching the page, so the request leads if its turn comes first.
    Candidate,
    Follower,
    /// Another gate on the same cache is fetching the page.
    GateFollower,
    /// The request neither waits for the others nor makes them wait.
    Alone,
}

/// What the last lookup found.
enum Found {
    Nothing,
    Hit,
    /// A page that cannot be served without asking the site. Its body is open, so that no eviction
    /// can leave a 304 with nothing to serve.
    Unconfirmed(Box<Page>, Reuse),
    /// Such a page, which the request has let go of while it is queued.
    Released,
}

struct Page {
    head: StoredHead,
    body: StoredBody,
}

impl Transaction {
    /// `waited` is the time since the request arrived.
    pub fn begin(
        cache: &Arc<PageCache>,
        target: &Target,
        request: CacheRequest,
        waited: Duration,
    ) -> Box<Self> {
        let key = Key::new(&target.url(), request.scope());
        let now = SystemTime::now();
        Box::new(Self {
            interest: cache.flights.join(key),
            cache: cache.clone(),
            since: now.checked_sub(waited).unwrap_or(now),
            role: if request.can_wait_for_another() { Role::Candidate } else { Role::Alone },
            deadline: None,
            gates_followed: 0,
            found: Found::Nothing,
            has_seen_variant: false,
            may_store: !request.bypasses_cache(),
            invalidations: 0,
            requested: now,
            request,
        })
    }

    /// Keeps the site's response out of the cache.
    pub fn forbid_storing(&mut self) {
        self.may_store = false;
        self.role = Role::Alone;
    }

    /// Returns the response for a hit.
    pub async fn look_up(&mut self) -> Option<Response<StoredBody>> {
        let (fetch, was_answered) = self.interest.catch_up();
        self.since = self.since.min(fetch.unwrap_or(self.since));
        self.invalidations = self.cache.invalidations_of(self.key().url_hash()).load(SeqCst);
        if let Some(page) = self.find().await {
            debug!("the page cache has the page");
            return Some(self.respond(page, None));
        }
        self.role = match fetch {
            _ if self.role == Role::Alone || was_answered => Role::Alone,
            _ if self.cache.flights.is_uncacheable(self.key()) => Role::Alone,
            Some(_) => Role::Follower,
            None if self.role == Role::GateFollower => Role::GateFollower,
            None => Role::Candidate,
        };
        None
    }

    /// Whether the request gets a stored page or nothing.
    pub fn must_not_leave(&self) -> bool {
        self.request.must_not_leave()
    }

    /// Whether another request is fetching the page, so that this one should [follow](Self::follow).
    pub fn is_follower(&self) -> bool {
        matches!(self.role, Role::Follower | Role::GateFollower)
    }

    /// Waits for the other request's fetch. Half of `max_wait` is left for a fetch of its own.
    pub async fn follow(&mut self, max_wait: Duration) {
        debug!("waiting for another request's fetch of the page");
        self.release_page();
        let now = Instant::now();
        let deadline = *self.deadline.get_or_insert(now + MAX_FOLLOW.min(max_wait / 2));
        let may_follow_again = match self.role {
            Role::GateFollower => self.follow_gate(deadline.min(now + MAX_FOLLOW_GATE)).await,
            _ => self.interest.follow(deadline).await,
        };
        self.role = if may_follow_again { Role::Candidate } else { Role::Alone };
    }

    /// Awaits the request's `turn`, unless another request begins to fetch the page first.
    pub async fn unless_overtaken<T>(&mut self, turn: impl Future<Output = T>) -> Option<T> {
        let overtaken = async {
            self.release_page();
            match self.role {
                Role::Alone => pending().await,
                _ => self.interest.changed().await,
            }
        };
        tokio::select! {
            biased;
            turn = turn => Some(turn),
            () = overtaken => None,
        }
    }

    /// Called when the request's turn has come. Returns false if it must look the page up again.
    pub async fn take_turn(&mut self) -> bool {
        if matches!(self.found, Found::Released) && self.find().await.is_some() {
            return false;
        }
        let gets_page = self.request.asks_for_whole_page() || self.is_revalidation();
        if self.role == Role::Alone || !gets_page {
            return true;
        }
        if !self.interest.try_lead() {
            return false;
        }
        match self.cache.store.claim(self.key()) {
            Claimed::Unneeded => true,
            // Another gate may have stored the page since the lookup.
            Claimed::Here(claim) => {
                self.interest.hold(claim);
                self.find().await.is_none()
            }
            Claimed::Elsewhere => {
                self.interest.step_down();
                self.role = Role::GateFollower;
                false
            }
        }
    }

    /// How the request's decision names the cache's part.
    pub fn usage(&self) -> PageCacheUse {
        match self.found {
            Found::Hit => PageCacheUse::Hit,
            _ if self.request.must_not_leave() => PageCacheUse::Miss,
            _ if self.is_revalidation() => PageCacheUse::Revalidated,
            _ => PageCacheUse::Miss,
        }
    }

    /// Called as an attempt leaves. The stored page's validators take the place of the client's own,
    /// which are applied to the page afterwards.
    pub fn on_send(&mut self, headers: &mut HeaderMap) {
        self.requested = SystemTime::now();
        if let Found::Unconfirmed(page, _) = &self.found
            && self.is_revalidation()
        {
            headers.remove(IF_NONE_MATCH);
            headers.remove(IF_MODIFIED_SINCE);
            headers.extend(page.head.validators().map(|(name, value)| (name, value.clone())));
        }
    }

    /// Takes the site's response, and adds Cache-Status to the one that the client will get.
    pub fn on_response(mut self: Box<Self>, response: &mut Response<impl Body>) -> Answered {
        let timing = Timing { requested: self.requested, received: SystemTime::now() };
        let status = response.status();
        let reason = self.reason();
        let is_confirmed = status == StatusCode::NOT_MODIFIED && self.is_revalidation();
        let old = match std::mem::replace(&mut self.found, Found::Nothing) {
            Found::Unconfirmed(page, _) => Some(*page),
            _ => None,
        };
        let headers = end_to_end(response.headers());
        let old = match old {
            Some(page) if is_confirmed => {
                let page = self.refresh(page, &headers, timing);
                return Answered::Unchanged(self.respond(page, Some(reason)).into());
            }
            old => old.map(|page| page.body),
        };

        // An error or a challenge says nothing of the page, so the stored one stays.
        let is_of_page = !Challenge::is_in(&headers)
            && matches!(status.as_u16(), 200 | 201 | 203..=303 | 307 | 308 | 404 | 410 | 451);
        let length = response.body().size_hint().exact();
        let ends_with_connection = length.is_none()
            && response.version() < Version::HTTP_2
            && !response.headers().contains_key(TRANSFER_ENCODING);
        let head = StoredHead::new(&self.request, status, headers, timing)
            .filter(|_| self.may_store && (is_of_page || old.is_none()))
            .map(|head| if ends_with_connection { head.possibly_cut() } else { head });
        let writer = head.as_ref().and_then(|head| {
            self.cache.store.begin(self.key(), head.variant_id(), head.encode()?, length)
        });
        let request = &self.request;
        if is_of_page && self.may_store && request.asks_for_whole_page() {
            // A follower that must revalidate the page is still spared its body.
            let is_of_use = |it: StoredHead| it.answers_waiters(request) || it.can_be_revalidated();
            self.note_sharing(writer.is_some() && head.is_some_and(is_of_use));
        }
        if writer.is_none() {
            self.interest.on_answer();
        }
        let stored = if writer.is_some() { "; stored" } else { "" };
        let outdated = old.filter(|_| is_of_page);
        let fill = (writer.is_some() || outdated.is_some())
            .then(|| Box::new(Fill::new(self, writer, outdated, response.headers(), length)));
        let parameters = ["fwd=", reason, "; fwd-status=", status.as_str(), stored];
        add_cache_status(response.headers_mut(), &parameters);
        Answered::Relay(fill)
    }

    /// Whether the URL has been invalidated since the lookup, so that the response may be outdated.
    pub(super) fn is_invalidated(&self) -> bool {
        self.cache.invalidations_of(self.key().url_hash()).load(SeqCst) != self.invalidations
    }

    pub(super) fn discard(&self, body: &StoredBody) {
        self.cache.store.discard(body);
    }

    pub(super) fn interest(&mut self) -> &mut Interest {
        &mut self.interest
    }

    /// Returns false if other gates are not worth more waiting.
    async fn follow_gate(&mut self, deadline: Instant) -> bool {
        while self.cache.store.is_claimed_elsewhere(self.key()) {
            if Instant::now() >= deadline {
                return false;
            }
            sleep(GATE_POLL_INTERVAL).await;
        }
        self.gates_followed += 1;
        self.gates_followed < MAX_GATES_FOLLOWED
    }

    /// Returns a page that can be served. Any other page is kept in `found`.
    async fn find(&mut self) -> Option<Page> {
        self.found = Found::Nothing;
        let request = &self.request;
        if request.bypasses_cache() {
            return None;
        }
        let select = |head| {
            let head = StoredHead::decode(head).filter(|it| it.is_visible_to(request))?;
            let matches = head.matches(request);
            self.has_seen_variant |= !matches;
            matches.then_some(head)
        };
        let (head, body) = self.cache.store.find(self.interest.key(), select).await?;
        if !self.may_store {
            self.discard(&body);
            return None;
        }
        let page = Page { head, body };
        match page.head.reuse(request, self.since, SystemTime::now()) {
            Reuse::Serve => {
                // A crawler that repeats a request after an error must reach the site.
                if page.head.is_error() && !request.must_not_leave() {
                    self.discard(&page.body);
                }
                self.found = Found::Hit;
                return Some(page);
            }
            // The answer to a plain HEAD would neither confirm the page nor replace it.
            _ if request.is_head() && !page.head.can_be_revalidated() => {}
            why => self.found = Found::Unconfirmed(Box::new(page), why),
        }
        None
    }

    /// A queue can hold tens of thousands of requests, so none of them keeps a body in memory.
    fn release_page(&mut self) {
        if let Found::Unconfirmed(..) = self.found {
            self.found = Found::Released;
        }
    }

    /// Applies a 304 to a page, here and in the store.
    fn refresh(&mut self, Page { head, body }: Page, headers: &HeaderMap, timing: Timing) -> Page {
        let (head, may_stay) = head.revalidated(&self.request, headers, timing);
        match head.encode().filter(|_| may_stay && self.may_store) {
            Some(encoded) => self.cache.store.refresh(&body, head.variant_id(), encoded),
            None => self.discard(&body),
        }
        self.note_sharing(may_stay && head.answers_waiters(&self.request));
        self.interest.on_answer();
        Page { head, body }
    }

    /// Remembers whether waiting for a fetch of this page pays. If not, the followers go on at once.
    pub(super) fn note_sharing(&mut self, is_shared: bool) {
        self.cache.flights.set_uncacheable(self.key(), !is_shared);
        if !is_shared {
            self.interest.on_answer();
        }
    }

    /// `forwarded` is the [reason](Self::reason), if the site has just confirmed the page.
    fn respond(&self, page: Page, forwarded: Option<&str>) -> Response<StoredBody> {
        let (Page { head, mut body }, now) = (page, SystemTime::now());
        let ttl = head.time_to_live(&self.request, now);
        let reply = Reply::new(head, body.len(), &self.request, now);
        body.restrict(reply.body);
        let mut response = Response::new(body);
        *response.status_mut() = reply.status;
        *response.headers_mut() = reply.headers;
        let (headers, mut digits) = (response.headers_mut(), itoa::Buffer::new());
        let ttl = digits.format(ttl);
        match forwarded {
            Some(why) => add_cache_status(headers, &["fwd=", why, "; fwd-status=304; ttl=", ttl]),
            None => add_cache_status(headers, &["hit; ttl=", ttl]),
        }
        response
    }

    /// Why the request went to the site, in the words of RFC 9211.
    fn reason(&self) -> &'static str {
        match self.found {
            _ if self.request.bypasses_cache() => "request",
            Found::Unconfirmed(_, Reuse::Refused) => "request",
            Found::Unconfirmed(..) => "stale",
            _ if self.has_seen_variant => "vary-miss",
            _ => "uri-miss",
        }
    }

    fn is_revalidation(&self) -> bool {
        matches!(&self.found, Found::Unconfirmed(page, _) if page.head.can_be_revalidated())
    }

    fn key(&self) -> &Key {
        self.interest.key()
    }
}
