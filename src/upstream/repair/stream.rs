//! A site's stream with a [`Repairer`] on what is read from it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Repairer, Repairs};

pub struct RepairStream<S> {
    stream: S,
    repairer: Repairer,
    /// What the repairer has made of the last read, and hyper has yet to take.
    pending: Bytes,
    handle: RepairHandle,
}

/// Controls and watches a [`RepairStream`] once hyper owns it.
#[derive(Clone, Default)]
pub struct RepairHandle(Arc<Flags>);

#[derive(Default)]
struct Flags {
    expects_response: AtomicBool,
    repairs: Mutex<Repairs>,
    has_repaired: AtomicBool,
    has_guessed: AtomicBool,
}

impl<S> RepairStream<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            repairer: Repairer::default(),
            pending: Bytes::new(),
            handle: RepairHandle::default(),
        }
    }

    /// The stream, which must not have been told to expect a response, or bytes may be lost.
    pub fn into_inner(self) -> S {
        self.stream
    }

    pub fn handle(&self) -> RepairHandle {
        self.handle.clone()
    }
}

impl RepairHandle {
    /// Says that the next byte from the site begins a response.
    pub fn expect_response(&self, repairs: Repairs) {
        *self.0.repairs.lock() = repairs;
        self.0.expects_response.store(true, Ordering::Release);
    }

    /// Whether anything was repaired. The flag is set before hyper reads the first repaired byte.
    pub fn has_repaired(&self) -> bool {
        self.0.has_repaired.load(Ordering::Acquire)
    }

    /// Whether the repair has ended a head or changed its length. The flag is set before hyper reads
    /// that head.
    pub fn has_guessed(&self) -> bool {
        self.0.has_guessed.load(Ordering::Acquire)
    }

    fn take_expected(&self) -> Option<Repairs> {
        self.0.expects_response.load(Ordering::Acquire).then(|| {
            self.0.expects_response.store(false, Ordering::Relaxed);
            *self.0.repairs.lock()
        })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for RepairStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buf.filled().len();
        while self.pending.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
            if let Some(repairs) = self.handle.take_expected() {
                self.repairer = Repairer::new(repairs);
            }
            let read = &buf.filled()[start..];
            let (output, has_closed) = (self.repairer.feed(read), read.is_empty());
            if output.is_repaired {
                self.handle.0.has_repaired.store(true, Ordering::Release);
            }
            if output.is_guessed {
                self.handle.0.has_guessed.store(true, Ordering::Release);
            }
            buf.set_filled(start + output.kept);
            if !output.added.is_empty() {
                self.pending = output.added.into();
            } else if output.kept > 0 || has_closed {
                return Poll::Ready(Ok(()));
            }
        }
        let length = self.pending.len().min(buf.remaining());
        buf.put_slice(&self.pending.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for RepairStream<S> {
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
