//! The head of a stored page: whether it is stored, for whom, and for how long it is served.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{
    AGE, CONTENT_TYPE, DATE, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED, RETRY_AFTER,
    SET_COOKIE,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use super::directives::Directives;
use super::freshness::{explicit_lifetime, heuristic_lifetime, initial_age};
use super::request::CacheRequest;
use super::variant::Variant;
use crate::digest::Sha256;
use crate::policy::challenge::Challenge;
use crate::policy::media_type::MediaType;
use crate::policy::usage::{self, Signal};
use crate::text;

/// The first byte of an encoded head. A head in another format is a miss.
const FORMAT: u8 = 1;
/// An error is served again for no longer than this, and only once.
const MAX_ERROR_LIFETIME: Duration = Duration::from_secs(10);
/// If the clock has been set back by more than this, the age of a page is unknown.
const MAX_CLOCK_STEP: Duration = Duration::from_secs(5);
/// A page whose 304s have added this many lines to one header is fetched anew.
const MAX_LINES: usize = 32;
const STREAMS: [&str; 2] = ["text/event-stream", "multipart/x-mixed-replace"];
/// The headers that describe the stored bytes, which a 304 cannot change (RFC 9111, section 3.2).
#[rustfmt::skip]
const OF_THE_BODY: [&str; 7] = [
    "content-digest", "content-encoding", "content-length", "content-md5", "content-range", "etag",
    "repr-digest",
];

#[derive(Clone, Debug)]
pub struct StoredHead {
    pub status: StatusCode,
    pub headers: HeaderMap,
    terms: Terms,
}

/// When a request left, and when the head of its response arrived.
#[derive(Clone, Copy)]
pub struct Timing {
    pub requested: SystemTime,
    pub received: SystemTime,
}

/// What a stored page can do for a request that it matches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reuse {
    Serve,
    /// The site must be asked, because the page is stale.
    Stale,
    /// The page is fresh, but the request's own directives ask for more.
    Refused,
}

/// What is worked out from a response when it arrives, so that a hit parses no header.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Terms {
    received: SystemTime,
    initial_age: Duration,
    lifetime: Duration,
    caution: Caution,
    /// The page answers the requests that waited while it arrived, even if it is not fresh.
    answers_waiters: bool,
    /// The site would confirm a page that was cut as readily as a whole one, so it is not asked.
    may_be_cut: bool,
    /// The page is served to no client but `client`.
    is_private: bool,
    /// The client that fetched or last revalidated the page.
    client: String,
    user_agent: Option<String>,
    variant: Variant,
}

/// How far the site restricts the reuse of a page, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
enum Caution {
    None,
    /// Once it is stale, the page is not served even to a request that says `max-stale`.
    MustRevalidate,
    /// The site must be asked before each use.
    NoCache,
    /// Only `min_age` or an offline gate serves the page.
    NoStore,
}

impl StoredHead {
    /// `None` if the response must not be stored. `headers` has none that are hop-by-hop.
    pub fn new(
        request: &CacheRequest,
        status: StatusCode,
        headers: HeaderMap,
        timing: Timing,
    ) -> Option<Self> {
        let (head, may_store) = Self::assess(request, status, headers, timing);
        (may_store && !request.is_head).then_some(head)
    }

    /// The head of a body that ends when its connection closes, for whatever reason it closes.
    pub fn possibly_cut(mut self) -> Self {
        self.terms.may_be_cut = true;
        self
    }

    /// The head after a 304 with these `headers`, and whether it may stay stored.
    pub fn revalidated(
        mut self,
        request: &CacheRequest,
        headers: &HeaderMap,
        timing: Timing,
    ) -> (Self, bool) {
        // Servers put their default type on a 304, which says nothing of the page.
        let keeps_type = MediaType::of(headers) != MediaType::of(&self.headers);
        let is_kept = |name: &HeaderName| {
            OF_THE_BODY.contains(&name.as_str()) || (name == CONTENT_TYPE && keeps_type)
        };
        for name in [AGE, DATE].into_iter().filter(|name| !headers.contains_key(name)) {
            self.headers.remove(name);
        }
        let mut has_room = true;
        for name in headers.keys().filter(|name| !is_kept(name)) {
            // The application may have set an opt-out that a 304 from its web server leaves out.
            let mut must_replace = !usage::holds_opt_outs(name);
            for value in headers.get_all(name) {
                let lines = self.headers.get_all(name);
                has_room &= if std::mem::take(&mut must_replace) {
                    self.headers.try_insert(name, value.clone()).is_ok()
                } else if usage::holds_opt_outs(name) && lines.iter().any(|it| it == value) {
                    true
                } else {
                    let has_few = lines.iter().count() < MAX_LINES;
                    self.headers.try_append(name, value.clone()).is_ok() && has_few
                };
            }
        }
        let (mut head, may_store) = Self::assess(request, self.status, self.headers, timing);
        // The body is still the one that came as personal.
        head.terms.is_private |= self.terms.is_private;
        (head, may_store && has_room)
    }

    /// Whether the request's client may see the page at all.
    pub fn is_visible_to(&self, request: &CacheRequest) -> bool {
        !self.terms.is_private || self.terms.client == request.client
    }

    /// Whether this is the variant that the site would give the request.
    pub fn matches(&self, request: &CacheRequest) -> bool {
        self.terms.variant.matches(&self.headers, &request.headers)
    }

    /// Whether the page answers a request that has been waiting for it `since` that time.
    pub fn reuse(&self, request: &CacheRequest, since: SystemTime, now: SystemTime) -> Reuse {
        let Terms { received, lifetime, caution, client, .. } = &self.terms;
        let asked = &request.directives;
        let may_override = *caution < Caution::NoCache || *client == request.client;
        if request.rules.is_offline {
            return if may_override { Reuse::Serve } else { Reuse::Stale };
        }
        let age = self.age(now);
        let min_age = if may_override { request.rules.min_age } else { Duration::ZERO };
        let fresh_for = self.fresh_for(min_age, now);
        let is_stale_allowed = *caution < Caution::MustRevalidate
            && asked.max_stale.is_some_and(|allowed| age.saturating_sub(*lifetime) <= allowed);
        let was_awaited = self.terms.answers_waiters && (since..=now).contains(received);
        if fresh_for.is_zero() && !is_stale_allowed && !was_awaited {
            Reuse::Stale
        } else if request.demands_validation()
            || asked.max_age.is_some_and(|max| age > max)
            || fresh_for < asked.min_fresh
        {
            Reuse::Refused
        } else {
            Reuse::Serve
        }
    }

    /// Whether the page answers requests like this one that wait while it arrives.
    pub fn answers_waiters(&self, request: &CacheRequest) -> bool {
        self.terms.answers_waiters
            || !self.fresh_for(request.rules.min_age, self.terms.received).is_zero()
    }

    /// The headers that ask the site whether the page has changed, with the site's own bytes.
    pub fn validators(&self) -> impl Iterator<Item = (HeaderName, &HeaderValue)> {
        let names = [(IF_NONE_MATCH, ETAG), (IF_MODIFIED_SINCE, LAST_MODIFIED)].into_iter();
        let names =
            names.filter(|_| self.terms.caution < Caution::NoStore && !self.terms.may_be_cut);
        names.filter_map(|(condition, validator)| Some((condition, self.headers.get(validator)?)))
    }

    pub fn can_be_revalidated(&self) -> bool {
        self.validators().next().is_some()
    }

    /// The page replaces any other of its URL and scope that has the same id.
    pub fn variant_id(&self) -> Sha256 {
        self.terms.variant.id(&self.headers, self.owner())
    }

    pub fn age(&self, now: SystemTime) -> Duration {
        self.terms.initial_age.saturating_add(self.stored_for(now))
    }

    /// How much longer the page is fresh, by its own lifetime or by `min_age`.
    pub fn fresh_for(&self, min_age: Duration, now: SystemTime) -> Duration {
        let by_site = self.terms.lifetime.saturating_sub(self.age(now));
        match takes_min_age(self.status) {
            true => by_site.max(min_age.saturating_sub(self.stored_for(now))),
            false => by_site,
        }
    }

    /// When the page was fetched or last revalidated.
    pub fn received(&self) -> SystemTime {
        self.terms.received
    }

    /// The only client that is served the page, if there is just one.
    pub fn owner(&self) -> Option<&str> {
        self.terms.is_private.then_some(&self.terms.client)
    }

    pub fn user_agent(&self) -> Option<&str> {
        self.terms.user_agent.as_deref()
    }

    pub fn is_error(&self) -> bool {
        is_error(self.status)
    }

    /// For how many more seconds the page is fresh, or, if negative, for how many it has been stale.
    pub fn time_to_live(&self, request: &CacheRequest, now: SystemTime) -> i32 {
        let seconds = |time: Duration| i32::try_from(time.as_secs()).unwrap_or(i32::MAX);
        match self.fresh_for(request.rules.min_age, now) {
            Duration::ZERO => -seconds(self.age(now).saturating_sub(self.terms.lifetime)),
            left => seconds(left),
        }
    }

    pub fn encode(&self) -> Option<Bytes> {
        let mut lines = Vec::with_capacity(self.headers.len());
        for (name, value) in &self.headers {
            lines.push((name.as_str(), serde_bytes::Bytes::new(value.as_bytes())));
        }
        let head = (FORMAT, self.status.as_u16(), &self.terms, lines);
        postcard::to_extend(&head, Vec::with_capacity(512)).ok().map(Bytes::from)
    }

    pub fn decode(bytes: Bytes) -> Option<Self> {
        type Encoded<'a> = (u16, Terms, Vec<(&'a [u8], &'a [u8])>);
        let (status, terms, lines): Encoded =
            postcard::from_bytes(bytes.strip_prefix(&[FORMAT])?).ok()?;
        // A reply adds Age, Content-Length and Cache-Status.
        let mut headers = HeaderMap::try_with_capacity(lines.len() + 3).ok()?;
        for (name, value) in lines {
            let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value)).ok()?;
            headers.try_append(HeaderName::from_bytes(name).ok()?, value).ok()?;
        }
        Some(Self { status: StatusCode::from_u16(status).ok()?, headers, terms })
    }

    /// Works out the terms of a response, and whether it may be stored (RFC 9111, section 3).
    fn assess(
        request: &CacheRequest,
        status: StatusCode,
        mut headers: HeaderMap,
        timing: Timing,
    ) -> (Self, bool) {
        let received = timing.received;
        let said = Directives::of(&headers);
        let variant = Variant::of(&headers, &request.headers);
        let explicit = explicit_lifetime(&headers, &said, received);
        let lifetime = explicit.or_else(|| heuristic_lifetime(status, &headers, &said, received));
        let initial_age = initial_age(&headers, timing);
        let is_personal =
            said.private || headers.contains_key(SET_COOKIE) || headers.contains_key("set-cookie2");
        let caution = if said.no_store || variant.is_unknowable() {
            Caution::NoStore
        } else if said.no_cache {
            Caution::NoCache
        } else if said.must_revalidate || said.s_maxage.is_some() || is_error(status) {
            Caution::MustRevalidate
        } else {
            Caution::None
        };
        // A page that says it is never fresh, and has no validator, may be new for each request.
        let has_validator = headers.contains_key(ETAG) || headers.contains_key(LAST_MODIFIED);
        let answers_waiters = caution < Caution::NoCache
            && lifetime.is_some()
            && (explicit != Some(Duration::ZERO) || has_validator)
            && !is_personal
            && !is_error(status);

        let has_min_age = !request.rules.min_age.is_zero() && takes_min_age(status);
        // A temporary redirect is never fresh unless it says so, but an offline crawl needs it.
        let is_allowed =
            caution < Caution::NoStore && (lifetime.is_some() || status.is_redirection());
        let may_store = (is_allowed || has_min_age)
            && is_storable(status)
            && !(said.must_understand && status.canonical_reason().is_none())
            && !rules_out_storing(status, &headers);

        let lifetime = lifetime.filter(|_| caution < Caution::NoCache && initial_age.is_some());
        let max_lifetime = if is_error(status) { MAX_ERROR_LIFETIME } else { Duration::MAX };
        let terms = Terms {
            received,
            initial_age: initial_age.unwrap_or_default(),
            lifetime: lifetime.unwrap_or_default().min(max_lifetime),
            caution,
            answers_waiters,
            may_be_cut: false,
            is_private: request.has_credentials
                || is_personal
                || (has_min_age && caution >= Caution::NoCache),
            client: request.client.clone(),
            user_agent: request.user_agent.as_ref().map(|it| text::lossy(it.as_bytes()).into()),
            variant,
        };
        if !headers.contains_key(DATE)
            && let Ok(date) = httpdate::fmt_http_date(received).try_into()
        {
            let _ = headers.try_insert(DATE, date);
        }
        (Self { status, headers, terms }, may_store)
    }

    fn stored_for(&self, now: SystemTime) -> Duration {
        now.duration_since(self.terms.received).unwrap_or_else(|ahead| {
            if ahead.duration() > MAX_CLOCK_STEP { Duration::MAX } else { Duration::ZERO }
        })
    }
}

/// The other statuses are not whole pages, may be challenges, ask the crawler to slow down or go
/// away, or find fault with one particular request.
fn is_storable(status: StatusCode) -> bool {
    match status.as_u16() {
        202 | 206 | 226 | 503 | 511 => false,
        code => matches!(code, 200..=303 | 307 | 308 | 400 | 404 | 405 | 410 | 414 | 451..600),
    }
}

/// Whether the headers show a stream, a challenge, a request to slow down, or `use=immediate`.
fn rules_out_storing(status: StatusCode, headers: &HeaderMap) -> bool {
    MediaType::of(headers).is_some_and(|it| STREAMS.contains(&it.as_str()))
        || Challenge::is_in(headers)
        || (is_error(status) && headers.contains_key(RETRY_AFTER))
        || usage::in_response(status, headers, &[]).0.iter().any(Signal::forbids_storing)
}

fn takes_min_age(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..400 | 404 | 410)
}

/// Whether the status says that something has gone wrong, and not what the URL holds.
fn is_error(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 452..)
}
