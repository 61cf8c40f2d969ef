//! The listener's responses, each with the security headers for browsers.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
use serde::Serialize;

use crate::text::{printable, printable_json};

pub type Reply = Response<Full<Bytes>>;

/// The page may run its own script and style and talk to its own origin, and nothing else. With
/// Trusted Types on and no policy allowed, no string can be parsed as HTML at all.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// An error response, with a message of one line.
pub struct ErrorReply(Box<Reply>);

pub fn content(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    reply.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    reply
}

pub fn text(status: StatusCode, text: impl Display) -> Reply {
    let mut reply = content("text/plain; charset=utf-8", format!("{text}\n"));
    *reply.status_mut() = status;
    reply
}

pub fn json(value: &impl Serialize) -> Reply {
    let json = serde_json::to_string(value).expect("plain values serialize into memory");
    content("application/json", format!("{}\n", printable_json(&json)))
}

impl ErrorReply {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self(Box::new(text(status, printable(&message.to_string()))))
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn with(mut self, name: HeaderName, value: &'static str) -> Self {
        self.0.headers_mut().insert(name, HeaderValue::from_static(value));
        self
    }

    pub fn into_reply(self) -> Reply {
        *self.0
    }
}
