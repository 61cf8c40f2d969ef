//! TLS with a client, and the record of a handshake that fails.

use std::io;

use rustls::PeerMisbehaved::ServerNameMustContainOneHostName;
use rustls::server::{Acceptor, ClientHello};
use tokio::io::AsyncBufReadExt;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor};

use super::connection::ClientConnection;
use super::stream::{ClientStream, Transport};
use crate::audit::{HandshakeCause, HandshakeFailed};
use crate::policy::client::Credentials;
use crate::target::Host;

const CA_HINT: &str = "the client may not trust the gate's CA: give it the file that `crawlgate \
                       run` and `crawlgate env` name in SSL_CERT_FILE, or if it pins \
                       certificates, set tunnel in a [[site]]";
const LISTENER_HINT: &str = "the client may not trust tls.cert_file: have it trust that \
                             certificate's issuer, and use one of the certificate's names in the \
                             proxy's URL";

/// Why a handshake with a client failed.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the client broke off the TLS handshake with the alert {0:?}")]
    Alert(rustls::AlertDescription),
    #[error("the client closed the connection during the TLS handshake")]
    Closed,
    #[error("the client closed the connection after the TLS handshake, without a request")]
    NoRequest,
    #[error("the client did not finish the TLS handshake within limits.handshake_timeout")]
    Timeout,
    #[error("the gate's TLS cannot take this name: a label starts or ends with a hyphen")]
    HyphenInName,
    #[error("the client's TLS server name (SNI) is not a valid host name")]
    InvalidName,
    #[error("the client's TLS is malformed, or has no version or cipher that the gate has: {0}")]
    Protocol(rustls::Error),
}

/// Shakes hands as `host`, and returns the stream once the client has begun its first request.
/// Returns `None` if no request comes although the handshake did not fail.
pub async fn accept(
    connection: &ClientConnection,
    stream: ClientStream,
    host: &Host,
) -> Result<Option<Box<TlsStream<ClientStream>>>, HandshakeError> {
    let limits = connection.limits();
    let started = Instant::now();
    let config = connection.proxy().authority().server_config(host).inspect_err(|error| {
        warn_throttled!("cannot make a certificate for {host}: {error}");
    });
    let Ok(config) = config else { return Ok(None) };
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let is_browser = is_from_browser(&start.client_hello());
        io::Result::Ok((Box::new(start.into_stream(config).await?), is_browser))
    };
    let ended = timeout(limits.handshake_timeout, handshake).await;
    let (mut tls, is_browser) = (ended.map_err(|_| HandshakeError::Timeout)?)
        .map_err(|error| HandshakeError::from(error).for_host(host))?;

    let first_read = tokio::select! {
        biased;
        read = timeout(limits.idle_timeout, tls.fill_buf()) => read.ok(),
        () = connection.proxy().grace_period_over() => None,
    };
    match first_read {
        Some(Ok([_, ..])) => Ok(Some(tls)),
        // Clients built on GnuTLS, such as git and wget, check the certificate after the
        // handshake, and hang up without an alert. A much later hang-up ends a spare connection.
        Some(_) if !is_browser && started.elapsed() < limits.handshake_timeout => {
            Err(HandshakeError::NoRequest)
        }
        _ => Ok(None),
    }
}

/// Shakes hands as the proxy itself, and returns the stream inside that TLS. A failure is reported.
pub async fn accept_as_proxy(
    connection: &ClientConnection,
    stream: ClientStream,
    deadline: Instant,
) -> Option<ClientStream> {
    let config = connection.proxy().gate().config.load().certificate()?.config.clone();
    let dialled = stream.tcp().local_addr().ok()?;
    let handshake = timeout_at(deadline, TlsAcceptor::from(config).accept(stream));
    let error = tokio::select! {
        ended = handshake => match ended {
            Ok(Ok(tls)) => return Some(ClientStream::inside(tls)),
            Ok(Err(error)) => error.into(),
            Err(_) => HandshakeError::Timeout,
        },
        () = connection.proxy().grace_period_over() => return None,
    };
    let host = Host::Ip(dialled.ip().to_canonical());
    error.report_with_hint(connection, None, &host, dialled.port(), LISTENER_HINT);
    None
}

impl HandshakeError {
    /// Narrows `InvalidName` to `HyphenInName` if a hyphen in `host` is what rustls objects to.
    pub fn for_host(self, host: &Host) -> Self {
        let has_hyphen_at_an_end = |label: &str| label.starts_with('-') || label.ends_with('-');
        match (self, host) {
            (Self::InvalidName, Host::Name(name)) if name.split('.').any(has_hyphen_at_an_end) => {
                Self::HyphenInName
            }
            (error, _) => error,
        }
    }

    /// Writes the `handshake_failed` record, and warns.
    pub fn report(
        &self,
        connection: &ClientConnection,
        credentials: Option<&Credentials>,
        host: &Host,
        port: u16,
    ) {
        self.report_with_hint(connection, credentials, host, port, CA_HINT);
    }

    /// `hint` is given if the client may have rejected the gate's certificate.
    fn report_with_hint(
        &self,
        connection: &ClientConnection,
        credentials: Option<&Credentials>,
        host: &Host,
        port: u16,
        hint: &'static str,
    ) {
        let gate = connection.proxy().gate();
        let caller = connection.caller_with(credentials.cloned());
        let client = caller.identify(&gate.config.load().settings).ok();
        let peer = &*caller.peer;
        let may_be_distrust =
            matches!(self, Self::Alert(_) | Self::Closed | Self::NoRequest | Self::Timeout);
        let hint = may_be_distrust.then_some(hint);
        gate.audit.handshake_failed(&HandshakeFailed {
            client: client.as_ref().and_then(|client| client.name.as_deref()),
            peer,
            host: &host.to_string(),
            port,
            cause: self.cause(),
            error: &self.to_string(),
            hint,
        });
        match hint {
            Some(hint) => warn_throttled!("TLS with {peer} for {host} failed: {self}; {hint}"),
            None => warn_throttled!("TLS with {peer} for {host} failed: {self}"),
        }
    }

    fn cause(&self) -> HandshakeCause {
        match self {
            Self::Alert(_) => HandshakeCause::Alert,
            Self::Closed => HandshakeCause::Closed,
            Self::NoRequest => HandshakeCause::NoRequest,
            Self::Timeout => HandshakeCause::Timeout,
            Self::HyphenInName | Self::InvalidName => HandshakeCause::ServerName,
            Self::Protocol(_) => HandshakeCause::Protocol,
        }
    }
}

impl From<rustls::Error> for HandshakeError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::AlertReceived(alert) => Self::Alert(alert),
            rustls::Error::PeerMisbehaved(ServerNameMustContainOneHostName) => Self::InvalidName,
            error => Self::Protocol(error),
        }
    }
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        match error.downcast::<rustls::Error>() {
            Ok(error) => error.into(),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Self::Timeout,
            Err(_) => Self::Closed,
        }
    }
}

/// Chromium and Safari offer a GREASE cipher suite (RFC 8701). They reject a certificate with an
/// alert, and open many connections that they never use.
fn is_from_browser(hello: &ClientHello) -> bool {
    hello.cipher_suites().iter().any(|&suite| u16::from(suite) & 0x0f0f == 0x0a0a)
}
