//! A request's body on its way to the site.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// An upload reports its progress, so that a long one does not count as the site's silence. The
/// default is no body.
#[derive(Default)]
pub struct Upload(Option<(Incoming, watch::Sender<Progress>)>);

/// Watches an [`Upload`] that hyper has taken over.
pub(super) struct UploadProgress(watch::Receiver<Progress>);

struct Progress {
    moved: Instant,
    awaits_client: bool,
}

impl Upload {
    pub(super) fn progress(&self) -> Option<UploadProgress> {
        self.0.as_ref().map(|(_, progress)| UploadProgress(progress.subscribe()))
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
    let (mut future, mut since) = (pin!(future), Instant::now());
    loop {
        if let Ok(output) = timeout_at(since + limit, &mut future).await {
            return Some(output);
        }
        since = upload.map(|it| it.0.borrow().moved).filter(|&moved| moved > since)?;
    }
}

impl From<Incoming> for Upload {
    fn from(body: Incoming) -> Self {
        let progress = || Progress { moved: Instant::now(), awaits_client: false };
        Self((!body.is_end_stream()).then(|| (body, watch::Sender::new(progress()))))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, progress)) = &mut self.0 else { return Poll::Ready(None) };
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
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}
