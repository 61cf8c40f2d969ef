//! Java reads neither the proxy variables nor PEM: it needs system properties and a key store.

use std::env;
use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

use super::inherited;

/// Java's customary password for a key store, which only keys a checksum and hides nothing.
const PASSWORD: &str = "changeit";
/// Every JVM reads this variable, but any other source of options wins over it.
const TOOL_OPTIONS: &str = "JAVA_TOOL_OPTIONS";
/// This variable may name an `@file` of options, so the gate's are repeated at its end.
const LAUNCHER_OPTIONS: &str = "JDK_JAVA_OPTIONS";
/// The JVM reads the first of these, and start scripts put the others on its command line.
const OTHER_OPTIONS: [&str; 4] = ["_JAVA_OPTIONS", "JAVA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS"];
const PROPERTIES: [(&str, Value); 8] = [
    ("-Dhttp.proxyHost", Value::Host),
    ("-Dhttp.proxyPort", Value::Port),
    ("-Dhttps.proxyHost", Value::Host),
    ("-Dhttps.proxyPort", Value::Port),
    // Loopback bypasses the proxy unless this property is set and empty.
    ("-Dhttp.nonProxyHosts", Value::Fixed("")),
    ("-Djavax.net.ssl.trustStore", Value::Store),
    ("-Djavax.net.ssl.trustStoreType", Value::Fixed("JKS")),
    ("-Djavax.net.ssl.trustStorePassword", Value::Fixed(PASSWORD)),
];

enum Value {
    Host,
    Port,
    Store,
    Fixed(&'static str),
}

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

/// The variables that give Java the gate's properties, in place of any inherited ones that conflict.
pub fn variables(proxy: SocketAddr, trust_store: &Path) -> Vec<(String, OsString)> {
    let ours = properties(proxy, trust_store);
    let tool_options = env::var_os(TOOL_OPTIONS).unwrap_or_default();
    let mut variables = vec![(TOOL_OPTIONS.into(), options(&tool_options, &ours))];
    if let Some(inherited) = env::var_os(LAUNCHER_OPTIONS) {
        variables.push((LAUNCHER_OPTIONS.into(), options(&inherited, &ours)));
    }
    for name in OTHER_OPTIONS {
        variables
            .extend(env::var_os(name).map(|inherited| (name.into(), options(&inherited, &[]))));
    }
    variables
}

fn properties(proxy: SocketAddr, trust_store: &Path) -> [Vec<u8>; PROPERTIES.len()] {
    let (host, port) = (proxy.ip().to_string(), proxy.port().to_string());
    let store = quote(trust_store.as_os_str().as_bytes());
    PROPERTIES.map(|(name, value)| {
        let value = match value {
            Value::Host => host.as_bytes(),
            Value::Port => port.as_bytes(),
            Value::Store => &store,
            Value::Fixed(text) => text.as_bytes(),
        };
        [name.as_bytes(), b"=", value].concat()
    })
}

/// The `inherited` options, less those that set one of the gate's properties, and then `added`.
fn options(inherited: &OsStr, added: &[Vec<u8>]) -> OsString {
    let conflicts = |word: &[u8]| {
        let (name, _) = inherited::name_and_value(word);
        PROPERTIES.iter().any(|(ours, _)| *ours == name)
    };
    let kept = inherited::words(inherited.as_bytes()).filter(|word| !conflicts(word));
    OsString::from_vec(kept.chain(added.iter().map(Vec::as_slice)).collect::<Vec<_>>().join(&b' '))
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
        let ours = properties(proxy, store);
        let once = options(own, &ours);
        let text = once.to_str().unwrap();
        assert!(text.starts_with("-Xmx1g -Dname=\"x  -Dhttp.proxyHost=y\" -Dhttp.proxyHost=127"));
        assert!(text.contains(r#"trustStore="/a "'"'"b' c" "#) && !text.contains("a b"), "{text}");
        assert_eq!(options(&once, &ours), once);
    }

    #[test]
    fn a_conflict_is_found_however_it_is_quoted() {
        let own =
            r#""-Dhttp.nonProxyHosts=a|b" -D'https.proxyHost'=c -Dhttp.proxyHost -Dhttp.agent=d"#;
        assert_eq!(options(own.as_ref(), &[]), "-Dhttp.agent=d");
    }
}
