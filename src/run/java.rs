//! Java reads neither the proxy variables nor PEM: it needs system properties and a key store.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

/// Java's customary password for a key store, which only keys a checksum and hides nothing.
const PASSWORD: &str = "changeit";

/// A JKS file that trusts `roots`.
pub fn trust_store(roots: &[CertificateDer]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATED: u64 = 0;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut store = [MAGIC, VERSION, roots.len() as u32].map(u32::to_be_bytes).concat();
    for (index, root) in roots.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{index}")));
        store.extend(CREATED.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((root.len() as u32).to_be_bytes());
        store.extend_from_slice(root);
    }
    // The JKS format prescribes the phrase in its checksum.
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let summed = [&password[..], b"Mighty Aphrodite", &store].concat();
    store.extend_from_slice(digest(&SHA1_FOR_LEGACY_USE_ONLY, &summed).as_ref());
    store
}

/// `JAVA_TOOL_OPTIONS`: the `inherited` options, with the gate's in place of any that conflict.
pub fn options(inherited: &OsStr, proxy: SocketAddr, trust_store: &Path) -> OsString {
    let (host, port) = (proxy.ip().to_string(), proxy.port().to_string());
    let properties: [(&str, &[u8]); _] = [
        ("-Dhttp.proxyHost=", host.as_bytes()),
        ("-Dhttp.proxyPort=", port.as_bytes()),
        ("-Dhttps.proxyHost=", host.as_bytes()),
        ("-Dhttps.proxyPort=", port.as_bytes()),
        // Loopback bypasses the proxy unless this property is set and empty.
        ("-Dhttp.nonProxyHosts=", b""),
        ("-Djavax.net.ssl.trustStore=", &quote(trust_store.as_os_str().as_bytes())),
        ("-Djavax.net.ssl.trustStoreType=", b"JKS"),
        ("-Djavax.net.ssl.trustStorePassword=", PASSWORD.as_bytes()),
    ];
    let is_ours = |word: &[u8]| properties.iter().any(|(key, _)| word.starts_with(key.as_bytes()));
    let kept = words(inherited.as_bytes()).filter(|word| !is_ours(word)).map(Vec::from);
    let ours = properties.iter().map(|(key, value)| [key.as_bytes(), value].concat());
    OsString::from_vec(kept.chain(ours).collect::<Vec<_>>().join(&b' '))
}

/// The JVM splits at white space outside quotes, and knows no backslash.
fn words(options: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut open_quote = None;
    let ends_word = move |&byte: &u8| {
        match (open_quote, byte) {
            (None, b'"' | b'\'') => open_quote = Some(byte),
            (Some(quote), _) if quote == byte => open_quote = None,
            _ => {}
        }
        open_quote.is_none() && byte.is_ascii_whitespace()
    };
    options.split(ends_word).filter(|word| !word.is_empty())
}

fn quote(value: &[u8]) -> Vec<u8> {
    // Start scripts that split the variable themselves cope best with no quotes at all.
    if !value.iter().any(|byte| byte.is_ascii_whitespace() || b"\"'".contains(byte)) {
        return value.into();
    }
    let parts: Vec<_> = value.split(|&byte| byte == b'"').collect();
    [b"\"", &parts.join(&br#""'"'""#[..])[..], b"\""].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_options_are_kept_and_ours_are_not_repeated() {
        let (proxy, store) = ("127.0.0.1:3128".parse().unwrap(), Path::new(r#"/a "b' c"#));
        let own = OsStr::new("-Xmx1g  -Dhttp.nonProxyHosts='a b' -Dname=\"x  -Dhttp.proxyHost=y\"");
        let once = options(own, proxy, store);
        let text = once.to_str().unwrap();
        assert!(text.starts_with("-Xmx1g -Dname=\"x  -Dhttp.proxyHost=y\" -Dhttp.proxyHost=127"));
        assert!(text.contains(r#"trustStore="/a "'"'"b' c" "#) && !text.contains("a b"), "{text}");
        assert_eq!(options(&once, proxy, store), once);
    }
}
