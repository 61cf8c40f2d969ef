//! Which failed attempts are made again, and on what kind of connection.

use super::connection::ConnectOptions;
use super::error::{ErrorKind, UpstreamError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum RetryCause {
    #[error("the site closed a pooled connection as it was reused ({0})")]
    Closed(UpstreamError),
    /// RFC 9113, section 8.7.
    #[error("the site did not process the request ({0})")]
    Unprocessed(UpstreamError),
    /// IIS says so for paths with Windows authentication or client certificates.
    #[error("the site requires HTTP/1.1")]
    Http1Required,
    #[error("HTTP/2 failed, so HTTP/1.1 is used ({0})")]
    Http2Failed(UpstreamError),
}

/// An attempt that brought no usable response.
pub(super) struct FailedAttempt<'a> {
    pub error: &'a UpstreamError,
    pub http2: bool,
    /// The connection had carried a request before.
    pub reused: bool,
    pub options: &'a ConnectOptions,
}

impl FailedAttempt<'_> {
    /// Why another connection should do better, if it should.
    pub fn cause(&self, source: &hyper::Error) -> Option<RetryCause> {
        let error = self.error.clone();
        match http2_error(source) {
            Some(h2) if h2.reason() == Some(h2::Reason::HTTP_1_1_REQUIRED) => {
                Some(RetryCause::Http1Required)
            }
            Some(h2)
                if is_unprocessed(source) && is_orderly(h2) && !self.options.was_unprocessed =>
            {
                Some(RetryCause::Unprocessed(error))
            }
            Some(_) => Some(RetryCause::Http2Failed(error)),
            // What cannot be parsed may be the surplus of the response before.
            None if self.reused
                && matches!(error.kind, ErrorKind::Terminated | ErrorKind::Malformed) =>
            {
                Some(RetryCause::Closed(error))
            }
            None if self.http2 && error.kind == ErrorKind::Terminated => {
                Some(RetryCause::Http2Failed(error))
            }
            None => None,
        }
    }
}

impl RetryCause {
    /// Rules out a second retry for this cause, which bounds the attempts at four.
    pub fn avoid_in(&self, options: &mut ConnectOptions) {
        options.fresh = true;
        options.was_unprocessed |= matches!(self, Self::Unprocessed(_));
        options.http1_only |= self.is_about_http2();
    }

    pub(super) fn is_about_http2(&self) -> bool {
        matches!(self, Self::Http1Required | Self::Http2Failed(_))
    }
}

/// Whether the site has said that it did not process the request. h2 gives a site's GOAWAY only to
/// the streams after the last one that it names.
pub(super) fn is_unprocessed(error: &hyper::Error) -> bool {
    http2_error(error).is_some_and(|h2| {
        h2.is_remote() && (h2.is_go_away() || h2.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

/// The error of HTTP/2 itself, as opposed to one of the connection under it.
pub(super) fn http2_error(error: &hyper::Error) -> Option<&h2::Error> {
    let h2: &h2::Error = std::error::Error::source(error)?.downcast_ref()?;
    h2.reason().map(|_| h2)
}

fn is_orderly(error: &h2::Error) -> bool {
    matches!(error.reason(), Some(h2::Reason::NO_ERROR | h2::Reason::REFUSED_STREAM))
}
