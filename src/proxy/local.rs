//! The responses that the gate writes itself: refusals, robots.txt from the cache, and its help.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, PROXY_AUTHENTICATE, RETRY_AFTER,
    WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::body::{self, Body};
use super::server::Proxy;
use crate::gate::{Refusal, Refused};
use crate::policy::client::RefusalBody;
use crate::policy::verdict::Reason;
use crate::robots_cache::RobotsReply;
use crate::text::{clipped, printable, printable_json};

const HELP: &str = "\
This is crawlgate, a proxy that makes crawlers obey robots.txt.

Point a crawler at the URL of this page, with the same scheme in both variables:
    export http_proxy=URL https_proxy=URL

For HTTPS the crawler must trust the gate's certificate authority:
    curl --noproxy '*' -O URL/ca.pem

On the gate's own machine, `crawlgate env` prints the variables that common clients need.
";

const TEXT: &str = "text/plain; charset=utf-8";
/// Rules are cut to this length, because one can be as long as its file and clients limit headers.
const MAX_RULE_LENGTH: usize = 300;
/// An explanation may quote a site, so as a header it is cut too.
const MAX_DETAIL_LENGTH: usize = 600;

const REASON: HeaderName = HeaderName::from_static("crawlgate-reason");
const ID: HeaderName = HeaderName::from_static("crawlgate-id");
const AGENT: HeaderName = HeaderName::from_static("crawlgate-agent");
const RULE: HeaderName = HeaderName::from_static("crawlgate-rule");
const DETAIL: HeaderName = HeaderName::from_static("crawlgate-detail");
const SETTING: HeaderName = HeaderName::from_static("crawlgate-setting");
const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

/// How a client wants the gate's own responses.
#[derive(Clone, Copy)]
pub struct Format {
    json: bool,
    head_only: bool,
}

impl Format {
    pub fn of<B>(request: &Request<B>) -> Self {
        let accepts = request.headers().get(ACCEPT).and_then(|accept| accept.to_str().ok());
        let mut types = accepts.unwrap_or_default().split([',', ';']).map(str::trim_ascii);
        let json = types.any(|it| it == "application/json" || it.ends_with("+json"));
        Self { json, head_only: request.method() == Method::HEAD }
    }

    fn respond(
        self,
        status: StatusCode,
        content_type: &'static str,
        body: Bytes,
    ) -> Response<Body> {
        let mut headers = HeaderMap::with_capacity(10);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(CONTENT_LENGTH, body.len().into());
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        let mut response =
            Response::new(if self.head_only { body::empty() } else { body::local(body) });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }
}

pub fn refusal(refused: &Refused, format: Format) -> Response<Body> {
    let Refusal { reason, status, proxy_error, retry_after, .. } = refused.refusal;
    let mut response = match refused.body {
        RefusalBody::Empty => format.respond(status, TEXT, Bytes::new()),
        RefusalBody::Text if format.json => {
            format.respond(status, "application/json", json(refused).into())
        }
        RefusalBody::Text => format.respond(status, TEXT, text(refused).into()),
    };

    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(REASON, HeaderValue::from_static(reason.as_str()));
    let mut set = |name, value: &str| {
        if let Ok(value) = value.try_into() {
            headers.insert(name, value);
        }
    };
    set(ID, refused.id.hex().as_str());
    set(PROXY_STATUS, &["crawlgate; error=", proxy_error].concat());
    if let Some(wait) = retry_after {
        set(RETRY_AFTER, itoa::Buffer::new().format(whole_seconds(wait)));
    }
    if reason == Reason::AuthRequired {
        set(PROXY_AUTHENTICATE, r#"Basic realm="crawlgate", charset="UTF-8""#);
    }
    let mut set_encoded = |name, text: &str, most| {
        set(name, &Cow::from(utf8_percent_encode(&clipped(text, most), CONTROLS)));
    };
    if matches!(reason, Reason::RobotsDisallowed | Reason::RobotsUnreachable) {
        set_encoded(AGENT, refused.matched_agent.as_deref().unwrap_or("*"), MAX_RULE_LENGTH);
    }
    if let Some((rule, _)) = refused.rule.as_ref() {
        set_encoded(RULE, rule, MAX_RULE_LENGTH);
    }
    if refused.body == RefusalBody::Empty {
        set_encoded(DETAIL, &refused.refusal.why, MAX_DETAIL_LENGTH);
        if let Some(setting) = refused.refusal.setting {
            set_encoded(SETTING, setting, MAX_DETAIL_LENGTH);
        }
    }
    response
}

/// Answers a crawler's own request for robots.txt with the file, or with the status that the site
/// gave in its place.
pub fn robots_txt(reply: RobotsReply, format: Format) -> Response<Body> {
    let mut response = format.respond(reply.status, "text/plain", reply.file);
    for challenge in reply.authenticate.into_iter().filter_map(|it| it.try_into().ok()) {
        response.headers_mut().append(WWW_AUTHENTICATE, challenge);
    }
    response
}

/// The response for one of the proxy port's own pages.
pub fn own_page(head: &Parts, proxy: &Proxy, format: Format) -> Option<Response<Body>> {
    if head.uri.authority().is_some() || !matches!(head.method, Method::GET | Method::HEAD) {
        return None;
    }
    let (content_type, page) = match head.uri.path() {
        "/" => (TEXT, HELP.into()),
        "/ca.pem" => ("application/x-pem-file", proxy.authority().pem().to_owned().into()),
        _ => return None,
    };
    Some(format.respond(StatusCode::OK, content_type, page))
}

fn text(refused: &Refused) -> String {
    let refusal = &refused.refusal;
    let mut page = String::with_capacity(512);
    let mut line = |parts: &[&str]| {
        parts.iter().for_each(|part| page.push_str(part));
        page.push('\n');
    };
    let mut url = String::with_capacity(128);
    let _ = match &refused.url {
        Some(target) => write!(url, "{target}"),
        None => url.write_str("this request"),
    };
    line(&["crawlgate refused ", &printable(&url)]);
    line(&["reason:  ", refusal.reason.as_str()]);
    line(&["why:     ", &printable(&refusal.why)]);
    if let Some((rule, number)) = &refused.rule {
        let rule = clipped(rule, MAX_RULE_LENGTH);
        line(&["rule:    ", &rule, " (line ", itoa::Buffer::new().format(*number), ")"]);
        line(&["agent:   ", &printable(refused.matched_agent.as_deref().unwrap_or("*"))]);
    }
    if let Some(wait) = refusal.retry_after {
        let wait = humantime::format_duration(Duration::from_secs(whole_seconds(wait)));
        line(&["retry:   in ", &wait.to_string()]);
    }
    if let Some(setting) = refusal.setting {
        line(&["setting: ", setting]);
    }
    line(&["id:      ", refused.id.hex().as_str()]);
    page
}

fn json(refused: &Refused) -> String {
    let refusal = &refused.refusal;
    let (rule, rule_line) = refused.rule.clone().unzip();
    let object = serde_json::json!({
        "id": refused.id.to_string(),
        "url": refused.url.as_ref().map(ToString::to_string),
        "reason": refusal.reason,
        "detail": refusal.why,
        "matched_agent": refused.matched_agent,
        "rule": rule,
        "rule_line": rule_line,
        "retry_after": refusal.retry_after.map(whole_seconds),
        "setting": refusal.setting,
    });
    format!("{}\n", printable_json(&object.to_string()))
}

/// Rounds a wait up, so that a client that obeys Retry-After does not come back too early.
fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into()).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_chosen_by_any_type_in_accept() {
        for (accept, json) in [
            ("application/json", true),
            ("text/html, application/json;q=0.9", true),
            ("application/problem+json , */*", true),
            ("text/html,application/xhtml+xml;q=0.9", false),
            ("*/*", false),
        ] {
            let request = Request::builder().header(ACCEPT, accept).body(()).unwrap();
            assert_eq!(Format::of(&request).json, json, "{accept}");
        }
    }
}
