//! The last response stage: counting the body on its way to the client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::exchange::Exchange;
use super::response_headers::rewrite_trailers;
use crate::audit::CUT_BY_BLOCK;
use crate::policy::site::Block;
use crate::upstream::{ErrorKind, ResponseBody, UpstreamError};

/// A site's body, unchanged. Its exchange is recorded when it is dropped.
pub struct CountedBody {
    body: ResponseBody,
    exchange: Box<Exchange>,
    /// None once it has cut the body.
    blocked: Option<Blocked>,
}

/// Ends once an override blocks a request.
pub(super) type Blocked = Pin<Box<dyn Future<Output = Block> + Send + Sync>>;

impl CountedBody {
    pub(super) fn new(body: ResponseBody, mut exchange: Box<Exchange>, blocked: Blocked) -> Self {
        if body.is_complete() {
            exchange.complete();
        }
        Self { body, exchange, blocked: Some(blocked) }
    }

    /// Records why the body is given up.
    pub fn fail(&mut self, why: &str) {
        self.exchange.fail(why);
    }
}

impl Body for CountedBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        if !self.body.is_complete()
            && self.blocked.as_mut().is_none_or(|it| it.as_mut().poll(cx).is_ready())
        {
            self.blocked = None;
            self.exchange.fail(CUT_BY_BLOCK);
            return Poll::Ready(Some(Err(UpstreamError::new(ErrorKind::Protocol, CUT_BY_BLOCK))));
        }
        let mut next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &mut next {
            frame.trailers_mut().into_iter().for_each(rewrite_trailers);
            self.exchange.count(frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        match &next {
            Some(Err(error)) => self.exchange.site_failed(error.clone()),
            _ if self.body.is_complete() => self.exchange.complete(),
            _ => {}
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
