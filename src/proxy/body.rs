//! Response bodies on their way to a client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Version;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::session::Busy;
use crate::gate::Exchange;
use crate::idle_timeout::{Elapsed, IdleTimeout};
use crate::upstream::{Link, UpstreamError};

pub struct Body(Source);

/// Makes hyper end the response abruptly, so that the client cannot take it for whole.
#[derive(Debug, thiserror::Error)]
#[error("the response was cut short")]
pub struct CutShort;

type Next = Option<Result<Frame<Bytes>, CutShort>>;

enum Source {
    Own(Full<Bytes>),
    Relayed(Box<Relay>),
    Pumped(mpsc::Receiver<Next>),
}

/// The site's body, counted and watched. Its exchange goes on record when it is dropped.
struct Relay {
    body: Incoming,
    exchange: Box<Exchange>,
    silence: IdleTimeout,
    failed: bool,
    _busy: Busy,
}

impl Body {
    pub fn empty() -> Self {
        Bytes::new().into()
    }

    pub fn relay(body: Incoming, mut exchange: Box<Exchange>, busy: Busy, client: Version) -> Self {
        let ended = body.is_end_stream();
        if ended {
            exchange.complete();
        }
        let silence = IdleTimeout::new(exchange.config().settings.upstream.read_timeout);
        let connection =
            (client == Version::HTTP_2 && !ended).then(|| busy.session().connection.clone());
        let relay = Box::new(Relay { body, exchange, silence, failed: false, _busy: busy });
        let Some(connection) = connection else { return Self(Source::Relayed(relay)) };
        let (sender, receiver) = mpsc::channel(1);
        connection.proxy.spawn(relay.pump(sender, connection.limits.client_timeout));
        Self(Source::Pumped(receiver))
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self(Source::Own(Full::new(bytes)))
    }
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        match &mut self.0 {
            Source::Own(bytes) => Pin::new(bytes).poll_frame(cx).map_err(|never| match never {}),
            Source::Relayed(relay) => Pin::new(&mut **relay).poll_frame(cx),
            Source::Pumped(frames) => {
                frames.poll_recv(cx).map(|it| it.unwrap_or(Some(Err(CutShort))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Source::Own(bytes) => bytes.is_end_stream(),
            Source::Relayed(relay) => relay.body.is_end_stream() && !relay.failed,
            Source::Pumped(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Own(bytes) => bytes.size_hint(),
            Source::Relayed(relay) => relay.body.size_hint(),
            Source::Pumped(_) => SizeHint::default(),
        }
    }
}

impl Relay {
    /// An HTTP/2 client can stall one stream while its connection stays lively, and hyper then
    /// never polls the body again. So a task of ours does the polling, and can give up.
    async fn pump(mut self: Box<Self>, frames: mpsc::Sender<Next>, client_timeout: Duration) {
        loop {
            let next = tokio::select! {
                biased;
                next = self.frame() => next,
                () = frames.closed() => return,
            };
            let last = !matches!(next, Some(Ok(_)));
            match timeout(client_timeout, frames.send(next)).await {
                Ok(Ok(())) if !last => {}
                Ok(_) => return,
                Err(_) => return self.exchange.failed("the client stopped reading"),
            }
        }
    }
}

impl HttpBody for Relay {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if self.failed {
            return Poll::Ready(Some(Err(CutShort)));
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        let fault = match ready!(self.silence.watch(cx, polled)) {
            Ok(Some(Ok(frame))) => {
                self.exchange.count(frame.data_ref().map_or(0, Bytes::len) as u64);
                // hyper does not ask again once it has the whole length, or the trailers.
                if frame.is_trailers() || self.body.size_hint().exact() == Some(0) {
                    self.exchange.complete();
                }
                return Poll::Ready(Some(Ok(frame)));
            }
            Ok(None) => {
                self.exchange.complete();
                return Poll::Ready(None);
            }
            Ok(Some(Err(error))) => {
                UpstreamError::during("the site cut the response short", &error)
            }
            Err(Elapsed(limit)) => Link::silent_for(limit),
        };
        self.exchange.site_failed(fault);
        self.failed = true;
        // One pause, in which hyper flushes what did arrive.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
