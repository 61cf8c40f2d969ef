//! Decodes text however it was saved, and makes untrusted text safe to show.

use std::borrow::Cow;
use std::io::{self, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Decodes UTF-8 or UTF-16 and drops a leading byte-order mark. Malformed bytes become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    detect_utf16(bytes).unwrap_or(UTF_8).decode_with_bom_removal(bytes).0
}

/// Streams UTF-16 as UTF-8 and drops a leading byte-order mark. Any other input passes through
/// byte for byte, valid or not. Blocks until the first two bytes have arrived.
pub fn decode_stream<R: Read>(mut input: R) -> io::Result<impl Read + use<R>> {
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    Ok(DecodeReaderBytesBuilder::new()
        .encoding(detect_utf16(&start))
        .utf8_passthru(true)
        .strip_bom(true)
        .build(io::Cursor::new(start).chain(input)))
}

/// Decodes a format that is all ASCII, such as PEM, by dropping every other byte and NUL. Unlike
/// [`decode`], this also reads files that were concatenated from parts in different encodings.
pub fn decode_ascii(bytes: &[u8]) -> String {
    bytes.iter().filter(|byte| matches!(byte, 1..0x80)).map(|&byte| char::from(byte)).collect()
}

/// Like [`String::from_utf8_lossy`], but much faster where the bytes are valid UTF-8.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// Spells out the characters that a terminal would obey or that hide or reorder their neighbours,
/// as `\n` or `\u{1b}`. The result is one line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_plain_ascii = text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'));
    if is_plain_ascii || !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match is_unprintable(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    Cow::Owned(shown)
}

/// Like [`printable`], for a line of JSON, whose meaning is kept. JSON itself escapes only C0
/// controls.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    let is_raw = |c| c >= '\x7f' && is_unprintable(c);
    if !json.contains(is_raw) {
        return Cow::Borrowed(json);
    }
    let spell = |c| if is_raw(c) { format!("\\u{:04x}", u32::from(c)) } else { String::from(c) };
    Cow::Owned(json.chars().map(spell).collect())
}

/// Makes `text` [`printable`], and cuts it to `width` characters with an ellipsis.
pub fn clipped(text: &str, width: usize) -> Cow<'_, str> {
    let text = printable(text);
    match text.len() > width && text.chars().nth(width).is_some() {
        true => text.chars().take(width.saturating_sub(1)).chain(['…']).collect(),
        false => text,
    }
}

/// UTF-16 starts with a byte-order mark or, lacking one, with an ASCII character.
fn detect_utf16(start: &[u8]) -> Option<&'static Encoding> {
    match start {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Some(UTF_16BE),
        _ => None,
    }
}

fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Whether `word` is among `words`, in any case.
pub fn is_one_of(words: &[impl AsRef<str>], word: impl AsRef<[u8]>) -> bool {
    words.iter().any(|known| known.as_ref().as_bytes().eq_ignore_ascii_case(word.as_ref()))
}

/// `line` without its LF or CRLF.
pub fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Like [`str::split_once`] at an ASCII `byte`, but quicker on the short texts of a request.
pub fn split_first(text: &str, byte: u8) -> Option<(&str, &str)> {
    memchr::memchr(byte, text.as_bytes()).map(|at| (&text[..at], &text[at + 1..]))
}

/// Like [`split_first`], at the last `byte`.
pub fn split_last(text: &str, byte: u8) -> Option<(&str, &str)> {
    memchr::memrchr(byte, text.as_bytes()).map(|at| (&text[..at], &text[at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers the first byte alone, as a pipe may.
    fn streamed(bytes: &[u8]) -> Vec<u8> {
        let (first, rest) = bytes.split_at(bytes.len().min(1));
        let mut decoded = Vec::new();
        decode_stream(first.chain(rest)).unwrap().read_to_end(&mut decoded).unwrap();
        decoded
    }

    #[test]
    fn utf8_and_utf16_are_decoded_with_and_without_a_mark() {
        for text in ["", "a", "aé😀\r\n"] {
            for saved in [text.to_owned(), format!("\u{feff}{text}")] {
                let utf16 =
                    |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect();
                for bytes in [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), Vec::from(&*saved)]
                {
                    assert_eq!(decode(&bytes), text);
                    assert_eq!(streamed(&bytes), text.as_bytes());
                }
            }
        }
    }

    #[test]
    fn a_stream_that_is_not_utf16_loses_only_its_leading_mark() {
        let bytes = b"caf\xe9\0\r\n\xef\xbb\xbf\xff";
        assert_eq!(streamed(bytes), bytes);
        assert_eq!(streamed(&[b"\xef\xbb\xbf", &bytes[..]].concat()), bytes);
    }

    #[test]
    fn ascii_is_decoded_from_parts_in_different_encodings() {
        assert_eq!(decode_ascii(b"\xff\xfea\0b\0\xef\xbb\xbfcd\xfe\xff\0e"), "abcde");
    }

    #[test]
    fn controls_and_reordering_marks_are_spelled_out() {
        assert_eq!(printable("é\x1b[2J\r\n\u{9b}\u{202e}"), r"é\u{1b}[2J\r\n\u{9b}\u{202e}");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let text = "é\x1b\x7f\u{9b}\u{202e}";
        let json = printable_json(&serde_json::to_string(text).unwrap()).into_owned();
        assert!(!json.contains(is_unprintable));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    #[test]
    fn clipping_counts_characters() {
        assert_eq!(clipped("ééé", 3), "ééé");
        assert_eq!(clipped("éééé", 3), "éé…");
    }
}
