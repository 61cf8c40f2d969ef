//! What can go wrong on the site's side, named as RFC 9209 names it.

use std::error::Error;
use std::io;
use std::time::Duration;

use nix::errno::Errno;

use crate::tls;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct UpstreamError {
    pub kind: ErrorKind,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NoSuchName,
    Dns,
    DnsTimeout,
    Refused,
    Unroutable,
    ConnectTimeout,
    Certificate,
    Tls,
    /// The site needs something of TLS that the gate lacks.
    TlsUnsupported,
    Terminated,
    ReadTimeout,
    Protocol,
    /// The head of a response cannot be parsed, or breaks the protocol.
    Malformed,
    Parent,
    Loop,
    /// The gate itself is out of descriptors, ports or room; the site is not to blame.
    Exhausted,
}

impl UpstreamError {
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into() }
    }

    /// The site has sent nothing for `limit`.
    pub(super) fn read_timeout(limit: Duration) -> Self {
        let limit = humantime::format_duration(limit);
        let cause = format!("the site was silent for {limit} (upstream.read_timeout)");
        Self::new(ErrorKind::ReadTimeout, cause)
    }

    /// Of two failures to reach a site, keeps this one unless `other` is a shortage at the gate: the
    /// site might have answered where the gate could not try.
    pub(super) fn or_shortage(self, other: Self) -> Self {
        if other.kind == ErrorKind::Exhausted { other } else { self }
    }

    /// The connection closed before the request was written to it. The readers of the audit log know
    /// by these words that the site cannot have the request in its own log.
    pub(super) fn never_written(error: &hyper::Error) -> Self {
        Self::during("the request was never written", error)
    }

    /// The site turned the request down unread. The readers of the audit log know these words too.
    pub(super) fn unprocessed(error: &hyper::Error) -> Self {
        Self::during("the site did not process the request", error)
    }

    /// Explains why a request that was sent has no response.
    pub(super) fn awaiting_response(error: &hyper::Error) -> Self {
        // hyper tells its parse errors apart only in their text.
        let what = match error.to_string() {
            _ if !error.is_parse() => return Self::during("awaiting the response", error),
            _ if error.is_parse_too_large() => "has too many headers, or too large ones",
            text if text.contains("content-length") => {
                "has a Content-Length that is not one number"
            }
            text if text.contains("transfer-encoding") => "is HTTP/1.0 with a Transfer-Encoding",
            text if text.contains("header") => "has a malformed header",
            _ => "does not begin with a valid status line",
        };
        Self::new(ErrorKind::Malformed, format!("the site's response {what}"))
    }

    /// Classifies `error` by its innermost cause, and words it as "`doing`: cause".
    pub fn during(doing: &str, error: &(dyn Error + 'static)) -> Self {
        let mut kind = ErrorKind::Terminated;
        let mut innermost = error;
        for cause in std::iter::successors(Some(error), |&error| inner(error)) {
            kind = classify(cause).unwrap_or(kind);
            innermost = cause;
        }
        Self::new(kind, format!("{doing}: {}", explain(innermost)))
    }
}

impl ErrorKind {
    /// The `error` of a Proxy-Status header.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSuchName | Self::Dns => "dns_error",
            Self::DnsTimeout => "dns_timeout",
            Self::Refused => "connection_refused",
            Self::Unroutable => "destination_ip_unroutable",
            Self::ConnectTimeout => "connection_timeout",
            Self::Certificate => "tls_certificate_error",
            Self::Tls | Self::TlsUnsupported => "tls_protocol_error",
            Self::Terminated => "connection_terminated",
            Self::ReadTimeout => "connection_read_timeout",
            Self::Protocol | Self::Malformed => "http_protocol_error",
            Self::Parent => "destination_unavailable",
            Self::Loop => "proxy_loop_detected",
            Self::Exhausted => "connection_limit_reached",
        }
    }

    pub fn is_timeout(self) -> bool {
        matches!(self, Self::DnsTimeout | Self::ConnectTimeout | Self::ReadTimeout)
    }

    /// The kinds that waiting will not fix.
    pub const PERMANENT: [Self; 5] =
        [Self::NoSuchName, Self::Certificate, Self::TlsUnsupported, Self::Loop, Self::Malformed];
}

/// The error of HTTP/2 itself, as opposed to one of the connection under it.
pub(super) fn http2_error(error: &hyper::Error) -> Option<&h2::Error> {
    let h2: &h2::Error = std::error::Error::source(error)?.downcast_ref()?;
    h2.reason().map(|_| h2)
}

/// `io::Error::source` skips the error that it wraps.
fn inner<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|wrapped| wrapped as _),
        None => error.source(),
    }
}

fn explain(error: &(dyn Error + 'static)) -> String {
    if let Some(error) = error.downcast_ref() {
        return tls::explain(error);
    }
    match error.downcast_ref().and_then(io::Error::raw_os_error).map(Errno::from_raw) {
        Some(Errno::EMFILE) => "the gate is out of file descriptors; raise its limit \
                                (ulimit -n, or LimitNOFILE), or lower limits.connections"
            .into(),
        _ => error.to_string(),
    }
}

fn classify(error: &(dyn Error + 'static)) -> Option<ErrorKind> {
    if let Some(error) = error.downcast_ref::<rustls::Error>() {
        return Some(match error {
            rustls::Error::InvalidCertificate(_) => ErrorKind::Certificate,
            _ if tls::unsupported(error).is_some() => ErrorKind::TlsUnsupported,
            _ => ErrorKind::Tls,
        });
    }
    if let Some(error) = error.downcast_ref::<s2n_tls::error::Error>() {
        use s2n_tls::error::ErrorType::{ConnectionClosed, IOError};
        return (!matches!(error.kind(), IOError | ConnectionClosed)).then_some(ErrorKind::Tls);
    }
    if let Some(error) = error.downcast_ref::<hyper::Error>() {
        return error.is_parse().then_some(ErrorKind::Protocol);
    }
    if let Some(error) = error.downcast_ref::<h2::Error>() {
        return error.is_library().then_some(ErrorKind::Protocol);
    }
    let error = error.downcast_ref::<io::Error>()?;
    let Some(code) = error.raw_os_error() else {
        // `SiteTlsStream` reports a missing TLS feature with this kind.
        return (error.kind() == io::ErrorKind::Unsupported).then_some(ErrorKind::TlsUnsupported);
    };
    match Errno::from_raw(code) {
        Errno::ECONNREFUSED => Some(ErrorKind::Refused),
        Errno::ENETUNREACH | Errno::EHOSTUNREACH => Some(ErrorKind::Unroutable),
        Errno::ETIMEDOUT => Some(ErrorKind::ConnectTimeout),
        Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM | Errno::ENOSPC => {
            Some(ErrorKind::Exhausted)
        }
        _ => None,
    }
}
