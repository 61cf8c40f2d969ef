//! Strangers' text, made safe to show.

use std::borrow::Cow;

/// [`String::from_utf8_lossy`], at a fraction of its cost where the bytes are UTF-8.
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

/// The same for a line of JSON, which keeps its meaning: JSON itself escapes only C0 controls.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    let is_raw = |c| c >= '\x7f' && is_unprintable(c);
    if !json.contains(is_raw) {
        return Cow::Borrowed(json);
    }
    let spell = |c| if is_raw(c) { format!("\\u{:04x}", u32::from(c)) } else { String::from(c) };
    Cow::Owned(json.chars().map(spell).collect())
}

/// [`printable`], cut to `width` characters with an ellipsis.
pub fn clipped(text: &str, width: usize) -> Cow<'_, str> {
    let text = printable(text);
    match text.len() > width && text.chars().nth(width).is_some() {
        true => text.chars().take(width.saturating_sub(1)).chain(['…']).collect(),
        false => text,
    }
}

fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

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
