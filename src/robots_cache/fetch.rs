//! One fetch of a policy file, redirects and all (RFC 9309, section 2.3.1).

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    LAST_MODIFIED, LOCATION, USER_AGENT,
};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, Request, Response};
use hyper::body::Body;
use tokio::time::timeout;

use super::context::FetchContext;
use super::decode::{decode_in_background, max_length};
use super::error::Error;
use crate::digest::Sha256;
use crate::policy::entry::{Failure, FetchResult, Key, Version};
use crate::policy::site::Treatment;
use crate::target::Target;
use crate::upstream::{
    ConnectOptions, ErrorKind, ResponseBody, SendError, SiteRequest, Upload, UpstreamError,
    check_not_from_parent,
};

const MAX_REDIRECTS: usize = 5;
const MAX_VALIDATOR: usize = 256;
/// An unwanted body up to this size is read, so that the page can reuse the connection.
const MAX_DRAINED: usize = 64 * 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct Fetched {
    pub result: FetchResult,
    /// Of the last response, if there was one.
    pub status: Option<u16>,
    /// Present with [`FetchResult::File`].
    pub body: Option<Bytes>,
}

struct Fetch<'a> {
    context: &'a FetchContext,
    status: Option<u16>,
    body: Option<Bytes>,
}

/// Fetches the file, conditionally if a version of it is `known`.
pub(super) async fn fetch(
    key: &Key,
    context: &FetchContext,
    known: Option<&Version>,
) -> Result<Fetched, Error> {
    let mut fetch = Fetch { context, status: None, body: None };
    let limit = context.settings.robots.fetch_timeout;
    let ended = timeout(limit, fetch.follow(key, known)).await;
    let ended = ended.unwrap_or_else(|_| {
        let limit = humantime::format_duration(limit);
        Err(unusable(format!("no complete answer in {limit} (robots.fetch_timeout)")))
    });
    let result = match ended {
        Ok(result) => result,
        Err(UpstreamError { kind: ErrorKind::Exhausted, cause }) => {
            return Err(Error::Internal(cause));
        }
        Err(UpstreamError { kind, cause }) => {
            let permanent = ErrorKind::PERMANENT.contains(&kind).then(|| kind.as_str().to_owned());
            FetchResult::Failed(Failure { cause, permanent })
        }
    };
    Ok(Fetched { result, status: fetch.status, body: fetch.body })
}

impl Fetch<'_> {
    async fn follow(
        &mut self,
        key: &Key,
        known: Option<&Version>,
    ) -> Result<FetchResult, UpstreamError> {
        let path = PathAndQuery::from_static(key.resource.path());
        let mut target = Target { origin: key.origin.clone(), path };
        let mut from_loopback = self.context.from_loopback;
        let mut known = known.filter(|known| known.etag.is_some() || known.last_modified.is_some());
        let mut redirects = 0;
        loop {
            let response = self.get(&target, from_loopback, known).await?;
            let (head, body) = response.into_parts();
            let status = head.status.as_u16();
            self.status = Some(status);
            if head.status.is_success() {
                // Validators from behind a redirect could later be shown to some other file.
                let validator = |name| validator(&head.headers, name).filter(|_| redirects == 0);
                let (etag, last_modified) = (validator(ETAG), validator(LAST_MODIFIED));
                let sha256 = Sha256::of(self.body.insert(read(&head.headers, body).await?));
                return Ok(FetchResult::File {
                    status,
                    version: Version { sha256, etag, last_modified },
                });
            }
            drain(body).await;
            match status {
                304 if known.is_some() => return Ok(FetchResult::Unchanged),
                // A loop ends here too.
                300..=303 | 307 | 308 if redirects == MAX_REDIRECTS => {
                    return Ok(FetchResult::Missing { status });
                }
                300..=303 | 307 | 308 => {}
                400..=499 if !matches!(status, 407 | 408 | 429) => {
                    return Ok(FetchResult::Missing { status });
                }
                _ => return Err(unusable(format!("the site answered {status}"))),
            }
            from_loopback &= target.origin.host.is_literal_loopback();
            target = redirect_target(&target, &head.headers)?;
            known = None;
            redirects += 1;
        }
    }

    async fn get(
        &self,
        target: &Target,
        from_loopback: bool,
        known: Option<&Version>,
    ) -> Result<Response<ResponseBody>, UpstreamError> {
        let (FetchContext { settings, upstream, .. }, origin) = (self.context, &target.origin);
        if settings.site(&origin.host).is_some_and(|site| site.treatment == Treatment::Block) {
            return Err(unusable(format!("a redirect leads to {origin}, which a [[site]] blocks")));
        }
        let route = (upstream.route(origin, from_loopback).await)
            .map_err(|denied| unusable(format!("{origin} may not be reached: {denied}")))?;
        let mut request = self.request(target, known).map_err(|e| unusable(e.to_string()))?;
        let mut options = ConnectOptions::default();
        loop {
            let connection = upstream.connect(origin, &route, &options).await?;
            let ends_at_parent = connection.ends_at_parent();
            match connection.send(&mut request, None).await {
                Ok(response) if ends_at_parent => {
                    return check_not_from_parent(&response).map(|()| response);
                }
                Ok(response) => return Ok(response),
                Err(SendError::Retry(cause)) => cause.avoid_in(&mut options),
                Err(SendError::Site(error)) => return Err(error),
                Err(SendError::Client) => return Err(unusable("the request broke off".into())),
            }
        }
    }

    fn request(&self, target: &Target, known: Option<&Version>) -> http::Result<SiteRequest> {
        let mut request = Request::builder()
            .header(USER_AGENT, &self.context.user_agent)
            .header(ACCEPT, "*/*")
            .header(ACCEPT_ENCODING, "gzip");
        if let Some(etag) = known.and_then(|known| known.etag.as_ref()) {
            request = request.header(IF_NONE_MATCH, etag);
        }
        if let Some(date) = known.and_then(|known| known.last_modified.as_ref()) {
            request = request.header(IF_MODIFIED_SINCE, date);
        }
        let (head, body) = request.body(Upload::default())?.into_parts();
        Ok(SiteRequest { target: target.clone(), head, body })
    }
}

/// Reads no more of `body` than the size limit can need.
async fn read(headers: &HeaderMap, mut body: ResponseBody) -> Result<Bytes, UpstreamError> {
    let encoding = headers.get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
    let encoding = encoding.unwrap_or_default().trim().to_ascii_lowercase();
    let cut_off = |error: UpstreamError| {
        UpstreamError::new(error.kind, format!("the file was cut off: {error}"))
    };
    let limit = max_length(body.peek(2).await.map_err(cut_off)?, &encoding);
    let raw = body.peek(limit + 1).await.map_err(cut_off)?.to_vec();
    drop(body);
    (decode_in_background(raw, encoding).await)
        .map_err(|error| unusable(format!("the file is unreadable: {error}")))
}

async fn drain(mut body: ResponseBody) {
    if body.size_hint().lower() <= MAX_DRAINED as u64 {
        let _ = timeout(DRAIN_TIMEOUT, body.peek(MAX_DRAINED + 1)).await;
    }
}

fn redirect_target(base: &Target, headers: &HeaderMap) -> Result<Target, UpstreamError> {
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
