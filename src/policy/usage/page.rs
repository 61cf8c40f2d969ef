//! Which responses are pages, and what the start of one says.
//!
//! A scan keeps no state: given more of the body, it starts again. So a page that arrives slowly
//! holds its own bytes, and never a decoder's window.

use std::io::Read;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use http::header::{CONTENT_RANGE, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::html::{self, Syntax};
use super::meta::MetaTags;
use super::notice::Notice;
use super::signal::Signal;
use crate::codings::{Codings, Decoded, MAX_OVERHEAD};
use crate::policy::media_type::{MediaType, parameter};
use crate::text;

/// How much of a page is read, once its codings are undone.
const MAX_TEXT: usize = 256 * 1024;
/// What a quick scan reads at most, before and after decoding.
const QUICK_BODY: usize = 32 * 1024;
const QUICK_TEXT: u64 = 64 * 1024;

/// A response in HTML or XHTML, as its head describes it.
pub struct Page {
    pub extent: Extent,
    codings: Codings,
    /// Every other charset spells tags as ASCII does.
    utf16: Option<&'static Encoding>,
    syntax: Syntax,
    agents: Arc<[String]>,
}

/// How much of the page the response has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    FirstRange,
    LaterRange,
}

#[derive(Debug, Default, PartialEq)]
pub struct Scan {
    pub signals: Vec<Signal>,
    pub notices: Vec<Notice>,
    pub end: ScanEnd,
}

/// What a scan stopped at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScanEnd {
    BodyTag,
    /// The end of the bytes that it was given.
    #[default]
    Input,
    SizeLimit,
    /// The bytes are not in their codings, unless more are to come.
    Undecodable,
}

/// Why a page was not read to the end of its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unscanned {
    TooLong,
    Timeout,
    /// The response is a range that does not hold all of the head.
    Range,
    /// The site broke the response off.
    CutShort,
    Undecodable,
    /// Its turn did not come.
    Busy,
}

impl Page {
    /// No scan needs more of a body than this.
    pub const MAX_BODY: usize = MAX_TEXT + MAX_OVERHEAD;

    /// `None` for another type of content, and for a response that only says where the page is or
    /// what it costs.
    pub fn of(
        status: StatusCode,
        media_type: &MediaType,
        headers: &HeaderMap,
        agents: &Arc<[String]>,
    ) -> Option<Self> {
        let (syntax, extent) = match media_type.as_str() {
            "text/html" => (Syntax::Html, Extent::of(status, headers)),
            "application/xhtml+xml" => (Syntax::Xhtml, Extent::of(status, headers)),
            // Its parts may be those of a page.
            "multipart/byteranges" => (Syntax::Html, Extent::LaterRange),
            _ => return None,
        };
        let is_redirect = status.is_redirection() && headers.contains_key(LOCATION);
        if is_redirect || status.is_informational() || status == StatusCode::PAYMENT_REQUIRED {
            return None;
        }
        let content_type = text::lossy(headers.get(CONTENT_TYPE)?.as_bytes());
        let utf16 = parameter(&content_type, "charset")
            .and_then(|label| Encoding::for_label(label.as_bytes()))
            .filter(|encoding| [UTF_16LE, UTF_16BE].contains(encoding));
        Some(Self { extent, codings: Codings::of(headers), utf16, syntax, agents: agents.clone() })
    }

    /// Gives what [`Page::scan`] would, if `<body>` is reached with so little work that a runtime
    /// thread can do it.
    pub fn scan_quickly(&self, body: &[u8]) -> Option<Scan> {
        let text = self.codings.reader(&body[..body.len().min(QUICK_BODY)])?;
        Some(self.scan_text(text.take(QUICK_TEXT), ScanEnd::Input))
            .filter(|scan| scan.end == ScanEnd::BodyTag)
    }

    /// Unless it `is_whole`, `body` may end anywhere. This can take long, so it belongs in a blocking
    /// task.
    pub fn scan(&self, body: &[u8], is_whole: bool) -> Scan {
        let decode = |is_whole| self.codings.decode(body.to_vec(), is_whole, MAX_TEXT).ok();
        let whole = is_whole.then(|| decode(true)).flatten();
        let is_damaged = is_whole && whole.is_none();
        // Clients keep what comes before the damage, so that is read too.
        let Some(Decoded { bytes, is_whole: is_all, skipped }) = whole.or_else(|| decode(false))
        else {
            return Scan { end: ScanEnd::Undecodable, ..Scan::default() };
        };
        let end = if is_damaged || skipped.is_some() {
            ScanEnd::Undecodable
        } else if !is_all && (is_whole || bytes.len() == MAX_TEXT) {
            ScanEnd::SizeLimit
        } else {
            ScanEnd::Input
        };
        self.scan_text(&bytes[..], end)
    }

    /// `end` is what the text stops at, if it has no `<body>`.
    fn scan_text(&self, text: impl Read, end: ScanEnd) -> Scan {
        let text =
            DecodeReaderBytesBuilder::new().encoding(self.utf16).bom_override(true).build(text);
        let mut tags = MetaTags::new(&self.agents);
        let has_body = html::read_head(text, self.syntax, |tag| tags.add(tag));
        let (signals, notices) = tags.finish();
        Scan { signals, notices, end: if has_body { ScanEnd::BodyTag } else { end } }
    }
}

impl Unscanned {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::TooLong => "too_long",
            Self::Timeout => "timeout",
            Self::Range => "range",
            Self::CutShort => "cut_short",
            Self::Undecodable => "undecodable",
            Self::Busy => "busy",
        }
    }
}

impl Extent {
    fn of(status: StatusCode, headers: &HeaderMap) -> Self {
        if status != StatusCode::PARTIAL_CONTENT {
            return Self::Whole;
        }
        // `bytes 0-499/1234` (RFC 9110, section 14.4).
        let range = headers.get(CONTENT_RANGE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let mut numbers = range.split([' ', '-', '/']).skip(1).map(|it| it.parse::<u64>().ok());
        match [(); 3].map(|()| numbers.next().flatten()) {
            [Some(0), Some(last), Some(length)] if last.checked_add(1) == Some(length) => {
                Self::Whole
            }
            [Some(1..), ..] => Self::LaterRange,
            _ => Self::FirstRange,
        }
    }
}
