//! `POST /explain`: what the gate would decide about a URL now.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode};
use serde::Deserialize;
use tokio::time::timeout;

use super::reply::ErrorReply;
use crate::gate::Gate;
use crate::gate::{Explanation, Query};
use crate::policy::client::Client;
use crate::target::Target;

/// The longest wait for a site's files. Their fetch goes on after it.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExplainParams {
    url: String,
    client: Option<String>,
    user_agent: Option<String>,
}

pub async fn handle(
    gate: &Gate,
    request: &Request<Bytes>,
    peer: SocketAddr,
) -> Result<Explanation, ErrorReply> {
    let params = ExplainParams::parse(request)?;
    let config = gate.config.load_full();
    let url: Target = params.url.trim().parse().map_err(ErrorReply::bad_request)?;
    let user_agent = params.user_agent.map(HeaderValue::try_from).transpose();
    let user_agent = user_agent.or(Err(ErrorReply::bad_request("user_agent must be one line")))?;
    let client = select_client(&config.settings.clients, params.client.as_deref())?;

    let query = Query { client, url: &url, user_agent: user_agent.as_ref() };
    let explaining = query.by_site(&config, &gate.cache, &gate.pacer, peer.ip().to_canonical());
    timeout(FETCH_TIMEOUT, explaining).await.map_err(|_| {
        ErrorReply::new(StatusCode::GATEWAY_TIMEOUT, "the site has not answered yet; ask again")
    })
}

impl ExplainParams {
    fn parse(request: &Request<Bytes>) -> Result<Self, ErrorReply> {
        // No page of another origin can send this type without a preflight, which is refused.
        let content_type = request.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let media_type = content_type.and_then(|it| it.split(';').next()).unwrap_or_default();
        if !media_type.trim().eq_ignore_ascii_case("application/json") {
            let message = "send the body with Content-Type: application/json";
            return Err(ErrorReply::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        serde_json::from_slice(request.body()).map_err(|error| {
            ErrorReply::bad_request(format!(r#"{error}; send {{"url": "https://…"}}"#))
        })
    }
}

/// The name may be left out only where there is no choice, since clients get different verdicts.
fn select_client<'a>(
    clients: &'a [Arc<Client>],
    name: Option<&str>,
) -> Result<&'a Client, ErrorReply> {
    let client = match (clients, name) {
        ([only], None) => Some(only),
        _ => clients.iter().find(|client| client.name.as_deref() == name),
    };
    client.map(Arc::as_ref).ok_or_else(|| {
        let names: Vec<_> = clients.iter().filter_map(|client| client.name.as_deref()).collect();
        ErrorReply::bad_request(match names.is_empty() {
            true => "the settings have no [[client]]; leave client out".to_owned(),
            false => format!("client must be one of {}", names.join(", ")),
        })
    })
}
