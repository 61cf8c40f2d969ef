//! The head of a response: finding out what follows it, and rewriting an untidy one.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};

use super::chunks::Chunks;
use super::length::Length;
use super::{Output, Repairs, Stage, take_line};
use crate::text::without_line_end;
use crate::upstream::hop_by_hop::{has_unknown_transfer_coding, is_no_coding, members, tokens};

/// hyper takes no larger head either.
const MAX_HEAD: usize = 400 * 1024;
/// How much of a line a [`HeadScan`] looks at.
const LINE_START: usize = 64;
const PROTOCOL: &[u8] = b"HTTP/";

/// Follows a head that passes unchanged. It takes a body for chunked only where hyper is sure to,
/// since a repair would damage any other.
#[derive(Default)]
pub(super) struct HeadScan {
    /// The start of a line that an earlier read left unfinished.
    unfinished: Vec<u8>,
    status: Option<u16>,
    is_chunked: bool,
    /// The last line was a Transfer-Encoding, which a folded line would continue.
    follows_coding: bool,
}

/// A head that is kept from hyper until it is whole.
#[derive(Default)]
pub(super) struct HeldHead {
    bytes: Vec<u8>,
    line_start: usize,
}

impl HeadScan {
    /// Passes on lines of `input`. Returns the next stage if the head has ended.
    pub fn read(&mut self, input: &mut &[u8], output: &mut Output) -> Option<Stage> {
        let (whole, mut next) = (*input, None);
        while next.is_none() && !input.is_empty() {
            let line = take_line(input);
            let start = &line[..line.len().min(LINE_START - self.unfinished.len())];
            next = match (line.ends_with(b"\n"), self.unfinished.is_empty()) {
                (true, true) => self.on_line(start),
                (true, false) => {
                    let line = [&std::mem::take(&mut self.unfinished), start].concat();
                    self.on_line(&line)
                }
                (false, _) => {
                    self.unfinished.extend_from_slice(start);
                    None
                }
            };
        }
        output.pass(&whole[..whole.len() - input.len()]);
        next
    }

    /// Whether a close here can stand for the empty line. A page could not be told from one that
    /// was cut short, but a redirect or an error has said what matters.
    pub fn lacks_only_its_end(&self) -> bool {
        self.unfinished.is_empty() && self.status >= Some(300)
    }

    fn on_line(&mut self, start: &[u8]) -> Option<Stage> {
        let follows_coding = std::mem::take(&mut self.follows_coding);
        match (self.status, without_line_end(start)) {
            (None, []) => {}
            (None, line) => {
                let code = line.get("HTTP/1.1 ".len().."HTTP/1.1 200".len());
                self.status = Some(code.and_then(number).unwrap_or_default());
            }
            (Some(100 | 102..200), []) => return Some(Stage::Head(Self::default())),
            (Some(101 | 204 | 304), []) => return Some(Stage::Rest),
            (_, []) if self.is_chunked => return Some(Stage::Chunks(Chunks::default())),
            (_, []) => return Some(Stage::Rest),
            (_, [b' ' | b'\t', ..]) => self.is_chunked &= !follows_coding,
            (_, line @ [b'T' | b't', ..]) => {
                let rest = strip_prefix(line, b"transfer-encoding")?;
                self.follows_coding = true;
                // hyper ignores a line with a control character, and this may be a line's start only.
                self.is_chunked = start.ends_with(b"\n")
                    && !rest.iter().any(|&byte| is_control(byte))
                    && rest.trim_ascii_start().strip_prefix(b":").is_some_and(is_chunked);
            }
            _ => {}
        }
        None
    }
}

impl HeldHead {
    /// Takes bytes from `input`, and gives the head once it has ended. It also gives up what is
    /// too large, or is not HTTP.
    pub fn read(&mut self, input: &mut &[u8]) -> Option<Vec<u8>> {
        while !input.is_empty() {
            self.bytes.extend_from_slice(take_line(input));
            let line = &self.bytes[self.line_start..];
            let is_whole = line.ends_with(b"\n");
            let has_ended = match self.line_start {
                0 => line.iter().zip(PROTOCOL).any(|(byte, it)| !byte.eq_ignore_ascii_case(it)),
                _ => is_whole && is_blank(line),
            };
            if has_ended || self.bytes.len() > MAX_HEAD {
                return Some(self.take());
            }
            if is_whole {
                self.line_start = self.bytes.len();
            }
        }
        None
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}

/// Rewrites the whole lines of a head. `None` means that it is beyond repair.
pub(super) fn tidy(head: &[u8], repairs: Repairs, output: &mut Output) -> Option<Vec<u8>> {
    if head.len() > MAX_HEAD || !head.ends_with(b"\n") {
        return None;
    }
    let mut lines = head.split_inclusive(|&byte| byte == b'\n');
    let status_line = printable(lines.next()?);
    let mut fields = Vec::<Vec<u8>>::new();
    let mut end: &[u8] = b"";
    for line in lines {
        match (line, fields.last_mut()) {
            _ if is_blank(line) => end = b"\r\n",
            ([b' ' | b'\t', ..], Some(folded)) => folded.extend(printable(line)),
            _ => fields.push(printable(line)),
        }
    }
    let mut fields = Vec::from_iter(fields.iter().filter_map(|line| tidy_field(line)));
    let has_coding = fields.iter().any(|(name, _)| is_named(name, &TRANSFER_ENCODING));
    let mut tidy = tidy_status_line(&status_line, has_coding)?;
    let lengths = fields.iter().filter(|(name, _)| is_named(name, &CONTENT_LENGTH));
    let length = Length::of(lengths.map(|&(_, value)| value), repairs);
    if !matches!(length, Length::Unchanged) {
        output.is_guessed = true;
        fields.retain(|(name, _)| !is_named(name, &CONTENT_LENGTH));
    }
    for (name, value) in fields {
        tidy.extend([name, b":", value, b"\r\n"].concat());
    }
    if let Length::Rewritten(digits) = length {
        tidy.extend([b"Content-Length: ", digits, b"\r\n"].concat());
    }
    tidy.extend(end);
    Some(tidy)
}

/// Whether hyper has taken a chunked body for a plain one, as it does unless `chunked` comes last.
pub fn misleads_hyper(headers: &HeaderMap) -> bool {
    let Some(last) = headers.get_all(TRANSFER_ENCODING).iter().next_back() else { return false };
    let last = last.as_bytes().rsplit(|&byte| byte == b',').next().unwrap_or_default();
    !is_chunked(last)
        && tokens(headers, TRANSFER_ENCODING).any(is_chunked)
        && !has_unknown_transfer_coding(headers)
}

/// Reads lines such as `HTTP/1.1  404: Not Found` and `http/2 200`. hyper takes a transfer coding
/// only from HTTP/1.1.
fn tidy_status_line(line: &[u8], has_coding: bool) -> Option<Vec<u8>> {
    let line = strip_prefix(line, PROTOCOL)?;
    let (version, rest) = line.split_at(line.iter().position(u8::is_ascii_whitespace)?);
    let version: &[u8] = match version {
        b"1.0" if !has_coding => b"1.0 ",
        b"1.0" | b"1.1" | b"2" | b"2.0" => b"1.1 ",
        _ => return None,
    };
    let (code @ [_, _, _], reason) = split_digits(rest.trim_ascii_start()) else { return None };
    let reason = reason.strip_prefix(b":").unwrap_or(reason).trim_ascii();
    Some([PROTOCOL, version, code, b" ", reason, b"\r\n"].concat())
}

/// The name and the value of a header's line, or `None` if the header is dropped.
fn tidy_field(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, value) = line.split_at(memchr::memchr(b':', line)?);
    let (name, value) = (name.trim_ascii_end(), &value[1..]);
    if HeaderName::from_bytes(name).ok()? == TRANSFER_ENCODING
        && members(value).all(|it| is_chunked(it) || is_no_coding(it))
    {
        return members(value).any(is_chunked).then_some((name, b" chunked"));
    }
    Some((name, value))
}

fn is_named(name: &[u8], header: &HeaderName) -> bool {
    name.eq_ignore_ascii_case(header.as_str().as_bytes())
}

/// `line` without its end, and with a space for each control character (RFC 9110, section 5.5).
fn printable(line: &[u8]) -> Vec<u8> {
    let replace = |&byte: &u8| if is_control(byte) { b' ' } else { byte };
    without_line_end(line).iter().map(replace).collect()
}

fn is_control(byte: u8) -> bool {
    byte.is_ascii_control() && byte != b'\t'
}

/// A program that writes text on Windows turns each CRLF into CR CR LF.
fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| b"\r\n".contains(byte))
}

fn is_chunked(coding: &[u8]) -> bool {
    coding.trim_ascii().eq_ignore_ascii_case(b"chunked")
}

pub(super) fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

pub(super) fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

/// Like [`slice::strip_prefix`], in any case.
fn strip_prefix<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}
