//! Counting the HTTP/2 requests that hyper rejects. It resets their streams, or ends the connection
//! if it cannot decode their headers, and tells nobody, so the only trace is in the frames.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

// RFC 9113, sections 3.4, 4.1, 6 and 7.
const PREFACE_LENGTH: usize = 24;
const FRAME_HEADER_LENGTH: usize = 9;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const GOAWAY: u8 = 7;
const PROTOCOL_ERROR: u32 = 1;
const REFUSED_STREAM: u32 = 7;

/// Watches the frames that pass through a stream.
pub struct WatchFrames<T> {
    stream: T,
    inbound: FrameScanner,
    outbound: FrameScanner,
    counts: Arc<Mutex<StreamCounts>>,
}

#[derive(Default)]
pub struct StreamCounts {
    last_opened: u32,
    /// Streams that the client has opened, less those known to have been refused or rejected.
    opened: u64,
    /// Resets for a protocol error since [`StreamCounts::take_rejected`].
    resets: u64,
}

#[derive(Debug, PartialEq)]
enum Frame {
    Headers {
        stream: u32,
    },
    /// Of one stream, or of all.
    Reset {
        code: u32,
    },
}

#[derive(Default)]
struct FrameScanner {
    /// As much of the current frame as has passed and can matter.
    start: Vec<u8>,
    /// Bytes until the next frame.
    skip: usize,
}

impl<T> WatchFrames<T> {
    pub fn new(stream: T, counts: Arc<Mutex<StreamCounts>>) -> Self {
        let inbound = FrameScanner { skip: PREFACE_LENGTH, ..FrameScanner::default() };
        Self { stream, inbound, outbound: FrameScanner::default(), counts }
    }
}

impl StreamCounts {
    /// How many more streams were rejected, given that `served` have become requests. A request
    /// can be reset too, as when its body is shorter than announced, but it has its own record.
    pub fn take_rejected(&mut self, served: u64) -> u64 {
        let rejected = std::mem::take(&mut self.resets).min(self.opened.saturating_sub(served));
        self.opened -= rejected;
        rejected
    }

    fn on_inbound(&mut self, frame: Frame) {
        if let Frame::Headers { stream } = frame
            && stream > self.last_opened
        {
            self.last_opened = stream;
            self.opened += 1;
        }
    }

    fn on_outbound(&mut self, frame: Frame) {
        match frame {
            Frame::Reset { code: PROTOCOL_ERROR } => self.resets += 1,
            Frame::Reset { code: REFUSED_STREAM } => self.opened = self.opened.saturating_sub(1),
            _ => {}
        }
    }
}

impl FrameScanner {
    fn scan(&mut self, mut bytes: &[u8], mut found: impl FnMut(Frame)) {
        loop {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            let [byte, rest @ ..] = &bytes[skipped..] else { return };
            bytes = rest;
            self.start.push(*byte);
            let Some((header, payload)) = self.start.split_first_chunk::<FRAME_HEADER_LENGTH>()
            else {
                continue;
            };
            let [high, middle, low, kind, _flags, stream @ ..] = *header;
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            let end_of_code = match kind {
                RST_STREAM => 4,
                GOAWAY => 8,
                _ => 0,
            };
            if payload.len() < length.min(end_of_code) {
                continue;
            }
            match (kind, payload.last_chunk()) {
                (RST_STREAM | GOAWAY, Some(&code)) => {
                    found(Frame::Reset { code: u32::from_be_bytes(code) });
                }
                (HEADERS, _) => {
                    found(Frame::Headers { stream: u32::from_be_bytes(stream) & (u32::MAX >> 1) });
                }
                _ => {}
            }
            self.skip = length - payload.len();
            self.start.clear();
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for WatchFrames<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self { stream, inbound, counts, .. }, before) = (self.get_mut(), buf.filled().len());
        ready!(Pin::new(stream).poll_read(cx, buf))?;
        inbound.scan(&buf.filled()[before..], |frame| counts.lock().on_inbound(frame));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for WatchFrames<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, outbound, counts, .. } = self.get_mut();
        let written = ready!(Pin::new(stream).poll_write(cx, buf))?;
        outbound.scan(&buf[..written], |frame| counts.lock().on_outbound(frame));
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
            let (mut scanner, mut counts) = (FrameScanner::default(), StreamCounts::default());
            written.chunks(size).for_each(|chunk| scanner.scan(chunk, |it| counts.on_outbound(it)));
            assert_eq!(counts.resets, 2, "in writes of {size}");
        }
    }

    #[test]
    fn a_goaway_counts_by_its_code() {
        let goaway = |code| [0, 0, 9, 7, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, code, b'x'];
        let (mut scanner, mut counts) = (FrameScanner::default(), StreamCounts::default());
        scanner.scan(&[goaway(0), goaway(1)].concat(), |it| counts.on_outbound(it));
        assert_eq!(counts.resets, 1);
    }

    #[test]
    fn a_reset_counts_only_if_a_stream_never_became_a_request() {
        let mut counts = StreamCounts::default();
        // The second is the trailers of the first.
        for stream in [1, 1, 3] {
            counts.on_inbound(Frame::Headers { stream });
        }
        for code in [REFUSED_STREAM, PROTOCOL_ERROR] {
            counts.on_outbound(Frame::Reset { code });
        }
        assert_eq!(counts.take_rejected(1), 0);

        counts.on_inbound(Frame::Headers { stream: 5 });
        counts.on_outbound(Frame::Reset { code: PROTOCOL_ERROR });
        assert_eq!([counts.take_rejected(1), counts.take_rejected(1)], [1, 0]);
    }
}
