//! Response bodies on their way to a client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Version;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::session::OpenRequest;
use crate::gate::CountedBody;

pub struct Body(Kind);

/// Makes hyper end the response abruptly, so that the client cannot take it for whole.
#[derive(Debug, thiserror::Error)]
#[error("the response was cut short")]
pub struct CutShort;

type Next = Option<Result<Frame<Bytes>, CutShort>>;

enum Kind {
    Local(Full<Bytes>),
    Relayed(Box<Relay>),
    Pumped(mpsc::Receiver<Next>),
}

struct Relay {
    body: CountedBody,
    failed: bool,
    open: OpenRequest,
}

impl Body {
    pub fn empty() -> Self {
        Bytes::new().into()
    }

    pub fn relay(body: CountedBody, open: OpenRequest, client: Version) -> Self {
        let needs_pump = client == Version::HTTP_2 && !body.is_end_stream();
        let relay = Box::new(Relay { body, failed: false, open });
        if !needs_pump {
            return Self(Kind::Relayed(relay));
        }
        let proxy = relay.open.session().connection().proxy().clone();
        let (sender, receiver) = mpsc::channel(1);
        proxy.spawn(relay.pump(sender));
        Self(Kind::Pumped(receiver))
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Local(Full::new(bytes)))
    }
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        match &mut self.0 {
            Kind::Local(bytes) => Pin::new(bytes).poll_frame(cx).map_err(|never| match never {}),
            Kind::Relayed(relay) => Pin::new(&mut **relay).poll_frame(cx),
            Kind::Pumped(frames) => {
                frames.poll_recv(cx).map(|it| it.unwrap_or(Some(Err(CutShort))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Local(bytes) => bytes.is_end_stream(),
            Kind::Relayed(relay) => relay.body.is_end_stream() && !relay.failed,
            Kind::Pumped(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Local(bytes) => bytes.size_hint(),
            Kind::Relayed(relay) => relay.body.size_hint(),
            Kind::Pumped(_) => SizeHint::default(),
        }
    }
}

impl Relay {
    /// An HTTP/2 client can stall one stream while its connection stays active, and hyper then
    /// never polls the body again. This task does the polling instead, so that it can time out.
    async fn pump(mut self: Box<Self>, frames: mpsc::Sender<Next>) {
        let client_timeout = self.open.session().connection().limits().client_timeout;
        loop {
            let next = tokio::select! {
                biased;
                next = self.frame() => next,
                () = frames.closed() => return,
            };
            let last = next.is_none();
            if let Some(Err(CutShort)) = next {
                let _ = timeout(client_timeout, flush(&frames)).await;
                return;
            }
            match timeout(client_timeout, frames.send(next)).await {
                Ok(Ok(())) if !last => {}
                Ok(_) => return,
                Err(_) => return self.body.fail("the client stopped reading"),
            }
        }
    }
}

/// Waits until the head and the data so far have been written, since resetting a stream discards
/// what is still queued. hyper reports no such moment, but it drops each frame once written.
async fn flush(frames: &mpsc::Sender<Next>) {
    struct Marker {
        _written: oneshot::Sender<()>,
    }
    impl AsRef<[u8]> for Marker {
        fn as_ref(&self) -> &[u8] {
            &[]
        }
    }
    let (_written, dropped) = oneshot::channel();
    let _ = frames.send(Some(Ok(Frame::data(Bytes::from_owner(Marker { _written }))))).await;
    let _ = dropped.await;
}

impl HttpBody for Relay {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if self.failed {
            return Poll::Ready(Some(Err(CutShort)));
        }
        if let Ok(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
            return Poll::Ready(frame.map(Ok));
        }
        self.failed = true;
        // Yield once before failing, so that hyper flushes the bytes that did arrive.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
