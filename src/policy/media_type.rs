//! The media type of a response (RFC 9110, section 8.3.1).

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::text::split_first;

/// A type and a subtype have at most 127 characters each (RFC 6838, section 4.2).
const MAX_LENGTH: usize = 255;

/// `type/subtype`, in lower case.
#[derive(Debug, PartialEq, Eq)]
pub struct MediaType(String);

impl MediaType {
    /// Reads Content-Type, and returns `None` if it is absent or malformed. Of several types the
    /// last counts, as in a browser (Fetch Standard, "extract a MIME type").
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let lines = headers.get_all(CONTENT_TYPE).into_iter();
        let values = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
        values.rev().find_map(|value| {
            let essence = value.split(|&byte| byte == b';').next()?.trim_ascii();
            let essence = str::from_utf8(essence).ok().filter(|it| it.len() <= MAX_LENGTH)?;
            let (kind, subtype) = split_first(essence, b'/')?;
            (is_name(kind) && is_name(subtype)).then(|| Self(essence.to_ascii_lowercase()))
        })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// The value of the first `; name=value` in a header's text, without its quotes.
pub fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = header.split([';', ',']).filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().trim_matches('"'))
}

fn is_name(text: &str) -> bool {
    let is_allowed = |byte: u8| {
        byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'#' | b'$' | b'&' | b'-' | b'^' | b'_' | b'.' | b'+')
    };
    !text.is_empty() && text.bytes().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_and_case_are_dropped_and_nonsense_is_no_media_type() {
        for (header, expected) in [
            ("Text/HTML ; charset=\"ü\"", Some("text/html")),
            ("image/svg+xml, image/svg+xml", Some("image/svg+xml")),
            ("text/plain, text/html, */*", Some("text/html")),
            ("html", None),
            ("text/<b>", None),
            (&format!("text/{}", "x".repeat(MAX_LENGTH)), None),
        ] {
            let value = http::HeaderValue::from_bytes(header.as_bytes()).unwrap();
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, value)]);
            assert_eq!(MediaType::of(&headers).as_ref().map(MediaType::as_str), expected);
        }
    }
}
