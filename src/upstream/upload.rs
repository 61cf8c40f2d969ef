//! A request's body on its way to the site.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Notes its progress, so that a long upload does not count as the site's silence.
pub struct Upload(Option<(Incoming, Arc<Mutex<Progress>>)>);

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub moved: Instant,
    /// The client is the one who has yet to go on, or who broke off.
    pub awaits_client: bool,
}

impl Upload {
    pub fn none() -> Self {
        Self(None)
    }

    pub(super) fn progress(&self) -> Option<Arc<Mutex<Progress>>> {
        self.0.as_ref().map(|(_, progress)| progress.clone())
    }
}

impl From<Incoming> for Upload {
    fn from(body: Incoming) -> Self {
        let progress = || Progress { moved: Instant::now(), awaits_client: false };
        Self((!body.is_end_stream()).then(|| (body, Arc::new(Mutex::new(progress())))))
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
        let mut progress = progress.lock();
        progress.awaits_client = matches!(frame, Poll::Pending | Poll::Ready(Some(Err(_))));
        if frame.is_ready() {
            progress.moved = Instant::now();
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}
