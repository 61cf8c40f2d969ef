//! One fetch of a policy file, redirects and all (RFC 9309, section 2.3.1).

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, ETAG, HOST, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    LAST_MODIFIED, LOCATION, USER_AGENT,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, Request, Response, Version as HttpVersion};
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use super::{Asker, Error, body};
use crate::digest::Sha256;
use crate::policy::entry::{Attempt, Failure, Key, Version};
use crate::policy::site::Treatment;
use crate::target::Target;
use crate::upstream::{ErrorKind, Link, Need, SendError, Upload, UpstreamError};

const MAX_REDIRECTS: usize = 5;
const MAX_VALIDATOR: usize = 256;
/// An unwanted body up to this size is read, so that the page can reuse the connection.
const WORTH_DRAINING: u64 = 64 * 1024;
const DRAIN_TIME: Duration = Duration::from_millis(50);

pub(super) struct Fetched {
    pub attempt: Attempt,
    /// Of the last response, if there was one.
    pub status: Option<u16>,
    /// Present with [`Attempt::File`].
    pub body: Option<Bytes>,
}

struct Fetch<'a> {
    asker: &'a Asker,
    status: Option<u16>,
    body: Option<Bytes>,
}

/// Fetches the file, conditionally if a version of it is `known`.
pub(super) async fn fetch(
    key: &Key,
    asker: &Asker,
    known: Option<&Version>,
) -> Result<Fetched, Error> {
    let mut fetch = Fetch { asker, status: None, body: None };
    let limit = asker.settings.robots.fetch_timeout;
    let ended = timeout(limit, fetch.follow(key, known)).await;
    let ended = ended.unwrap_or_else(|_| {
        let limit = humantime::format_duration(limit);
        Err(unusable(format!("no complete answer in {limit} (robots.fetch_timeout)")))
    });
    let attempt = match ended {
        Ok(attempt) => attempt,
        Err(UpstreamError { kind: ErrorKind::Exhausted, cause }) => {
            return Err(Error::Internal(cause));
        }
        Err(UpstreamError { kind, cause }) => {
            let lasting = ErrorKind::LASTING.contains(&kind).then(|| kind.as_str().to_owned());
            Attempt::Failed(Failure { cause, lasting })
        }
    };
    Ok(Fetched { attempt, status: fetch.status, body: fetch.body })
}

impl Fetch<'_> {
    async fn follow(
        &mut self,
        key: &Key,
        known: Option<&Version>,
    ) -> Result<Attempt, UpstreamError> {
        let path = PathAndQuery::from_static(key.resource.path());
        let mut target = Target { origin: key.origin.clone(), path };
        let mut from_loopback = self.asker.from_loopback;
        let mut known = known.filter(|known| known.etag.is_some() || known.last_modified.is_some());
        let mut redirects = 0;
        loop {
            let (response, link) = self.get(&target, from_loopback, known).await?;
            link.check_not_turned_away(&response)?;
            let (head, body) = response.into_parts();
            let status = head.status.as_u16();
            self.status = Some(status);
            if head.status.is_success() {
                // Validators from behind a redirect could later be shown to some other file.
                let validator = |name| validator(&head.headers, name).filter(|_| redirects == 0);
                let (etag, last_modified) = (validator(ETAG), validator(LAST_MODIFIED));
                let sha256 = Sha256::of(self.body.insert(read(&head.headers, body, link).await?));
                return Ok(Attempt::File {
                    status,
                    version: Version { sha256, etag, last_modified },
                });
            }
            discard(body, link).await;
            match status {
                304 if known.is_some() => return Ok(Attempt::Unchanged),
                // A loop ends here too.
                300..=303 | 307 | 308 if redirects == MAX_REDIRECTS => {
                    return Ok(Attempt::Missing { status });
                }
                300..=303 | 307 | 308 => {}
                400..=499 if !matches!(status, 407 | 408 | 429) => {
                    return Ok(Attempt::Missing { status });
                }
                _ => return Err(unusable(format!("the site answered {status}"))),
            }
            from_loopback &= target.origin.host.is_literal_loopback();
            target = locate(&target, &head.headers)?;
            known = None;
            redirects += 1;
        }
    }

    async fn get(
        &self,
        target: &Target,
        from_loopback: bool,
        known: Option<&Version>,
    ) -> Result<(Response<Incoming>, Link), UpstreamError> {
        let (upstream, origin) = (&self.asker.upstream, &target.origin);
        if self
            .asker
            .settings
            .site(&origin.host)
            .is_some_and(|site| site.treatment == Treatment::Block)
        {
            return Err(unusable(format!("a redirect leads to {origin}, which a [[site]] blocks")));
        }
        let route = (upstream.route(origin, from_loopback).await)
            .map_err(|denied| unusable(format!("{origin} may not be reached: {denied}")))?;
        let mut request =
            Box::new(self.request(target, known).map_err(|e| unusable(e.to_string()))?);
        let mut need = Need::default();
        loop {
            let mut link = upstream.connect(origin, &route, need).await?;
            match link.send(request).await {
                Ok(response) => return Ok((response, link)),
                Err(SendError::Again(again, needs)) => (request, need) = (again, need.and(needs)),
                Err(SendError::Site(fault)) => return Err(fault),
                Err(SendError::Client) => return Err(unusable("the request broke off".into())),
            }
        }
    }

    fn request(&self, target: &Target, known: Option<&Version>) -> http::Result<Request<Upload>> {
        let mut request =
            Request::get(target.path.clone()).header(HOST, target.origin.authority().to_string());
        request = request.header(USER_AGENT, &self.asker.user_agent);
        request = request.header(ACCEPT, "*/*").header(ACCEPT_ENCODING, "gzip");
        if let Some(etag) = known.and_then(|known| known.etag.as_ref()) {
            request = request.header(IF_NONE_MATCH, etag);
        }
        if let Some(date) = known.and_then(|known| known.last_modified.as_ref()) {
            request = request.header(IF_MODIFIED_SINCE, date);
        }
        let mut request = request.body(Upload::none())?;
        self.asker.upstream.add_via(request.headers_mut(), HttpVersion::HTTP_11);
        Ok(request)
    }
}

async fn read(headers: &HeaderMap, mut body: Incoming, link: Link) -> Result<Bytes, UpstreamError> {
    let encoding = headers.get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
    let encoding = encoding.unwrap_or_default().trim().to_ascii_lowercase();
    let (raw, whole) = (body::read(&mut body, &encoding).await)
        .map_err(|error| UpstreamError::during("the file was cut off", &error))?;
    if whole {
        link.finish();
    }
    body::decode(raw, &encoding)
        .map_err(|error| unusable(format!("the file is unreadable: {error}")))
}

async fn discard(mut body: Incoming, link: Link) {
    if body.size_hint().lower() <= WORTH_DRAINING
        && let Ok(Ok((_, true))) = timeout(DRAIN_TIME, body::read(&mut body, "")).await
    {
        link.finish();
    }
}

fn locate(base: &Target, headers: &HeaderMap) -> Result<Target, UpstreamError> {
    let bad = |why: &dyn std::fmt::Display| unusable(format!("a redirect leads nowhere: {why}"));
    let location = headers.get(LOCATION).ok_or_else(|| bad(&"it has no Location"))?;
    let url = url::Url::parse(&base.to_string())
        .and_then(|base| base.join(&String::from_utf8_lossy(location.as_bytes())))
        .map_err(|error| bad(&error))?;
    url.as_str().parse().map_err(|error| bad(&error))
}

fn validator(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    let value = headers.get(name)?.to_str().ok()?;
    (value.len() <= MAX_VALIDATOR).then(|| value.to_owned())
}

fn unusable(cause: String) -> UpstreamError {
    UpstreamError::new(ErrorKind::Protocol, cause)
}
