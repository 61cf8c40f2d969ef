//! Product tokens: those that a user-agent line names, and the one in a User-Agent header.

use super::lines::is_space;
use crate::text::is_one_of;

/// Products that a browser lists, and that therefore do not name a crawler.
#[rustfmt::skip]
const BROWSER_PRODUCTS: &[&str] = &[
    "Mozilla", "AppleWebKit", "Chrome", "Safari", "Gecko", "Firefox", "Version", "Mobile", "like",
    "Chromium", "HeadlessChrome", "CriOS", "FxiOS", "Edg", "Edge", "EdgA", "EdgiOS", "Opera",
    "OPR", "Presto", "MSIE", "Trident", "Konqueror", "KHTML", "SamsungBrowser", "Vivaldi",
    "YaBrowser", "Ubuntu",
];

/// HTTP libraries and tools, which put their own product before that of the crawler using them.
#[rustfmt::skip]
const LIBRARIES: &[&str] = &[
    "aiohttp", "Apache-HttpClient", "Apache-HttpAsyncClient", "axios", "Bun", "colly", "curl",
    "Dalvik", "Dart", "Deno", "Faraday", "fasthttp", "feedparser", "httr", "r-curl",
    "Go-http-client", "go-resty", "got", "Guzzle", "GuzzleHttp", "hackney", "http.rb", "HTTPie",
    "HTTParty", "httpx", "Java", "Java-http-client", "Jersey", "Jetty", "Ktor", "ktor-client",
    "libcurl", "libfetch", "libwww-perl", "lua-resty-http", "Mechanize", "Mojolicious", "node",
    "node-fetch", "Node.js", "okhttp", "PHP", "PycURL", "Python", "python-httpx", "python-requests",
    "Python-urllib", "python-urllib3", "ReactorNetty", "reqwest", "rest-client", "RestSharp",
    "Ruby", "Scrapy", "Typhoeus", "undici", "ureq", "urllib3", "Wget", "WWW-Mechanize",
];

/// The systems and components that HTTP libraries list after themselves.
#[rustfmt::skip]
const PLATFORMS: &[&str] = &[
    "Android", "BoringSSL", "brotli", "c-ares", "CPython", "Darwin", "GnuTLS", "libidn", "libidn2",
    "libpsl", "LibreSSL", "librtmp", "libssh", "libssh2", "Linux", "Lua", "nghttp2", "nghttp3",
    "ngx_lua", "NSS", "OpenLDAP", "OpenSSL", "Perl", "Schannel", "SecureTransport", "Windows",
    "zlib", "zstd",
];

/// How many products after a library are taken for the crawler.
const MAX_FOLLOWERS: usize = 4;

pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(is_token_byte)
}

/// The first of [`product_tokens`]. A plain browser's header has none.
pub fn product_token(user_agent: &str) -> Option<&str> {
    product_tokens(user_agent).next()
}

/// The crawler that a User-Agent header announces. If the header begins with an HTTP library, the
/// products that follow come first and the library last, since sites write rules for any of them.
pub fn product_tokens(user_agent: &str) -> impl Iterator<Item = &str> {
    let first = leading_token(user_agent.trim_start());
    let name = match first.is_empty() || is_one_of(BROWSER_PRODUCTS, first) {
        true => after_compatible(user_agent)
            .or_else(|| outside_comments(user_agent).next())
            .or_else(|| robot_in_comment(user_agent)),
        false => Some(first),
    };
    let followers = if is_one_of(LIBRARIES, first) { after_library(user_agent) } else { vec![] };
    followers.into_iter().chain(name)
}

/// Whether a User-Agent header holds `token` as a word of its own.
pub fn mentions(user_agent: &[u8], token: &str) -> bool {
    let mut words = user_agent.split(|&byte| !is_token_byte(byte));
    words.any(|word| word.eq_ignore_ascii_case(token.as_bytes()))
}

/// The tokens that the value of a user-agent line names.
///
/// RFC 9309, section 2.2.1, allows no digits or dots in a token. A second reading of the value
/// allows them, so that `MJ12bot` finds its group.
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

/// Finds the crawler in `Mozilla/5.0 (compatible; OtterBot/2.0)`.
fn after_compatible(user_agent: &str) -> Option<&str> {
    let items = user_agent.split([';', ',', '(', ')']).map(str::trim);
    let mut pairs = items.clone().zip(items.skip(1));
    pairs.find_map(|(item, next)| item.eq_ignore_ascii_case("compatible").then(|| crawler(next))?)
}

/// Finds the crawler in `Mozilla/5.0 (X11; Linux x86_64) Safari/537.36 OtterBot/2.0`.
fn outside_comments(user_agent: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_usize;
    user_agent.split_inclusive([' ', '(', ')']).filter_map(move |word| {
        let is_outside = depth == 0;
        match word.bytes().last() {
            Some(b'(') => depth += 1,
            Some(b')') => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_outside.then(|| crawler(word))?
    })
}

/// Finds the crawler in `Mozilla/5.0 (Macintosh) Safari/605.1.15 (OtterBot/2.0)`. Comments also
/// name systems and devices, so only a product that calls itself a robot counts.
fn robot_in_comment(user_agent: &str) -> Option<&str> {
    let products = user_agent.split([';', '(']).filter_map(|item| item.trim().split_once('/'));
    products.map(|(name, _version)| name).find(|name| is_token(name) && is_robot(name))
}

/// Finds the crawler in `http.rb/5.1.1 (Otterdon/4.2.0)` or `okhttp/4.12 Otterdon`. In a comment, a
/// name counts if it has a version or calls itself a robot, if it comes first and a contact
/// follows, or if it stands alone with a capital. `(linux-gnu)` meets none of these conditions.
fn after_library(user_agent: &str) -> Vec<&str> {
    let comments = user_agent.split('(').skip(1).filter_map(|rest| rest.split(')').next());
    let about_crawler = comments.filter(|comment| {
        let is_one_name = is_token(comment) && comment.starts_with(char::is_uppercase);
        is_one_name || comment.contains("://") || comment.contains('@')
    });
    let products = user_agent.split([' ', ';', ',', '(', ')']).filter_map(|word| {
        crawler(word).filter(|name| word[name.len()..].starts_with('/') || is_robot(name))
    });
    let names = (after_compatible(user_agent).into_iter())
        .chain(about_crawler.filter_map(crawler))
        .chain(products)
        .chain(outside_comments(user_agent));
    let mut found = Vec::new();
    for name in names {
        let is_version = name.strip_prefix('v').is_some_and(|it| it.starts_with(char::is_numeric));
        let is_own = !is_version
            && !is_one_of(LIBRARIES, name)
            && !is_one_of(PLATFORMS, name)
            && name != "compatible";
        if is_own && found.len() < MAX_FOLLOWERS && !found.contains(&name) {
            found.push(name);
        }
    }
    found
}

/// The token that starts `text`, unless it is a browser's, a number, a URL or a mail address.
fn crawler(text: &str) -> Option<&str> {
    let token = leading_token(text);
    let is_name = token.contains(|c: char| c.is_ascii_alphabetic())
        && !text[token.len()..].starts_with([':', '@']);
    (is_name && !is_one_of(BROWSER_PRODUCTS, token)).then_some(token)
}

fn is_robot(token: &str) -> bool {
    ["bot", "crawler", "spider"].iter().any(|kind| {
        token.len().checked_sub(kind.len()).is_some_and(|at| token[at..].eq_ignore_ascii_case(kind))
    })
}

fn leading_token(text: &str) -> &str {
    &text[..text.bytes().take_while(|&byte| is_token_byte(byte)).count()]
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')
}
