//! One fetch of a policy file, redirects and all (RFC 9309, section 2.3.1).

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::{
    ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, COOKIE, IF_MODIFIED_SINCE, IF_NONE_MATCH, LOCATION,
    USER_AGENT,
};
use http::response::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use hyper::body::Body;
use tokio::time::{Instant, sleep, timeout};

use super::alias;
use super::cache::Error;
use super::context::FetchContext;
use super::credentials::SiteCredentials;
use super::entry::Entry;
use super::large_files::{Room, no_room};
use super::leader::Leader;
use super::redirect::{self, CookieJar};
use super::reply::{Fetched, MAX_BODY, Reply};
use crate::audit::{OwnRequest, redact};
use crate::codings::{Codings, GZIP_MAGIC, MAX_OVERHEAD};
use crate::policy::challenge::Challenge;
use crate::policy::entry::{Failure, FetchResult, Key, Resource, Version};
use crate::policy::restriction::Restriction;
use crate::target::{Origin, Target};
use crate::text::clipped;
use crate::upstream::{
    ConnectOptions, ErrorKind, Identification, ResponseBody, Route, SendError, SiteRequest, Upload,
    UpstreamError, check_not_from_parent,
};

const MAX_REDIRECTS: usize = 5;
/// A longer URL that a redirect leads to is cut in the audit log.
const MAX_LOGGED_URL: usize = 2048;
/// An unwanted body up to this size is read, so that the page can reuse the connection.
const MAX_DRAINED: usize = 64 * 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);
/// A [`Deadline`] counts time in timers of this length, however late each of them fires.
const STEP: Duration = Duration::from_millis(250);
/// A timer that is this late shows that the gate was suspended.
const SUSPENSION: Duration = Duration::from_secs(2);
/// How often a fetch starts over because it failed after a suspension.
const MAX_RESUMPTIONS: usize = 3;

struct Fetcher<'a> {
    leader: &'a Leader<'a>,
    context: &'a FetchContext,
    room: &'a Room,
    key: &'a Key,
    cookies: CookieJar,
    /// A redirect has led to another path than the file's, or nowhere.
    is_diverted: bool,
    /// The status of the last response, if there was one.
    status: Option<u16>,
    /// The file's origin, and those that redirects have led to.
    origins: Vec<Origin>,
    requests: &'a mut Vec<OwnRequest>,
}

/// Where a fetch's redirects end.
enum Ending {
    Reply(Reply),
    /// They lead to the same file at another origin, and this is that origin's entry.
    Target(Result<Arc<Entry>, Error>),
}

/// A time limit that runs only while the gate waits for the site. No site is blamed for the time in
/// which the process was stopped, its machine paused, there was no room for the file, or another
/// origin's load was waited for.
struct Deadline<'a> {
    leader: &'a Leader<'a>,
    limit: Duration,
    /// How much of a wait for room does not count.
    wait_for_room: Duration,
    was_suspended: bool,
}

/// How the site is asked for a file.
#[derive(Clone, Copy)]
pub(super) struct Ask<'a> {
    /// The request is conditional if a version of the file is known.
    pub known: Option<&'a Version>,
    pub credentials: Option<&'a SiteCredentials>,
}

/// Adds each request to `requests` as it is made, so that a fetch which is dropped leaves them too.
pub(super) async fn fetch(
    leader: &Leader<'_>,
    ask: Ask<'_>,
    room: &Room,
    wait_for_room: Duration,
    requests: &mut Vec<OwnRequest>,
) -> Result<Fetched, Error> {
    let Leader { key, context, .. } = *leader;
    let mut fetch = Fetcher::new(leader, room, requests);
    let limit = context.settings.robots.fetch_timeout;
    let mut deadline = Deadline { leader, limit, wait_for_room, was_suspended: false };
    let mut ended = deadline.run(room, fetch.follow(ask)).await;
    // During a suspension the site may have given up, with or without a word, or a lower time-out
    // may have run out.
    let mut resumptions = 0..MAX_RESUMPTIONS;
    while mem::take(&mut deadline.was_suspended)
        && !matches!(&ended, Some(Ok(it)) if it.is_answer())
    {
        if resumptions.next().is_none() {
            return Err(Error::Internal("the gate was suspended during each fetch".into()));
        }
        fetch = Fetcher::new(leader, room, fetch.requests);
        ended = deadline.run(room, fetch.follow(ask)).await;
    }
    let ended = ended.unwrap_or_else(|| {
        let limit = humantime::format_duration(limit);
        let cause = format!("no complete answer in {limit} (robots.fetch_timeout)");
        Err(UpstreamError::new(ErrorKind::ReadTimeout, cause))
    });
    let Fetcher { origins, status, .. } = fetch;
    match ended {
        Ok(Ending::Reply(reply)) => {
            Ok(Fetched { origins, ..reply.interpret(key.resource, room).await? })
        }
        Ok(Ending::Target(entry)) => Ok(alias::fetched(entry?, origins, status)),
        Err(_) if room.has_waited() => Err(Error::Internal(no_room().cause)),
        Err(UpstreamError { kind: ErrorKind::Exhausted, cause }) => Err(Error::Internal(cause)),
        Err(UpstreamError { kind, cause }) => {
            let permanent = ErrorKind::PERMANENT.contains(&kind).then(|| kind.as_str().to_owned());
            let result = FetchResult::Failed(Failure { permanent, ..Failure::new(cause) });
            let restriction = fetch.is_diverted.then(Restriction::default);
            Ok(Fetched {
                result,
                status,
                body: None,
                restriction,
                origins,
                error: Some(kind),
                target: None,
            })
        }
    }
}

impl Ending {
    fn is_answer(&self) -> bool {
        !matches!(self, Self::Reply(reply) if reply.head.status == StatusCode::REQUEST_TIMEOUT)
    }
}

impl<'a> Fetcher<'a> {
    fn new(leader: &'a Leader<'a>, room: &'a Room, requests: &'a mut Vec<OwnRequest>) -> Self {
        let Leader { key, context, .. } = *leader;
        let cookies = CookieJar::default();
        let origins = vec![key.origin.clone()];
        Self {
            leader,
            context,
            room,
            key,
            cookies,
            is_diverted: false,
            status: None,
            origins,
            requests,
        }
    }

    /// Goes on to the first response that is no redirect, or the last of too many.
    async fn follow(&mut self, mut ask: Ask<'_>) -> Result<Ending, UpstreamError> {
        let key = self.key;
        // The request resolved the name before it waited for its permit to fetch. Asking about a dead
        // name again would keep that permit from healthy sites for another time-out.
        if key.resource == Resource::Robots
            && let Some(error) = self.context.upstream.last_lookup_failure(&key.origin)
        {
            return Err(error);
        }
        let path = PathAndQuery::from_static(key.resource.path());
        let mut target = Target { origin: key.origin.clone(), path };
        ask.known.take_if(|known| known.etag.is_none() && known.last_modified.is_none());
        let mut redirects = 0;
        loop {
            let route = self.route(&target.origin).await?;
            let (url, _) = redact(&target, &self.context.settings.audit.redact_query);
            let index = self.requests.len();
            let url = clipped(&url, MAX_LOGGED_URL).into();
            self.requests.push(OwnRequest { url, status: None, legacy_tls: false });
            let (head, body) = self.get(&target, &route, ask).await?.into_parts();
            self.status = Some(head.status.as_u16());
            self.requests[index].status = self.status;
            let (body, is_whole) = read(&head, body, self.room).await?;
            if !redirect::is_redirect(&head) || redirects == MAX_REDIRECTS {
                return Ok(Ending::Reply(Reply {
                    head,
                    body,
                    is_whole,
                    was_conditional: ask.known.is_some(),
                    was_redirected: redirects > 0,
                    was_diverted: self.is_diverted,
                    from_own_host: target.origin.host == key.origin.host,
                }));
            }
            self.cookies.store(&target, &head.headers);
            let next = redirect_target(&target, &head.headers);
            self.is_diverted |=
                !next.as_ref().is_ok_and(|it| it.path.path() == key.resource.path());
            target = next?;
            self.origins.push(target.origin.clone());
            tracing::debug!("following a redirect to {}", target.origin);
            ask.credentials.take_if(|_| target.origin != key.origin);
            ask.known = None;
            redirects += 1;
            if let Some(entry) = self.entry_for(&target, redirects).await.transpose() {
                return Ok(Ending::Target(entry));
            }
        }
    }

    /// The entry of the origin that so many redirects have led to, if it holds what this fetch would
    /// find by going on.
    async fn entry_for(
        &self,
        target: &Target,
        redirects: usize,
    ) -> Result<Option<Arc<Entry>>, Error> {
        // The gate may have a cookie for a site, which the other origin's fetch lacks. A trailing dot
        // changes how a name is resolved.
        let is_asked_alike = |origin: &Origin| {
            *origin != self.key.origin
                && !origin.trailing_dot
                && !self.cookies.has_any_from(&origin.host)
        };
        if self.is_diverted
            || target.path.query().is_some()
            || !is_asked_alike(&target.origin)
            || self.route(&target.origin).await.is_err()
        {
            return Ok(None);
        }
        let entry = self.leader.entry_at(&target.origin).await?;
        Ok(entry.filter(|entry| {
            let record = &entry.record;
            redirects + record.redirects.len() <= MAX_REDIRECTS
                && record.redirect_origins().all(|origin| is_asked_alike(&origin))
                && !record.version().is_some_and(|version| version.is_private)
        }))
    }

    async fn route(&self, origin: &Origin) -> Result<Route, UpstreamError> {
        if self.context.is_blocked(&origin.host) {
            return Err(unusable(format!(
                "a redirect leads to {origin}, which the operator blocks"
            )));
        }
        (self.context.upstream.route(origin, self.context.from_loopback).await)
            .map_err(|denied| unusable(format!("{origin} may not be reached: {denied}")))
    }

    async fn get(
        &mut self,
        target: &Target,
        route: &Route,
        ask: Ask<'_>,
    ) -> Result<Response<ResponseBody>, UpstreamError> {
        let mut request = self.request(target, ask).map_err(|e| unusable(e.to_string()))?;
        let is_insecure = self.context.is_insecure(&target.origin.host);
        let mut options = ConnectOptions { is_insecure, ..ConnectOptions::default() };
        loop {
            match self.attempt(&mut request, route, &options).await {
                Ok(response) => return Ok(response),
                Err(SendError::Retry(cause)) => cause.avoid_in(&mut options),
                Err(SendError::Site(error)) if !options.fresh && self.retries_at_once(&error) => {
                    tracing::debug!("retrying on a new connection: {error}");
                    options.fresh = true;
                }
                Err(SendError::Site(error)) => return Err(error),
                Err(SendError::Client) => return Err(unusable("the request broke off".into())),
            }
        }
    }

    async fn attempt(
        &mut self,
        request: &mut SiteRequest,
        route: &Route,
        options: &ConnectOptions,
    ) -> Result<Response<ResponseBody>, SendError> {
        let connection = self.context.upstream.connect(&request.target.origin, route, options);
        let connection = connection.await.map_err(SendError::Site)?;
        if let Some(recorded) = self.requests.last_mut() {
            recorded.legacy_tls |= connection.has_legacy_tls();
        }
        let ends_at_parent = connection.ends_at_parent();
        let signing = self.context.signing(&request.target.origin);
        let response =
            connection.send(request, Identification { user_agent: None, signing }).await?;
        if ends_at_parent {
            check_not_from_parent(&response).map_err(SendError::Site)?;
        }
        Ok(response)
    }

    /// robots.txt is asked for again at once if a connection failed before any answer, other than by
    /// a time-out. The exception is a failure that gets further tries after a pause, as does any of
    /// an opt-out file.
    fn retries_at_once(&self, error: &UpstreamError) -> bool {
        match error.kind {
            _ if self.key.resource != Resource::Robots => false,
            ErrorKind::Terminated => !self.context.retries(Resource::Robots).has_any(),
            ErrorKind::Protocol | ErrorKind::Malformed => false,
            kind => !kind.is_timeout(),
        }
    }

    fn request(&self, target: &Target, ask: Ask<'_>) -> http::Result<SiteRequest> {
        let mut request = Request::builder()
            .header(USER_AGENT, &self.context.user_agent)
            .header(ACCEPT, "*/*")
            .header(ACCEPT_ENCODING, "gzip");
        if let Some(etag) = ask.known.and_then(|known| known.etag.as_ref()) {
            request = request.header(IF_NONE_MATCH, etag);
        }
        if let Some(date) = ask.known.and_then(|known| known.last_modified.as_ref()) {
            request = request.header(IF_MODIFIED_SINCE, date);
        }
        let from_redirects = self.cookies.header_for(target);
        let cookies = ask.credentials.into_iter().flat_map(SiteCredentials::cookies);
        let cookies = Vec::from_iter(cookies.chain(&from_redirects).map(HeaderValue::as_bytes));
        if !cookies.is_empty() {
            request = request.header(COOKIE, cookies.join(&b"; "[..]));
        }
        if let Some(authorization) = ask.credentials.and_then(SiteCredentials::authorization) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let (head, body) = request.body(Upload::default())?.into_parts();
        Ok(SiteRequest { target: target.clone(), head, body })
    }
}

impl Deadline<'_> {
    /// `None` means that the limit passed first. The limit starts anew after a suspension.
    async fn run<T>(&mut self, room: &Room, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        let mut left = self.limit;
        let mut uncounted = self.wait_for_room;
        while !left.is_zero() {
            let step = left.min(STEP);
            let started = Instant::now();
            tokio::select! {
                biased;
                () = sleep(step) => match uncounted.checked_sub(step) {
                    _ if self.leader.is_following.load(Relaxed) => {}
                    Some(rest) if room.is_waiting() => uncounted = rest,
                    _ => left -= step,
                },
                output = &mut future => return Some(output),
            }
            if started.elapsed() > SUSPENSION {
                self.was_suspended = true;
                left = self.limit;
                // Connections read what has arrived before the future looks at its own time-outs.
                sleep(STEP).await;
            }
        }
        None
    }
}

/// Reads what may be the file, as far as the size limit can need, and says whether the body ended.
async fn read(
    head: &Parts,
    mut body: ResponseBody,
    room: &Room,
) -> Result<(Vec<u8>, bool), UpstreamError> {
    if !head.status.is_success() || Challenge::find(head.status, &head.headers, &[]).is_some() {
        if body.size_hint().lower() <= MAX_DRAINED as u64 {
            let _ = timeout(DRAIN_TIMEOUT, body.peek(MAX_DRAINED + 1)).await;
        }
        return Ok((Vec::new(), true));
    }
    let cut_off = |error: UpstreamError| {
        UpstreamError::new(error.kind, format!("the file was cut off: {error}"))
    };
    let is_plain = !body.peek(2).await.map_err(cut_off)?.starts_with(GZIP_MAGIC)
        && Codings::of(&head.headers).is_empty();
    let limit = if is_plain { MAX_BODY } else { MAX_BODY + MAX_OVERHEAD };
    room.download(&mut body, limit).await.map_err(cut_off)?;
    let start = body.peeked();
    Ok((start.to_vec(), start.len() < limit))
}

fn redirect_target(base: &Target, headers: &HeaderMap) -> Result<Target, UpstreamError> {
    let bad = |why: &dyn std::fmt::Display| unusable(format!("a redirect leads nowhere: {why}"));
    let location = headers.get(LOCATION).ok_or_else(|| bad(&"it has no Location"))?;
    let target = redirect::resolve(base, location.as_bytes()).map_err(|error| bad(&error))?;
    match target.origin.host.is_literal_loopback() && !base.origin.host.is_literal_loopback() {
        true => Err(unusable(format!("a redirect leads to {}, on this machine", target.origin))),
        false => Ok(target),
    }
}

fn unusable(cause: String) -> UpstreamError {
    UpstreamError::new(ErrorKind::Protocol, cause)
}
