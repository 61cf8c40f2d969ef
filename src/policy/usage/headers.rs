//! Usage signals in a response's headers.

use std::borrow::Cow;

use http::header::{CONTENT_TYPE, HeaderMap, HeaderName};

use super::signal::{Signal, SignalSource, Signals};
use super::vocabulary;
use crate::robots::is_token;
use crate::text;

static CONTENT_USAGE: HeaderName = HeaderName::from_static("content-usage");
static TDM_RESERVATION: HeaderName = HeaderName::from_static("tdm-reservation");
static X_ROBOTS_TAG: HeaderName = HeaderName::from_static("x-robots-tag");

/// X-Robots-Tag directives that end in a colon, as an agent's name does.
const DIRECTIVES_WITH_VALUES: [&str; 4] =
    ["max-snippet", "max-image-preview", "max-video-preview", "unavailable_after"];

/// The signals in a response's headers that are addressed to these agents.
pub fn in_response(headers: &HeaderMap, agents: &[String]) -> Vec<Signal> {
    // Most responses have none, and one pass over the names is cheaper than a lookup for each.
    let is_signal = |name| [&CONTENT_USAGE, &TDM_RESERVATION, &X_ROBOTS_TAG].contains(&name);
    if !headers.keys().any(is_signal) {
        return Vec::new();
    }
    let mut signals = Signals::default();
    let mut add = |name: &str, value: &str, reserves| {
        signals.add(&format!("{name}: {value}"), SignalSource::Header, None, reserves);
    };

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
    applicable.flat_map(str::split_whitespace)
}

fn is_agent_name(name: &str) -> bool {
    let is_directive = DIRECTIVES_WITH_VALUES.iter().any(|known| known.eq_ignore_ascii_case(name));
    name == "*" || (is_token(name) && !is_directive)
}

fn is_image(headers: &HeaderMap) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(.."image/".len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(b"image/"))
}
