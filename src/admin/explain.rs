//! `POST /explain` and `check --live`: what the gate would decide about URLs now.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::task::JoinError;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::reply::{self, ErrorReply, Reply};
use crate::config::Settings;
use crate::gate::{Gate, MissingFiles, Preview, Query};
use crate::policy::client::Client;
use crate::policy::media_type::MediaType;
use crate::robots;
use crate::target::TargetError;

/// The longest wait for a site's files. The fetch itself goes on after the time-out.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(45);
/// The most URLs that one array may hold.
pub const MAX_URLS: usize = 10_000;
/// How many of an array's URLs may wait for the store or the fleet at once.
const CONCURRENT_PREVIEWS: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainParams {
    pub url: String,
    pub client: Option<String>,
    /// Product tokens to use in place of the client's own.
    #[serde(default)]
    pub agents: Vec<String>,
    pub user_agent: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ExplainError {
    #[error("these are more than {MAX_URLS} URLs; send them in parts")]
    TooManyUrls,
    #[error("the settings have no [[client]]; leave client out")]
    NoClients,
    #[error("client must be one of {}", .0.join(", "))]
    Client(Vec<Arc<str>>),
    #[error("agents must be product tokens, as in OtterBot")]
    Agents,
    #[error("user_agent must be one line")]
    UserAgent,
    #[error(transparent)]
    Url(#[from] TargetError),
    #[error(transparent)]
    Task(#[from] JoinError),
}

pub async fn handle(
    gate: &Arc<Gate>,
    request: &Request<Bytes>,
    caller: IpAddr,
) -> Result<Reply, ErrorReply> {
    // No page of another origin can send this type without a preflight, which is refused.
    if MediaType::of(request.headers()).is_none_or(|it| it.as_str() != "application/json") {
        let message = "send the body with Content-Type: application/json";
        return Err(ErrorReply::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let malformed = |error| {
        ErrorReply::bad_request(format!(
            r#"{error}; send {{"url": "https://…"}}, or an array of URLs"#
        ))
    };
    let body = request.body().trim_ascii_start();
    if !body.starts_with(b"[") {
        return explain(gate, &serde_json::from_slice(body).map_err(malformed)?, caller).await;
    }
    let items: Vec<ArrayItem> = serde_json::from_slice(body).map_err(malformed)?;
    let urls = items.into_iter().map(|item| match item {
        ArrayItem::Url(url) => ExplainParams { url, ..ExplainParams::default() },
        ArrayItem::Params(params) => params,
    });
    let previews = preview_all(gate, urls.collect(), caller).await;
    Ok(reply::json(&previews.map_err(ErrorReply::bad_request)?))
}

/// Judges each URL from what the gate knows, as if it were the next request. A URL that cannot be
/// read gets an error in its place.
pub async fn preview_all(
    gate: &Arc<Gate>,
    urls: Vec<ExplainParams>,
    caller: IpAddr,
) -> Result<Vec<Preview>, ExplainError> {
    if urls.len() > MAX_URLS {
        return Err(ExplainError::TooManyUrls);
    }
    let config = gate.config.load_full();
    let tasks = urls.chunks(urls.len().div_ceil(CONCURRENT_PREVIEWS).max(1)).map(|chunk| {
        let (gate, config, chunk) = (gate.clone(), config.clone(), chunk.to_vec());
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut previews = Vec::new();
            for params in chunk {
                previews.push(match params.to_query(&config.settings, caller) {
                    Ok(query) => query.preview(&gate, &config, MissingFiles::Unknown).await,
                    Err(ExplainError::Url(error)) => {
                        Preview::Invalid { url: params.url, error: error.to_string() }
                    }
                    Err(error) => return Err(error),
                });
            }
            Ok(previews)
        }))
    });
    let mut previews = Vec::new();
    for task in Vec::from_iter(tasks) {
        previews.extend(task.await??);
    }
    Ok(previews)
}

/// Judges one URL as an array would, but fetches the files that the gate lacks.
async fn explain(gate: &Gate, params: &ExplainParams, caller: IpAddr) -> Result<Reply, ErrorReply> {
    let config = gate.config.load_full();
    let query = params.to_query(&config.settings, caller).map_err(ErrorReply::bad_request)?;
    let preview = timeout(FETCH_TIMEOUT, query.preview(gate, &config, MissingFiles::Fetch)).await;
    preview.map(|preview| reply::json(&preview)).map_err(|_| {
        ErrorReply::new(StatusCode::GATEWAY_TIMEOUT, "the site has not answered yet; ask again")
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an item is neither a URL nor such an object")]
enum ArrayItem {
    Url(String),
    Params(ExplainParams),
}

impl ExplainParams {
    fn to_query(&self, settings: &Settings, caller: IpAddr) -> Result<Query, ExplainError> {
        let mut client = select_client(&settings.clients, self.client.as_deref())?.clone();
        if !self.agents.iter().all(|agent| robots::is_token(agent)) {
            return Err(ExplainError::Agents);
        }
        if !self.agents.is_empty() {
            Arc::make_mut(&mut client).agents = self.agents[..].into();
        }
        let user_agent =
            self.user_agent.as_ref().map(|it| HeaderValue::from_bytes(it.as_bytes())).transpose();
        let user_agent = user_agent.or(Err(ExplainError::UserAgent))?;
        Ok(Query { client, caller, url: self.url.trim().parse()?, user_agent })
    }
}

/// The name may be left out only where there is no choice, since clients get different verdicts.
fn select_client<'a>(
    clients: &'a [Arc<Client>],
    name: Option<&str>,
) -> Result<&'a Arc<Client>, ExplainError> {
    let client = match (clients, name) {
        ([only], None) => Some(only),
        _ => clients.iter().find(|client| client.name.as_deref() == name),
    };
    client.ok_or_else(|| {
        let names: Vec<_> = clients.iter().filter_map(|client| client.name.clone()).collect();
        if names.is_empty() { ExplainError::NoClients } else { ExplainError::Client(names) }
    })
}
