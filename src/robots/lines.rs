//! Reads a file's bytes as numbered keys and values, however it was saved.

use std::borrow::Cow;
use std::iter;

use memchr::{memchr, memchr2};

/// How many bytes of a robots.txt the proxy reads. RFC 9309, section 2.5, asks for at least 500
/// KiB.
pub const MAX_SIZE: usize = 1 << 20;

/// A line with a known key.
pub struct Directive<'a> {
    pub number: u32,
    pub key: Field,
    pub value: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    UserAgent,
    Allow,
    Disallow,
    CrawlDelay,
    RequestRate,
    Sitemap,
    License,
    Usage(UsageField),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageField {
    ContentSignal,
    ContentUsage,
}

/// Keys match by prefix and in any case. Prefixes and misspellings are Google's leniencies.
const KEYS: &[(&str, Field)] = &[
    ("disallow", Field::Disallow),
    ("allow", Field::Allow),
    ("user-agent", Field::UserAgent),
    ("sitemap", Field::Sitemap),
    ("crawl-delay", Field::CrawlDelay),
    ("request-rate", Field::RequestRate),
    ("content-signal", Field::Usage(UsageField::ContentSignal)),
    ("content-usage", Field::Usage(UsageField::ContentUsage)),
    ("license", Field::License),
    ("useragent", Field::UserAgent),
    ("user agent", Field::UserAgent),
    ("dissallow", Field::Disallow),
    ("dissalow", Field::Disallow),
    ("disalow", Field::Disallow),
    ("diasllow", Field::Disallow),
    ("disallaw", Field::Disallow),
    ("site-map", Field::Sitemap),
    // Google does not accept the spellings below, but usage lines change no Allow or Disallow.
    ("content signal", Field::Usage(UsageField::ContentSignal)),
    ("content_signal", Field::Usage(UsageField::ContentSignal)),
    ("content usage", Field::Usage(UsageField::ContentUsage)),
    ("content_usage", Field::Usage(UsageField::ContentUsage)),
];

impl UsageField {
    pub fn name(self) -> &'static str {
        match self {
            Self::ContentSignal => "Content-Signal",
            Self::ContentUsage => "Content-Usage",
        }
    }
}

/// The first [`MAX_SIZE`] bytes of a file, less a line that is cut there.
pub fn cut(file: &[u8]) -> &[u8] {
    cut_at(file, MAX_SIZE)
}

/// At most `limit` bytes of whole lines. Half a line could be a broader rule than the site wrote.
pub fn cut_at(file: &[u8], limit: usize) -> &[u8] {
    if file.len() <= limit {
        return file;
    }
    let utf16 = utf16_reader(file);
    let width = if utf16.is_some() { 2 } else { 1 };
    let is_line_end = |unit: &[u8]| match (utf16, unit) {
        (Some(read), &[a, b]) => matches!(read([a, b]), 0x0A | 0x0D),
        _ => matches!(unit, b"\n" | b"\r"),
    };
    // The unit just past the limit shows whether the last line is whole.
    let last_end = file.chunks_exact(width).take(limit / width + 1).rposition(is_line_end);
    &file[..last_end.map_or(0, |unit| limit.min((unit + 1) * width))]
}

/// Drops a byte-order mark, even a damaged one, and turns UTF-16 into UTF-8.
pub fn decode(file: &[u8]) -> Cow<'_, [u8]> {
    let Some(read) = utf16_reader(file) else {
        let mark = iter::zip(file, b"\xEF\xBB\xBF").take_while(|(a, b)| a == b).count();
        return Cow::Borrowed(&file[mark..]);
    };
    let units = file[2..].as_chunks().0.iter().copied().map(read);
    let chars = char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER));
    Cow::Owned(chars.collect::<String>().into_bytes())
}

/// The lines of a decoded file that have a known key.
pub fn read(file: &[u8]) -> impl Iterator<Item = Directive<'_>> {
    let is_html = trim(file).starts_with(b"<");
    iter::zip(1.., split_lines(file)).filter_map(move |(number, line)| {
        let line = if is_html { between_tags(line) } else { line };
        let (key, value) = split_line(trim(before(b'#', line)))?;
        let (_, key) = *KEYS.iter().find(|(name, _)| {
            key.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes()))
        })?;
        // A License line must name a URL: `License: MIT` is the header of some other kind of file.
        (key != Field::License || is_url(value)).then_some(Directive { number, key, value })
    })
}

/// Whether a decoded file has a line of a robots.txt, or nothing but comments.
pub fn is_robots_txt(file: &[u8]) -> bool {
    // In a file with tags, a line also needs a fitting value: "Allow cookies" has a known key too.
    let has_tags = memchr(b'<', file).is_some();
    let has_fitting_value = |Directive { key, value, .. }| match key {
        Field::UserAgent => value == b"*",
        Field::Allow => matches!(value, [b'/' | b'*', ..]),
        Field::Disallow => matches!(value, [] | [b'/' | b'*', ..]),
        Field::CrawlDelay | Field::RequestRate => matches!(value, [b'0'..=b'9' | b'.', ..]),
        Field::Sitemap => is_url(value),
        // A License line proves nothing, since page templates state their licence in the same form.
        Field::License => false,
        Field::Usage(_) => value.contains(&b'='),
    };
    read(file).any(|directive| !has_tags || has_fitting_value(directive))
        || split_lines(file).all(|line| trim(before(b'#', line)).is_empty())
}

pub fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn is_url(value: &[u8]) -> bool {
    value.starts_with(b"http") || value.starts_with(b"/")
}

fn utf16_reader(file: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match file {
        [0xFF, 0xFE, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}

fn split_lines(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (line, end) = rest.split_at(memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()));
        rest = end.strip_prefix(b"\r\n").or(end.get(1..)).unwrap_or_default();
        Some(line)
    })
}

/// Strips the tags from a line of a file that is wrapped in HTML, as in `<pre>User-agent: *`.
fn between_tags(mut line: &[u8]) -> &[u8] {
    while trim(line).starts_with(b"<")
        && let Some(end) = memchr(b'>', line)
    {
        line = trim(&line[end + 1..]);
    }
    before(b'<', line)
}

fn split_line(line: &[u8]) -> Option<(&[u8], &[u8])> {
    // Google's leniency: a line of two words needs no colon.
    let two_words = || {
        let mut words = line.split(is_space).filter(|word| !word.is_empty());
        let pair = (words.next()?, words.next()?);
        words.next().is_none().then_some(pair)
    };
    let Some(colon) = memchr(b':', line) else { return two_words() };
    let (key, value) = (&line[..colon], trim(&line[colon + 1..]));
    // In `Disallow /wiki/Special:Search` and `Sitemap https://a.test/`, the colon is the value's.
    let is_in_value = key.contains(&b'/') || key.ends_with(b"http") || key.ends_with(b"https");
    is_in_value.then(two_words).flatten().or(Some((key, value)))
}

fn before(stop: u8, line: &[u8]) -> &[u8] {
    &line[..memchr(stop, line).unwrap_or(line.len())]
}

fn trim(bytes: &[u8]) -> &[u8] {
    let start = bytes.iter().position(|byte| !is_space(byte)).unwrap_or(0);
    let end = bytes.iter().rposition(|byte| !is_space(byte)).map_or(0, |last| last + 1);
    &bytes[start..end]
}
