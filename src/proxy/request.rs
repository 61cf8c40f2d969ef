//! The one request path: read the target, ask the gate, then forward or answer.

use std::convert::Infallible;

use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};

use super::answer::{self, Style};
use super::body::Body;
use super::connection::Connection;
use super::headers;
use super::session::{Busy, Handover, Scope, Session, Upgrade};
use crate::gate::{Allowed, Case, Exchange, Intent, ListenerKind, Refusal, Refused};
use crate::policy::client::Credentials;
use crate::policy::site::Treatment;
use crate::target::{Host, Origin, Scheme, Target, split_authority};
use crate::upstream::{ErrorKind, Link, UpstreamError};

/// What a request turns out to be, before anything has had to wait.
enum Opened {
    OwnPage(Box<Response<Body>>),
    Connect { case: Box<Case>, host: Host, port: u16, credentials: Option<Credentials> },
    Request { case: Box<Case>, websocket: bool },
}

pub fn handle(
    busy: Busy,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Body>, Infallible>> + Send {
    let (head, body) = request.into_parts();
    let (style, version, has_body) = (Style::of(&head), head.version, !body.is_end_stream());
    let (mut head, session) = (Box::new(head), busy.session().clone());
    // Not in the future, which hyper drops unpolled if the client has already gone.
    let opened = open(&session, &mut head, style);
    async move {
        let response = respond(opened, busy, head, body, style).await.unwrap_or_else(|refused| {
            let mut response = answer::refusal(&refused, style);
            if refused.refusal.is_about_the_connection() && version < Version::HTTP_2 {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        });
        let mut state = session.state.lock();
        (state.unread_input, state.http10) = (has_body, version == Version::HTTP_10);
        Ok(response)
    }
}

/// Decides what becomes of a connection to `host`. Only a site that is not intercepted is judged
/// here; all other refusals are given inside, where clients show them as ordinary responses.
pub async fn connect(
    connection: &Connection,
    mut case: Box<Case>,
    host: Host,
    port: u16,
    credentials: Option<Credentials>,
) -> Result<Handover, Box<Refused>> {
    let origin = Origin { scheme: Scheme::Https, host: host.clone(), port };
    case.aim(Target { origin, path: PathAndQuery::from_static("/") }, Intent::Tunnel);
    let tunnel = matches!(case.treatment(), Some(Treatment::Tunnel(_)));
    if tunnel || case.kind() == ListenerKind::Proxy {
        sign_in(connection, &case).map_err(|refusal| case.refuse(refusal))?;
    }
    if !tunnel {
        case.dismiss();
        return Ok(Handover::Intercept { host, port, credentials });
    }
    match connection.proxy.gate.decide(case).await? {
        Allowed::Forward(permit) => {
            let (site, exchange) = permit.open()?;
            Ok(Handover::Tunnel { host, site, exchange })
        }
        Allowed::RobotsTxt(_) => Ok(Handover::Intercept { host, port, credentials }),
    }
}

fn open(session: &Session, head: &mut Parts, style: Style) -> Result<Opened, Box<Refused>> {
    let Session { connection, scope, .. } = session;
    let credentials = match scope {
        Scope::Proxy => head.headers.get(PROXY_AUTHORIZATION).map(Credentials::from_header),
        Scope::Origin(_) | Scope::Port(_) => session.credentials.clone(),
    };
    let is_proxy = matches!(scope, Scope::Proxy);
    if is_proxy && let Some(page) = answer::own_page(head, connection.proxy.authority(), style) {
        return Ok(Opened::OwnPage(Box::new(page)));
    }

    let mut case = connection.case(credentials.clone(), Some((&head.method, &head.headers)));
    if is_proxy && head.method == Method::CONNECT {
        let authority = head.uri.authority().map_or("", |authority| authority.as_str());
        let (host, port) = split_authority(authority).map_err(|bad| case.refuse(bad.into()))?;
        let port = port.unwrap_or(Scheme::Https.default_port());
        return Ok(Opened::Connect { case, host, port, credentials });
    }

    let websocket = headers::is_websocket(head);
    let admitted =
        aim(&mut case, session, head, websocket).and_then(|()| sign_in(connection, &case));
    admitted.map_err(|refusal| case.refuse(refusal))?;
    Ok(Opened::Request { case, websocket })
}

async fn respond(
    opened: Result<Opened, Box<Refused>>,
    busy: Busy,
    mut head: Box<Parts>,
    body: Incoming,
    style: Style,
) -> Result<Response<Body>, Box<Refused>> {
    let connection = &busy.session().connection;
    let (case, websocket) = match opened? {
        Opened::OwnPage(page) => return Ok(*page),
        Opened::Connect { case, host, port, credentials } => {
            let handover = Box::pin(connect(connection, case, host, port, credentials)).await?;
            busy.session().state.lock().handover = Some(Box::new(handover));
            return Ok(Response::new(Body::empty()));
        }
        Opened::Request { case, websocket } => (case, websocket),
    };
    let permit = match connection.proxy.gate.decide::<Link>(case).await? {
        Allowed::Forward(permit) => permit,
        Allowed::RobotsTxt(entry) => return Ok(answer::robots_txt(&entry, style)),
    };

    let client_version = head.version;
    headers::for_site(&mut head, websocket);
    permit.config().upstream.add_via(&mut head.headers, client_version);
    let (response, exchange) =
        permit.send(Box::new(Request::from_parts(*head, body.into()))).await?;
    relay(response, exchange, busy, client_version, websocket)
}

fn sign_in(connection: &Connection, case: &Case) -> Result<(), Refusal> {
    connection.count_against(case.client()?)
}

/// Tells the case what the request is for, and leaves `head` with an origin-form target and a Host
/// header that name just that.
fn aim(
    case: &mut Case,
    session: &Session,
    head: &mut Parts,
    websocket: bool,
) -> Result<(), Refusal> {
    let bad = |why: &str| Refusal::BadRequest(why.into());
    if head.method == Method::CONNECT {
        return Err(bad("CONNECT is only for the proxy itself, not for a site"));
    }
    let mut hosts = head.headers.get_all(HOST).into_iter();
    let (host, None) = (hosts.next(), hosts.next()) else {
        return Err(bad("the request has more than one Host header"));
    };
    let host = host.map(|host| host.to_str().unwrap_or_default());
    let authority =
        head.uri.authority().map(|it| it.as_str().rsplit('@').next().unwrap_or_default());

    let target = match &session.scope {
        Scope::Proxy if authority.is_none() => return Err(bad(answer::NOT_A_PROXY_REQUEST)),
        Scope::Proxy => Target::from_uri(&head.uri)?,
        Scope::Origin(origin) => Target::within(origin.clone(), &head.uri)?,
        Scope::Port(port) => {
            let named = authority.or(host).ok_or_else(|| bad("the request has no Host header"))?;
            let origin = Origin { port: *port, ..Origin::parse(Scheme::Http, named)? };
            Target::within(origin, &head.uri)?
        }
    };
    if target.path.as_str().len() > session.connection.limits.url_size {
        return Err(bad("the URL is longer than limits.url_size"));
    }
    let origin = &target.origin;
    let elsewhere = |named: &str| {
        named.contains('@') || Origin::parse(origin.scheme, named).as_ref() != Ok(origin)
    };
    let mismatch = match session.scope {
        // The absolute URL wins over Host (RFC 9112, section 3.2.2).
        Scope::Proxy => false,
        Scope::Origin(_) | Scope::Port(_) => authority.into_iter().chain(host).any(elsewhere),
    };
    let proper_host = match (authority, host) {
        (Some(authority), _) if Some(authority) != host => Some(authority.try_into()),
        (None, None) => Some(origin.authority().to_string().try_into()),
        _ => None,
    };
    if let Some(Ok(proper_host)) = proper_host {
        head.headers.insert(HOST, proper_host);
    }
    head.uri = target.path.clone().into();

    let intent = match head.method {
        _ if websocket => Intent::WebSocket,
        Method::GET | Method::HEAD => Intent::Read,
        _ => Intent::Other,
    };
    case.aim(target, intent);
    match headers::unknown_transfer_coding(&head.headers) {
        _ if mismatch => Err(Refusal::HostMismatch),
        true => Err(bad("the only Transfer-Encoding that the gate relays is chunked")),
        false => Ok(()),
    }
}

/// Turns the site's response into the client's.
fn relay(
    mut response: Response<Incoming>,
    mut exchange: Box<Exchange>,
    busy: Busy,
    client_version: Version,
    websocket: bool,
) -> Result<Response<Body>, Box<Refused>> {
    let switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let broken = if switching && !(websocket && headers::names_websocket(response.headers())) {
        Some("the site switched to a protocol that nobody asked for")
    } else {
        headers::unknown_transfer_coding(response.headers())
            .then_some("the site used a Transfer-Encoding that nobody offered")
    };
    if let Some(how) = broken {
        return Err(
            exchange.refuse(Refusal::UpstreamFailed(UpstreamError::new(ErrorKind::Protocol, how)))
        );
    }

    let site = switching.then(|| hyper::upgrade::on(&mut response));
    let (mut head, body) = response.into_parts();
    headers::for_client(&mut head.headers, switching);
    exchange.config().upstream.add_via(&mut head.headers, head.version);
    head.version = client_version;
    let body = match site {
        Some(site) => {
            let handover = Handover::Upgrade(Upgrade { site, exchange });
            busy.session().state.lock().handover = Some(Box::new(handover));
            Body::empty()
        }
        None => Body::relay(body, exchange, busy, client_version),
    };
    Ok(Response::from_parts(head, body))
}
