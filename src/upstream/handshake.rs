//! TLS with a site: rustls first, and the legacy handshake for a site that will not talk to rustls.

use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::{AlertDescription, PeerIncompatible};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

use super::aia::AiaFetcher;
use super::error::{ErrorKind, UpstreamError};
use super::legacy_handshake;
use super::route::{Hop, Route};
use super::tls_history::TlsHistory;
use super::tls_stream::{RustlsStream, SiteTlsStream};
use crate::policy::address::{is_public, may_be_public};
use crate::target::{Host, Origin};
use crate::tls::{self, IncompleteChain, NoVerifier, ServerFlight, Suite, TrustedRoots, Verifier};

/// The TLS clients for one version of what is trusted. A resumed session skips the certificate
/// check, so sessions end with their `Connectors`, and unverified ones are kept apart.
pub(super) struct Connectors {
    pub verifier: Arc<Verifier>,
    pub created: Timestamp,
    verified: TlsConnector,
    insecure: TlsConnector,
}

/// The making of one TLS connection, which may take two TCP connections.
pub(super) struct Handshake<'a, D> {
    pub connectors: &'a Connectors,
    pub history: &'a TlsHistory,
    pub origin: &'a Origin,
    pub route: &'a Route,
    /// Opens a new TCP connection along `route`.
    pub dial: D,
    pub is_insecure: bool,
    pub allows_legacy: bool,
    pub http1_only: bool,
}

pub(super) struct Secured {
    pub stream: Box<SiteTlsStream>,
    pub kind: TlsKind,
    pub is_http2: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TlsKind {
    Modern,
    Legacy,
    /// Legacy TLS after a first hang-up, which may have been a modern site's passing fault. The
    /// connection serves one request, and the next handshake begins with rustls again.
    Provisional,
}

pub(super) struct DialError {
    pub error: UpstreamError,
    /// Set if the handshake may succeed once the missing issuers have been fetched.
    pub incomplete: Option<Box<Incomplete>>,
}

pub(super) struct Incomplete {
    pub chain: IncompleteChain,
    pub site_is_public: bool,
}

/// How an attempt with one library has failed.
enum Failure {
    /// The other library may do better.
    Rebuffed(Rebuff),
    Final(DialError),
}

#[derive(Clone, Copy, PartialEq)]
enum Rebuff {
    NoCommonCipher,
    /// Windows servers hang up in place of an alert, but so does any server with a passing fault.
    HungUp,
    /// The site has answered the legacy handshake in TLS 1.3.
    IsModern,
}

impl Connectors {
    pub fn new(roots: TrustedRoots, aia: &AiaFetcher) -> Result<Arc<Self>, tls::Error> {
        let verifier = Arc::new(Verifier::new(roots, aia.intermediates()));
        Ok(Arc::new(Self {
            verified: Arc::new(tls::client_config(verifier.clone())?).into(),
            insecure: Arc::new(tls::client_config(Arc::new(NoVerifier))?).into(),
            verifier,
            created: Timestamp::now(),
        }))
    }
}

impl<D, F> Handshake<'_, D>
where
    D: Fn() -> F,
    F: Future<Output = Result<TcpStream, UpstreamError>>,
{
    /// Tries each library at most once, beginning with the one that the origin has lately needed.
    pub async fn run(&self) -> Result<Secured, DialError> {
        use TlsKind::{Legacy, Modern, Provisional};
        let Self { history, origin, .. } = *self;
        let first =
            if self.allows_legacy && history.needs_legacy(origin) { Legacy } else { Modern };
        // This is read first, so that one fault which ends several handshakes counts once.
        let has_hung_up_before = history.hung_up.contains(origin);

        let rebuff = match self.attempt(first).await {
            Ok(secured) => return Ok(secured),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Rebuffed(rebuff)) => rebuff,
        };
        if !self.allows_legacy {
            let suspected = "only CBC ciphers, RSA key exchange or DHE, which \
                             upstream.legacy_tls = false turns off";
            return Err(self.rebuffed(rebuff, suspected).into());
        }
        let second = match rebuff {
            _ if first == Legacy => Modern,
            _ if history.modern.contains(origin) => return Err(self.downgraded(rebuff).into()),
            Rebuff::HungUp if !has_hung_up_before => Provisional,
            _ => Legacy,
        };
        history.legacy.remove(origin);
        tracing::debug!(
            "{origin} has turned the handshake down, so the other kind of TLS is tried"
        );
        self.attempt(second).await.map_err(|failure| match failure {
            Failure::Final(error) => error,
            Failure::Rebuffed(Rebuff::HungUp) => self.rebuffed(Rebuff::HungUp, tls::OLD_TLS).into(),
            Failure::Rebuffed(_) => self.rebuffed(rebuff, tls::OLD_TLS).into(),
        })
    }

    async fn attempt(&self, kind: TlsKind) -> Result<Secured, Failure> {
        let host = &self.origin.host;
        let cannot_begin = |error: UpstreamError| Failure::Final(error.into());
        let stream = (self.dial)().await.map_err(cannot_begin)?;
        let name = server_name(host).map_err(cannot_begin)?;
        // The address that answered counts, since a name may have public and private ones.
        let site_is_public = match self.route.hop() {
            Hop::Parent => may_be_public(host),
            _ => stream.peer_addr().map_or(true, |site| is_public(site.ip())),
        };
        let secured = match kind {
            TlsKind::Modern => self.with_rustls(stream, name).await,
            _ => Box::pin(self.with_s2n(stream, name, kind)).await,
        };
        secured.map_err(|error| {
            if let Some(rebuff) = Rebuff::behind(&error) {
                return Failure::Rebuffed(rebuff);
            }
            let chain = tls_error(&error).and_then(IncompleteChain::behind).cloned();
            Failure::Final(DialError {
                error: UpstreamError::during(&format!("TLS handshake with {host}"), &error),
                incomplete: chain.map(|chain| Box::new(Incomplete { chain, site_is_public })),
            })
        })
    }

    async fn with_rustls(&self, tcp: TcpStream, name: ServerName<'static>) -> io::Result<Secured> {
        let Connectors { insecure, verified, .. } = self.connectors;
        let connector = if self.is_insecure { insecure } else { verified };
        let protocols: &[&str] = if self.http1_only { &["http/1.1"] } else { &["h2", "http/1.1"] };
        let connector = connector.with_alpn(protocols.iter().map(|&name| name.into()).collect());
        let tls = connector.connect(name, tcp).await?;
        self.history.modern.insert(self.origin);

        let session = tls.get_ref().1;
        let is_http2 = session.alpn_protocol() == Some(b"h2");
        tracing::debug!(
            "speaking {} to {} over {}",
            if is_http2 { "HTTP/2" } else { "HTTP/1.1" },
            self.origin,
            session.protocol_version().and_then(|it| it.as_str()).unwrap_or("TLS"),
        );
        let stream = Box::new(Either::Left(RustlsStream::new(tls)));
        Ok(Secured { stream, kind: TlsKind::Modern, is_http2 })
    }

    async fn with_s2n(
        &self,
        tcp: TcpStream,
        name: ServerName<'static>,
        kind: TlsKind,
    ) -> io::Result<Secured> {
        let Self { connectors, history, origin, is_insecure, .. } = *self;
        let verify = |flight: &ServerFlight| match is_insecure {
            true => Ok(()),
            false => connectors.verifier.verify_flight(flight, &name, UnixTime::now()),
        };
        let (stream, suite) = legacy_handshake::connect(tcp, &origin.host, verify).await?;
        match suite {
            _ if kind == TlsKind::Provisional => history.hung_up.insert(origin),
            // The site has a cipher in common with rustls, so its rebuff may not recur.
            Suite::EcdheGcm => history.legacy.remove(origin),
            // An entry is not renewed, so that rustls gets another try when it expires.
            _ if !history.legacy.contains(origin) => history.legacy.insert(origin),
            _ => {}
        }
        tracing::debug!("speaking HTTP/1.1 to {origin} over legacy TLS ({suite:?})");
        let stream = Box::new(Either::Right(stream));
        Ok(Secured { stream, kind, is_http2: false })
    }

    /// `suspected` is what a site probably has if it always answers like this.
    fn rebuffed(&self, rebuff: Rebuff, suspected: &str) -> UpstreamError {
        match rebuff {
            Rebuff::NoCommonCipher => {
                self.error(ErrorKind::TlsUnsupported, &tls::no_common_cipher(suspected))
            }
            Rebuff::HungUp => self.error(
                ErrorKind::Terminated,
                &format!(
                    "the site closed the connection; if it always does, it may have {suspected}"
                ),
            ),
            Rebuff::IsModern => self.error(
                ErrorKind::Tls,
                "the site offered TLS 1.3 in one handshake, and refused it in another",
            ),
        }
    }

    /// The error for an origin that turns rustls down within an hour of a modern handshake. The error
    /// is temporary, because legacy TLS is tried again once that hour is over.
    fn downgraded(&self, rebuff: Rebuff) -> UpstreamError {
        let (kind, what) = match rebuff {
            Rebuff::HungUp => (ErrorKind::Terminated, "closed the connection"),
            _ => (ErrorKind::Tls, "shares no modern cipher with the gate"),
        };
        let why = "legacy TLS is not tried within an hour of a modern handshake";
        self.error(kind, &format!("the site {what}; {why}"))
    }

    fn error(&self, kind: ErrorKind, cause: &str) -> UpstreamError {
        UpstreamError::new(kind, format!("TLS handshake with {}: {cause}", self.origin.host))
    }
}

impl Rebuff {
    fn behind(error: &io::Error) -> Option<Self> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        use rustls::Error::{AlertReceived, PeerIncompatible as Incompatible};
        match tls_error(error) {
            Some(AlertReceived(AlertDescription::CloseNotify)) => Some(Self::HungUp),
            Some(Incompatible(PeerIncompatible::ServerTlsVersionIsDisabledByOurConfig)) => {
                Some(Self::IsModern)
            }
            Some(error) => tls::lacks_common_cipher(error).then_some(Self::NoCommonCipher),
            None => matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
                .then_some(Self::HungUp),
        }
    }
}

impl From<UpstreamError> for DialError {
    fn from(error: UpstreamError) -> Self {
        Self { error, incomplete: None }
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

fn server_name(host: &Host) -> Result<ServerName<'static>, UpstreamError> {
    tls::server_name(host).map_err(|_| {
        let cause = format!(
            "{host} has a label that starts or ends with a hyphen, which the gate does not support \
             in TLS"
        );
        UpstreamError::new(ErrorKind::TlsUnsupported, cause)
    })
}
