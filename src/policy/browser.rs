//! What a browser is asking for, and which gaps such a request keeps.

use http::header::{ACCEPT, ACCEPT_LANGUAGE, REFERER, UPGRADE_INSECURE_REQUESTS, USER_AGENT};
use http::{HeaderMap, HeaderName};

use super::pacing::PaceSubresources;

const SEC_FETCH_DEST: HeaderName = HeaderName::from_static("sec-fetch-dest");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrowserRequest {
    /// A page or a frame.
    Document,
    /// An image, a style sheet, a script or a font.
    Static,
    /// Anything else that a page loads, such as a video or what its scripts fetch.
    Dynamic,
}

/// What the gate knows of the page for which a subresource is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    /// The caller has not had a document lately.
    Closed,
    /// The caller has had a document, whose allowance is used up.
    Open,
    Loading,
}

/// The gaps that a request keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gaps {
    All,
    CrawlDelay,
    None,
}

impl BrowserRequest {
    /// `None` if no browser is asking. Browsers send no `Sec-Fetch-Dest` over plain HTTP, so without
    /// that header the answer is a guess from the others. A crawler may have renamed its browser.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        if let Some(destination) = headers.get(SEC_FETCH_DEST) {
            return Some(match destination.as_bytes() {
                b"document" | b"iframe" | b"frame" => Self::Document,
                b"image" | b"style" | b"script" | b"font" => Self::Static,
                _ => Self::Dynamic,
            });
        }
        let is_mozilla =
            headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"));
        let has_referer = headers.contains_key(REFERER);
        let is_navigating = headers.contains_key(UPGRADE_INSECURE_REQUESTS);
        if !is_mozilla && !has_referer && !is_navigating {
            return None;
        }
        let accepted = headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let accepted = accepted.to_ascii_lowercase();
        if accepted.contains("text/html") {
            (is_mozilla || is_navigating).then_some(Self::Document)
        } else if accepted.starts_with("image/") || accepted.starts_with("text/css") {
            has_referer.then_some(Self::Static)
        } else {
            let is_browser = is_mozilla || headers.contains_key(ACCEPT_LANGUAGE);
            (has_referer && is_browser).then_some(Self::Dynamic)
        }
    }

    pub fn gaps(self, setting: PaceSubresources, page: PageState) -> Gaps {
        match (self, setting, page) {
            (Self::Document, ..) | (_, PaceSubresources::All, _) => Gaps::All,
            (Self::Static, PaceSubresources::None, _) => Gaps::None,
            (_, PaceSubresources::CrawlDelay, _) | (.., PageState::Loading) => Gaps::CrawlDelay,
            _ => Gaps::All,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::BrowserRequest::{Document, Dynamic, Static};
    use super::*;
    use crate::policy::retry_after::tests::headers;

    #[test]
    fn a_browser_is_known_by_its_headers_under_any_name() {
        for (lines, expected) in [
            ("sec-fetch-dest: image", Some(Static)),
            ("sec-fetch-dest: empty", Some(Dynamic)),
            ("sec-fetch-dest: video | accept: text/html", Some(Dynamic)),
            ("sec-fetch-dest: iframe | user-agent: Mozilla/5.0 | referer: /", Some(Document)),
            ("user-agent: Mozilla/5.0 | referer: / | accept: image/*", Some(Static)),
            ("user-agent: Mozilla/5.0 | referer: /", Some(Dynamic)),
            ("user-agent: Mozilla/5.0 | referer: / | accept: */*, Text/HTML", Some(Document)),
            ("user-agent: Mozilla/5.0 | accept: image/*", None),
            ("upgrade-insecure-requests: 1 | accept: text/html", Some(Document)),
            ("user-agent: OtterBot | referer: / | accept: text/css,*/*", Some(Static)),
            ("user-agent: OtterBot | referer: / | accept-language: en", Some(Dynamic)),
            ("user-agent: Scrapy | referer: / | accept: text/html | accept-language: en", None),
            ("user-agent: Wget/1.21 | referer: / | accept: */*", None),
        ] {
            assert_eq!(BrowserRequest::of(&headers(lines)), expected, "{lines}");
        }
    }

    #[test]
    fn each_setting_lifts_its_own_gaps() {
        use Gaps::{All, CrawlDelay, None};
        for (setting, while_loading, later) in [
            (PaceSubresources::All, [All, All], [All, All]),
            (PaceSubresources::Page, [CrawlDelay, CrawlDelay], [All, All]),
            (PaceSubresources::CrawlDelay, [CrawlDelay, CrawlDelay], [CrawlDelay, CrawlDelay]),
            (PaceSubresources::None, [None, CrawlDelay], [None, All]),
        ] {
            let gaps = |page| [Static, Dynamic].map(|request| request.gaps(setting, page));
            assert_eq!((gaps(PageState::Loading), gaps(PageState::Open)), (while_loading, later));
            assert_eq!(Document.gaps(setting, PageState::Loading), All);
        }
    }
}
