//! Usage signals and notices in a response's headers.

use std::borrow::Cow;

use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, LINK};

use super::notice::{self, Notice, Notices};
use super::signal::{Signal, SignalSource, Signals};
use super::vocabulary;
use crate::policy::media_type::parameter;
use crate::robots::is_token;
use crate::text;

static CONTENT_SIGNAL: HeaderName = HeaderName::from_static("content-signal");
static CONTENT_USAGE: HeaderName = HeaderName::from_static("content-usage");
static CRAWLER_PRICE: HeaderName = HeaderName::from_static("crawler-price");
static TDM_RESERVATION: HeaderName = HeaderName::from_static("tdm-reservation");
static X_ROBOTS_TAG: HeaderName = HeaderName::from_static("x-robots-tag");

/// X-Robots-Tag directives that end in a colon, as an agent's name does.
const DIRECTIVES_WITH_VALUES: [&str; 4] =
    ["max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"];

/// What a response's headers say to these agents.
pub fn in_response(
    status: StatusCode,
    headers: &HeaderMap,
    agents: &[String],
) -> (Vec<Signal>, Vec<Notice>) {
    // Most responses have none, and one pass over the names is cheaper than a lookup for each.
    let names =
        [&CONTENT_SIGNAL, &CONTENT_USAGE, &CRAWLER_PRICE, &LINK, &TDM_RESERVATION, &X_ROBOTS_TAG];
    match headers.keys().any(|name| names.contains(&name)) {
        true => (signals(headers, agents), notices(status, headers, agents)),
        false => Default::default(),
    }
}

fn signals(headers: &HeaderMap, agents: &[String]) -> Vec<Signal> {
    let mut signals = Signals::default();
    let mut add = |name: &str, value: &str, reserves| {
        signals.add(&format!("{name}: {value}"), SignalSource::Header, None, reserves);
    };

    for value in values(headers, &CONTENT_SIGNAL) {
        if let Some(reserves) = vocabulary::content_signal(&value) {
            add("Content-Signal", &value, reserves);
        }
    }

    // Several lines make one dictionary (RFC 9651, section 4.2).
    let usage = values(headers, &CONTENT_USAGE).collect::<Vec<_>>().join(", ");
    if !usage.is_empty()
        && let Some(reserves) = vocabulary::content_usage(&usage)
    {
        add("Content-Usage", &usage, reserves);
    }

    // A CDN and the site behind it may each set the field, on two lines or joined into one.
    for value in values(headers, &TDM_RESERVATION) {
        let says = |flag| value.split(',').any(|item| item.trim() == flag);
        if says("1") || says("0") {
            add("tdm-reservation", &value, vocabulary::mining(says("1")));
        }
    }

    for value in values(headers, &X_ROBOTS_TAG) {
        let says = |word| directives(&value, agents).any(|found| found.eq_ignore_ascii_case(word));
        if says("noai") || (says("noimageai") && is_image(headers)) {
            add("X-Robots-Tag", &value, vocabulary::mining(true));
        }
    }
    signals.into_vec()
}

fn notices(status: StatusCode, headers: &HeaderMap, agents: &[String]) -> Vec<Notice> {
    let mut notices = Notices::new(SignalSource::Header);
    for value in values(headers, &X_ROBOTS_TAG) {
        directives(&value, agents).for_each(|directive| notices.add_directive(directive));
    }
    // `<url>; rel="license"; type="application/rsl+xml", <url>; …` (RFC 8288, section 3).
    for value in values(headers, &LINK) {
        for (url, parameters) in value.split('<').filter_map(|link| link.split_once('>')) {
            if parameter(parameters, "type").is_some_and(notice::is_rsl) {
                notices.add_license(url);
            }
        }
    }
    if status == StatusCode::PAYMENT_REQUIRED
        && let Some(price) = values(headers, &CRAWLER_PRICE).next()
    {
        notices.add_price(&price);
    }
    notices.into_vec()
}

fn values<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = Cow<'a, str>> {
    headers.get_all(name).into_iter().map(|value| text::lossy(value.as_bytes()))
}

/// The directives of one X-Robots-Tag line that apply to these agents. An agent's name governs the
/// directives after it, up to the next name.
fn directives<'a>(line: &'a str, agents: &[String]) -> impl Iterator<Item = &'a str> {
    let mut applies = true;
    let applicable = line.split(',').filter_map(move |item| {
        let mut directive = item;
        if let Some((name, rest)) = item.split_once(':')
            && let name = name.trim()
            && is_agent_name(name)
        {
            applies = name == "*" || agents.iter().any(|agent| agent.eq_ignore_ascii_case(name));
            directive = rest;
        }
        applies.then_some(directive)
    });
    applicable.flat_map(vocabulary::directives)
}

fn is_agent_name(name: &str) -> bool {
    let is_directive = DIRECTIVES_WITH_VALUES.iter().any(|known| known.eq_ignore_ascii_case(name));
    name == "*" || (is_token(name) && !is_directive)
}

fn is_image(headers: &HeaderMap) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(.."image/".len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(b"image/"))
}
