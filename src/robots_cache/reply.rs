//! What the last response of a fetch says about the file.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http::HeaderName;
use http::header::{CONTENT_TYPE, ETAG, LAST_MODIFIED, WWW_AUTHENTICATE};
use http::response::Parts;

use super::cache::Error;
use super::entry::Entry;
use super::large_files::{Room, SMALL_FILE, blocking};
use super::redirect::is_redirect;
use crate::codings::{Codings, Decoded};
use crate::policy::challenge::Challenge;
use crate::policy::entry::{Failure, FetchResult, Previous, Resource, RetryAfter, Version};
use crate::policy::restriction::{Restriction, TryOutcome};
use crate::policy::retry_after::{asks_to_slow_down, retry_after};
use crate::policy::sniff::{BodyKind, is_markup};
use crate::robots::{self, MAX_SIZE};
use crate::target::Origin;
use crate::upstream::ErrorKind;

/// One character past the size limit, in UTF-16 too, shows whether the last line is whole.
pub(super) const MAX_BODY: usize = MAX_SIZE + 2;
const MAX_VALIDATOR: usize = 256;
const MAX_AUTHENTICATE_LINES: usize = 4;
const MAX_AUTHENTICATE_LENGTH: usize = 1024;

pub(super) struct Reply {
    pub head: Parts,
    /// The body as the site sent it. It is empty if the head shows that the body is not the file.
    pub body: Vec<u8>,
    pub is_whole: bool,
    pub was_conditional: bool,
    pub was_redirected: bool,
    /// A redirect led to another path than the file's, as to a login page.
    pub was_diverted: bool,
    pub from_own_host: bool,
}

pub(super) struct Fetched {
    pub result: FetchResult,
    /// The status of the last response, if there was one.
    pub status: Option<u16>,
    /// The decoded file, if the result has a [`Version`].
    pub body: Option<Bytes>,
    /// Set if the answer may be the site's way of asking for credentials.
    pub restriction: Option<Restriction>,
    /// The file's origin, and those that redirects led to.
    pub origins: Vec<Origin>,
    /// Set if no complete answer came.
    pub error: Option<ErrorKind>,
    /// Set if the result is taken from the entry of the origin to which a redirect led.
    pub target: Option<Arc<Entry>>,
}

#[derive(Debug, thiserror::Error)]
enum Unreadable {
    #[error(transparent)]
    Corrupt(#[from] std::io::Error),
    #[error("it is far larger compressed than plain")]
    Padded,
    #[error("it cannot be decoded as {0}")]
    WrongCoding(String),
}

impl Fetched {
    /// Words the cause of a failure so that the site is not blamed for a host that it redirects to.
    /// A cause that tells of a redirect already stays as it is.
    pub fn attribute(&self, cause: &str) -> String {
        match &self.origins[..] {
            [site, .., last] if site.host != last.host && !cause.contains("a redirect ") => {
                format!("after a redirect to {last}, {}", cause.replace("the site", "that host"))
            }
            _ => cause.into(),
        }
    }

    /// The failure, if it may pass so that another try is worth making. A target's entry has had
    /// its tries.
    pub fn passing_failure(&self, resource: Resource) -> Option<&Failure> {
        let FetchResult::Failed(failure) = &self.result else { return None };
        let may_pass = match (self.error, resource) {
            _ if self.target.is_some() => false,
            (None, Resource::Robots) => matches!(self.status, Some(429 | 500..)),
            (None, _) => matches!(self.status, Some(408 | 429 | 500..)),
            (Some(kind), Resource::Robots) => kind == ErrorKind::Terminated,
            (Some(kind), _) => {
                !kind.is_timeout() && failure.permanent.is_none() && self.restriction.is_none()
            }
        };
        may_pass.then_some(failure)
    }

    /// The restriction that this fetch without credentials has met. A page that has not changed is
    /// still not the file.
    pub fn restriction_after(&self, previous: Option<Previous<'_>>) -> Option<Restriction> {
        let is_same_page =
            self.result == FetchResult::Unchanged && previous.is_some_and(|it| !it.has_rules);
        let same_page = || Restriction { status: Some(200), ..Restriction::default() };
        self.restriction.clone().or_else(|| is_same_page.then(same_page))
    }

    /// What this fetch shows, given that it carried a crawler's credentials.
    pub fn try_outcome(&self) -> TryOutcome {
        match (&self.result, &self.restriction) {
            (FetchResult::File { .. }, None) => TryOutcome::Shown,
            (FetchResult::Failed(_) | FetchResult::Challenged(_), None) => TryOutcome::Failed,
            _ => TryOutcome::NotShown,
        }
    }
}

impl Reply {
    pub async fn interpret(mut self, resource: Resource, room: &Room) -> Result<Fetched, Error> {
        let Parts { status, headers, .. } = &self.head;
        let challenge = Challenge::find(*status, headers, &[]);
        if !status.is_success() || challenge.is_some() {
            return Ok(self.fetched(self.without_file(challenge), None));
        }
        let codings = Codings::of(headers);
        if let Some(plain) = codings.decode_short(&self.body, SMALL_FILE) {
            self.body = plain;
            return Ok(self.interpret_body(resource, &Codings::default()));
        }
        room.admit_parsing().await;
        let fetched = blocking(move || self.interpret_body(resource, &codings)).await;
        fetched.ok_or_else(|| Error::Internal("the file could not be decoded".into()))
    }

    fn without_file(&self, challenge: Option<Challenge>) -> FetchResult {
        let status = self.head.status.as_u16();
        let mut failure = Failure::answered(status, challenge);
        match status {
            304 if self.was_conditional && challenge.is_none() => return FetchResult::Unchanged,
            _ if is_redirect(&self.head) => return FetchResult::Missing { status, challenge },
            _ if asks_to_slow_down(status) => {
                if let Some(wait) = retry_after(&self.head.headers, SystemTime::now()) {
                    failure.cause += &format!(" and a Retry-After of {} s", wait.as_secs());
                    let from_own_host = self.from_own_host;
                    failure.retry_after =
                        Some(RetryAfter { status: Some(status), wait, from_own_host });
                }
            }
            407 | 408 => {}
            400..500 => return FetchResult::Missing { status, challenge },
            _ => {}
        }
        match challenge {
            Some(_) => FetchResult::Challenged(failure),
            None => FetchResult::Failed(failure),
        }
    }

    fn interpret_body(mut self, resource: Resource, codings: &Codings) -> Fetched {
        let (file, kind) = match self.decode(resource, codings) {
            Ok(decoded) => decoded,
            Err(why) => {
                let failure = Failure::new(format!("the file is unreadable: {why}"));
                return self.fetched(FetchResult::Failed(failure), None);
            }
        };
        // A comment in a robots.txt may well quote a challenge.
        if (kind != BodyKind::PolicyFile || is_markup(&file))
            && let Some(challenge) = Challenge::find(self.head.status, &self.head.headers, &file)
        {
            return self.fetched(self.without_file(Some(challenge)), None);
        }
        let (etag, last_modified) = (self.validator(ETAG), self.validator(LAST_MODIFIED));
        let version = Version { etag, last_modified, ..Version::of(&file) };
        let status = self.head.status.as_u16();
        let result = match kind {
            BodyKind::Markup => FetchResult::WebPage { status, version },
            BodyKind::Other if self.is_labelled_html() || self.was_diverted => {
                FetchResult::WebPage { status, version }
            }
            BodyKind::PolicyFile | BodyKind::Other => FetchResult::File { status, version },
        };
        let is_blank = file.trim_ascii().is_empty();
        let mut fetched = self.fetched(result, Some(file));
        if kind == BodyKind::Other || (is_blank && self.was_diverted) {
            fetched.restriction = Some(self.restriction());
        }
        fetched
    }

    /// The bytes that are obeyed: decompressed, and cut to the size limit.
    fn decode(
        &mut self,
        resource: Resource,
        codings: &Codings,
    ) -> Result<(Bytes, BodyKind), Unreadable> {
        let decoded = codings.decode(std::mem::take(&mut self.body), self.is_whole, MAX_BODY);
        let Decoded { bytes, is_whole, skipped } = decoded?;
        if !is_whole && bytes.len() < MAX_BODY {
            return Err(Unreadable::Padded);
        }
        let bytes = Bytes::from(bytes);
        let file = bytes.slice_ref(robots::cut(&bytes));
        match (BodyKind::of(resource, &file), skipped) {
            (BodyKind::Other, Some(coding)) => Err(Unreadable::WrongCoding(coding)),
            (kind, _) => Ok((file, kind)),
        }
    }

    fn is_labelled_html(&self) -> bool {
        let value = self.head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = value.and_then(|value| value.split(';').next()).unwrap_or_default();
        media_type.trim().eq_ignore_ascii_case("text/html")
    }

    /// Validators from behind a redirect could later be shown to some other file.
    fn validator(&self, name: HeaderName) -> Option<String> {
        let value = self.head.headers.get(name)?.to_str().ok()?;
        (!self.was_redirected && value.len() <= MAX_VALIDATOR).then(|| value.to_owned())
    }

    fn fetched(&self, result: FetchResult, body: Option<Bytes>) -> Fetched {
        let status = self.head.status.as_u16();
        let is_restricted = match &result {
            FetchResult::Missing { status: 404 | 410, challenge: None } => {
                self.was_diverted || !self.from_own_host
            }
            FetchResult::Missing { .. } | FetchResult::WebPage { .. } => true,
            FetchResult::Challenged(failure) => failure.retry_after.is_none(),
            FetchResult::Failed(failure) => self.was_diverted && failure.retry_after.is_none(),
            FetchResult::File { .. } | FetchResult::Unchanged => false,
        };
        let restriction = is_restricted.then(|| self.restriction());
        Fetched {
            result,
            status: Some(status),
            body,
            restriction,
            origins: Vec::new(),
            error: None,
            target: None,
        }
    }

    fn restriction(&self) -> Restriction {
        let lines = self.head.headers.get_all(WWW_AUTHENTICATE).iter();
        let lines =
            lines.filter(|line| self.from_own_host && line.len() <= MAX_AUTHENTICATE_LENGTH);
        let lines = lines.filter_map(|line| line.to_str().ok()).take(MAX_AUTHENTICATE_LINES);
        let authenticate = lines.map(String::from).collect();
        Restriction { status: Some(self.head.status.as_u16()), authenticate, tries: Vec::new() }
    }
}
