//! Challenges: what a firewall answers in a site's place, to see whether the client is a browser.

use std::fmt;

use http::{HeaderMap, StatusCode};

/// The first that matches names the challenge.
const CHALLENGES: [Challenge; 5] = [
    Challenge { by: "Cloudflare", marker: Marker::HeaderValue("cf-mitigated", "challenge") },
    Challenge { by: "AWS WAF", marker: Marker::Header("x-amzn-waf-action") },
    Challenge { by: "Vercel", marker: Marker::Header("x-vercel-mitigated") },
    Challenge { by: "Anubis", marker: Marker::ScriptId("anubis_challenge") },
    Challenge { by: "a firewall", marker: Marker::Status(StatusCode::ACCEPTED) },
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Challenge {
    by: &'static str,
    marker: Marker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Marker {
    Header(&'static str),
    HeaderValue(&'static str, &'static str),
    ScriptId(&'static str),
    Status(StatusCode),
}

impl Challenge {
    /// `html` is the body if that has been read and is a web page, and else empty.
    pub fn find(status: StatusCode, headers: &HeaderMap, html: &[u8]) -> Option<Self> {
        // A lookup by text would parse and hash the name, which costs more than comparing a few.
        let has = |name| headers.keys().any(|key| key.as_str() == name);
        CHALLENGES.into_iter().find(|challenge| match challenge.marker {
            Marker::Header(name) | Marker::HeaderValue(name, _) if !has(name) => false,
            Marker::Header(_) => true,
            Marker::HeaderValue(name, value) => (headers.get_all(name).iter())
                .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
                .any(|item| item.trim_ascii().eq_ignore_ascii_case(value.as_bytes())),
            Marker::ScriptId(id) => has_script(html, id),
            Marker::Status(marker) => status == marker,
        })
    }

    /// Whether a header marks the response as a challenge. For a page, 202 is an ordinary status.
    pub fn is_in(headers: &HeaderMap) -> bool {
        Self::find(StatusCode::OK, headers, &[]).is_some()
    }
}

impl fmt::Display for Challenge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a challenge from {}", self.by)?;
        match self.marker {
            Marker::Header(name) | Marker::HeaderValue(name, _) | Marker::ScriptId(name) => {
                write!(f, " ({name})")
            }
            Marker::Status(_) => Ok(()),
        }
    }
}

/// Whether an answer turns the crawler away.
pub fn is_refusal(status: u16, is_challenge: bool) -> bool {
    status == 403 || is_challenge
}

fn has_script(html: &[u8], id: &str) -> bool {
    let is_separator = |byte: &u8| byte.is_ascii_whitespace() || b"=\"'/".contains(byte);
    let pieces = html.split(|&byte| byte == b'<').skip(1);
    pieces.filter_map(|piece| piece.split(|&byte| byte == b'>').next()).any(|tag| {
        let words = || tag.split(is_separator).filter(|word| !word.is_empty());
        words().next().is_some_and(|element| element.eq_ignore_ascii_case(b"script"))
            && (words().zip(words().skip(1)))
                .any(|(name, value)| name.eq_ignore_ascii_case(b"id") && value == id.as_bytes())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_found_however_its_tag_is_spelled() {
        for (html, is_challenge) in [
            (r#"<script id="anubis_challenge" type="application/json">{}</script>"#, true),
            ("<SCRIPT type=application/json\n  ID = 'anubis_challenge'>", true),
            ("<script id=anubis_challenge>", true),
            (r#"<script id="anubis_challenge_docs">"#, false),
            (r#"<script data-id="anubis_challenge">"#, false),
            (r#"<h2 id="anubis_challenge">"#, false),
            (r#"<script>let id = "anubis_challenge"</script>"#, false),
        ] {
            let found = Challenge::find(StatusCode::OK, &HeaderMap::new(), html.as_bytes());
            assert_eq!(found.is_some(), is_challenge, "{html}");
        }
    }
}
