//! Normalizes rules and URLs, so that they compare as bytes (RFC 9309, section 2.2.2).
//!
//! In the normal form `*` and `$` are only ever the wildcard and the anchor. The literal characters
//! are written with two bytes that are otherwise always escaped.

use std::borrow::Cow;

use percent_encoding::percent_encode_byte;

const LITERAL_STAR: u8 = b'^';
const LITERAL_DOLLAR: u8 = b'|';

/// Which bytes stand for themselves in the normal form.
const PLAIN: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        table[byte as usize] = !matches!(byte, b'"' | b'<' | b'>' | b'['..=b'^' | b'`' | b'{'..=b'}' | b'%' | b'*' | b'$');
        byte += 1;
    }
    table
};

/// Normalizes a URL's path and query, in which every character is literal.
pub fn normalize_path(path: &[u8]) -> Cow<'_, [u8]> {
    if is_normalized(path) {
        return Cow::Borrowed(path);
    }
    let mut normalized = Vec::with_capacity(path.len() + 16);
    push_normalized(&mut normalized, path);
    Cow::Owned(normalized)
}

/// Normalizes a rule's path, keeping its wildcards and a final `$`.
pub fn normalize_pattern(pattern: &[u8]) -> Vec<u8> {
    let (body, anchor) = split_anchor(pattern);
    let mut normalized = Vec::with_capacity(pattern.len());
    for (at, piece) in body.split(|&byte| byte == b'*').enumerate() {
        normalized.extend((at > 0).then_some(b'*'));
        push_normalized(&mut normalized, piece);
    }
    normalized.extend(anchor.then_some(b'$'));
    normalized
}

/// Whether [`normalize_pattern`] would change nothing.
pub fn is_plain_pattern(pattern: &[u8]) -> bool {
    split_anchor(pattern).0.split(|&byte| byte == b'*').all(is_normalized)
}

pub fn split_anchor(pattern: &[u8]) -> (&[u8], bool) {
    pattern.strip_suffix(b"$").map_or((pattern, false), |body| (body, true))
}

/// Appends a site's text, with control characters and stray bytes percent-encoded. A tab, which
/// may separate words, becomes a space.
pub fn push_readable(out: &mut String, bytes: &[u8]) {
    let is_printable = bytes.iter().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if is_printable && let Ok(text) = str::from_utf8(bytes) {
        return out.push_str(text);
    }
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\t' => out.push(' '),
                _ if c.is_control() => {
                    out.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encode_byte));
                }
                _ => out.push(c),
            }
        }
        out.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
}

fn is_normalized(bytes: &[u8]) -> bool {
    let keeps_escape = |rest: &[u8]| {
        escaped(rest).is_none_or(|byte| {
            unescaped(byte).is_none() && rest.starts_with(percent_encode_byte(byte).as_bytes())
        })
    };
    let mut bytes_at = bytes.iter().enumerate();
    bytes_at.all(|(at, &b)| PLAIN[usize::from(b)] || (b == b'%' && keeps_escape(&bytes[at..])))
}

fn push_normalized(out: &mut Vec<u8>, mut rest: &[u8]) {
    while let Some(&first) = rest.first() {
        let (byte, width) = escaped(rest).map_or((first, 1), |byte| (byte, 3));
        // A `%` that starts no escape stays, so that `Disallow: /*%` means what its author meant.
        let stays = width == 1 && (PLAIN[usize::from(byte)] || byte == b'%');
        match if stays { Some(byte) } else { unescaped(byte) } {
            Some(byte) => out.push(byte),
            None => out.extend(percent_encode_byte(byte).bytes()),
        }
        rest = &rest[width..];
    }
}

/// The byte that an escape at the start of `bytes` encodes.
fn escaped(bytes: &[u8]) -> Option<u8> {
    let &[b'%', high, low, ..] = bytes else { return None };
    let digit = |byte| char::from(byte).to_digit(16);
    u8::try_from(digit(high)? * 16 + digit(low)?).ok()
}

/// The normal form of a byte that means the same whether or not it is escaped.
fn unescaped(byte: u8) -> Option<u8> {
    match byte {
        b'*' => Some(LITERAL_STAR),
        b'$' => Some(LITERAL_DOLLAR),
        b'-' | b'.' | b'_' | b'~' => Some(byte),
        _ => byte.is_ascii_alphanumeric().then_some(byte),
    }
}
