//! A site's TLS stream, with its ways of ending translated into errors that the HTTP layer can report.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustls::{AlertDescription, ProtocolVersion};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::legacy_stream::LegacyStream;
use crate::tls;

pub(super) type SiteTlsStream = Either<RustlsStream, LegacyStream>;

/// A close without close_notify reads as a plain end, since many sites omit it; HTTP's own framing
/// still reveals a body that was cut short. An end for want of something that the gate lacks reads
/// as [`io::ErrorKind::Unsupported`], since h2 passes on only an error's kind and text.
pub(super) struct RustlsStream {
    stream: TlsStream<TcpStream>,
    /// The site has sent no data since rustls declined to renegotiate. Some sites carry on anyway.
    declined_renegotiation: bool,
}

impl RustlsStream {
    pub fn new(stream: TlsStream<TcpStream>) -> Self {
        Self { stream, declined_renegotiation: false }
    }

    /// rustls does not report a request to renegotiate. In TLS 1.2, however, such a request is the
    /// only message that rustls answers by itself without ending the session.
    fn has_reply_queued(&self) -> bool {
        let session = self.stream.get_ref().1;
        session.wants_write() && session.protocol_version() == Some(ProtocolVersion::TLSv1_2)
    }

    /// Translates a read that gave no data into a clean end or an error.
    fn ending(&self, read: io::Result<()>) -> io::Result<()> {
        let tls_error = read.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref());
        let unsupported = match tls_error {
            // The first handshake is over, so this alert is about a second one.
            Some(rustls::Error::AlertReceived(AlertDescription::HandshakeFailure)) => {
                Some(tls::RENEGOTIATION.into())
            }
            Some(error) => tls::unsupported(error),
            None => self.declined_renegotiation.then(|| tls::RENEGOTIATION.into()),
        };
        match (unsupported, read) {
            (Some(cause), _) => Err(io::Error::new(io::ErrorKind::Unsupported, cause)),
            (None, Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            (None, read) => read,
        }
    }
}

impl AsyncRead for RustlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buf.filled().len();
        let was_writing = self.stream.get_ref().1.wants_write();
        let read = Pin::new(&mut self.stream).poll_read(cx, buf);
        if buf.filled().len() > filled {
            self.declined_renegotiation = false;
            return read;
        }
        self.declined_renegotiation |= !was_writing && self.has_reply_queued();
        Poll::Ready(self.ending(ready!(read)))
    }
}

impl AsyncWrite for RustlsStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
