//! Noticing the HTTP/2 requests that hyper rejects. It resets their streams and tells nobody, so
//! the only trace is in the frames that it writes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const HEADER: usize = 9;
/// The start of an RST_STREAM frame, and its payload for PROTOCOL_ERROR (RFC 9113, section 6.4).
const RST_STREAM: [u8; 4] = [0, 0, 4, 3];
const PROTOCOL_ERROR: [u8; 4] = [0, 0, 0, 1];

/// Calls `rejected` for each stream that is reset for a protocol error.
pub struct WatchResets<T, F> {
    stream: T,
    frames: Frames,
    rejected: F,
}

#[derive(Default)]
struct Frames {
    /// As much of the current frame as has been written and can matter.
    start: Vec<u8>,
    /// Bytes until the next frame.
    skip: usize,
}

impl<T, F> WatchResets<T, F> {
    pub fn new(stream: T, rejected: F) -> Self {
        Self { stream, frames: Frames::default(), rejected }
    }
}

impl Frames {
    fn scan(&mut self, mut bytes: &[u8], mut rejected: impl FnMut()) {
        loop {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            let [byte, rest @ ..] = &bytes[skipped..] else { return };
            bytes = rest;
            self.start.push(*byte);
            match (self.start.starts_with(&RST_STREAM), &self.start[..]) {
                (false, &[high, middle, low, ..]) if self.start.len() == HEADER => {
                    self.skip = u32::from_be_bytes([0, high, middle, low]) as usize;
                }
                (true, frame) if frame.len() == HEADER + PROTOCOL_ERROR.len() => {
                    if frame.ends_with(&PROTOCOL_ERROR) {
                        rejected();
                    }
                }
                _ => continue,
            }
            self.start.clear();
        }
    }
}

impl<T: AsyncRead + Unpin, F: Unpin> AsyncRead for WatchResets<T, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin, F: FnMut() + Unpin> AsyncWrite for WatchResets<T, F> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, frames, rejected } = self.get_mut();
        let written = ready!(Pin::new(stream).poll_write(cx, buf))?;
        frames.scan(&buf[..written], rejected);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_protocol_errors_count_however_the_frames_are_split() {
        let reset = |code| vec![0, 0, 4, 3, 0, 0, 0, 0, 1, 0, 0, 0, code];
        let data_that_looks_like_one = [vec![0, 0, 13, 0, 0, 0, 0, 0, 1], reset(1)].concat();
        let empty = vec![0, 0, 0, 4, 1, 0, 0, 0, 0];
        let written = [empty, reset(1), data_that_looks_like_one, reset(8), reset(1)].concat();
        for size in 1..=written.len() {
            let (mut frames, mut count) = (Frames::default(), 0);
            written.chunks(size).for_each(|chunk| frames.scan(chunk, || count += 1));
            assert_eq!(count, 2, "in writes of {size}");
        }
    }
}
