//! The one request path: parse, ask the gate, then forward or answer.

use std::convert::Infallible;
use std::sync::Arc;

use http::header::{CONNECTION, PROXY_AUTHORIZATION};
use http::{HeaderValue, Method, Request, Response, Version};
use hyper::body::{Body as _, Incoming};

use super::body::Body;
use super::connection::ClientConnection;
use super::local::{self, Format};
use super::parse;
use super::session::{Handover, OpenRequest, Scope, Session};
use crate::gate::{Admission, Forwarded, ListenerKind, Refused, RequestContext};
use crate::policy::client::Credentials;
use crate::policy::site::Treatment;
use crate::target::Origin;
use crate::upstream::SiteRequest;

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
    let (format, version) = (Format::of(&request), request.version());
    let (session, has_body) = (open.session().clone(), !request.body().is_end_stream());
    // Not in the future, which hyper drops unpolled if the client has already gone.
    let parsed = parse_request(&session, request, format);
    async move {
        let response = respond(parsed, open, format).await.unwrap_or_else(|refused| {
            let mut response = local::refusal(&refused, format);
            if refused.refusal.closes_connection() && version < Version::HTTP_2 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        });
        // It would land inside the response.
        session.take_continue();
        let mut state = session.state.lock();
        (state.unread_input, state.http10) = (has_body, version == Version::HTTP_10);
        Ok(response)
    }
}

async fn respond(
    parsed: Result<ParsedRequest, Box<Refused>>,
    open: OpenRequest,
    format: Format,
) -> Result<Response<Body>, Box<Refused>> {
    let session = open.session();
    let context = match parsed? {
        ParsedRequest::OwnPage(page) => return Ok(*page),
        ParsedRequest::Intercept { origin, credentials } => {
            session.hand_over(Handover::Intercept { origin, credentials });
            return Ok(Response::new(Body::empty()));
        }
        ParsedRequest::ForSite(context) => context,
    };
    let permit = match session.connection.proxy.gate.admit(context).await {
        Admission::Refuse(refused) => return Err(refused),
        Admission::Local(reply) => return Ok(local::robots_txt(*reply, format)),
        Admission::Forward(permit) => permit,
    };
    Ok(match permit.send().await? {
        Forwarded::Response(response) => {
            let version = response.version();
            response.map(|body| Body::relay(body, open, version))
        }
        Forwarded::WebSocket { head, site, exchange } => {
            session.hand_over(Handover::WebSocket { site, exchange });
            head.map(|()| Body::empty())
        }
        Forwarded::Tunnel { host, site, exchange } => {
            session.hand_over(Handover::Tunnel { host, site, exchange });
            Response::new(Body::empty())
        }
    })
}

fn parse_request(
    session: &Arc<Session>,
    request: Request<Incoming>,
    format: Format,
) -> Result<ParsedRequest, Box<Refused>> {
    let (Session { connection, scope, .. }, (head, body)) = (&**session, request.into_parts());
    let (gate, authority) = (&connection.proxy.gate, connection.proxy.authority());
    let credentials = match scope {
        Scope::Proxy if let Some(page) = local::own_page(&head, authority, format) => {
            return Ok(ParsedRequest::OwnPage(Box::new(page)));
        }
        Scope::Proxy => head.headers.get(PROXY_AUTHORIZATION).map(Credentials::from_header),
        Scope::Origin(_) | Scope::Port(_) => session.credentials.clone(),
    };
    let target = match parse::target(&head, scope, &connection.limits) {
        Ok(target) => target,
        Err(refusal) => {
            return Err(gate.reject(connection.caller_with(credentials), Some(&head), refusal));
        }
    };
    let request = SiteRequest { target, head, body: body.into() };
    if request.head.method == Method::CONNECT {
        return open_connect(connection, credentials, request);
    }
    let valid = parse::validate(&request.head, scope, &request.target.origin);
    let mut context = RequestContext::new(gate, connection.caller_with(credentials), request);
    let accepted = valid.and_then(|()| connection.authenticate(&context));
    accepted.map_err(|refusal| context.refuse(refusal))?;
    context.offer_heartbeat(session);
    Ok(ParsedRequest::ForSite(context))
}

/// Only a CONNECT to a `tunnel` site is decided as a whole. Other refusals are given inside the
/// intercepted connection, where clients show them as ordinary responses.
pub fn open_connect(
    connection: &ClientConnection,
    credentials: Option<Credentials>,
    connect: SiteRequest,
) -> Result<ParsedRequest, Box<Refused>> {
    let (origin, caller) =
        (connect.target.origin.clone(), connection.caller_with(credentials.clone()));
    let mut context = RequestContext::new(&connection.proxy.gate, caller, connect);
    let is_tunnel = matches!(context.treatment(), Treatment::Tunnel(_));
    if is_tunnel || connection.caller.listener == ListenerKind::Proxy {
        connection.authenticate(&context).map_err(|refusal| context.refuse(refusal))?;
    }
    if is_tunnel {
        return Ok(ParsedRequest::ForSite(context));
    }
    context.intercept();
    Ok(ParsedRequest::Intercept { origin, credentials })
}
