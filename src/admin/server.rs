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
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::reply::{Problem, Reply};
use super::{View, explain, routes};

const CONNECTIONS: usize = 128;
/// Room for the cookies that other programs on localhost leave in a browser.
const HEAD_SIZE: usize = 32 << 10;
const BODY_SIZE: usize = 64 << 10;
/// For the head to arrive, and again for the body.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Also ends a caller that does not read its answer.
const LIFETIME: Duration = explain::PATIENCE.saturating_add(Duration::from_secs(15));
/// The pause after a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub async fn accept(listener: TcpListener, view: Arc<View>) {
    let mut open = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        match listener.accept().await {
            Ok((tcp, peer)) => {
                open.retain(|connection| !connection.is_finished());
                // The oldest gives way, so that idle connections cannot shut out a health check.
                open.truncate(CONNECTIONS - 1);
                let connection = tokio::spawn(serve(tcp, peer, view.clone()));
                open.push_front(AbortOnDropHandle::new(connection));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(tcp: TcpStream, peer: SocketAddr, view: Arc<View>) {
    let service = service_fn(|request| handle(&view, request, peer));
    let connection = http1::Builder::new()
        .keep_alive(false)
        // `nc` and the like close their side once they have sent the request.
        .half_close(true)
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_header_size(HEAD_SIZE)
        .serve_connection(TokioIo::new(tcp), service);
    // A caller that breaks off or sends nonsense harms only itself.
    let _ = timeout(LIFETIME, connection).await;
}

async fn handle(
    view: &Arc<View>,
    request: Request<Incoming>,
    peer: SocketAddr,
) -> Result<Reply, Infallible> {
    let answer = async { routes::answer(view, &read(request).await?, peer).await };
    Ok(answer.await.unwrap_or_else(Problem::into_reply))
}

/// Even a request that will be refused is read first: closing on unread input resets the answer.
async fn read(request: Request<Incoming>) -> Result<Request<Bytes>, Problem> {
    let (head, body) = request.into_parts();
    match timeout(READ_TIMEOUT, Limited::new(body, BODY_SIZE).collect()).await {
        Ok(Ok(body)) => Ok(Request::from_parts(head, body.to_bytes())),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            let why = format!("the body is over {BODY_SIZE} bytes");
            Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, why))
        }
        Ok(Err(error)) => Err(Problem::bad_request(error)),
        Err(_) => Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")),
    }
}
