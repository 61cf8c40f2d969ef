//! git prefers its own `http.proxy` setting to the proxy variables, so the setting is overridden.

use std::env;
use std::ffi::OsString;

const PROXY_KEY: &str = "http.proxy";

/// The variables that send git through `proxy`. Other settings in the environment are kept.
pub fn variables(proxy: &str) -> [(String, OsString); 4] {
    let count = env::var("GIT_CONFIG_COUNT").ok().and_then(|it| it.parse::<u16>().ok());
    let count = u32::from(count.unwrap_or_default());
    let key = |index| format!("GIT_CONFIG_KEY_{index}");
    let is_proxy = |&index: &u32| {
        env::var_os(key(index)).is_some_and(|name| name.eq_ignore_ascii_case(PROXY_KEY))
    };
    // git uses a key's last value, so the last one is replaced.
    let index = (0..count).rfind(is_proxy).unwrap_or(count);
    // git decodes the password, and libcurl then decodes it again.
    let proxy = proxy.replace("%25", "%2525");
    [
        ("GIT_CONFIG_COUNT".into(), count.max(index + 1).to_string().into()),
        (key(index), PROXY_KEY.into()),
        (format!("GIT_CONFIG_VALUE_{index}"), proxy.into()),
        // Otherwise git first asks without its credentials, and may pass for another client.
        ("GIT_HTTP_PROXY_AUTHMETHOD".into(), "basic".into()),
    ]
}
