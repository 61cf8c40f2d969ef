//! An HTTP/1 connection's I/O, done by whichever task waits for it.
//!
//! hyper expects a task for each connection. A response then waits in the run queue between being
//! read and being passed on, and under load has left the processor's cache by that time.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use hyper::client::conn::http1;
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::tasks::Tasks;
use super::tls_stream::SiteTlsStream;
use super::upload::Upload;

pub(super) type Http1Stream = Either<TcpStream, Box<SiteTlsStream>>;
type Connection = http1::Connection<TokioIo<Http1Stream>, Upload>;

/// Empty once the connection has ended, or has a task of its own. The connection's errors reach the
/// request or the body that they concern.
#[derive(Default)]
pub(super) struct Driver(Option<Box<Connection>>);

impl Driver {
    pub fn new(connection: Connection) -> Self {
        Self(Some(Box::new(connection)))
    }

    /// Polls something that only the connection can bring about, and the connection meanwhile.
    pub fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // hyper's channels get this task's waker only if it must wait, or it would wake itself.
        if self.0.is_some() {
            self.catch_up();
            if let Poll::Ready(output) = poll(&mut without_waker()) {
                return Poll::Ready(output);
            }
            self.poll(cx);
        }
        if self.0.is_some() { poll(&mut without_waker()) } else { poll(cx) }
    }

    /// Does what can be done without waiting, such as noticing that the site has closed.
    pub fn catch_up(&mut self) {
        self.poll(&mut without_waker());
    }

    /// Gives the connection a task, for good.
    pub fn spawn(&mut self, tasks: &Tasks) {
        if let Some(connection) = self.0.take() {
            tasks.execute(connection.with_upgrades());
        }
    }

    /// Takes the stream of an idle connection away from hyper.
    pub fn take_stream(&mut self) -> Option<Http1Stream> {
        Some(self.0.take()?.into_parts().io.into_inner())
    }

    fn poll(&mut self, cx: &mut Context<'_>) {
        if let Some(mut connection) = self.0.take()
            && Pin::new(&mut *connection).poll(cx).is_pending()
        {
            self.0 = Some(connection);
        }
    }
}

/// If its sender has gone first, an idle connection closes in good order.
impl Drop for Driver {
    fn drop(&mut self) {
        self.catch_up();
    }
}

pub(super) fn without_waker() -> Context<'static> {
    Context::from_waker(Waker::noop())
}
