//! The routes, with the methods and the token that each needs.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::ALLOW;
use http::{Request, StatusCode};
use tokio::task::spawn_blocking;

use super::health::Health;
use super::reply::{self, ErrorReply, Reply};
use super::state::AdminState;
use super::{access, explain, metrics, status};
use crate::config::Secret;

#[derive(Clone, Copy)]
enum Endpoint {
    /// A part of the page, which holds no data: its type and its text.
    File(&'static str, &'static str),
    Healthz,
    Readyz,
    Metrics,
    Status,
    Explain,
}

pub async fn handle(
    state: &Arc<AdminState>,
    request: &Request<Bytes>,
    peer: SocketAddr,
) -> Result<Reply, ErrorReply> {
    let gate = &state.sources.gate;
    Ok(match authorize(request, gate.config.load().settings.admin.token.as_ref())? {
        Endpoint::File(content_type, text) => reply::content(content_type, text),
        Endpoint::Healthz => reply::text(StatusCode::OK, "ok"),
        Endpoint::Readyz => match Health::of(&state.sources) {
            health if health.is_ready() => reply::text(StatusCode::OK, health),
            health => reply::text(StatusCode::SERVICE_UNAVAILABLE, health),
        },
        Endpoint::Metrics => {
            scan_hosts(state, |state| reply::content(metrics::CONTENT_TYPE, metrics::render(state)))
                .await?
        }
        Endpoint::Status => {
            scan_hosts(state, |state| reply::json(&status::snapshot(state))).await?
        }
        Endpoint::Explain => explain::handle(gate, request, peer.ip().to_canonical()).await?,
    })
}

/// Whether the request may bring a whole array of URLs.
pub fn takes_large_body<B>(state: &AdminState, request: &Request<B>) -> bool {
    let config = state.sources.gate.config.load();
    matches!(authorize(request, config.settings.admin.token.as_ref()), Ok(Endpoint::Explain))
}

fn authorize<B>(request: &Request<B>, token: Option<&Secret>) -> Result<Endpoint, ErrorReply> {
    access::check_addressing(request, token)?;
    let route = Endpoint::from_path(request.uri().path()).ok_or_else(|| {
        ErrorReply::new(StatusCode::NOT_FOUND, "no such page; try /, /healthz, /readyz or /metrics")
    })?;
    if route.needs_token() {
        access::check_token(request.headers(), token)?;
    }
    let methods = route.methods();
    if !methods.split(", ").any(|method| request.method() == method) {
        let message = format!("this path takes only {methods}");
        return Err(ErrorReply::new(StatusCode::METHOD_NOT_ALLOWED, message).with(ALLOW, methods));
    }
    Ok(route)
}

impl Endpoint {
    fn from_path(path: &str) -> Option<Self> {
        Some(match path {
            "/" => Self::File("text/html; charset=utf-8", include_str!("page.html")),
            "/page.css" => Self::File("text/css; charset=utf-8", include_str!("page.css")),
            "/page.js" => Self::File("text/javascript; charset=utf-8", include_str!("page.js")),
            "/icon.svg" => Self::File("image/svg+xml", include_str!("icon.svg")),
            "/healthz" => Self::Healthz,
            "/readyz" => Self::Readyz,
            "/metrics" => Self::Metrics,
            "/status" => Self::Status,
            "/explain" => Self::Explain,
            _ => return None,
        })
    }

    /// Load balancers' probes often cannot send one, and the page is what asks a person for it.
    fn needs_token(self) -> bool {
        !matches!(self, Self::File(..) | Self::Healthz | Self::Readyz)
    }

    fn methods(self) -> &'static str {
        match self {
            // It can cause a fetch, which no link or image may.
            Self::Explain => "POST",
            _ => "GET, HEAD",
        }
    }
}

/// Runs `work`, whose time grows with the number of hosts, off the runtime's threads.
async fn scan_hosts(
    state: &Arc<AdminState>,
    work: fn(&Arc<AdminState>) -> Reply,
) -> Result<Reply, ErrorReply> {
    let (guard, state) = (state.scan_lock.clone().lock_owned().await, state.clone());
    let done = spawn_blocking(move || {
        let _guard = guard;
        work(&state)
    });
    done.await.map_err(|error| ErrorReply::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}
