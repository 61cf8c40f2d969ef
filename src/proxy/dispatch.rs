//! Finding out what a connection speaks, and serving that: HTTP, TLS to intercept, or a tunnel.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Method, Request};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use super::address_scope::AddressScope;
use super::connection::ClientConnection;
use super::handshake::HandshakeError;
use super::hello::BadHello;
use super::incoming::{Entrance, Incoming};
use super::request::{self, ParsedRequest};
use super::session::{Handover, Scope, Session};
use super::stream::{ClientStream, Transport};
use super::{destination, handshake, hello, tunnel};
use crate::gate::{Admission, Exchange, Forwarded, tunnel_target};
use crate::policy::client::Credentials;
use crate::target::{Host, Origin, Scheme};
use crate::tls::record::HANDSHAKE;
use crate::upstream::{SiteRequest, Upload};

enum Protocol {
    Tls,
    Http,
}

pub async fn serve_connection(
    connection: Arc<ClientConnection>,
    Incoming { tcp, entrance, .. }: Incoming,
) {
    // Setting the option fails only on a dead socket, which the first read then reports.
    let _ = tcp.set_nodelay(true);
    let stream = ClientStream::new(tcp, connection.limits().client_timeout);
    // The rarer paths are boxed, or each idle connection would hold the memory that they need.
    match entrance {
        Entrance::Proxy => serve_proxy(&connection, stream).await,
        Entrance::TlsProxy => Box::pin(serve_tls_proxy(&connection, stream)).await,
        Entrance::Site(dialled) => Box::pin(serve_transparent(&connection, stream, dialled)).await,
        Entrance::Service(origin) => {
            Box::pin(serve_as_connect(&connection, stream, *origin, None, None)).await;
        }
    }
}

async fn serve_proxy(connection: &Arc<ClientConnection>, mut stream: ClientStream) {
    if let Some(HANDSHAKE) = first_byte(connection, &mut stream).await {
        const HINT: &str = "a client opened with TLS, but this port speaks plain HTTP; start the \
                            proxy's URL with http://, even in https_proxy, or use a port of \
                            listen_tls";
        warn_throttled!("{HINT} (from {})", connection.caller().peer);
        return connection.reject(None, HINT.into()).await;
    }
    let session = Session::new(connection, Scope::Proxy, None);
    let Some((handover, mut stream, read_ahead)) = session.serve_http1(stream).await else {
        return;
    };
    stream.unread(&read_ahead);
    drop((read_ahead, session));
    match handover {
        Handover::Intercept { origin, credentials } => {
            Box::pin(intercept(connection, stream, origin, credentials)).await;
        }
        Handover::Tunnel { site, exchange } => {
            Box::pin(relay_tunnel(connection, stream, site, exchange)).await;
        }
        Handover::WebSocket { site, exchange } => {
            Box::pin(tunnel::relay_websocket(connection.proxy(), stream, &[], site, exchange))
                .await;
        }
    }
}

/// Serves a port of `listen_tls`. Inside its TLS, it is a proxy's port like any other.
async fn serve_tls_proxy(connection: &Arc<ClientConnection>, mut stream: ClientStream) {
    let deadline = Instant::now() + connection.limits().handshake_timeout;
    // A connection that stays silent may be a health check, and is closed without a record.
    match timeout_at(deadline, first_byte(connection, &mut stream)).await {
        Ok(Some(HANDSHAKE)) => {
            if let Some(stream) = handshake::accept_as_proxy(connection, stream, deadline).await {
                serve_proxy(connection, stream).await;
            }
        }
        Ok(Some(_)) => {
            warn_throttled!("{} (from {})", request::MISSING_TLS, connection.caller().peer);
            let session = Session::new(connection, Scope::MissingTls, None);
            let _ = timeout_at(deadline, session.serve_http1(stream)).await;
        }
        Ok(None) | Err(_) => {}
    }
}

async fn serve_transparent(
    connection: &Arc<ClientConnection>,
    mut stream: ClientStream,
    dialled: SocketAddr,
) {
    if let Some(origin) = passthrough_host(connection, &mut stream, dialled).await {
        return serve_as_connect(connection, stream, origin, None, None).await;
    }
    match detect_protocol(connection, &mut stream, None).await {
        Some(Protocol::Http) => {
            Session::new(connection, Scope::Port(dialled.port()), None)
                .serve_site_http1(stream)
                .await;
        }
        Some(Protocol::Tls) => serve_redirected_tls(connection, stream, dialled).await,
        None => {}
    }
}

/// The `passthrough` host that a direct connection is for, if it is for one. The address is tried
/// before any name, because in some protocols the client waits for the server to speak.
async fn passthrough_host(
    connection: &ClientConnection,
    stream: &mut ClientStream,
    dialled: SocketAddr,
) -> Option<Origin> {
    let config = connection.proxy().gate().config.load_full();
    let settings = Some(&config.settings).filter(|it| it.has_passthrough())?;
    let client = connection.caller().identify(settings).ok().and_then(|client| client.name.clone());
    let passes = |it: &Origin| {
        settings.treatment(it, settings.site(&it.host, client.as_deref())).is_passthrough()
    };
    let address = Origin::new(Scheme::Https, Host::Ip(dialled.ip().to_canonical()), dialled.port());
    if passes(&address) {
        return Some(address);
    }
    first_byte(connection, stream).await?;
    Some(destination::of(stream, dialled, connection.limits().handshake_timeout).await)
        .filter(passes)
}

async fn serve_redirected_tls(
    connection: &Arc<ClientConnection>,
    mut stream: ClientStream,
    dialled: SocketAddr,
) {
    let address = Host::Ip(dialled.ip().to_canonical());
    let port = dialled.port();
    let host = match hello::server_name(&mut stream, connection.limits().handshake_timeout).await {
        Ok(name) => name.unwrap_or(address),
        Err(BadHello { name, error }) => {
            error.report(connection, None, &name.unwrap_or(address), port);
            return connection.reject(None, format!("no usable TLS hello came: {error}")).await;
        }
    };
    serve_as_connect(connection, stream, Origin::new(Scheme::Https, host, port), None, None).await;
}

/// Serves a connection as if a CONNECT to `origin` had come first. The connection is direct, or else
/// inside a CONNECT to the address of `within`. There is no CONNECT to answer, so a refused tunnel can
/// only be closed.
async fn serve_as_connect(
    connection: &Arc<ClientConnection>,
    stream: ClientStream,
    origin: Origin,
    credentials: Option<Credentials>,
    within: Option<Box<AddressScope>>,
) {
    let (mut head, body) = Request::new(Upload::default()).into_parts();
    head.method = Method::CONNECT;
    let connect = SiteRequest { target: tunnel_target(origin), head, body };
    match request::open_connect(connection, credentials, connect) {
        Ok(ParsedRequest::Intercept { origin, credentials }) => {
            let scope = within.map_or_else(|| Scope::Origin(origin.clone()), Scope::Address);
            terminate_tls(connection, stream, &origin, scope, credentials).await;
        }
        Ok(ParsedRequest::ForSite(mut context)) => {
            if let Some(scope) = within
                && let Err(refusal) = scope.check(&mut context).await
            {
                context.refuse(refusal);
                return connection.proxy().gate().audit.flushed().await;
            }
            if let Admission::Forward(permit) = connection.proxy().gate().admit(context).await
                && let Ok(Forwarded::Tunnel { site, exchange }) = permit.send().await
            {
                relay_tunnel(connection, stream, site, exchange).await;
            }
        }
        Ok(ParsedRequest::OwnPage(_)) | Err(_) => {}
    }
}

/// Acts as the site at the far end of a CONNECT.
async fn intercept(
    connection: &Arc<ClientConnection>,
    mut stream: ClientStream,
    origin: Origin,
    credentials: Option<Credentials>,
) {
    match detect_protocol(connection, &mut stream, credentials.as_ref()).await {
        Some(Protocol::Tls) if matches!(origin.host, Host::Ip(_)) => {
            Box::pin(intercept_address(connection, stream, origin, credentials)).await;
        }
        Some(Protocol::Tls) => {
            let scope = Scope::of_connect(origin.clone());
            terminate_tls(connection, stream, &origin, scope, credentials).await;
        }
        Some(Protocol::Http) => {
            let scope = Scope::of_connect(Origin { scheme: Scheme::Http, ..origin });
            Session::new(connection, scope, credentials).serve_site_http1(stream).await;
        }
        None => {}
    }
}

/// Serves TLS inside a CONNECT to an IP address, as the site that the client's hello names, if any.
async fn intercept_address(
    connection: &Arc<ClientConnection>,
    mut stream: ClientStream,
    origin: Origin,
    credentials: Option<Credentials>,
) {
    match hello::server_name(&mut stream, connection.limits().handshake_timeout).await {
        Ok(Some(name @ Host::Name(_))) => {
            let named = Origin::new(Scheme::Https, name.clone(), origin.port);
            let within = AddressScope::new(&origin, Some(name));
            serve_as_connect(connection, stream, named, credentials, within).await;
        }
        Err(BadHello { error: error @ HandshakeError::Timeout, .. }) => {
            error.report(connection, credentials.as_ref(), &origin.host, origin.port);
        }
        // The handshake meets any other fault again, and tells the client with an alert.
        _ => {
            let scope = Scope::of_connect(origin.clone());
            terminate_tls(connection, stream, &origin, scope, credentials).await;
        }
    }
}

/// Shakes hands as `origin`, and serves the requests that follow.
async fn terminate_tls(
    connection: &Arc<ClientConnection>,
    stream: ClientStream,
    origin: &Origin,
    scope: Scope,
    credentials: Option<Credentials>,
) {
    let tls = match Box::pin(handshake::accept(connection, stream, &origin.host)).await {
        Ok(Some(tls)) => tls,
        Ok(None) => return,
        Err(error) => {
            return error.report(connection, credentials.as_ref(), &origin.host, origin.port);
        }
    };
    let session = Session::new(connection, scope, credentials);
    match tls.get_ref().1.alpn_protocol() {
        Some(b"h2") => Box::pin(session.serve_site_http2(tls)).await,
        _ => session.serve_site_http1(tls).await,
    }
}

/// Relays a connection unread. Unless its host is passed through, it must be TLS for that host.
async fn relay_tunnel(
    connection: &ClientConnection,
    mut stream: ClientStream,
    site: TcpStream,
    mut exchange: Box<Exchange>,
) {
    if exchange.is_passthrough() {
        // With no time-out on silence, only keep-alive probes show that a peer has vanished.
        for tcp in [stream.tcp(), &site] {
            let _ = SockRef::from(tcp).set_keepalive(true);
        }
        stream.lift_timeout();
        return tunnel::relay(connection.proxy(), stream, site, exchange).await;
    }
    let host = exchange.host().clone();
    match hello::server_name(&mut stream, connection.limits().handshake_timeout).await {
        Ok(Some(name)) if name == host => {}
        // SNI cannot name an address (RFC 6066, section 3).
        Ok(None) if matches!(host, Host::Ip(_)) => {}
        Ok(_) => return exchange.fail(format!("closed: the client's SNI is not {host}")),
        Err(BadHello { error, .. }) => {
            return exchange.fail(format!("closed: no usable TLS hello came: {error}"));
        }
    }
    tunnel::relay(connection.proxy(), stream, site, exchange).await;
}

/// Returns `None` if the client sends nothing, or neither TLS nor HTTP. Unknown bytes are never
/// relayed.
async fn detect_protocol(
    connection: &ClientConnection,
    stream: &mut ClientStream,
    credentials: Option<&Credentials>,
) -> Option<Protocol> {
    match first_byte(connection, stream).await? {
        HANDSHAKE => Some(Protocol::Tls),
        byte if byte.is_ascii_alphabetic() => Some(Protocol::Http),
        _ => {
            connection
                .reject(credentials.cloned(), "the client spoke neither TLS nor HTTP".into())
                .await;
            None
        }
    }
}

async fn first_byte(connection: &ClientConnection, stream: &mut ClientStream) -> Option<u8> {
    tokio::select! {
        byte = timeout(connection.limits().idle_timeout, stream.peek()) => byte.ok()?.ok()?,
        () = Box::pin(connection.proxy().grace_period_over()) => None,
    }
}
