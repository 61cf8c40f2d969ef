//! The one request path: parse, ask the gate, then forward or answer.

use std::convert::Infallible;
use std::sync::Arc;

use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, Version};
use hyper::body::{Body as _, Incoming};
use hyper::ext::ReasonPhrase;

use super::body::{self, Body};
use super::connection::ClientConnection;
use super::local::{self, Format};
use super::session::{Handover, OpenRequest, Scope, Session};
use crate::config::Limits;
use crate::gate::{
    self, Admission, Caller, Forwarded, ListenerKind, Refusal, Refused, RequestContext,
    tunnel_target,
};
use crate::policy::client::Credentials;
use crate::policy::site::Treatment;
use crate::policy::verdict::Reason;
use crate::target::{Origin, Scheme, Target};
use crate::upstream::hop_by_hop::has_unknown_transfer_coding;
use crate::upstream::{SiteRequest, Traffic, Upload};

const NOT_A_PROXY_REQUEST: &str = "this is a proxy, and the request names no site; set http_proxy and https_proxy to this address";
pub const MISSING_TLS: &str = "this port takes only TLS, and the client sent plain HTTP; start \
                               the proxy's URL with https://";

/// What a request turns out to be, before anything has had to wait.
pub enum ParsedRequest {
    OwnPage(Box<Response<Body>>),
    /// A CONNECT whose requests will be decided one by one.
    Intercept {
        origin: Origin,
        credentials: Option<Credentials>,
    },
    ForSite(Box<RequestContext>),
}

pub fn handle(
    open: OpenRequest,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Body>, Infallible>> + Send {
    let session = open.session().clone();
    let format = Format::of(&request);
    let is_http1 = request.version() < Version::HTTP_2;
    let is_upload = !request.body().is_end_stream();
    // Parse outside the future, so that the request gets its record even if hyper drops the future
    // unpolled because the client has already gone.
    let parsed = parse_request(&session, request, format);
    async move {
        let response = respond(parsed, open, format, is_upload)
            .await
            .unwrap_or_else(|refused| answer_refusal(&refused, session.scope(), format, is_http1));
        session.interim().end_request();
        Ok(response)
    }
}

fn answer_refusal(
    refused: &Refused,
    scope: &Scope,
    format: Format,
    is_http1: bool,
) -> Response<Body> {
    let mut response = local::refusal(refused, format);
    // The credentials of a CONNECT are given once, so the client needs a new connection for others.
    let has_stale_login =
        refused.refusal.reason == Reason::AuthRequired && !matches!(scope, Scope::Proxy);
    if (refused.refusal.closes_connection || has_stale_login) && is_http1 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if let Scope::MissingTls = scope {
        // Of a refused CONNECT, most clients show only the status line.
        response.extensions_mut().insert(ReasonPhrase::from_static(b"Proxy URL Needs https://"));
    }
    response
}

async fn respond(
    parsed: Result<ParsedRequest, Box<Refused>>,
    open: OpenRequest,
    format: Format,
    is_upload: bool,
) -> Result<Response<Body>, Box<Refused>> {
    let session = open.session();
    let gate = session.connection().proxy().gate();
    if parsed.is_err() {
        gate.audit.flushed().await;
    }
    let mut context = match parsed? {
        ParsedRequest::OwnPage(page) => return Ok(*page),
        ParsedRequest::Intercept { origin, credentials } => {
            session.hand_over(Handover::Intercept { origin, credentials });
            return Ok(Response::new(body::empty()));
        }
        ParsedRequest::ForSite(context) => context,
    };
    if let Scope::Address(scope) = session.scope()
        && let Err(refusal) = Box::pin(scope.check(&mut context)).await
    {
        let refused = context.refuse(refusal);
        gate.audit.flushed().await;
        return Err(refused);
    }
    let permit = match gate.admit(context).await {
        Admission::Refuse(refused) => return Err(refused),
        Admission::Local(reply) => return Ok(local::robots_txt(*reply, format)),
        Admission::Forward(permit) => permit,
    };
    Ok(match permit.send().await? {
        Forwarded::Response(response) if body::must_hold(&response, is_upload) => {
            Box::pin(body::relay_held(response, open)).await
        }
        Forwarded::Response(response) => {
            let version = response.version();
            response.map(|body| body::relay(body, open, version))
        }
        Forwarded::Stored(response) => {
            let version = response.version();
            response.map(|body| body::relay(body, open, version))
        }
        Forwarded::WebSocket { head, site, exchange } => {
            session.hand_over(Handover::WebSocket { site, exchange });
            head.map(|()| body::empty())
        }
        Forwarded::Tunnel { site, exchange } => {
            session.hand_over(Handover::Tunnel { site, exchange });
            Response::new(body::empty())
        }
    })
}

fn parse_request(
    session: &Arc<Session>,
    request: Request<Incoming>,
    format: Format,
) -> Result<ParsedRequest, Box<Refused>> {
    let (head, body) = request.into_parts();
    let connection = session.connection();
    let scope = session.scope();
    let gate = connection.proxy().gate();
    let credentials = match scope {
        Scope::Proxy if let Some(page) = local::own_page(&head, connection.proxy(), format) => {
            return Ok(ParsedRequest::OwnPage(Box::new(page)));
        }
        Scope::Proxy | Scope::MissingTls => {
            head.headers.get(PROXY_AUTHORIZATION).map(Credentials::from_header)
        }
        Scope::Origin(_) | Scope::Address(_) | Scope::Port(_) => session.credentials(),
    };
    let target = match target(&head, scope, connection.limits()) {
        Ok(target) => target,
        Err(refusal) => {
            if head.method == Method::CONNECT {
                connection.warn_if_direct();
            }
            let caller = connection.caller_with(credentials);
            return Err(gate::reject(gate, caller, Some(&head), None, refusal));
        }
    };
    let request = SiteRequest { target, body: Upload::new(body, head.version), head };
    if request.head.method == Method::CONNECT {
        let mut parsed = open_connect(connection, credentials, request)?;
        if let ParsedRequest::ForSite(tunnel) = &mut parsed {
            tunnel.offer_heartbeat(session);
        }
        return Ok(parsed);
    }
    let valid = validate(&request.head, scope, &request.target.origin);
    let mut context = RequestContext::new(gate, connection.caller_with(credentials), request);
    let accepted = valid.and_then(|()| connection.authenticate(&context));
    accepted.map_err(|refusal| context.refuse(refusal))?;
    context.offer_heartbeat(session);
    Ok(ParsedRequest::ForSite(context))
}

/// Only a CONNECT to a `tunnel` or `passthrough` host is decided as a whole. Other refusals are
/// given inside the intercepted connection, where clients show them as ordinary responses.
pub fn open_connect(
    connection: &ClientConnection,
    credentials: Option<Credentials>,
    connect: SiteRequest,
) -> Result<ParsedRequest, Box<Refused>> {
    let origin = connect.target.origin.clone();
    let caller = connection.caller_with(credentials.clone());
    let mut context = RequestContext::new(connection.proxy().gate(), caller, connect);
    let Caller { listener, traffic, .. } = *connection.caller();
    let is_tunnel = traffic == Traffic::Other
        || matches!(context.treatment(), Treatment::Tunnel(_) | Treatment::Passthrough(_));
    if is_tunnel || listener == ListenerKind::Proxy {
        connection.authenticate(&context).map_err(|refusal| context.refuse(refusal))?;
    }
    if is_tunnel {
        return Ok(ParsedRequest::ForSite(context));
    }
    context.intercept();
    Ok(ParsedRequest::Intercept { origin, credentials })
}

/// Reads the URL that a request is for.
fn target(head: &Parts, scope: &Scope, limits: &Limits) -> Result<Target, Refusal> {
    if head.method == Method::CONNECT {
        let authority = head.uri.authority().map_or("", |it| it.as_str());
        return match scope {
            Scope::Proxy => Ok(tunnel_target(Origin::parse(Scheme::Https, authority)?)),
            Scope::MissingTls => Err(missing_tls()),
            _ => Err(Refusal::bad_request("CONNECT is only for the proxy itself, not for a site")),
        };
    }
    if head.headers.get_all(HOST).iter().nth(1).is_some() {
        return Err(Refusal::bad_request("the request has more than one Host header"));
    }
    let target = match scope {
        Scope::Proxy if head.uri.authority().is_none() => {
            return Err(Refusal::bad_request(NOT_A_PROXY_REQUEST));
        }
        Scope::Proxy => Target::from_uri(&head.uri)?,
        Scope::MissingTls => return Err(missing_tls()),
        Scope::Origin(origin) => Target::within(origin.clone(), &head.uri)?,
        Scope::Address(scope) => Target::within(scope.origin(authorities(head).next()), &head.uri)?,
        Scope::Port(port) => {
            let named = authorities(head).next();
            let named =
                named.ok_or_else(|| Refusal::bad_request("the request has no Host header"))?;
            Target::within(
                Origin { port: *port, ..Origin::parse(Scheme::Http, named)? },
                &head.uri,
            )?
        }
    };
    if target.path.as_str().len() > limits.url_size {
        return Err(Refusal::url_too_long());
    }
    Ok(target)
}

fn missing_tls() -> Refusal {
    Refusal::bad_request(MISSING_TLS).governed_by("listen_tls")
}

/// Checks that the site would read the request as the gate does.
fn validate(head: &Parts, scope: &Scope, origin: &Origin) -> Result<(), Refusal> {
    let is_elsewhere = |named: &str| {
        named.contains('@') || Origin::parse(origin.scheme, named).as_ref() != Ok(origin)
    };
    // In a proxy request, the absolute URL wins over Host (RFC 9112, section 3.2.2).
    if !matches!(scope, Scope::Proxy) && authorities(head).any(is_elsewhere) {
        let why = "the request is not for the host and port that its connection was opened for";
        return Err(Refusal::new(Reason::HostMismatch, why));
    }
    if has_unknown_transfer_coding(&head.headers) {
        return Err(Refusal::bad_request(
            "the only Transfer-Encoding that the gate relays is chunked",
        ));
    }
    Ok(())
}

/// The authorities that a request names: first the one in its URL, then its Host header.
fn authorities(head: &Parts) -> impl Iterator<Item = &str> {
    let in_url = head.uri.authority().and_then(|it| it.as_str().rsplit('@').next());
    in_url.into_iter().chain(head.headers.get(HOST).map(|host| host.to_str().unwrap_or_default()))
}
