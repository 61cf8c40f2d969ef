//! Product tokens: those that a user-agent line names, and the one in a User-Agent header.

use super::lines::is_space;

/// Products that a browser lists, and that therefore do not name a crawler.
#[rustfmt::skip]
const BROWSER_PRODUCTS: &[&str] = &[
    "Mozilla", "AppleWebKit", "Chrome", "Safari", "Gecko", "Firefox", "Version", "Mobile", "like",
    "Chromium", "HeadlessChrome", "CriOS", "FxiOS", "Edg", "Edge", "EdgA", "EdgiOS", "Opera",
    "OPR", "Presto", "MSIE", "Trident", "Konqueror", "KHTML", "SamsungBrowser", "Vivaldi",
    "YaBrowser", "Ubuntu",
];

pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(is_token_byte)
}

/// The crawler that a User-Agent header announces. A plain browser's header has none.
pub fn product_token(user_agent: &str) -> Option<&str> {
    let first = leading_token(user_agent.trim_start());
    if !first.is_empty() && !is_browser(first) {
        return Some(first);
    }
    after_compatible(user_agent)
        .or_else(|| outside_comments(user_agent))
        .or_else(|| robot_in_comment(user_agent))
}

/// Whether a User-Agent header holds `token` as a word of its own.
pub fn mentions(user_agent: &[u8], token: &str) -> bool {
    let mut words = user_agent.split(|&byte| !is_token_byte(byte));
    words.any(|word| word.eq_ignore_ascii_case(token.as_bytes()))
}

/// The tokens that the value of a user-agent line names.
///
/// RFC 9309, section 2.2.1, has no digits or dots in a token. They count in a second reading, so
/// that `MJ12bot` finds its group.
pub fn named_by(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (strict, wide) = match value {
        [b'*', rest @ ..] if rest.first().is_none_or(is_space) => (1, 1),
        _ => (
            value.iter().take_while(|b| b.is_ascii_alphabetic() || b"_-".contains(b)).count(),
            value.iter().take_while(|&&byte| is_token_byte(byte)).count(),
        ),
    };
    let lengths = [(strict > 0).then_some(strict), (wide > strict).then_some(wide)];
    lengths.into_iter().flatten().map(|length| &value[..length])
}

/// `Mozilla/5.0 (compatible; OtterBot/2.0)`
fn after_compatible(user_agent: &str) -> Option<&str> {
    let items = user_agent.split([';', ',', '(', ')']).map(str::trim);
    let mut pairs = items.clone().zip(items.skip(1));
    pairs.find_map(|(item, next)| item.eq_ignore_ascii_case("compatible").then(|| crawler(next))?)
}

/// `Mozilla/5.0 (X11; Linux x86_64) Safari/537.36 OtterBot/2.0`
fn outside_comments(user_agent: &str) -> Option<&str> {
    let mut depth = 0_usize;
    user_agent.split_inclusive([' ', '(', ')']).find_map(|word| {
        let is_outside = depth == 0;
        match word.bytes().last() {
            Some(b'(') => depth += 1,
            Some(b')') => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_outside.then(|| crawler(word))?
    })
}

/// `Mozilla/5.0 (Macintosh) Safari/605.1.15 (OtterBot/2.0)`. Comments also name systems and
/// devices, so only a product that calls itself a robot counts.
fn robot_in_comment(user_agent: &str) -> Option<&str> {
    let products = user_agent.split([';', '(']).filter_map(|item| item.trim().split_once('/'));
    products.map(|(name, _version)| name).filter(|name| is_token(name)).find(|name| {
        ["bot", "crawler", "spider"].iter().any(|kind| {
            name.len()
                .checked_sub(kind.len())
                .is_some_and(|at| name[at..].eq_ignore_ascii_case(kind))
        })
    })
}

/// The token that starts `text`, unless it is a browser's, a number, a URL or a mail address.
fn crawler(text: &str) -> Option<&str> {
    let token = leading_token(text);
    let is_name = token.contains(|c: char| c.is_ascii_alphabetic())
        && !text[token.len()..].starts_with([':', '@']);
    (is_name && !is_browser(token)).then_some(token)
}

fn is_browser(token: &str) -> bool {
    BROWSER_PRODUCTS.iter().any(|product| product.eq_ignore_ascii_case(token))
}

fn leading_token(text: &str) -> &str {
    &text[..text.bytes().take_while(|&byte| is_token_byte(byte)).count()]
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')
}
