//! Chromium takes a CA only from a database in the user's home, or by a flag that names its key.
//!
//! The full browser reads flags from `CHROME_EXTRA_FLAGS`. The headless shell, which is Playwright's
//! default, reads none from its environment. Playwright starts it from Node in every language,
//! though, so `NODE_OPTIONS` loads [`PRELOAD`], which adds the flags to the browser's arguments.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::inherited;

pub const PRELOAD: &str = include_str!("chromium.cjs");
const KEYS_FLAG: &str = "--ignore-certificate-errors-spki-list";
const PROXY_FLAGS: [&str; 5] = [
    "--proxy-server",
    "--proxy-bypass-list",
    "--proxy-pac-url",
    "--proxy-auto-detect",
    "--no-proxy-server",
];

/// `CRAWLGATE_CHROMIUM_FLAGS`. `keys` are the hashes of the CA's keys.
pub fn flags(proxy: SocketAddr, keys: &[String]) -> String {
    let keys = keys.join(",");
    format!("--proxy-server=http://{proxy} --proxy-bypass-list=<-loopback> {KEYS_FLAG}={keys}")
}

/// `CHROME_EXTRA_FLAGS`: the `inherited` flags, less any that choose a proxy, and trust in `keys`.
///
/// The proxy is left to the proxy variables. These flags win over the command line, so one that
/// named the gate would silently take a crawler off the proxy that its own code names.
pub fn extra_flags(inherited: &OsStr, keys: &[String]) -> OsString {
    let mut kept = Vec::new();
    let mut all_keys = keys.to_vec();
    for word in inherited::words(inherited.as_bytes()) {
        let (name, value) = inherited::name_and_value(word);
        if name == KEYS_FLAG {
            all_keys.extend(value.split_terminator(',').map(String::from));
        } else if !PROXY_FLAGS.contains(&name.as_str()) {
            kept.push(word);
        }
    }
    all_keys.sort();
    all_keys.dedup();
    let trust = format!("{KEYS_FLAG}={}", all_keys.join(","));
    kept.push(trust.as_bytes());
    OsString::from_vec(kept.join(&b' '))
}

/// `NODE_OPTIONS`: the `inherited` options, and one that loads the file `preload`.
pub fn node_options(inherited: &OsStr, preload: &Path) -> OsString {
    let Some(path) = preload.to_str() else {
        // Node would refuse to start at all.
        tracing::warn!(
            "Node cannot load {preload:?}, so Playwright may not trust the gate; \
             name a --state-dir in UTF-8"
        );
        return inherited.into();
    };
    let ours = format!("--require=\"{}\"", path.replace('\\', r"\\").replace('"', "\\\""));
    let is_earlier = |word: &[u8]| {
        let (name, value) = inherited::name_and_value(word);
        name == "--require" && inherited::is_like(value.as_ref(), preload)
    };
    let kept = node_words(inherited.as_bytes()).filter(|word| !is_earlier(word));
    OsString::from_vec(kept.chain([ours.as_bytes()]).collect::<Vec<_>>().join(&b' '))
}

/// Node splits at spaces outside double quotes. Inside them, a backslash escapes the next byte.
fn node_words(options: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let ends_word = move |&byte: &u8| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = is_quoted,
            b'"' => is_quoted = !is_quoted,
            _ => {}
        }
        !is_quoted && byte == b' '
    };
    options.split(ends_word).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_flags_and_keys_are_kept_but_not_an_own_proxy() {
        let own = format!("'--lang=a b' --no-proxy-server {KEYS_FLAG}=own= \"--proxy-server=x\"");
        let keys = ["gate=".to_owned()];
        let once = extra_flags(own.as_ref(), &keys);
        assert_eq!(once, *format!("'--lang=a b' {KEYS_FLAG}=gate=,own="));
        assert_eq!(extra_flags(&once, &keys), once);
    }

    #[test]
    fn own_node_options_are_kept_and_an_earlier_preload_is_replaced() {
        let own = r#"--title=it's --require="/a \"  b/own.cjs""#;
        let first = node_options(own.as_ref(), r#"/c "d\/crawlgate-chromium-01.cjs"#.as_ref());
        assert_eq!(first, *format!(r#"{own} --require="/c \"d\\/crawlgate-chromium-01.cjs""#));
        let second = node_options(&first, "/crawlgate-chromium-02.cjs".as_ref());
        assert_eq!(second, *format!(r#"{own} --require="/crawlgate-chromium-02.cjs""#));
    }

    #[test]
    fn node_is_not_given_a_path_that_would_stop_it() {
        let preload = Path::new(OsStr::from_bytes(b"/\xff/crawlgate-chromium-01.cjs"));
        assert_eq!(node_options("--no-warnings".as_ref(), preload), "--no-warnings");
    }
}
