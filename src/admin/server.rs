//! The listener's connections: few, short, and one request each.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::reply::{ErrorReply, Reply};
use super::state::AdminState;
use super::{explain, routes};

const MAX_CONNECTIONS: usize = 128;
/// Room for the cookies that other programs on localhost leave in a browser.
const MAX_HEAD_SIZE: usize = 32 << 10;
const MAX_BODY_SIZE: usize = 64 << 10;
/// For an array of URLs.
const MAX_LARGE_BODY_SIZE: usize = 4 << 20;
/// For the head to arrive, and again for the body.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Also ends a caller that does not read its answer.
const CONNECTION_TIMEOUT: Duration = explain::FETCH_TIMEOUT.saturating_add(Duration::from_secs(15));
/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub async fn accept(listener: TcpListener, state: Arc<AdminState>) {
    let mut open = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        match listener.accept().await {
            Ok((tcp, peer)) => {
                open.retain(|connection| !connection.is_finished());
                // The oldest is closed, so that idle connections cannot shut out a health check.
                open.truncate(MAX_CONNECTIONS - 1);
                let connection = tokio::spawn(serve(tcp, peer, state.clone()));
                open.push_front(AbortOnDropHandle::new(connection));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

async fn serve(tcp: TcpStream, peer: SocketAddr, state: Arc<AdminState>) {
    let service = service_fn(|request| handle(&state, request, peer));
    let connection = http1::Builder::new()
        .keep_alive(false)
        // `nc` and the like close their side once they have sent the request.
        .half_close(true)
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_header_size(MAX_HEAD_SIZE)
        .serve_connection(TokioIo::new(tcp), service);
    // A caller that disconnects or sends a malformed request harms only itself.
    let _ = timeout(CONNECTION_TIMEOUT, connection).await;
}

async fn handle(
    state: &Arc<AdminState>,
    request: Request<Incoming>,
    peer: SocketAddr,
) -> Result<Reply, Infallible> {
    let may_be_large =
        request.body().size_hint().upper().is_none_or(|size| size > MAX_BODY_SIZE as u64);
    let (limit, _permit) = match may_be_large && routes::takes_large_body(state, &request) {
        true => (MAX_LARGE_BODY_SIZE, state.large_bodies.acquire().await.ok()),
        false => (MAX_BODY_SIZE, None),
    };
    let reply = async { routes::handle(state, &read(request, limit).await?, peer).await };
    Ok(reply.await.unwrap_or_else(ErrorReply::into_reply))
}

/// Even a request that will be refused is read first: closing on unread input resets the answer.
async fn read(request: Request<Incoming>, limit: usize) -> Result<Request<Bytes>, ErrorReply> {
    let (head, body) = request.into_parts();
    match timeout(READ_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(Request::from_parts(head, body.to_bytes())),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let message = format!("the body is over {limit} bytes");
            Err(ErrorReply::new(StatusCode::PAYLOAD_TOO_LARGE, message))
        }
        Ok(Err(error)) => Err(ErrorReply::bad_request(error)),
        Err(_) => {
            Err(ErrorReply::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time"))
        }
    }
}
