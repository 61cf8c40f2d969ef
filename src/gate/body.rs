//! The last response stage: counting the body on its way to the client, and scanning the part of a
//! page that was not held.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::exchange::Exchange;
use super::response_headers::rewrite_trailers;
use super::stream_scan::{Progress, StreamScan};
use crate::audit::CUT_BY_BLOCK;
use crate::policy::site::Block;
use crate::upstream::{ErrorKind, ResponseBody, UpstreamError};

type NextFrame = Option<Result<Frame<Bytes>, UpstreamError>>;

/// A site's body, unchanged. Its exchange is recorded when it is dropped.
pub struct CountedBody {
    body: ResponseBody,
    exchange: Box<Exchange>,
    /// None once the body has been cut.
    blocked: Option<Blocked>,
    scanning: Option<Box<Scanning>>,
}

/// Ends once an override blocks a request.
pub(super) type Blocked = Pin<Box<dyn Future<Output = Block> + Send + Sync>>;

struct Scanning {
    scan: StreamScan,
    /// What the site sent last. It is ready only while the scan reads it.
    unread: Poll<NextFrame>,
}

impl CountedBody {
    pub(super) fn new(
        body: ResponseBody,
        mut exchange: Box<Exchange>,
        blocked: Blocked,
        scan: Option<StreamScan>,
    ) -> Self {
        if body.is_complete() {
            exchange.complete();
        }
        let scanning = scan.map(|scan| Box::new(Scanning { scan, unread: Poll::Pending }));
        Self { body, exchange, blocked: Some(blocked), scanning }
    }

    /// Records why the body is given up.
    pub fn fail(&mut self, why: &str) {
        self.exchange.fail(why);
    }

    /// Gives the site's next frame, once any scan has read it. Fails if the page must be cut.
    fn poll_scanned(&mut self, cx: &mut Context<'_>) -> Poll<Result<NextFrame, Cut>> {
        let Some(scanning) = &mut self.scanning else {
            return Pin::new(&mut self.body).poll_frame(cx).map(Ok);
        };
        if scanning.unread.is_pending() {
            let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
            let data = next.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            data.into_iter().for_each(|chunk| scanning.scan.push(chunk.clone()));
            if data.is_none() || self.body.is_complete() {
                scanning.scan.end();
            }
            scanning.unread = Poll::Ready(next);
        }
        let progress = ready!(scanning.scan.poll_progress(cx));
        let next = ready!(mem::replace(&mut scanning.unread, Poll::Pending));
        if let Progress::Done(scan) = progress {
            self.scanning = None;
            if let Err(refusal) = self.exchange.add_scan(scan, matches!(next, Some(Err(_)))) {
                self.exchange.cut(refusal);
                return Poll::Ready(Err(Cut));
            }
        }
        Poll::Ready(Ok(next))
    }

    fn cut(&mut self) -> Poll<NextFrame> {
        self.blocked = None;
        Poll::Ready(Some(Err(UpstreamError::new(ErrorKind::Protocol, "the gate cut it off"))))
    }
}

/// The exchange has the reason.
struct Cut;

impl Body for CountedBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let has_more = !self.body.is_complete();
        let Some(blocked) = &mut self.blocked else { return self.cut() };
        if has_more && blocked.as_mut().poll(cx).is_ready() {
            self.exchange.fail(CUT_BY_BLOCK);
            return self.cut();
        }
        let Ok(mut next) = ready!(self.poll_scanned(cx)) else { return self.cut() };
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
        self.scanning.is_none() && self.blocked.is_some() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
