//! Interim responses on an HTTP/1 connection, which hyper's server cannot send.
//!
//! hyper flushes its stream after each poll of a request's future, and only once it has written all
//! that it holds. While that future is pending, a flush is therefore between two responses.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::session::Session;

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub struct InterimStream<T> {
    stream: T,
    session: Arc<Session>,
    /// What is left of an interim response, which must be written before anything else.
    unwritten: &'static [u8],
}

impl<T: AsyncWrite + Unpin> InterimStream<T> {
    pub fn new(stream: T, session: Arc<Session>) -> Self {
        Self { stream, session, unwritten: &[] }
    }

    pub fn into_inner(self) -> T {
        self.stream
    }

    fn poll_interim(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Pin<&mut T>>> {
        while !self.unwritten.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unwritten = &self.unwritten[written..],
            }
        }
        Poll::Ready(Ok(Pin::new(&mut self.stream)))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for InterimStream<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for InterimStream<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_interim(cx))?.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_interim(cx))?.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.session.take_continue() && self.unwritten.is_empty() {
            self.unwritten = CONTINUE;
        }
        ready!(self.poll_interim(cx))?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
