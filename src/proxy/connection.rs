//! One client connection from accept to close: what it speaks, and to whom it thinks it speaks.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use http::{HeaderMap, Method};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::census::Owner;
use super::session::{Handover, Scope, Session};
use super::stream::{ClientStream, Transport};
use super::{Proxy, hello, request, splice, warn_now_and_then};
use crate::config::Limits;
use crate::gate::{Caller, Case, Exchange, ListenerKind, Refusal};
use crate::policy::client::{Client, Credentials};
use crate::target::{Host, Origin, Scheme};

/// Connections past `limits.connections` that are still accepted, to be told so.
const SPARE_CONNECTIONS: usize = 256;

pub struct Connection {
    pub proxy: Arc<Proxy>,
    /// As they stood when the connection came.
    pub limits: Limits,
    /// Without credentials, which come with each request.
    caller: Caller,
    /// It is there only to be refused.
    spare: bool,
    owner: OnceLock<Owner>,
}

/// What a client opens with.
enum Opening {
    Tls,
    Http,
}

impl Connection {
    /// None if even the spare connections are taken.
    pub fn admit(proxy: &Arc<Proxy>, peer: SocketAddr, kind: ListenerKind) -> Option<Arc<Self>> {
        let mut limits = proxy.gate.config.load().settings.limits.clone();
        let excess = proxy.census.open().checked_sub(limits.connections);
        if excess.is_some() {
            warn_now_and_then!("refusing connections: limits.connections is reached");
            limits.idle_timeout = limits.idle_timeout.min(limits.handshake_timeout);
        }
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let caller =
            Caller { address: peer.ip(), peer: peer.to_string().into(), kind, credentials: None };
        let (spare, owner) = (excess.is_some(), OnceLock::new());
        let connection = Self { proxy: proxy.clone(), limits, caller, spare, owner };
        (excess < Some(SPARE_CONNECTIONS)).then(|| Arc::new(connection))
    }

    pub async fn serve(self: Arc<Self>, tcp: TcpStream) {
        // Only a socket that is already dead refuses this, which the first read then shows.
        let _ = tcp.set_nodelay(true);
        let stream = ClientStream::new(tcp, self.limits.client_timeout);
        // The rarer ways are boxed, or each idle connection would hold the room that they need.
        match self.caller.kind {
            ListenerKind::Proxy => self.serve_proxy(stream).await,
            ListenerKind::Transparent => Box::pin(self.serve_transparent(stream)).await,
        }
    }

    /// Opens the case of a request on this connection.
    pub fn case(
        &self,
        credentials: Option<Credentials>,
        head: Option<(&Method, &HeaderMap)>,
    ) -> Box<Case> {
        Case::open(&self.proxy.gate, Caller { credentials, ..self.caller.clone() }, head)
    }

    /// Counts the connection against the client that has signed in on it.
    pub fn count_against(&self, client: &Client) -> Result<(), Refusal> {
        if self.spare {
            return Err(Refusal::TooManyConnections("limits.connections"));
        }
        if self.owner.get().is_some() {
            return Ok(());
        }
        let owner = client.name.clone().map_or(Owner::Address(self.caller.address), Owner::Client);
        let census = &self.proxy.census;
        if !census.assign(&owner, self.limits.connections_per_client) {
            return Err(Refusal::TooManyConnections("limits.connections_per_client"));
        }
        if let Err(twice) = self.owner.set(owner) {
            census.unassign(twice);
        }
        Ok(())
    }

    /// Records something that never became a request.
    pub fn reject(&self, credentials: Option<Credentials>, why: String) {
        self.case(credentials, None).refuse(Refusal::BadRequest(why));
    }

    async fn serve_proxy(self: &Arc<Self>, mut stream: ClientStream) {
        if let Some(hello::HANDSHAKE) = self.first_byte(&mut stream).await {
            const MEND: &str = "a client opened with TLS, but the proxy speaks plain HTTP: give it \
                                http:// as the proxy's scheme, in https_proxy too";
            warn_now_and_then!("{MEND} (from {})", self.caller.peer);
            return self.reject(None, MEND.into());
        }
        let session = Session::new(self, Scope::Proxy, None);
        let Some((handover, mut stream, ahead)) = session.serve_http1(stream).await else { return };
        stream.unread(&ahead);
        drop((ahead, session));
        match handover {
            Handover::Intercept { host, port, credentials } => {
                Box::pin(self.intercept(stream, host, port, credentials)).await;
            }
            Handover::Tunnel { host, site, exchange } => {
                Box::pin(self.tunnel(stream, &host, site, exchange)).await;
            }
            Handover::Upgrade(upgrade) => Box::pin(splice::upgraded(stream, &[], upgrade)).await,
        }
    }

    async fn serve_transparent(self: &Arc<Self>, mut stream: ClientStream) {
        let Ok(dialled) = original_destination(stream.tcp()) else { return };
        let port = dialled.port();
        match self.opening(&mut stream, None).await {
            Some(Opening::Http) => Session::new(self, Scope::Port(port), None).serve(stream).await,
            Some(Opening::Tls) => {
                let host = match self.server_name(&mut stream).await {
                    Ok(name) => name.unwrap_or(Host::Ip(dialled.ip().to_canonical())),
                    Err(why) => return self.reject(None, why),
                };
                let case = self.case(None, Some((&Method::CONNECT, &HeaderMap::new())));
                // With no CONNECT to answer, a refused tunnel can only be closed.
                match request::connect(self, case, host, port, None).await {
                    Ok(Handover::Tunnel { host, site, exchange }) => {
                        self.tunnel(stream, &host, site, exchange).await;
                    }
                    Ok(Handover::Intercept { host, .. }) => {
                        self.secure(stream, host, port, None).await;
                    }
                    Ok(Handover::Upgrade(_)) | Err(_) => {}
                }
            }
            None => {}
        }
    }

    /// Stands in for the site at the far end of a CONNECT.
    async fn intercept(
        self: &Arc<Self>,
        mut stream: ClientStream,
        host: Host,
        port: u16,
        credentials: Option<Credentials>,
    ) {
        match self.opening(&mut stream, credentials.as_ref()).await {
            Some(Opening::Tls) => self.secure(stream, host, port, credentials).await,
            Some(Opening::Http) => {
                let scope = Scope::Origin(Origin { scheme: Scheme::Http, host, port });
                Session::new(self, scope, credentials).serve(stream).await;
            }
            None => {}
        }
    }

    async fn secure(
        self: &Arc<Self>,
        stream: ClientStream,
        host: Host,
        port: u16,
        credentials: Option<Credentials>,
    ) {
        let Some(tls) = Box::pin(self.handshake(stream, &host)).await else { return };
        let http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        let scope = Scope::Origin(Origin { scheme: Scheme::Https, host, port });
        let session = Session::new(self, scope, credentials);
        if http2 { Box::pin(session.serve_http2(tls)).await } else { session.serve(tls).await }
    }

    async fn handshake(
        &self,
        stream: ClientStream,
        host: &Host,
    ) -> Option<Box<tokio_rustls::server::TlsStream<ClientStream>>> {
        let config = (self.proxy.authority.server_config(host)).inspect_err(|error| {
            warn_now_and_then!("cannot make a certificate for {host}: {error}");
        });
        let handshake = TlsAcceptor::from(config.ok()?).accept(stream);
        let tls = timeout(self.limits.handshake_timeout, handshake).await.ok()?;
        let tls = tls.inspect_err(|error| {
            warn_now_and_then!(
                "TLS with {} for {host} failed ({error}); if the client does not trust the gate's \
                 CA, see `crawlgate env`; if it pins certificates, set tunnel in a [[site]]",
                self.caller.peer
            );
        });
        tls.ok().map(Box::new)
    }

    /// Relays TLS unread, if it is for the host that was judged.
    async fn tunnel(
        &self,
        mut stream: ClientStream,
        host: &Host,
        site: TcpStream,
        mut exchange: Box<Exchange>,
    ) {
        match self.server_name(&mut stream).await {
            Ok(Some(name)) if name == *host => {}
            // SNI cannot name an address (RFC 6066, section 3).
            Ok(None) if matches!(host, Host::Ip(_)) => {}
            Ok(_) => return exchange.failed(format!("closed: the client's SNI is not {host}")),
            Err(why) => return exchange.failed(format!("closed: {why}")),
        }
        splice::both_ways(stream, site, exchange).await;
    }

    async fn server_name(&self, stream: &mut ClientStream) -> Result<Option<Host>, String> {
        match timeout(self.limits.handshake_timeout, hello::server_name(stream)).await {
            Ok(name) => name.map_err(|error| format!("no usable TLS hello came: {error}")),
            Err(_) => Err("no TLS hello came within limits.handshake_timeout".into()),
        }
    }

    /// None if the client says nothing, or something that is neither; that is never relayed.
    async fn opening(
        &self,
        stream: &mut ClientStream,
        credentials: Option<&Credentials>,
    ) -> Option<Opening> {
        match self.first_byte(stream).await? {
            hello::HANDSHAKE => Some(Opening::Tls),
            byte if byte.is_ascii_alphabetic() => Some(Opening::Http),
            _ => {
                self.reject(credentials.cloned(), "the client spoke neither TLS nor HTTP".into());
                None
            }
        }
    }

    async fn first_byte(&self, stream: &mut ClientStream) -> Option<u8> {
        tokio::select! {
            byte = timeout(self.limits.idle_timeout, stream.peek()) => byte.ok()?.ok()?,
            () = Box::pin(self.proxy.last_call()) => None,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.proxy.census.close();
        if let Some(owner) = self.owner.take() {
            self.proxy.census.unassign(owner);
        }
    }
}

/// Where the client dialled before a firewall redirected it; if none did, that is here.
fn original_destination(tcp: &TcpStream) -> io::Result<SocketAddr> {
    let (socket, here) = (SockRef::from(tcp), tcp.local_addr()?);
    let ipv4 = here.ip().to_canonical().is_ipv4();
    let original = if ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Ok(original.ok().and_then(|address| address.as_socket()).unwrap_or(here))
}
