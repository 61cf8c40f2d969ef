//! The warning that sites cannot learn which token a crawler obeys.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use http::HeaderValue;
use parking_lot::RwLock;

use crate::policy::client::Client;
use crate::robots;
use crate::text::{self, clipped, printable};

const MAX_SHOWN: usize = 200;

/// By the name of the client.
static WARNED: LazyLock<RwLock<HashSet<Option<Arc<str>>>>> = LazyLock::new(RwLock::default);

/// Warns, once for each client, if `user_agent` goes to a site and holds none of its `agents`.
pub(super) fn warn_if_unnamed(client: &Client, user_agent: Option<&HeaderValue>) {
    let Some(token) = client.agents.first() else { return };
    let sent = user_agent.map(HeaderValue::as_bytes).unwrap_or_default();
    if client.agents.iter().any(|agent| robots::mentions(sent, agent))
        || WARNED.read().contains(&client.name)
        || !WARNED.write().insert(client.name.clone())
    {
        return;
    }
    let seen = match text::lossy(sent) {
        sent if sent.is_empty() => "no User-Agent".to_owned(),
        sent => format!("the User-Agent \"{}\"", printable(&clipped(&sent, MAX_SHOWN))),
    };
    let from = client.name.as_ref().map(|name| format!(" from the client {name}"));
    tracing::warn!(
        "sites see {seen}{}, so they cannot learn that {token} is the name to write in robots.txt; \
         set user_agent = \"{token}/1.0\", or give `crawlgate run` --user-agent",
        from.unwrap_or_default()
    );
}
