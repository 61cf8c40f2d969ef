//! Interim responses on an HTTP/1 connection, which hyper's server cannot send.
//!
//! hyper flushes its stream after each poll of a request's future, and only once it has written all
//! that it holds. While that future is pending, a flush is therefore between two responses.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub struct InterimStream<T, F> {
    stream: T,
    /// Returns true once for each `100 Continue` that is owed.
    take_continue: F,
    /// What is left of an interim response, which must be written before anything else.
    unwritten: &'static [u8],
}

impl<T: AsyncWrite + Unpin, F> InterimStream<T, F> {
    pub fn new(stream: T, take_continue: F) -> Self {
        Self { stream, take_continue, unwritten: &[] }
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

impl<T: AsyncRead + Unpin, F: Unpin> AsyncRead for InterimStream<T, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin, F: Fn() -> bool + Unpin> AsyncWrite for InterimStream<T, F> {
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
        if (self.take_continue)() && self.unwritten.is_empty() {
            self.unwritten = CONTINUE;
        }
        ready!(self.poll_interim(cx))?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::time::Duration;

    use http::{Request, Response};
    use hyper::server::conn::http1;
    use hyper::service::service_fn;
    use hyper_util::rt::TokioIo;
    use tokio::io::{AsyncReadExt, duplex};
    use tokio::time::sleep;

    use super::*;

    /// The pipe is smaller than an interim response, and its reader is slow.
    #[tokio::test(start_paused = true)]
    async fn it_lands_whole_between_two_responses_wherever_the_writes_stall() {
        for beat_at in (0..200).step_by(3) {
            let (owed, (server, mut client)) = (AtomicBool::new(false), duplex(8));
            let requests = b"PUT / HTTP/1.1\r\nContent-Length: 1\r\n\r\nxGET /held HTTP/1.1\r\nConnection: close\r\n\r\n";
            let (unread, _open) = duplex(1);
            let server = tokio::io::join(requests.chain(unread), server);
            let service = service_fn(|request: Request<_>| {
                let owed = &owed;
                async move {
                    if request.uri() == "/held" {
                        owed.store(true, Relaxed);
                        sleep(Duration::from_millis(beat_at)).await;
                        owed.store(false, Relaxed);
                    }
                    http::Result::Ok(Response::new("body".repeat(10)))
                }
            });
            let stream = InterimStream::new(server, || owed.swap(false, Relaxed));
            let (mut http, mut received) = (http1::Builder::new(), Vec::new());
            let serving =
                http.auto_date_header(false).serve_connection(TokioIo::new(stream), service);
            let reading = async {
                while let Ok(byte) = client.read_u8().await {
                    received.push(byte);
                    sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::join!(serving, reading).0.unwrap();

            let text = String::from_utf8(received).unwrap();
            let (first, second) = text.split_once(&"body".repeat(10)).unwrap();
            let rest = second.as_bytes().strip_prefix(CONTINUE);
            assert_eq!(first, "HTTP/1.1 200 OK\r\ncontent-length: 40\r\n\r\n");
            assert!(
                rest.unwrap_or(second.as_bytes()).starts_with(b"HTTP/1.1 200 OK\r\n"),
                "{text}"
            );
            assert!(
                second.ends_with(&"body".repeat(10)) && (rest.is_some() || beat_at < 100),
                "{text}"
            );
        }
    }
}
