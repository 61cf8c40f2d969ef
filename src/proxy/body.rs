//! Response bodies on their way to a client.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, LOCATION};
use http::{Response, Version};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::session::OpenRequest;
use crate::gate::{CountedBody, PeekBody};
use crate::upstream::hop_by_hop::remove_in_order;

/// How long [`relay_held`] holds a head back, and the longest body that it waits for.
const HOLD_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_HELD_LENGTH: u64 = 64 * 1024;

/// The gate's own body, or a site's.
pub type Body = Either<Full<Bytes>, UnsyncBoxBody<Bytes, CutShort>>;

/// Makes hyper end the response abruptly, so that the client cannot take it for whole.
#[derive(Debug, thiserror::Error)]
#[error("the response was cut short")]
pub struct CutShort;

type Next = Option<Result<Frame<Bytes>, CutShort>>;

struct Relay<B> {
    body: CountedBody<B>,
    failed: bool,
    /// A body that is cut short ends as if it were whole.
    hides_cut: bool,
    open: OpenRequest,
}

/// The frames that [`Relay::pump`] has read.
struct Pumped {
    /// The frames that were read ahead, which are passed on before those in the channel.
    held: VecDeque<Next>,
    frames: mpsc::Receiver<Next>,
}

pub fn local(bytes: Bytes) -> Body {
    Either::Left(Full::new(bytes))
}

pub fn empty() -> Body {
    local(Bytes::new())
}

pub fn relay(
    body: CountedBody<impl PeekBody + 'static>,
    open: OpenRequest,
    client: Version,
) -> Body {
    let relay = Relay { body, failed: false, hides_cut: false, open };
    if client != Version::HTTP_2 || relay.is_end_stream() {
        return Either::Right(relay.boxed_unsync());
    }
    Either::Right(relay.spawn().boxed_unsync())
}

/// Whether an HTTP/2 client could lose this response unless [`relay_held`] relays it.
pub fn must_hold(response: &Response<CountedBody>, answers_upload: bool) -> bool {
    response.version() == Version::HTTP_2
        && (is_redirect(response) || (answers_upload && response.status().is_client_error()))
        && !response.body().is_end_stream()
}

/// Holds the head back briefly, so that a small body leaves together with it.
///
/// - Over HTTP/1, clients follow a redirect whose body is cut short. Over HTTP/2 they fail on the
///   reset, or on a length that is not met. So such a stream ends normally, and its head keeps the
///   length only if the body is seen to have it.
/// - curl breaks off an upload when it reads a refusal's head, which costs it any body still to come.
pub async fn relay_held(response: Response<CountedBody>, open: OpenRequest) -> Response<Body> {
    let hides_cut = is_redirect(&response);
    let (mut head, body) = response.into_parts();
    let length = body.size_hint().exact().filter(|&length| length <= MAX_HELD_LENGTH);
    let mut pumped = Relay { body, failed: false, hides_cut, open }.spawn();
    let is_whole = match length {
        Some(length) => timeout(HOLD_TIMEOUT, pumped.hold(length)).await == Ok(true),
        None => false,
    };
    if hides_cut && !is_whole {
        remove_in_order(&mut head.headers, |name| name == CONTENT_LENGTH);
    }
    Response::from_parts(head, Either::Right(pumped.boxed_unsync()))
}

fn is_redirect<B>(response: &Response<B>) -> bool {
    response.status().is_redirection() && response.headers().contains_key(LOCATION)
}

impl Pumped {
    /// Reads `length` bytes ahead, and says whether the body has that many.
    async fn hold(&mut self, mut length: u64) -> bool {
        while length > 0
            && let Some(next) = self.frames.recv().await
        {
            let data = next.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            length = length.saturating_sub(data.map_or(0, Bytes::len) as u64);
            self.held.push_back(next);
        }
        length == 0
    }
}

impl<B: PeekBody + 'static> Relay<B> {
    fn spawn(self) -> Pumped {
        let proxy = self.open.session().connection().proxy().clone();
        let (sender, frames) = mpsc::channel(1);
        proxy.spawn(self.pump(sender));
        Pumped { held: VecDeque::new(), frames }
    }

    /// An HTTP/2 client can stall one stream while its connection stays active, and hyper then
    /// never polls the body again. This task does the polling instead, so that it can time out.
    async fn pump(mut self, frames: mpsc::Sender<Next>) {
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

impl<B: PeekBody> HttpBody for Relay<B> {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if self.failed {
            return Poll::Ready((!self.hides_cut).then_some(Err(CutShort)));
        }
        if let Ok(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
            return Poll::Ready(frame.map(Ok));
        }
        self.failed = true;
        // Yield once before failing, so that hyper flushes the bytes that did arrive.
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && !self.failed
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl HttpBody for Pumped {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        if let Some(next) = self.held.pop_front() {
            return Poll::Ready(next);
        }
        self.frames.poll_recv(cx).map(|next| next.unwrap_or(Some(Err(CutShort))))
    }
}
