//! Which heartbeats a client accepts while its request is held.

use http::HeaderMap;
use http::header::USER_AGENT;

use crate::text::split_first;

/// The HTTP clients that tolerate an unasked `100 Continue`, and restart their time-out on it.
const HEARTBEAT_PRODUCTS: [&str; 5] =
    ["Python-urllib", "python-requests", "python-httpx", "aiohttp", "Wget"];

/// Whether a request that is held gets `100 Continue` meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatMode {
    On,
    Off,
    Auto,
}

impl HeartbeatMode {
    /// Whether a request gets a heartbeat. `headers` must be the caller's own, before any
    /// `user_agent` setting is applied.
    pub fn is_on(self, headers: &HeaderMap) -> bool {
        match self {
            Self::On => true,
            Self::Off => false,
            Self::Auto => products(headers).any(|product| {
                HEARTBEAT_PRODUCTS.iter().any(|known| product.eq_ignore_ascii_case(known))
            }),
        }
    }
}

/// The names in User-Agent, up to its first comment.
fn products(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let text = headers.get(USER_AGENT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let words = text.split_ascii_whitespace().take_while(|word| !word.starts_with('('));
    words.filter_map(|word| Some(split_first(word, b'/')?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split(" | ").filter_map(|line| line.split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn auto_is_on_only_for_clients_that_are_known_to_take_it() {
        for (agent, is_on) in [
            ("Python-urllib/3.11", true),
            ("python-requests/2.34.0", true),
            ("python-httpx/0.29.0", true),
            ("Python/3.11 aiohttp/3.14.0", true),
            ("Wget/1.21.3 (linux-gnu)", true),
            ("OtterBot/2.0 python-requests/2.34.0", true),
            ("OtterBot/2.0 (like Wget/1.21)", false),
            ("Java-http-client/17", false),
            ("node", false),
            ("", false),
        ] {
            let headers = headers(&format!("user-agent: {agent}"));
            let found = [HeartbeatMode::Auto, HeartbeatMode::On, HeartbeatMode::Off]
                .map(|it| it.is_on(&headers));
            assert_eq!(found, [is_on, true, false], "{agent}");
        }
    }
}
