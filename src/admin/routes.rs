//! Which path gives what, and to whom.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::ALLOW;
use http::{Request, StatusCode};
use tokio::task::spawn_blocking;

use super::health::Health;
use super::reply::{self, Problem, Reply};
use super::{View, access, explain, metrics, status};
use crate::config::Secret;

#[derive(Clone, Copy)]
enum Route {
    /// A part of the page, which holds no data: its type and its text.
    File(&'static str, &'static str),
    Alive,
    Ready,
    Metrics,
    Status,
    Explain,
}

pub async fn answer(
    view: &Arc<View>,
    request: &Request<Bytes>,
    peer: SocketAddr,
) -> Result<Reply, Problem> {
    let gate = &view.sources.gate;
    Ok(match admit(request, gate.config.load().settings.admin.token.as_ref())? {
        Route::File(content_type, text) => reply::content(content_type, text),
        Route::Alive => reply::text(StatusCode::OK, "ok"),
        Route::Ready => match Health::of(view) {
            health if health.is_ready() => reply::text(StatusCode::OK, health),
            health => reply::text(StatusCode::SERVICE_UNAVAILABLE, health),
        },
        Route::Metrics => {
            survey(view, |view| reply::content(metrics::CONTENT_TYPE, metrics::render(view)))
                .await?
        }
        Route::Status => survey(view, |view| reply::json(&status::gather(view))).await?,
        Route::Explain => reply::json(&explain::answer(gate, request, peer).await?),
    })
}

fn admit(request: &Request<Bytes>, token: Option<&Secret>) -> Result<Route, Problem> {
    access::check_addressing(request, token)?;
    let route = Route::at(request.uri().path()).ok_or_else(|| {
        Problem::new(StatusCode::NOT_FOUND, "no such page; try /, /healthz, /readyz or /metrics")
    })?;
    if route.needs_token() {
        access::check_token(request.headers(), token)?;
    }
    let methods = route.methods();
    if !methods.split(", ").any(|method| request.method() == method) {
        let why = format!("this path takes only {methods}");
        return Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, why).with(ALLOW, methods));
    }
    Ok(route)
}

impl Route {
    fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/" => Self::File("text/html; charset=utf-8", include_str!("page.html")),
            "/page.css" => Self::File("text/css; charset=utf-8", include_str!("page.css")),
            "/page.js" => Self::File("text/javascript; charset=utf-8", include_str!("page.js")),
            "/icon.svg" => Self::File("image/svg+xml", include_str!("icon.svg")),
            "/healthz" => Self::Alive,
            "/readyz" => Self::Ready,
            "/metrics" => Self::Metrics,
            "/status" => Self::Status,
            "/explain" => Self::Explain,
            _ => return None,
        })
    }

    /// Load balancers' probes often cannot send one, and the page is what asks a person for it.
    fn needs_token(self) -> bool {
        !matches!(self, Self::File(..) | Self::Alive | Self::Ready)
    }

    fn methods(self) -> &'static str {
        match self {
            // It can cause a fetch, which no link or image may.
            Self::Explain => "POST",
            _ => "GET, HEAD",
        }
    }
}

/// Runs `work`, whose time grows with the number of hosts, away from the proxy's threads.
async fn survey(view: &Arc<View>, work: fn(&Arc<View>) -> Reply) -> Result<Reply, Problem> {
    let (turn, view) = (view.surveying.clone().lock_owned().await, view.clone());
    let done = spawn_blocking(move || {
        let _turn = turn;
        work(&view)
    });
    done.await.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}
