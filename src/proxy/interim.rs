//! Heartbeats on an HTTP/1 connection, which hyper's server cannot send.
//!
//! hyper flushes its stream after each poll of a request's future, and only once it has written all
//! that it holds. While that future is pending, a flush is therefore between two responses, and
//! that is when heartbeats are written. hyper's next write begins a status line. If the heartbeats
//! have gone no further than `HTTP/1.1 `, those bytes are left out of it. Otherwise their interim
//! response is completed first.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::policy::heartbeat::{COMMON_PREFIX, CONTINUE};

/// What a stream shares with the requests that are served on it.
#[derive(Default)]
pub struct InterimState {
    /// The bytes of heartbeats that the request which is being served is owed.
    owed: AtomicUsize,
    /// hyper does not say how a header's name was spelled, so the stream looks at the first request.
    has_lower_case_host: AtomicBool,
}

pub struct InterimStream<'a, T> {
    stream: T,
    state: &'a InterimState,
    /// How much of an interim response the client has got, short of a whole one.
    sent: usize,
    has_read: bool,
}

impl InterimState {
    pub fn owe(&self, count: usize) {
        self.owed.fetch_add(count, Relaxed);
    }

    /// Drops any heartbeat that is still unsent: it would be written into the middle of the response.
    pub fn end_request(&self) {
        self.owed.store(0, Relaxed);
    }

    pub fn has_lower_case_host(&self) -> bool {
        self.has_lower_case_host.load(Relaxed)
    }
}

impl<'a, T: AsyncWrite + Unpin> InterimStream<'a, T> {
    pub fn new(stream: T, state: &'a InterimState) -> Self {
        Self { stream, state, sent: 0, has_read: false }
    }

    pub fn into_inner(self) -> T {
        self.stream
    }

    /// Writes up to `most` further bytes of the interim response, and says how many.
    fn poll_interim(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<usize>> {
        let rest = &CONTINUE[self.sent..];
        match ready!(Pin::new(&mut self.stream).poll_write(cx, &rest[..rest.len().min(most)]))? {
            0 => Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            written => {
                self.sent = (self.sent + written) % CONTINUE.len();
                Poll::Ready(Ok(written))
            }
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for InterimStream<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        if !self.has_read
            && let Some(end_of_line) = memchr::memchr(b'\n', buf.filled())
        {
            self.has_read = true;
            let is_lower_case = buf.filled()[end_of_line..].starts_with(b"\nhost:");
            self.state.has_lower_case_host.store(is_lower_case, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for InterimStream<'_, T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        while self.sent > COMMON_PREFIX {
            ready!(self.poll_interim(cx, CONTINUE.len()))?;
        }
        if self.sent == 0 {
            return Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        }
        let skipped = self.sent.min(bufs.iter().map(|buf| buf.len()).sum());
        self.sent -= skipped;
        Poll::Ready(Ok(skipped))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let owed @ 1.. = self.state.owed.load(Relaxed) {
            let written = ready!(self.poll_interim(cx, owed))?;
            self.state.owed.store(owed - written, Relaxed);
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::{Request, Response};
    use hyper::server::conn::http1;
    use hyper::service::service_fn;
    use hyper_util::rt::TokioIo;
    use tokio::io::{AsyncReadExt, duplex};
    use tokio::time::sleep;

    use super::*;

    /// What a slow client reads from a pipe that is smaller than an interim response. Its second
    /// request is owed so many bytes of heartbeats, and held for so long.
    async fn received(owed: usize, held_millis: u64) -> String {
        let (state, (server, mut client)) = (&InterimState::default(), duplex(8));
        let requests = b"PUT / HTTP/1.1\r\nContent-Length: 1\r\n\r\nxGET /held HTTP/1.1\r\n\r\n\
                         GET / HTTP/1.1\r\nConnection: close\r\n\r\n";
        let (unread, _open) = duplex(1);
        let stream = InterimStream::new(tokio::io::join(requests.chain(unread), server), state);
        let service = service_fn(|request: Request<_>| async move {
            if request.uri() == "/held" {
                state.owe(owed);
                sleep(Duration::from_millis(held_millis)).await;
                state.end_request();
            }
            http::Result::Ok(Response::new("body".repeat(10)))
        });
        let (mut http, mut received) = (http1::Builder::new(), Vec::new());
        let serving = http.auto_date_header(false).serve_connection(TokioIo::new(stream), service);
        let reading = async {
            while let Ok(byte) = client.read_u8().await {
                received.push(byte);
                sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::join!(serving, reading).0.unwrap();
        String::from_utf8(received).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn heartbeats_leave_whole_responses_wherever_they_end_and_the_writes_stall() {
        let plain = received(0, 0).await;
        let (first, others) = plain.split_at(plain.find("bodyHTTP").unwrap() + "body".len());
        let interim = str::from_utf8(CONTINUE).unwrap();
        let with = |count| format!("{first}{}{others}", interim.repeat(count));
        for (owed, interims) in [(1, 0), (9, 0), (10, 1), (25, 1), (34, 1), (35, 2)] {
            assert_eq!(received(owed, 1000).await, with(interims));
            for held in (0..130).step_by(3) {
                let text = received(owed, held).await;
                assert!((0..=interims).any(|count| text == with(count)), "{text}");
            }
        }
    }
}
