//! A request's body on its way to the site.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Version;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// How long the rest of an HTTP/2 client's upload is read, once nobody wants it.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// An upload reports its progress, so that a long one does not count as the site's silence. The
/// default is no body.
#[derive(Default)]
pub struct Upload(Option<Box<ClientBody>>);

struct ClientBody {
    body: Incoming,
    version: Version,
    progress: watch::Sender<Progress>,
}

/// Watches an [`Upload`] that hyper has taken over.
pub(super) struct UploadProgress(watch::Receiver<Progress>);

struct Progress {
    moved: Instant,
    awaits_client: bool,
}

impl Upload {
    /// The body of a request that a client has sent in `version`.
    pub fn new(body: Incoming, version: Version) -> Self {
        Self((!body.is_end_stream()).then(|| {
            let progress = Progress { moved: Instant::now(), awaits_client: false };
            Box::new(ClientBody { body, version, progress: watch::Sender::new(progress) })
        }))
    }

    pub(super) fn progress(&self) -> Option<UploadProgress> {
        self.0.as_ref().map(|it| UploadProgress(it.progress.subscribe()))
    }
}

impl UploadProgress {
    /// Whether the upload is held up by the client, which is silent or has broken off.
    pub fn awaits_client(&self) -> bool {
        self.0.borrow().awaits_client
    }

    /// Whether hyper is done with the body.
    pub fn has_ended(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub async fn ended(&self) {
        let _ = self.0.clone().wait_for(|_| false).await;
    }
}

/// Gives up on `future` after `limit`, counted anew whenever the upload moves.
pub(super) async fn timeout_unless_uploading<T>(
    limit: Duration,
    upload: Option<&UploadProgress>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let mut future = pin!(future);
    let mut since = Instant::now();
    loop {
        if let Ok(output) = timeout_at(since + limit, &mut future).await {
            return Some(output);
        }
        since = upload.map(|it| it.0.borrow().moved).filter(|&moved| moved > since)?;
    }
}

/// Dropping an unfinished body resets its HTTP/2 stream right after the response. curl then reports
/// the reset in place of an early answer such as 413, so the client gets a moment to stop by itself.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(ClientBody { mut body, version: Version::HTTP_2, .. }) =
            self.0.take().map(|it| *it)
            && !body.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(timeout(LINGER_TIMEOUT, discard));
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(ClientBody { body, progress, .. }) = self.0.as_deref_mut() else {
            return Poll::Ready(None);
        };
        let frame = Pin::new(body).poll_frame(cx);
        progress.send_if_modified(|progress| {
            progress.awaits_client = matches!(frame, Poll::Pending | Poll::Ready(Some(Err(_))));
            if frame.is_ready() {
                progress.moved = Instant::now();
            }
            // Watchers look when their time-out ends, and need no wake-up for each chunk.
            false
        });
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|it| it.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |it| it.body.size_hint())
    }
}
